//! What `/metrics` tells Prometheus.

use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};

const SECONDS: [f64; 14] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];

pub struct Metrics {
    registry: Registry,
    pub requests: IntCounterVec,
    pub answers: IntCounterVec,
    pub running: IntGauge,
    pub waiting: IntGauge,
    pub cache: IntGauge,
    pub cache_bytes: IntGauge,
    pub cache_limit: IntGauge,
    pub preemptions: IntCounter,
    pub prompt_tokens: IntCounter,
    pub reused_tokens: IntCounter,
    pub generated_tokens: IntCounter,
    pub guessed_tokens: IntCounter,
    pub confirmed_tokens: IntCounter,
    pub first_token: Histogram,
    pub answer: Histogram,
    pub action: Histogram,
}

fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric)).expect("the names are ours")
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        let named = |name: &str, help: &str| Opts::new(name, help).namespace("relume");
        let counter = |name, help| register(&registry, IntCounter::with_opts(named(name, help)));
        let labelled = |name, help, labels| register(&registry, IntCounterVec::new(named(name, help), labels));
        let gauge = |name, help| register(&registry, IntGauge::with_opts(named(name, help)));
        let timer = |name, help| {
            register(&registry, Histogram::with_opts(HistogramOpts::from(named(name, help)).buckets(SECONDS.into())))
        };
        Self {
            requests: labelled("requests_total", "HTTP requests that got a status.", &["route", "status"]),
            answers: labelled("answers_total", "Answers, by how they ended.", &["end"]),
            running: gauge("answers_running", "Answers in the batch."),
            waiting: gauge("answers_waiting", "Answers that wait for a place in it."),
            cache: gauge("cached_tokens", "Tokens kept for prompts that start alike."),
            cache_bytes: gauge("cache_bytes", "The memory that keys and values take."),
            cache_limit: gauge("cache_limit_bytes", "The most that they may take."),
            preemptions: counter("preemptions_total", "Answers that lost their keys and values for lack of memory."),
            prompt_tokens: counter("prompt_tokens_total", "Tokens of the prompts that were started."),
            reused_tokens: counter("reused_tokens_total", "Those that came from the cache."),
            generated_tokens: counter("generated_tokens_total", "Tokens of answers."),
            guessed_tokens: counter("guessed_tokens_total", "Tokens that speculation guessed."),
            confirmed_tokens: counter("confirmed_tokens_total", "Those that were right."),
            first_token: timer("first_token_seconds", "From a request to an answer's first token."),
            answer: timer("answer_seconds", "From a request to an answer's last token."),
            action: timer("action_seconds", "From an observation to its actions."),
            registry,
        }
    }

    pub fn text(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("a string takes any text")
    }
}
