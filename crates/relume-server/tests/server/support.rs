use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use relume::{Checkpoint, OpenOptions, Policy};
use relume_server::{PolicyOptions, Served, Server, ServerOptions};
use serde_json::{Value, json};
use tungstenite::WebSocket;

/// Far longer than anything should take.
const HANG: Duration = Duration::from_secs(60);

/// An answer that never ends, from the recurrent fixture.
pub const ENDLESS: &str = r#"{"prompt": "hei", "max_tokens": 9999999, "ignore_eos": true, "stream": true}"#;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

pub fn open(name: &str) -> Checkpoint {
    let mut options = OpenOptions::default();
    options.tokenizer = Some(fixture("spiece.model").display().to_string());
    Checkpoint::open(fixture(name).join("model"), &options).unwrap()
}

pub fn start(served: Served, adjust: impl FnOnce(&mut ServerOptions)) -> Server {
    let mut options = ServerOptions::default();
    adjust(&mut options);
    Server::start(TcpListener::bind("127.0.0.1:0").unwrap(), served, options).unwrap()
}

pub fn language(name: &str, adjust: impl FnOnce(&mut ServerOptions)) -> Server {
    start(Served::Language(open(name).load(&Default::default()).unwrap()), adjust)
}

/// It has one camera, and takes 14 numbers of state.
pub fn policy() -> Policy {
    open("octo-10-proprio-l1-goal").load_policy(&Default::default()).unwrap()
}

/// It has a diffusion head, and several datasets.
pub fn noisy_policy() -> Policy {
    open("octo-15-wrist-goal-padded").load_policy(&Default::default()).unwrap()
}

pub fn robot(policy: Policy, options: PolicyOptions, adjust: impl FnOnce(&mut ServerOptions)) -> Server {
    start(Served::Policy(policy, options), adjust)
}

pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Reply {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{}{}", self.head, self.body))
    }
}

pub struct Client(pub TcpStream);

impl Client {
    pub fn of(server: &Server) -> Self {
        let stream = TcpStream::connect(server.address()).unwrap();
        stream.set_read_timeout(Some(HANG)).unwrap();
        Self(stream)
    }

    /// `line` is a method and a path, and each of `headers` ends with its line.
    pub fn send(&mut self, line: &str, headers: &str, body: &[u8]) -> &mut Self {
        let host = if headers.contains("Host:") { "" } else { "Host: localhost\r\n" };
        let length = if headers.contains("Content-Length") || headers.contains("chunked") {
            String::new()
        } else {
            format!("Content-Length: {}\r\n", body.len())
        };
        let head = format!("{line} HTTP/1.1\r\n{host}{headers}{length}\r\n");
        self.0.write_all(&[head.as_bytes(), body].concat()).unwrap();
        self
    }

    /// Reads up to the first `end`.
    pub fn until(&mut self, end: &str) -> String {
        let mut bytes = Vec::new();
        while !bytes.ends_with(end.as_bytes()) {
            let mut byte = [0];
            self.0.read_exact(&mut byte).unwrap();
            bytes.extend(byte);
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// A stream's body is left unread.
    pub fn reply(&mut self) -> Reply {
        let head = self.until("\r\n\r\n");
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        self.0.read_exact(&mut body).unwrap();
        Reply { status: head[9..12].parse().unwrap(), head, body: String::from_utf8(body).unwrap() }
    }
}

pub fn ask(server: &Server, line: &str, headers: &str, body: impl AsRef<[u8]>) -> Reply {
    Client::of(server).send(line, headers, body.as_ref()).reply()
}

/// Waits until `/metrics` has this line.
pub fn await_metric(server: &Server, line: &str) {
    let start = Instant::now();
    while !ask(server, "GET /metrics", "", "").body.lines().any(|given| given == line) {
        assert!(start.elapsed() < HANG, "{line} never came");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Past the server's first message.
pub fn socket(server: &Server) -> WebSocket<TcpStream> {
    let (mut socket, _) = tungstenite::client("ws://localhost/", Client::of(server).0).unwrap();
    assert!(socket.read().unwrap().is_binary());
    socket
}

/// `request` with these fields set.
pub fn with(mut request: Value, fields: Value) -> Value {
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

/// One pixel, as nested lists.
pub fn pixel(grey: u8) -> Value {
    json!([[[grey, grey, grey]]])
}
