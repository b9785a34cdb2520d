use std::io::{Read, Write};
use std::time::Duration;

use tungstenite::Message;
use tungstenite::protocol::frame::coding::CloseCode;

use crate::support::*;

const COMPLETE: &str = "POST /v1/completions";
const SHORT: &str = r#"{"prompt": "hei", "max_tokens": 2}"#;

#[test]
fn a_full_queue_refuses_and_a_client_that_leaves_frees_its_place() {
    let server =
        language("rwkv6-pth", |options| (options.scheduling.batch, options.queue) = (1.try_into().unwrap(), 1));
    let (mut running, mut waiting) = (Client::of(&server), Client::of(&server));
    running.send(COMPLETE, "", ENDLESS.replace("\"stream\": true", "\"stream\": false").as_bytes());
    await_metric(&server, "relume_answers_running 1");
    assert_eq!(waiting.send(COMPLETE, "", ENDLESS.as_bytes()).reply().status, 200);

    let refused = ask(&server, COMPLETE, "", SHORT);
    assert!(refused.status == 429 && refused.head.contains("retry-after: 1"));
    assert_eq!(refused.json()["error"]["code"], "rate_limit_exceeded");
    assert_eq!(ask(&server, "GET /health", "", "").status, 200);

    drop(running);
    waiting.until("data: ");
    drop(waiting);
    await_metric(&server, "relume_answers_total{end=\"abandoned\"} 2");
    await_metric(&server, "relume_answers_running 0");
    assert_eq!(ask(&server, COMPLETE, "", SHORT).status, 200);
}

#[test]
fn a_request_with_many_choices_keeps_no_other_out() {
    let server = language("rwkv6-pth", |options| options.scheduling.batch = 2.try_into().unwrap());
    let mut greedy = Client::of(&server);
    greedy.send(COMPLETE, "", ENDLESS.replace("9999999", "500, \"n\": 256").as_bytes()).until("data: ");
    assert_eq!(ask(&server, COMPLETE, "", SHORT).status, 200);
    assert!(!ask(&server, "GET /metrics", "", "").body.contains("relume_answers_waiting 0"));
}

#[test]
fn uploads_that_stall_take_no_place_in_the_queue() {
    let server =
        language("rwkv6-pth", |options| (options.scheduling.batch, options.queue) = (1.try_into().unwrap(), 1));
    let mut stalled = [(); 8].map(|()| Client::of(&server));
    for client in &mut stalled {
        // The server says to go on once it has begun to read the body.
        let headers = format!("Content-Length: {}\r\nExpect: 100-continue\r\n", SHORT.len());
        assert_eq!(client.send(COMPLETE, &headers, b"").reply().status, 100);
    }
    assert_eq!(ask(&server, COMPLETE, "", SHORT).status, 200);
    stalled[0].0.write_all(SHORT.as_bytes()).unwrap();
    assert_eq!(stalled[0].reply().status, 200);
}

#[test]
fn a_prompt_that_the_cache_cannot_hold_is_refused() {
    let server = language("t5-hf-v10-bin", |options| options.scheduling.cache_bytes = Some(50_000));
    let refused = ask(&server, COMPLETE, "", serde_json::json!({ "prompt": vec![5; 2000] }).to_string());
    assert!(refused.status == 400 && refused.body.contains("raise the server's --cache-memory"), "{}", refused.body);
    assert_eq!(ask(&server, COMPLETE, "", SHORT).status, 200);
    await_metric(&server, "relume_cache_limit_bytes 50000");
}

#[test]
fn a_body_or_a_message_may_be_too_large() {
    let server = robot(policy(), Default::default(), |options| options.max_body = Some(1000));
    let chunks = format!("{}0\r\n\r\n", format!("200\r\n{}\r\n", " ".repeat(0x200)).repeat(2));
    for (headers, body) in [
        ("", " ".repeat(1001)),
        // More than a socket holds, so that the client is still writing when it is refused.
        ("", " ".repeat(20 << 20)),
        ("Content-Length: 99999999999\r\n", String::new()),
        ("Transfer-Encoding: chunked\r\n", chunks),
    ] {
        let reply = ask(&server, "POST /act", headers, body);
        assert!(reply.status == 413 && reply.body.contains("more than 1000 bytes"), "{headers}: {}", reply.body);
    }
    let mut socket = socket(&server);
    socket.send(Message::binary(vec![0; 1001])).unwrap();
    assert!(socket.read().unwrap().to_text().unwrap().contains("a message may have 1000 bytes"));
    assert!(socket.read().unwrap().is_close());
}

#[test]
fn nothing_may_take_for_ever() {
    let server = language("rwkv6-pth", |options| options.timeout = Duration::from_millis(500));
    let (mut silent, mut streaming, mut slow) = (Client::of(&server), Client::of(&server), Client::of(&server));
    silent.0.write_all(b"POST /v1/comp").unwrap();
    streaming.send(COMPLETE, "", ENDLESS.as_bytes());
    slow.send(COMPLETE, "Content-Length: 9\r\n", b"{");

    let whole = ask(&server, COMPLETE, "", ENDLESS.replace("\"stream\": true", "\"n\": 2"));
    assert!(whole.status == 504 && whole.body.contains("raise the server's --timeout"));
    assert!(!streaming.until("raise the server's --timeout").contains("[DONE]"));
    assert_eq!(slow.reply().status, 408);
    silent.0.read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn stopping_lets_an_answer_finish_and_tells_a_robot() {
    let server = language("rwkv6-pth", |_| {});
    let (mut idle, mut asking) = (Client::of(&server), Client::of(&server));
    asking.send(COMPLETE, "", ENDLESS.replace("9999999", "300").as_bytes()).until("data: ");
    let reader = std::thread::spawn(move || asking.until("[DONE]"));
    server.stop();
    assert!(reader.join().unwrap().contains("\"finish_reason\":\"length\""));
    assert_eq!(idle.0.read(&mut [0]).unwrap(), 0);

    let server = robot(policy(), Default::default(), |_| {});
    let mut socket = socket(&server);
    server.stop();
    assert!(matches!(socket.read().unwrap(), Message::Close(Some(frame)) if frame.code == CloseCode::Away));
}
