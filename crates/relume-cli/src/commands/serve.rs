use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use relume::{Checkpoint, ErrorKind, Model, SchedulerOptions, TokenizerUse};
use relume_server::{History, PolicyOptions, Served, Server, ServerOptions};

use crate::arguments::{Runtime, Speculation, UsageError, key_value, size};
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: Runtime,
    #[command(flatten)]
    speculation: Speculation,
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 picks a free one
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
    /// What the model is called in replies [default: its hub name, or its file's]
    #[arg(long)]
    name: Option<String>,
    /// The key that requests must carry [default: RELUME_API_KEY, or none]
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new(), help_heading = "Access")]
    api_key: Option<String>,
    /// Let another site's pages call the server, such as http://localhost:3000, or * for all; may be repeated
    #[arg(long, value_name = "ORIGIN", help_heading = "Access")]
    allow_origin: Vec<String>,
    /// Answer to this name too, such as a proxy's, or * for all; may be repeated
    #[arg(long, value_name = "NAME", help_heading = "Access")]
    allow_host: Vec<String>,
    /// Let a prompt reuse the work for another client's, which tells each what the others asked
    #[arg(long, help_heading = "Access")]
    share_cache: bool,
    /// The most answers under way at once
    #[arg(long, value_name = "B", default_value_t = SchedulerOptions::default().batch, help_heading = "Limits")]
    batch: NonZeroUsize,
    /// How many more requests may wait; others get 429
    #[arg(long, value_name = "N", default_value_t = ServerOptions::default().queue, help_heading = "Limits")]
    queue: usize,
    /// The most bytes in a request; larger ones get 413 [default: 4 MiB; for a policy, 32 MiB]
    #[arg(long, value_name = "BYTES", help_heading = "Limits")]
    max_body: Option<NonZeroUsize>,
    /// The longest that a request may take, its wait included
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds, help_heading = "Limits")]
    timeout: Duration,
    /// How many tokens are kept for prompts that start alike; 0 keeps none
    #[arg(long, value_name = "N", default_value_t = SchedulerOptions::default().cached_tokens, help_heading = "Limits")]
    cache_tokens: usize,
    /// The most memory for attention's keys and values, such as 4GB [default: half of what is free once the model is loaded]
    #[arg(long, value_name = "SIZE", value_parser = cache_size, help_heading = "Limits")]
    cache_memory: Option<u64>,
    /// Write no line for each request
    #[arg(long)]
    quiet: bool,
    #[command(flatten)]
    robot: Robot,
}

#[derive(Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Robot policies")]
struct Robot {
    /// Whose statistics give the units, where a request does not say
    #[arg(long, value_name = "NAME")]
    dataset: Option<String>,
    /// What to do, where a request does not say
    #[arg(long, value_name = "TEXT")]
    instruction: Option<String>,
    /// The key under which the robot sends a camera's pictures, if it is not a usual one, or none if it lacks the camera; may be repeated
    #[arg(long, value_name = "CAMERA=KEY", value_parser = key_value)]
    camera: Vec<(String, String)>,
    /// Take the requests of each connection, or of each address, as consecutive frames [default: each stands alone]
    #[arg(long, value_name = "PER", num_args = 0..=1, default_missing_value = "connection", value_parser = history())]
    history: Option<History>,
    /// Start every episode's noise from this seed [default: each draws its own]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Leave out the crop, as in `act`
    #[arg(long)]
    no_crop: bool,
    /// Average what every chunk foresaw for a step, as in `act`
    #[arg(long, value_name = "DECAY", num_args = 0..=1, default_missing_value = "0", allow_negative_numbers = true)]
    ensemble: Option<f32>,
}

fn history() -> impl TypedValueParser<Value = History> {
    let per = |word: String| if word == "address" { History::Address } else { History::Connection };
    PossibleValuesParser::new(["connection", "address"]).map(per)
}

fn cache_size(text: &str) -> Result<u64, &'static str> {
    Some(size(text)?).filter(|&bytes| bytes >= 1000).ok_or("so few bytes hold no token; give a unit, as in 4GB")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero()).ok_or("it must be a number above 0")
}

