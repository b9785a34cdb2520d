//! A line for each request. It holds nothing that a client wrote: no text, no key, and of a path only its route.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use axum::http::{Method, StatusCode};

use crate::LogWriter;

/// The lines that may wait for a slow reader. Further ones are dropped, as a log must never hold up an answer.
const BACKLOG: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);
const METHODS: [Method; 7] =
    [Method::GET, Method::POST, Method::HEAD, Method::OPTIONS, Method::PUT, Method::PATCH, Method::DELETE];

enum Item {
    Line(String),
    /// Is dropped when all before it has been written.
    Flush(#[expect(dead_code, reason = "dropping it is the message")] mpsc::Sender<()>),
}

#[derive(Clone)]
pub struct Log {
    items: Option<mpsc::SyncSender<Item>>,
    dropped: Arc<AtomicUsize>,
}

impl Log {
    pub fn start(write: Option<LogWriter>) -> io::Result<Self> {
        let Some(write) = write else { return Ok(Self { items: None, dropped: Arc::default() }) };
        let ((items, queue), dropped) = (mpsc::sync_channel(BACKLOG), Arc::<AtomicUsize>::default());
        let log = Self { items: Some(items), dropped: dropped.clone() };
        let run = move || {
            for item in queue {
                if let Item::Line(line) = item {
                    write(&line);
                }
                if let count @ 1.. = dropped.swap(0, Relaxed) {
                    write(&format!("{count} lines of the log were dropped, as it was not being read"));
                }
            }
        };
        std::thread::Builder::new().name("relume-log".into()).spawn(run).map(|_| log)
    }

    /// Starts the line of a request, which is written when the last clone is dropped.
    pub fn entry(&self, peer: Option<IpAddr>, method: &Method, route: &str) -> Arc<Entry> {
        let method = if METHODS.contains(method) { method.as_str() } else { "OTHER" };
        let request = format!("{} {method} {route}", peer.map_or("-".into(), |peer| peer.to_string()));
        Arc::new(Entry { log: self.clone(), request, since: Instant::now(), outcome: Mutex::default() })
    }

    /// Waits a little for the lines so far.
    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        self.send(Item::Flush(done));
        let _ = wait.recv_timeout(FLUSH_TIMEOUT);
    }

    fn send(&self, item: Item) {
        if self.items.as_ref().is_some_and(|items| items.try_send(item).is_err()) {
            self.dropped.fetch_add(1, Relaxed);
        }
    }
}

pub struct Entry {
    log: Log,
    request: String,
    since: Instant,
    outcome: Mutex<Outcome>,
}

#[derive(Default)]
pub struct Outcome {
    /// `None` if the client left before it had one.
    pub status: Option<StatusCode>,
    pub tokens: Option<Tokens>,
    /// How a generation ended, as `relume_answers_total` has it.
    pub end: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub struct Tokens {
    pub prompt: usize,
    /// Those of the prompts that came from the prefix cache.
    pub cached: usize,
    pub generated: usize,
}

impl Entry {
    pub fn outcome(&self) -> MutexGuard<'_, Outcome> {
        self.outcome.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Outcome { status, tokens, end } = *self.outcome();
        // 499 is nginx's code for a client that has gone.
        let (status, seconds) = (status.map_or(499, |status| status.as_u16()), self.since.elapsed().as_secs_f64());
        let mut line = format!("{:.3} {} {status} {seconds:.3}s", jiff::Timestamp::now(), self.request);
        line.extend(tokens.map(|Tokens { prompt, cached, generated }| {
            format!(" prompt={prompt} cached={cached} generated={generated}")
        }));
        line.extend(end.map(|end| format!(" end={end}")));
        self.log.send(Item::Line(line));
    }
}
