//! Where the hub and its cache are, by the variables that Hugging Face's own clients read.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, io};

use encoding_rs_io::DecodeReaderBytesBuilder;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// How a [`Hub`](crate::Hub) works. Its `Debug` form leaves out the token and the endpoint, which may hold a password.
#[derive(Clone)]
pub struct Settings {
    /// The hub's address, such as `https://huggingface.co`.
    pub endpoint: String,
    /// The folder that holds `models--owner--name`.
    pub cache: PathBuf,
    /// Sent to `endpoint` and nowhere else.
    pub token: Option<String>,
    /// Use only the cache.
    pub offline: bool,
    /// How long to wait for an answer about a repository or a file.
    pub metadata_timeout: Duration,
    /// How long a download may stall.
    pub download_timeout: Duration,
    /// The pause before the first retry. Each later one is twice the last.
    pub retry_pause: Duration,
    /// Follow `HTTPS_PROXY` and its kin.
    pub use_proxy: bool,
    /// Whether the user wants progress bars.
    pub show_progress: bool,
}

impl Settings {
    /// The settings that these environment variables describe. An empty variable counts as unset.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| variable(name).and_then(|value| trimmed(&value.to_string_lossy()));
        let flag =
            |name: &str| text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let timeout = |name: &str| {
            let seconds = text(name).and_then(|value| value.parse::<f64>().ok()).filter(|&seconds| seconds > 0.0);
            seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        };
        let user_home = variable(if cfg!(windows) { "USERPROFILE" } else { "HOME" }).map(PathBuf::from);
        let user_home = user_home.or_else(std::env::home_dir).unwrap_or_default();
        let path = |name: &str| {
            variable(name)
                .map(PathBuf::from)
                .map(|path| path.strip_prefix("~").map_or(path.clone(), |rest| user_home.join(rest)))
        };
        let home = path("HF_HOME")
            .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(|| user_home.join(".cache")).join("huggingface"));
        let token = text("HF_TOKEN")
            .or_else(|| text("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| stored_token(&path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))));
        Self {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            token: token.filter(|_| !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
            retry_pause: Duration::from_millis(500),
            use_proxy: true,
            show_progress: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
        }
    }
}

fn stored_token(path: &Path) -> Option<String> {
    trimmed(&io::read_to_string(DecodeReaderBytesBuilder::new().strip_bom(true).build(File::open(path).ok()?)).ok()?)
}

fn trimmed(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings").field("cache", &self.cache).field("offline", &self.offline).finish_non_exhaustive()
    }
}
