//! The model's thread: it feeds the library's scheduler, and drops what is no longer wanted between steps.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::{Arc, Weak, mpsc};

use axum::http::StatusCode;
use relume::{FinishReason, GenerateOptions, Logprob, Model, Progress, Scheduler, Ticket, Workload};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::request::Generation;
use super::scope::Scope;
use crate::failure::{Failure, Result};
use crate::metrics::Metrics;
use crate::shared::{Permit, Shared};

/// Some of one choice, or all of it if the reply is not streamed.
#[derive(Default)]
pub struct ChoiceDelta {
    pub index: usize,
    pub text: String,
    pub reasoning: Option<String>,
    pub logprobs: Vec<Logprob>,
    pub prompt_logprobs: Vec<Logprob>,
    pub end: Option<End>,
}

#[derive(Clone, Copy)]
pub struct End {
    pub reason: FinishReason,
    pub tokens: usize,
    pub cached_tokens: usize,
}

/// Dropping it cancels the request.
pub struct ChoiceDeltas(UnboundedReceiver<Result<ChoiceDelta>>);

impl ChoiceDeltas {
    pub async fn next(&mut self) -> Result<ChoiceDelta> {
        self.0.recv().await.unwrap_or_else(|| Err(Failure::internal()))
    }
}

struct Job {
    client: Client,
    prompts: Vec<Vec<u32>>,
    n: usize,
    options: GenerateOptions,
    accepted: oneshot::Sender<Result<()>>,
}

struct Client {
    permit: Arc<Permit>,
    scope: Arc<Scope>,
    is_streamed: bool,
    parts: UnboundedSender<Result<ChoiceDelta>>,
}

/// The choices of a request that have no slot in the batch yet.
struct Waiting {
    client: Rc<Client>,
    prompts: Vec<Vec<u32>>,
    n: usize,
    options: GenerateOptions,
    indices: Range<usize>,
}

/// An answer in the scheduler.
struct Choice {
    client: Rc<Client>,
    index: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    has_begun: bool,
}

/// A handle on the model's thread, which ends when this is dropped.
pub struct Engine(mpsc::Sender<Job>);

impl Engine {
    pub fn start(model: Model, shared: Arc<Shared>) -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel();
        // A bug then costs the answers under way, and not the server.
        let run = move || while catch_unwind(AssertUnwindSafe(|| run(&model, &shared, &jobs))).is_err() {};
        std::thread::Builder::new().name("relume-engine".into()).spawn(run)?;
        Ok(Self(sender))
    }

    /// Returns once the scheduler has found nothing wrong with the request.
    pub async fn submit(
        &self,
        permit: Arc<Permit>,
        scope: Arc<Scope>,
        prompts: Vec<Vec<u32>>,
        asked: &Generation,
    ) -> Result<ChoiceDeltas> {
        let ((parts, receiver), (accepted, admission)) = (unbounded_channel(), oneshot::channel());
        let client = Client { permit, scope, is_streamed: asked.stream, parts };
        let job = Job { client, prompts, n: asked.n, options: asked.options.clone(), accepted };
        self.0.send(job).map_err(|_| Failure::internal())?;
        admission.await.map_err(|_| Failure::internal())?.map(|()| ChoiceDeltas(receiver))
    }
}

fn run(model: &Model, shared: &Shared, jobs: &mpsc::Receiver<Job>) {
    let Ok(scheduler) = model.scheduler(&shared.options.scheduling) else { return };
    let mut batch = Batch {
        scheduler,
        waiting: Vec::new(),
        choices: BTreeMap::new(),
        scopes: BTreeMap::new(),
        shared,
        published: Workload::default(),
    };
    while let Ok(job) = jobs.recv() {
        batch.admit(job);
        while !batch.choices.is_empty() || !batch.waiting.is_empty() {
            jobs.try_iter().for_each(|job| batch.admit(job));
            batch.drop_cancelled();
            batch.fill();
            batch.step();
        }
    }
}

struct Batch<'a> {
    scheduler: Scheduler<'a>,
    /// The oldest first.
    waiting: Vec<Waiting>,
    choices: BTreeMap<Ticket, Choice>,
    /// The transient scopes that the cache may hold something for, by name.
    scopes: BTreeMap<String, Weak<Scope>>,
    shared: &'a Shared,
    /// What the metrics were last told.
    published: Workload,
}