impl Args {
    pub fn run(mut self) -> Result<()> {
        self.runtime.is_lasting = true;
        // A port that is taken is found before the weights are read.
        let (host, port) = (self.host.trim_matches(['[', ']']), self.port);
        let listener = TcpListener::bind((host, port))
            .with_context(|| format!("cannot listen on {host}, port {port} (choose another --host or --port)"))?;
        let (served, options) = (self.load()?, self.options());
        let (name, has_key) = (options.name.clone(), options.api_key.is_some());
        let server = Server::start(listener, served, options)?;
        let address = server.address();
        if !address.ip().is_loopback() && !has_key {
            terminal::warn("anyone who can reach this address can use the model; --api-key restricts that");
        }
        Ok(server.stop_on_signal(|| terminal::say(&format!("serving {name} at http://{address}")))?)
    }

    fn options(&self) -> ServerOptions {
        let path = &self.runtime.source.model;
        let local = path.canonicalize().ok().and_then(|whole| Some(path.file_name().or(whole.file_name())?.to_owned()));
        let from_environment = || std::env::var("RELUME_API_KEY").ok().filter(|key| !key.is_empty());
        let mut options = ServerOptions::default();
        let own_name = || local.as_deref().unwrap_or(path.as_os_str()).display().to_string();
        options.name = self.name.clone().unwrap_or_else(own_name);
        options.api_key = self.api_key.clone().or_else(from_environment);
        options.origins.clone_from(&self.allow_origin);
        options.hosts = self.allow_host.iter().chain([&self.host]).cloned().collect();
        options.share_cache = self.share_cache;
        options.max_body = self.max_body.map(NonZeroUsize::get);
        (options.queue, options.timeout) = (self.queue, self.timeout);
        (options.scheduling.batch, options.scheduling.cached_tokens) = (self.batch, self.cache_tokens);
        options.scheduling.cache_bytes = self.cache_memory.map(|bytes| bytes.try_into().unwrap_or(usize::MAX));
        if !self.quiet {
            options.log = Some(Arc::new(terminal::say));
        }
        options
    }

    fn load(&self) -> Result<Served> {
        let checkpoint = self.runtime.source.open()?;
        let Some(interface) = checkpoint.policy_interface() else {
            if self.robot != Robot::default() {
                bail!(UsageError(
                    "--dataset, --instruction, --camera, --history, --seed, --no-crop and --ensemble are for robot policies"
                        .into()
                ));
            }
            return Ok(Served::Language(self.speculation.apply(self.language_model(&checkpoint)?, &self.runtime)?));
        };
        if self.speculation.is_wanted() || self.cache_memory.is_some() {
            bail!(UsageError("--lookup, --draft and --cache-memory are for language models".into()));
        }
        let Robot { dataset, instruction, camera, history, seed, no_crop, ensemble } = &self.robot;
        let mut options = PolicyOptions::default();
        (options.seed, options.instruction, options.cameras) = (*seed, instruction.clone(), camera.clone());
        options.history = *history;
        (options.episode.dataset, options.episode.crop, options.episode.ensemble) =
            (dataset.clone(), !no_crop, *ensemble);
        checkpoint.check_robot()?;
        let takes_goal = interface.cameras.iter().any(|camera| camera.takes_goal);
        let tokenizer = if takes_goal { TokenizerUse::IfPresent } else { TokenizerUse::Required };
        Ok(Served::Policy(checkpoint.load_policy(&self.runtime.options(tokenizer)?)?, options))
    }

    /// Without a tokenizer, it can still be asked in ids.
    fn language_model(&self, checkpoint: &Checkpoint) -> Result<Model> {
        match checkpoint.load(&self.runtime.options(TokenizerUse::Required)?) {
            Err(error) if error.kind() == ErrorKind::File => {
                let model = checkpoint.load(&self.runtime.options(TokenizerUse::IfPresent)?)?;
                terminal::warn(relume::message!("prompts must be token ids, and answers have no text: {}", error));
                Ok(model)
            }
            loaded => Ok(loaded?),
        }
    }
}
