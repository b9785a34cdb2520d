//! What a client can learn of other clients, and of the server's machine.

use relume::Checkpoint;
use relume_server::Served;
use serde_json::{Value, json};

use crate::support::*;

const DECODER: &str = "llama-3-tied";

fn cached_tokens(client: &mut Client, headers: &str, fields: Value) -> u64 {
    let body = with(json!({ "prompt": Vec::from_iter(3..23), "max_tokens": 1 }), fields).to_string();
    let reply = client.send("POST /v1/completions", headers, body.as_bytes()).reply();
    reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().expect(&reply.body)
}

#[test]
fn the_cache_serves_only_the_client_that_filled_it() {
    for family in [DECODER, "t5-hf-v10-bin"] {
        let server = language(family, |options| options.hosts = vec!["proxy.test".into()]);
        let key = |key: &str| json!({ "prompt_cache_key": key });
        let (plain, user) = (("", json!({})), |name: &str| ("", json!({ "user": name })));
        let header = |line| (line, json!({}));
        // Whether the second request comes over the same connection, and whether it reuses the first.
        for (first, second, is_same_connection, reuses) in [
            (plain.clone(), plain.clone(), true, true),
            (plain.clone(), plain.clone(), false, false),
            (("", key("a")), ("Via: 1.1 proxy\r\n", key("a")), false, true),
            (("", key("b")), ("", key("c")), true, false),
            (("", key("")), ("", key("")), false, false),
            (user("ann"), user("ann"), true, true),
            (user("ann"), user("ann"), false, false),
            (user("ann"), user("bob"), true, false),
            (header("Authorization: Bearer a\r\n"), header("Authorization: Bearer b\r\n"), true, false),
            (header("X-Forwarded-For: 10.0.0.1\r\n"), header("X-Forwarded-For: 10.0.0.1\r\n"), true, false),
            (header("Forwarded: for=_a\r\n"), plain.clone(), true, false),
            (header("Host: proxy.test\r\n"), header("Host: proxy.test\r\n"), true, false),
        ] {
            let (mut one, mut other) = (Client::of(&server), Client::of(&server));
            let case = format!("{family}: {first:?}, then {second:?}");
            assert_eq!(cached_tokens(&mut one, first.0, first.1), 0, "{case}");
            let client = if is_same_connection { &mut one } else { &mut other };
            assert_eq!(cached_tokens(client, second.0, second.1) > 0, reuses, "{case}");
        }
    }
}

#[test]
fn the_operator_may_share_the_cache() {
    let server = language(DECODER, |options| options.share_cache = true);
    let [first, second] = [(); 2].map(|()| cached_tokens(&mut Client::of(&server), "", json!({})));
    assert_eq!((first, second), (0, 19));
}

#[test]
fn an_error_shows_no_path() {
    let model = Checkpoint::open(fixture(DECODER).join("model"), &Default::default()).unwrap();
    let mut loading = relume::LoadOptions::default();
    loading.tokenizer = relume::TokenizerUse::IfPresent;
    let without_tokenizer = start(Served::Language(model.load(&loading).unwrap()), |_| {});
    let several_datasets = robot(noisy_policy(), Default::default(), |_| {});
    let observation = json!({ "image": pixel(9), "prompt": "hei" });
    for (server, route, body, said) in [
        (&without_tokenizer, "POST /v1/completions", json!({ "prompt": "hei" }), "text needs a vocabulary"),
        (&without_tokenizer, "POST /v1/completions", json!({ "prompt": [5], "stop": "a" }), "text needs a vocabulary"),
        (&without_tokenizer, "POST /v1/embeddings", json!({ "input": "hei" }), "text needs a vocabulary"),
        (&several_datasets, "POST /act", observation.clone(), "choose the robot's with dataset: "),
        (&several_datasets, "POST /act", with(observation, json!({ "dataset": "mars" })), "it has no dataset"),
    ] {
        let reply = ask(server, route, "", body.to_string());
        assert!(reply.status == 400 && reply.body.contains(said) && !reply.body.contains("fixtures"), "{}", reply.body);
    }
}

#[test]
fn each_request_has_a_line_in_the_log_with_nothing_that_its_client_wrote() {
    let (sender, lines) = std::sync::mpsc::channel();
    let server = language("rwkv6-pth", |options| {
        options.api_key = Some("secret".into());
        options.log = Some(std::sync::Arc::new(move |line: &str| drop(sender.send(line.to_owned()))));
    });
    let (key, complete) = ("Authorization: Bearer secret\r\n", "POST /v1/completions?secret");
    let secret = r#"{"prompt": "secret", "user": "secret", "max_tokens": 2, "ignore_eos": true}"#;
    for (line, headers, body, said) in [
        (complete, key, secret, ["127.0.0.1 POST /v1/completions 200 ", " cached=0 generated=2 end=length"]),
        (complete, key, ENDLESS, ["POST /v1/completions 200 ", " end=abandoned"]),
        (complete, key, r#"{"secret": 1}"#, ["POST /v1/completions 400 ", "s"]),
        (complete, "Authorization: Bearer secrets\r\n", secret, ["POST /v1/completions 401 ", "s"]),
        ("GET /v1/models/secret", key, "", ["GET /v1/models/{*id} 404 ", "s"]),
        ("secret /secret", key, "", ["OTHER other 404 ", "s"]),
    ] {
        ask(&server, line, headers, body);
        let line = lines.recv_timeout(std::time::Duration::from_secs(60)).unwrap();
        assert!(line.contains(said[0]) && line.ends_with(said[1]) && !line.contains("secret"), "{line}");
    }
}
