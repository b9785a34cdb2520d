use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use relume_diagnostic::Result;
use relume_hub::{Hub, Settings, Want};
use ring::digest;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const REPO: &str = "owner/name";
pub const COMMIT: &str = "1111111111111111111111111111111111111111";
pub const MODEL: Want = Want::Model { format: None, step: None, optimizer_state: false, side_files: Vec::new() };
pub const SMALL: [&str; 4] = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];

/// What to do in place of sending a file.
#[derive(Clone, Copy)]
pub enum Fault {
    Status(u16),
    /// Too many requests, for a second.
    Wait,
    /// The same in the hub's own words, for so many seconds.
    RateLimit(u32),
    CutAfter(usize),
    Stall,
    Garble,
    Overlong,
    IgnoreRange,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub cannot_list: bool,
    /// The listing has names only, as some mirrors' has.
    pub bare_listing: bool,
    /// The listing gives Git's hashes, as the hub's does for small files.
    pub lists_git_hashes: bool,
    /// A status and `X-Error-Code` for every request.
    pub refusal: Option<(u16, &'static str)>,
    /// Files are redirected to this server.
    pub storage: Option<String>,
    pub etag: Option<&'static str>,
    pub faults: BTreeMap<&'static str, VecDeque<Fault>>,
    /// The head of each request, in lower case.
    pub requests: Vec<String>,
}

pub struct Mock {
    pub settings: Settings,
    state: Arc<Mutex<State>>,
    _cache: TempDir,
}

pub fn content(name: &str) -> Vec<u8> {
    if name.ends_with("index.json") {
        return json!({"weight_map": {"a": "part-1", "b": "part-2", "c": "part-1"}}).to_string().into();
    }
    name.bytes().chain([b'\n']).cycle().take(1000).collect()
}

fn sha256(bytes: &[u8]) -> String {
    hash(&digest::SHA256, bytes)
}

fn git_hash(bytes: &[u8]) -> String {
    hash(&digest::SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
}

fn hash(algorithm: &'static digest::Algorithm, bytes: &[u8]) -> String {
    digest::digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Mock {
    pub fn new(names: &[&str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let cache = TempDir::new().unwrap();
        let settings = Settings {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            cache: cache.path().to_owned(),
            token: None,
            offline: false,
            metadata_timeout: Duration::MAX,
            download_timeout: Duration::MAX,
            retry_pause: Duration::ZERO,
            use_proxy: false,
            show_progress: true,
        };
        let files = names.iter().map(|&name| (name.to_owned(), content(name))).collect();
        let state = Arc::new(Mutex::new(State { commit: COMMIT.into(), files, ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                std::thread::spawn(move || serve(stream, &state));
            }
        });
        Self { settings, state, _cache: cache }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn fail(&self, file: &'static str, faults: &[Fault]) {
        self.state().faults.insert(file, faults.iter().copied().collect());
    }

    pub fn fetch_as(&self, name: &str, revision: Option<&str>, want: &Want) -> Result<PathBuf> {
        Hub::new(self.settings.clone()).fetch(name, revision, want, &mut |_| {})
    }

    pub fn fetch(&self) -> Result<PathBuf> {
        self.fetch_as(REPO, None, &MODEL)
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state().requests)
    }

    pub fn repo_folder(&self) -> PathBuf {
        self.settings.cache.join("models--owner--name")
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map_while(std::result::Result::ok);
    let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let reply = state.lock().unwrap().reply(&head);
    match reply {
        Some(reply) => drop(stream.write_all(&reply)),
        None => std::thread::sleep(Duration::from_secs(60)),
    }
}

fn reply(status: u16, headers: &str, len: usize, body: &[u8]) -> Option<Vec<u8>> {
    let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {len}\r\n{headers}\r\n");
    Some([head.as_bytes(), body].concat())
}

impl State {
    fn reply(&mut self, head: &str) -> Option<Vec<u8>> {
        self.requests.push(head.to_lowercase());
        if let Some((status, code)) = self.refusal {
            return reply(status, &format!("x-error-code: {code}\r\n"), 0, b"");
        }
        let path = head.split(' ').nth(1)?;
        if path.starts_with("/api/models/owner/name/") && !self.cannot_list {
            let listing = self.listing().to_string();
            return reply(200, "", listing.len(), listing.as_bytes());
        }
        let name = path.strip_prefix("/owner/name/resolve/").and_then(|rest| rest.split_once('/'));
        let name = name.map_or(String::new(), |(_, name)| name.replace("%20", " "));
        let Some(bytes) = self.files.get(&name) else { return reply(404, "", 0, b"") };
        let (commit, size) = (&self.commit, bytes.len());
        let etag = self.etag.map_or_else(|| sha256(bytes), str::to_owned);
        if let Some(storage) = &self.storage {
            let linked = format!("x-repo-commit: {commit}\r\nx-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\n");
            return reply(302, &format!("{linked}location: {storage}{path}\r\n"), 0, b"");
        }
        if head.starts_with("HEAD") {
            return reply(200, &format!("x-repo-commit: {commit}\r\netag: \"{etag}\"\r\n"), size, b"");
        }
        let from = head.split_once("bytes=").and_then(|(_, range)| range.split('-').next()?.parse().ok()).unwrap_or(0);
        let (status, rest) = (if from > 0 { 206 } else { 200 }, &bytes[from..]);
        let range = format!("content-range: bytes {from}-{}/{size}\r\n", size - 1);
        match self.faults.get_mut(&*name).and_then(VecDeque::pop_front) {
            None => reply(status, &range, rest.len(), rest),
            Some(Fault::Status(status)) => reply(status, "retry-after: 0\r\n", 0, b""),
            Some(Fault::Wait) => reply(429, "retry-after: 1\r\n", 0, b""),
            Some(Fault::RateLimit(seconds)) => {
                reply(429, &format!("ratelimit: \"api\";r=7;t=900, \"resolvers\";r=0;t={seconds}\r\n"), 0, b"")
            }
            Some(Fault::CutAfter(count)) => reply(status, &range, rest.len(), &rest[..count]),
            Some(Fault::Stall) => None,
            Some(Fault::Garble) => reply(status, &range, rest.len(), &vec![0; rest.len()]),
            Some(Fault::Overlong) => reply(status, &range, rest.len() * 2, &rest.repeat(2)),
            Some(Fault::IgnoreRange) => reply(200, "", size, bytes),
        }
    }

    fn listing(&self) -> Value {
        let entry = |(name, bytes): (&String, &Vec<u8>)| match self.bare_listing {
            true => json!({"rfilename": name}),
            false if self.lists_git_hashes => {
                json!({"rfilename": name, "blobId": git_hash(bytes), "size": bytes.len()})
            }
            false => json!({"rfilename": name, "lfs": {"sha256": sha256(bytes), "size": bytes.len()}}),
        };
        json!({"sha": self.commit, "siblings": self.files.iter().map(entry).collect::<Value>()})
    }
}

/// The files under `folder`, each checked to hold its own content.
pub fn files_in(folder: &Path) -> Vec<String> {
    fn walk(folder: &Path, prefix: &str) -> Vec<String> {
        let visit = |entry: std::fs::DirEntry| {
            let name = format!("{prefix}{}", entry.file_name().to_str().unwrap());
            if entry.path().is_dir() {
                return walk(&entry.path(), &format!("{name}/"));
            }
            assert_eq!(std::fs::read(entry.path()).unwrap(), content(&name), "{name}");
            vec![name]
        };
        folder.read_dir().unwrap().flatten().flat_map(visit).collect()
    }
    let mut names = walk(folder, "");
    names.sort();
    names
}

#[track_caller]
pub fn assert_says(result: Result<PathBuf>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
