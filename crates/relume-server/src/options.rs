use std::sync::Arc;
use std::time::Duration;

use relume::{EpisodeOptions, SchedulerOptions};

/// Is given each line of the log.
pub type LogWriter = Arc<dyn Fn(&str) + Send + Sync>;

/// Who may ask, and for how much.
#[derive(Clone)]
#[non_exhaustive]
pub struct ServerOptions {
    /// What the model is called in replies.
    pub name: String,
    /// What a request must carry, except one for the page or the health.
    pub api_key: Option<String>,
    /// The other sites whose pages may call the server, or `*`.
    pub origins: Vec<String>,
    /// The further names under which it may be reached, or `*`.
    pub hosts: Vec<String>,
    /// How many requests may wait, beyond a batch of them.
    pub queue: usize,
    /// The most bytes in a body or a message. By default 4 MiB, or 32 MiB for a policy.
    pub max_body: Option<usize>,
    /// The longest that a request may take, its wait included.
    pub timeout: Duration,
    /// How a language model's answers share it. Without `cache_bytes`, that is half of the memory that is free.
    pub scheduling: SchedulerOptions,
    /// Whether a prompt may reuse the work for another client's, which tells it what that one asked.
    pub share_cache: bool,
    /// Gets a line for each request, with none of its text. It is called on a thread of its own.
    pub log: Option<LogWriter>,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            name: "model".into(),
            api_key: None,
            origins: Vec::new(),
            hosts: Vec::new(),
            queue: 64,
            max_body: None,
            timeout: Duration::from_secs(600),
            scheduling: SchedulerOptions::default(),
            share_cache: false,
            log: None,
        }
    }
}

/// What a robot need not say.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PolicyOptions {
    /// How episodes are run, but for their seed.
    pub episode: EpisodeOptions,
    /// The seed of every episode. By default each draws its own.
    pub seed: Option<u64>,
    /// The instruction for a request that has no task.
    pub instruction: Option<String>,
    /// Cameras, and the keys under which this robot sends their pictures. An empty key says that it lacks the camera.
    pub cameras: Vec<(String, String)>,
    /// Which requests that name no episode are consecutive frames of one. By default each stands alone.
    pub history: Option<History>,
}

/// What tells one robot from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum History {
    /// Each robot has a connection, and keeps it open.
    Connection,
    /// Each robot has an IP address, and may connect anew for every request.
    Address,
}
