//! Whose history a request joins, and where its noise comes from.

use base64::prelude::{BASE64_STANDARD, Engine};
use relume::{Observation, Picture, Task};
use relume_server::{PolicyOptions, Server};
use serde_json::{Value, json};

use crate::support::*;

fn options(seed: Option<u64>) -> PolicyOptions {
    let mut options = PolicyOptions::default();
    (options.seed, options.instruction) = (seed, Some("hei".into()));
    (options.episode.dataset, options.episode.seed) = (Some("short_arm".into()), seed.unwrap_or(0));
    options
}

fn act(client: &mut Client, grey: u8, fields: Value) -> Vec<f32> {
    let reply =
        client.send("POST /act", "", with(json!({ "image": pixel(grey) }), fields).to_string().as_bytes()).reply();
    let bytes = BASE64_STANDARD.decode(reply.json()["__numpy__"].as_str().expect(&reply.body)).unwrap();
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

fn frame(grey: u8) -> Observation {
    let mut observation = Observation::default();
    observation.images.insert("primary".into(), Picture::new(1, 1, vec![grey; 3]).unwrap());
    observation
}

/// A server, and the library's actions for the frames 10 and 200 as steps, and as a window.
fn seeded() -> (Server, [Vec<f32>; 3]) {
    let (policy, options, mut task) = (noisy_policy(), options(Some(7)), Task::default());
    task.instruction.clone_from(&options.instruction);
    let mut episode = policy.episode(&task, &options.episode).unwrap();
    let [first, second] = [10, 200].map(|grey| episode.step(&frame(grey)).unwrap().next);
    let window = episode.predict(&[10, 200].map(frame)).unwrap().next;
    (robot(policy, options, |_| {}), [first, second, window])
}

#[test]
fn each_connection_has_its_episode() {
    let (server, [first, second, window]) = seeded();
    let (mut one, mut other) = (Client::of(&server), Client::of(&server));
    assert_eq!(act(&mut one, 10, json!({})), first);
    assert_eq!(act(&mut other, 10, json!({})), first);
    assert_eq!(act(&mut one, 200, json!({})), second);
    assert_eq!(act(&mut one, 10, json!({ "reset": true })), first);
    assert_ne!(act(&mut other, 200, json!({ "prompt": "kirja" })), second);
    assert_eq!(act(&mut other, 10, json!({ "prompt": "hei" })), first);
    assert_eq!(act(&mut other, 0, json!({ "image": [pixel(10), pixel(200)] })), window);
    // Episodes go with their connections, so there is always room for another.
    (0..70).for_each(|_| assert_eq!(act(&mut Client::of(&server), 10, json!({})), first));
}

#[test]
fn a_name_or_a_reset_keeps_an_episode_across_connections() {
    let (server, [first, second, _]) = seeded();
    let anew = |grey, fields| act(&mut Client::of(&server), grey, fields);
    assert_eq!(
        [anew(10, json!({ "episode": "a" })), anew(10, json!({ "episode": "b" }))],
        [first.clone(), first.clone()]
    );
    assert_eq!(anew(200, json!({ "episode": "a" })), second);
    // Further names push out the oldest.
    (0..64).for_each(|name| assert_eq!(anew(10, json!({ "episode": name.to_string() })), first));
    assert_eq!(anew(200, json!({ "episode": "63" })), second);
    assert_eq!(anew(10, json!({ "episode": "a" })), first);
    for _ in 0..2 {
        assert_eq!(ask(&server, "POST /reset", "", "").json(), json!({ "status": "reset successful" }));
        assert_eq!([anew(10, json!({})), anew(200, json!({}))], [first.clone(), second.clone()]);
    }
}

#[test]
fn noise_is_drawn_for_each_request_unless_it_has_a_seed() {
    let server = robot(noisy_policy(), options(None), |_| {});
    let mut client = Client::of(&server);
    for fields in [json!({ "reset": true }), json!({ "image": [pixel(10)] })] {
        let mut twice = |fields: Value| act(&mut client, 10, fields.clone()) == act(&mut client, 10, fields);
        assert!(!twice(fields.clone()) && twice(with(fields, json!({ "seed": 3 }))));
    }
}
