//! The model's thread: it feeds the library's scheduler, and drops what is no longer wanted between steps.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::{Arc, Weak, mpsc};

use relume::{Completion, GenerateOptions, Model, Progress, Scheduler, Ticket, Workload};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::delta::{ChoiceDelta, End, finish_reason};
use super::request::Generation;
use super::scope::Scope;
use crate::failure::{Failure, Result};
use crate::metrics::Metrics;
use crate::shared::{Permit, Shared};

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
    /// The requests to the scheduler for each prompt.
    n: NonZeroUsize,
    options: GenerateOptions,
    accepted: oneshot::Sender<Result<()>>,
}

struct Client {
    permit: Arc<Permit>,
    scope: Arc<Scope>,
    is_streamed: bool,
    /// The choices that one answer of the scheduler's holds.
    n_best: usize,
    deltas: UnboundedSender<Result<ChoiceDelta>>,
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
        let ((deltas, receiver), (accepted, admission)) = (unbounded_channel(), oneshot::channel());
        let n_best = asked.options.n_best;
        // A search has nothing to tell until it ends.
        let client = Client { permit, scope, is_streamed: asked.stream && n_best == 1, n_best, deltas };
        let n = NonZeroUsize::new(asked.n / n_best).unwrap_or(NonZeroUsize::MIN);
        let job = Job { client, prompts, n, options: asked.options.clone(), accepted };
        self.0.send(job).map_err(|_| Failure::internal())?;
        admission.await.map_err(|_| Failure::internal())?.map(|()| ChoiceDeltas(receiver))
    }
}

fn run(model: &Model, shared: &Shared, jobs: &mpsc::Receiver<Job>) {
    let Ok(scheduler) = model.scheduler(&shared.options.scheduling) else { return };
    let mut batch =
        Batch { scheduler, choices: BTreeMap::new(), scopes: BTreeMap::new(), shared, published: Workload::default() };
    shared.metrics.cache_limit.set(shared.options.scheduling.cache_bytes.map_or(0, gauge));
    while let Ok(job) = jobs.recv() {
        batch.admit(job);
        while !batch.choices.is_empty() {
            jobs.try_iter().for_each(|job| batch.admit(job));
            batch.drop_cancelled();
            batch.step();
        }
    }
}

fn gauge(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

struct Batch<'a> {
    scheduler: Scheduler<'a>,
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
        let (client, listed) = (Rc::new(client), Vec::from_iter(prompts.iter().map(Vec::as_slice)));
        let tickets = self.scheduler.submit_group(Some(&client.scope.name), &listed, n, &options);
        for (number, &ticket) in tickets.iter().flatten().enumerate() {
            let (index, prompt_tokens) = (number * client.n_best, prompts[number / n].len());
            self.choices.insert(
                ticket,
                Choice { client: client.clone(), index, prompt_tokens, cached_tokens: 0, has_begun: false },
            );
        }
        let _ = accepted.send(tickets.map(drop).map_err(Failure::from));
    }

    fn drop_cancelled(&mut self) {
        for (ticket, _) in self.choices.extract_if(.., |_, choice| !choice.client.is_alive(self.shared)) {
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
        metrics.running.set(gauge(now.running));
        metrics.waiting.set(gauge(now.waiting));
        metrics.cache.set(gauge(now.cached_tokens));
        metrics.cache_bytes.set(gauge(now.cache_bytes));
        metrics.preemptions.inc_by(now.preemptions - before.preemptions);
        metrics.guessed_tokens.inc_by(now.guessed_tokens - before.guessed_tokens);
        metrics.confirmed_tokens.inc_by(now.confirmed_tokens - before.confirmed_tokens);
        ended.into_iter().for_each(|(choice, completion)| choice.end(completion, metrics));
    }
}

impl Client {
    /// Whether its request may go on. If not, the client is told why, and one answer is counted as ended.
    fn is_alive(&self, shared: &Shared) -> bool {
        let end = match shared.check_time(self.permit.since) {
            _ if self.deltas.is_closed() => "abandoned",
            Ok(()) => return true,
            Err(failure) => {
                let end = failure.end();
                let _ = self.deltas.send(Err(failure));
                end
            }
        };
        shared.metrics.answers.with_label_values(&[end]).inc();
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
                    let _ = self.client.deltas.send(Ok(ChoiceDelta::streamed(self.index, delta)));
                }
            }
            _ => {}
        }
    }

    fn end(self, completion: relume::Result<Completion>, metrics: &Metrics) {
        let Self { client, index, cached_tokens, .. } = self;
        let end = completion.as_ref().map_or("error", |completion| finish_reason(completion.finish_reason));
        metrics.answers.with_label_values(&[end]).inc();
        metrics.answer.observe(client.permit.since.elapsed().as_secs_f64());
        // The permit is free before the client can ask again.
        let (deltas, is_streamed, n_best) = (client.deltas.clone(), client.is_streamed, client.n_best);
        drop(client);
        let choices = match completion {
            Ok(completion) if is_streamed => vec![(ChoiceDelta::default(), completion.finish_reason)],
            Ok(completion) => ChoiceDelta::whole(completion),
            Err(error) => return drop(deltas.send(Err(error.into()))),
        };
        let found = choices.len();
        for (rank, (choice, reason)) in choices.into_iter().enumerate() {
            let end = End { reason, cached_tokens, choices: if rank + 1 == found { n_best - rank } else { 1 } };
            let _ = deltas.send(Ok(ChoiceDelta { index: index + rank, end: Some(end), ..choice }));
        }
    }
}
