//! What is wrong before the server starts. `relume-server` and `tests/interop` test it running.

use std::net::TcpListener;

use crate::support::*;

#[test]
fn a_server_that_cannot_start_says_why() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    relume("serve", model("t5-flax-v11"), &["--port", &port]).refuses(&[&port, "choose another --host or --port"]);

    let serve = |name, flag| relume("serve", model(name), &["--port=0", flag]).with_tokenizer().assert();
    let policy = |flag| relume("serve", model("octo-15-wrist-goal-padded"), &["--port=0", flag]);
    policy("--dataset=mars").with_tokenizer().refuses(&["no dataset \"mars\"", "short_arm"]);
    policy("--camera=nose=rgb").with_tokenizer().refuses(&["no camera \"nose\"", "wrist"]);
    serve("octo-15-wrist-goal-padded", "--lookup").code(2);
    for flag in ["--seed=1", "--api-key=", "--timeout=0", "--batch=0"] {
        serve("t5-flax-v11", flag).code(2);
    }
}