impl Batch<'_> {
    fn admit(&mut self, Job { client, prompts, n, options, accepted }: Job) {
        for (name, _) in self.scopes.extract_if(.., |_, scope| scope.strong_count() == 0) {
            self.scheduler.clear_scope(&name);
        }
        if client.scope.is_transient {
            self.scopes.insert(client.scope.name.clone(), Arc::downgrade(&client.scope));
        }
        let check = |(index, prompt): (usize, &Vec<u32>)| {
            let ticket = self.scheduler.submit_in(None, prompt, &options);
            self.scheduler.cancel(ticket.map_err(|error| Failure::from(error).of_entry(index, prompts.len()))?);
            Ok(())
        };
        let outcome = prompts.iter().enumerate().try_for_each(check);
        let (client, indices) = (Rc::new(client), 0..prompts.len() * n);
        self.waiting.extend(outcome.is_ok().then_some(Waiting { client, prompts, n, options, indices }));
        let _ = accepted.send(outcome);
    }

    /// Gives each free slot of the batch to the request with the fewest running, so that a large `n` starves no other.
    fn fill(&mut self) {
        while self.choices.len() < self.shared.options.scheduling.batch.get() {
            let fewest = self
                .waiting
                .iter_mut()
                .min_by_key(|request| (Rc::strong_count(&request.client), request.indices.start));
            let Some(Waiting { client, prompts, n, options, indices }) = fewest else { return };
            let index = indices.next().expect("a request leaves with its last choice");
            let (prompt, client) = (&prompts[index / *n], client.clone());
            let ticket = self.scheduler.submit_in(Some(&client.scope.name), prompt, options);
            let ticket = ticket.expect("it was checked on admission");
            options.seed = options.seed.map(|seed| seed.wrapping_add(1));
            let choice = Choice { client, index, prompt_tokens: prompt.len(), cached_tokens: 0, has_begun: false };
            self.choices.insert(ticket, choice);
            self.waiting.retain(|request| !request.indices.is_empty());
        }
    }

    fn drop_cancelled(&mut self) {
        self.waiting.retain(|request| request.client.is_alive(self.shared, request.indices.len()));
        for (ticket, _) in self.choices.extract_if(.., |_, choice| !choice.client.is_alive(self.shared, 1)) {
            self.scheduler.cancel(ticket);
        }
    }

    fn step(&mut self) {
        let (choices, metrics, mut ended) = (&mut self.choices, &self.shared.metrics, Vec::new());
        let outcome = self.scheduler.step(|ticket, progress| match progress {
            Progress::Ended(completion) => ended.extend(choices.remove(&ticket).zip(Some(completion))),
            progress => choices.get_mut(&ticket).into_iter().for_each(|choice| choice.advance(&progress, metrics)),
        });
        outcome.expect("the server's model is never interrupted");

        // Before the last deltas go, so that a client which has its answer finds it counted.
        let now = self.scheduler.workload();
        let before = std::mem::replace(&mut self.published, now);
        metrics.running.set(now.running as i64);
        metrics.waiting.set(self.waiting.iter().fold(now.waiting, |sum, request| sum + request.indices.len()) as i64);
        metrics.cache.set(now.cached_tokens as i64);
        metrics.guessed_tokens.inc_by(now.guessed_tokens - before.guessed_tokens);
        metrics.confirmed_tokens.inc_by(now.confirmed_tokens - before.confirmed_tokens);
        ended.into_iter().for_each(|(choice, completion)| choice.end(completion, metrics));
    }
}

impl Client {
    /// Whether its request may go on. If not, the client is told why, and so many `answers` are counted as ended.
    fn is_alive(&self, shared: &Shared, answers: usize) -> bool {
        let end = match shared.check_time(self.permit.since) {
            _ if self.parts.is_closed() => "abandoned",
            Ok(()) => return true,
            Err(failure) => {
                let end = if failure.status == StatusCode::GATEWAY_TIMEOUT { "timeout" } else { "error" };
                let _ = self.parts.send(Err(failure));
                end
            }
        };
        shared.metrics.answers.with_label_values(&[end]).inc_by(answers as u64);
        false
    }
}

impl Choice {
    fn advance(&mut self, progress: &Progress<'_>, metrics: &Metrics) {
        match *progress {
            Progress::Started { cached_tokens } => {
                self.cached_tokens = cached_tokens;
                metrics.prompt_tokens.inc_by(self.prompt_tokens as u64);
                metrics.reused_tokens.inc_by(cached_tokens as u64);
            }
            Progress::Grew(delta) => {
                metrics.generated_tokens.inc_by(delta.tokens.len() as u64);
                if !std::mem::replace(&mut self.has_begun, true) {
                    metrics.first_token.observe(self.client.permit.since.elapsed().as_secs_f64());
                }
                if self.client.is_streamed {
                    let (logprobs, prompt_logprobs) = (delta.logprobs.to_vec(), delta.prompt_logprobs.to_vec());
                    let part = ChoiceDelta {
                        index: self.index,
                        text: delta.text.into(),
                        reasoning: (!delta.reasoning.is_empty()).then(|| delta.reasoning.into()),
                        logprobs,
                        prompt_logprobs,
                        end: None,
                    };
                    let _ = self.client.parts.send(Ok(part));
                }
            }
            _ => {}
        }
    }

    fn end(self, completion: relume::Result<relume::Completion>, metrics: &Metrics) {
        let Self { client, index, cached_tokens, .. } = self;
        let end = completion.as_ref().map_or("error", |completion| finish_reason(completion.finish_reason));
        metrics.answers.with_label_values(&[end]).inc();
        metrics.answer.observe(client.permit.since.elapsed().as_secs_f64());
        let part = completion.map(
            |relume::Completion { tokens, text, reasoning, finish_reason, logprobs, prompt_logprobs, .. }| {
                let end = Some(End { reason: finish_reason, tokens: tokens.len(), cached_tokens });
                let whole =
                    ChoiceDelta { index, text: text.unwrap_or_default(), reasoning, logprobs, prompt_logprobs, end };
                if client.is_streamed { ChoiceDelta { index, end, ..ChoiceDelta::default() } } else { whole }
            },
        );
        // The permit is free before the client can ask again.
        let parts = client.parts.clone();
        drop(client);
        let _ = parts.send(part.map_err(Failure::from));
    }
}

pub fn finish_reason(reason: FinishReason) -> &'static str {
    if reason == FinishReason::Stop { "stop" } else { "length" }
}
