//! Whose history a request joins, and where its noise comes from.

use base64::prelude::{BASE64_STANDARD, Engine};
use relume::{Observation, Picture, Task};
use relume_server::{History, PolicyOptions, Server};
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

/// The library's actions, each from the seed 7.
struct Expected {
    /// For the frames 10 and 200 as steps.
    first: Vec<f32>,
    second: Vec<f32>,
    /// For the frame 200 as a first step.
    alone: Vec<f32>,
    /// For both as a window.
    window: Vec<f32>,
}

fn seeded(adjust: impl FnOnce(&mut PolicyOptions)) -> (Server, Expected) {
    let (policy, mut options, mut task) = (noisy_policy(), options(Some(7)), Task::default());
    task.instruction.clone_from(&options.instruction);
    let mut episode = policy.episode(&task, &options.episode).unwrap();
    let [first, second] = [10, 200].map(|grey| episode.step(&frame(grey)).unwrap().next);
    let window = episode.predict(&[10, 200].map(frame)).unwrap().next;
    let alone = policy.episode(&task, &options.episode).unwrap().step(&frame(200)).unwrap().next;
    adjust(&mut options);
    (robot(policy, options, |_| {}), Expected { first, second, alone, window })
}

fn refusal(server: &Server, fields: Value) -> (u16, String) {
    let reply = ask(server, "POST /act", "", with(json!({ "image": pixel(10) }), fields).to_string());
    (reply.status, reply.body)
}

#[test]
fn a_request_stands_alone_by_default() {
    let (server, Expected { first, alone, window, .. }) = seeded(|_| {});
    let mut client = Client::of(&server);
    client.send("POST /reset", "", b"").reply();
    assert_eq!(act(&mut client, 10, json!({})), first);
    assert_eq!(act(&mut client, 200, json!({ "seed": 7 })), alone);
    assert_eq!(act(&mut Client::of(&server), 200, json!({})), alone);
    assert_eq!(act(&mut client, 0, json!({ "image": [pixel(10), pixel(200)], "seed": 7 })), window);
}

#[test]
fn connections_without_a_history_take_no_episodes_place() {
    let (server, Expected { first, second, .. }) = seeded(|_| {});
    assert_eq!(act(&mut Client::of(&server), 10, json!({ "episode": "a" })), first);
    let mut clients = Vec::from_iter((0..70).map(|_| Client::of(&server)));
    clients.iter_mut().for_each(|client| assert_eq!(act(client, 10, json!({})), first));
    assert_eq!(act(&mut Client::of(&server), 200, json!({ "episode": "a" })), second);
}

#[test]
fn the_operator_can_give_each_connection_an_episode() {
    let (server, Expected { first, second, .. }) = seeded(|options| options.history = Some(History::Connection));
    let (mut one, mut other) = (Client::of(&server), Client::of(&server));
    assert_eq!(act(&mut one, 10, json!({})), first);
    other.send("POST /reset", "", b"").reply();
    assert_eq!(act(&mut other, 10, json!({})), first);
    assert_eq!(act(&mut one, 200, json!({})), second);
    assert_eq!(act(&mut one, 10, json!({ "reset": true })), first);
    assert_ne!(act(&mut other, 200, json!({ "prompt": "kirja" })), second);
    assert_eq!(act(&mut other, 10, json!({ "prompt": "hei" })), first);
    // Episodes go with their connections, so there is always room for another.
    (0..70).for_each(|_| assert_eq!(act(&mut Client::of(&server), 10, json!({})), first));
}

#[test]
fn the_operator_can_give_each_address_an_episode() {
    let (server, Expected { first, second, .. }) = seeded(|options| options.history = Some(History::Address));
    for _ in 0..2 {
        assert_eq!(ask(&server, "POST /reset", "", "").json(), json!({ "status": "reset successful" }));
        let actions = [10, 200].map(|grey| act(&mut Client::of(&server), grey, json!({})));
        assert_eq!(actions, [&*first, &*second]);
    }
}

#[test]
fn a_name_keeps_an_episode_across_connections_and_a_forgotten_one_is_an_error() {
    let (server, Expected { first, second, .. }) = seeded(|_| {});
    let anew = |grey, fields| act(&mut Client::of(&server), grey, fields);
    assert_eq!(["a", "b"].map(|name| anew(10, json!({ "episode": name }))), [&*first, &*first]);
    assert_eq!(anew(200, json!({ "episode": "a" })), second);
    // Further names push out the oldest.
    (0..64).for_each(|name| assert_eq!(anew(10, json!({ "episode": name.to_string() })), first));
    assert_eq!(anew(200, json!({ "episode": "63" })), second);
    for name in ["a", "a", "b"] {
        let (status, body) = refusal(&server, json!({ "episode": name }));
        assert!(status == 410 && body.contains("the episode was forgotten"), "{body}");
    }
    assert_eq!(anew(10, json!({ "episode": "a", "reset": true })), first);
    ask(&server, "POST /reset", "", r#"{"episode": "b"}"#);
    assert_eq!([anew(200, json!({ "episode": "a" })), anew(10, json!({ "episode": "b" }))], [second, first]);
}

#[test]
fn an_ensemble_needs_an_episode() {
    let (server, Expected { first, .. }) = seeded(|options| options.episode.ensemble = Some(0.0));
    assert!(refusal(&server, json!({})).1.contains("send an episode name, or use the server's --history"));
    assert_eq!(act(&mut Client::of(&server), 10, json!({ "episode": "a" })), first);
}

#[test]
fn masked_frames_and_cameras_are_not_seen() {
    let (server, Expected { window, .. }) = seeded(|_| {});
    let act =
        |older, fields| act(&mut Client::of(&server), 0, with(json!({ "image": [pixel(older), pixel(200)] }), fields));
    let padded = act(10, json!({ "timestep_pad_mask": [false, true] }));
    assert_ne!(padded, window);
    assert_eq!(act(99, json!({ "observation": { "pad_mask": [0.0, 1.0] } })), padded);
    assert_eq!(act(10, json!({ "timestep_pad_mask": [1, 1] })), window);
    let wrist = json!({ "image_wrist": [pixel(1), pixel(2)] });
    assert_ne!(act(10, wrist.clone()), window);
    assert_eq!(act(10, with(wrist, json!({ "pad_mask_dict": { "image_wrist": [false, false] } }))), window);
}

#[test]
fn a_picture_under_an_unknown_key_is_an_error_while_a_camera_has_none() {
    let (server, Expected { first, .. }) = seeded(|_| {});
    for (fields, said) in [
        (json!({ "hand": pixel(1) }), "hand is a picture that no camera reads, and the camera wrist has none"),
        (json!({ "hand": vec![vec![[0.5; 3]; 8]; 8] }), "--camera wrist=hand"),
        (json!({ "image": null, "base": pixel(1), "wrist_image": pixel(1) }), "the camera primary has none"),
    ] {
        let (status, body) = refusal(&server, fields);
        assert!(status == 400 && body.contains(said), "{body}");
    }
    assert_eq!(refusal(&server, json!({ "wrist_image": pixel(1), "ceiling": pixel(1) })).0, 200);
    assert_eq!(act(&mut Client::of(&server), 10, json!({ "poses": vec![[[0.5; 4]; 4]; 2] })), first);

    let (server, _) = seeded(|options| options.cameras = vec![("wrist".into(), String::new())]);
    assert_eq!(act(&mut Client::of(&server), 10, json!({ "hand": pixel(1) })), first);
}

#[test]
fn noise_is_drawn_for_each_request_unless_it_has_a_seed() {
    let server = robot(noisy_policy(), options(None), |_| {});
    let mut client = Client::of(&server);
    for fields in [json!({}), json!({ "reset": true }), json!({ "image": [pixel(10)] })] {
        let mut twice = |fields: Value| act(&mut client, 10, fields.clone()) == act(&mut client, 10, fields);
        assert!(!twice(fields.clone()) && twice(with(fields, json!({ "seed": 3 }))));
    }
}

#[test]
fn depth_and_the_parts_of_the_state_come_under_their_own_keys() {
    let policy = open("octo-stacked-bins").load_policy(&Default::default()).unwrap();
    let (mut task, mut seen) = (Task::default(), frame(10));
    task.goals = frame(3).images;
    seen.images.insert("wrist".into(), seen.images["primary"].clone());
    seen.images.insert("depth_primary".into(), Picture::of_depth(2, 1, vec![0.5, 300.0]).unwrap());
    seen.proprio = vec![0.1, 0.2, 0.3, 1.5, -1.5];
    let expected = policy.episode(&task, &Default::default()).unwrap().step(&seen).unwrap().next;

    let server = robot(policy, PolicyOptions::default(), |_| {});
    let usual = json!({ "wrist_image": pixel(10), "goal/primary": pixel(3), "seed": 0, "depth_primary": [[0.5, 300]] });
    for fields in [
        json!({ "state": seen.proprio }),
        json!({ "joints": [1.5, -1.5], "proprio": [0.1, 0.2, 0.3], "depth_primary": [[[0.5], [300]]] }),
    ] {
        assert_eq!(act(&mut Client::of(&server), 10, with(usual.clone(), fields)), expected);
    }
    for (fields, said) in [
        (json!({ "joints": [1.5, -1.5] }), "proprio is a part of the state, and must be 3 numbers"),
        (json!({ "state": seen.proprio, "depth_primary": pixel(1) }), "depth must be [H, W]"),
    ] {
        let (status, body) = refusal(&server, with(usual.clone(), fields));
        assert!(status == 400 && body.contains(said), "{body}");
    }
}
