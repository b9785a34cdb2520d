//! The plain pass of `model`, without the work that a control step can reuse or does not need.
//!
//! Keys and values of frames are never kept from step to step. When the window slides, each frame gets another position
//! and loses an older frame that it saw.

mod blocks;
mod sequence;

use std::collections::BTreeMap;
use std::sync::Arc;

use relume_compute::Backend;
use relume_diagnostic::Result;

use self::blocks::Prefix;
use self::sequence::{IsReal, Plan, Sequence};
use super::config::Group;
use super::head::{Noise, Pool, TimeEmbedding};
use super::inputs::{self, Arrays, Frame, Instruction, Task};
use super::model::Octo;
use super::transformer::{KvCache, span};
use crate::layers::stack::Scratch;

pub struct Cache<B: Backend> {
    model: Arc<Octo<B>>,
    language: Option<Language<B>>,
    goals: Arrays,
    /// By tokenizer, once it has read a frame.
    goal_features: BTreeMap<usize, Option<B::Buffer>>,
    frames: Vec<FrameTokens<B>>,
    /// The first frames of the next window.
    prepared: Option<(Vec<Arc<Frame>>, Prefix<B>)>,
    /// The head's input for the last window, from which further samples can be drawn.
    pooled: Option<(Vec<Arc<Frame>>, B::Buffer)>,
    kv: KvCache<B>,
    pool_kv: KvCache<B>,
    scratch: Scratch<B>,
    /// Whether a result could not be read. A backend that queues its work may then have failed at anything kept here.
    has_failed: bool,
}

/// What one tokenizer made of a frame, without positions. It lasts while the frame is in the window.
struct FrameTokens<B: Backend> {
    frame: Arc<Frame>,
    tokenizer: usize,
    tokens: B::Buffer,
}

/// What lasts for an instruction.
struct Language<B: Backend> {
    instruction: Instruction,
    tokens: Option<B::Buffer>,
    prefix: Option<Prefix<B>>,
}

impl<B: Backend> Cache<B> {
    pub fn new(model: Arc<Octo<B>>) -> Self {
        let (b, c) = (&*model.backend, &model.config);
        Self {
            language: None,
            goals: Arrays::new(),
            goal_features: BTreeMap::new(),
            frames: Vec::new(),
            prepared: None,
            pooled: None,
            kv: model.kv_cache(),
            pool_kv: Pool::kv_cache(b, c),
            scratch: Scratch::default(),
            has_failed: false,
            model,
        }
    }

    /// Sets the task, and forgets all frames. An unchanged instruction is not read again.
    pub fn begin(&mut self, task: Task) -> Result<()> {
        inputs::check_goals(&self.model.config, &task.goals)?;
        if std::mem::take(&mut self.has_failed) {
            (self.language, self.scratch) = Default::default();
        }
        if self.language.as_ref().map(|language| &language.instruction) != task.instruction.as_ref() {
            self.language = task.instruction.map(|instruction| self.read(instruction)).transpose()?;
        }
        self.goals = task.goals;
        (self.goal_features, self.frames, self.prepared, self.pooled) = Default::default();
        Ok(())
    }

    /// `[samples, horizon, action_dim]`, still normalised, for a window whose oldest frame is first.
    pub fn sample(&mut self, window: &[Arc<Frame>], noise: Noise) -> Result<Vec<f32>> {
        let pooled = match self.pooled.take() {
            Some((frames, pooled)) if are_same(&frames, window) => pooled,
            _ => self.pool(window)?,
        };
        let Octo { backend, config, head, .. } = &*self.model;
        let actions = head.sample(backend, config, &pooled, noise, TimeEmbedding::LookedUp, &mut self.scratch);
        let actions = actions.inspect_err(|_| self.has_failed = true)?;
        self.pooled = Some((window.to_vec(), pooled));
        Ok(actions)
    }

    /// The head's input.
    fn pool(&mut self, window: &[Arc<Frame>]) -> Result<B::Buffer> {
        let model = self.model.clone();
        let (b, c) = (&*model.backend, &model.config);
        inputs::check_window(c, window.iter().map(|frame| &**frame))?;
        let prepared = self.prepared.take().filter(|(frames, _)| are_same(frames, &window[..window.len() - 1]));
        let prepared_frames = prepared.as_ref().map_or(0, |(frames, _)| frames.len());
        let sequence = Sequence::new(c, window.len(), prepared_frames, self.task_keys(), self.is_real(window))?;

        self.frames.retain(|kept| window.iter().any(|frame| Arc::ptr_eq(&kept.frame, frame)));
        self.embed(&sequence, window);
        let (task, s) = (self.language.as_ref().and_then(|language| language.prefix.as_ref()), &mut self.scratch);
        let prefixes = Vec::from_iter(task.into_iter().chain(prepared.as_ref().map(|(_, prefix)| prefix)));
        model.transformer.forward_after(b, &prefixes, &sequence, &mut self.kv, s)?;
        Ok(model.pool.forward(b, sequence.head_rows().len(), &mut self.pool_kv, s)?)
    }

    /// Does the work that the next window needs for its first frames, if it starts with these and has one more.
    pub fn prepare(&mut self, frames: &[Arc<Frame>]) -> Result<()> {
        let model = self.model.clone();
        if frames.is_empty() || self.prepared.as_ref().is_some_and(|(prepared, _)| are_same(prepared, frames)) {
            return Ok(());
        }
        let sequence = Sequence::prefix(&model.config, frames.len(), self.task_keys(), self.is_real(frames));
        if sequence.rows() > 0 {
            self.embed(&sequence, frames);
            let task = Vec::from_iter(self.language.as_ref().and_then(|language| language.prefix.as_ref()));
            let (plan, s) = (sequence.plans().0, &mut self.scratch);
            let prefix = model.transformer.prefill(&model.backend, &task, &plan, &mut self.kv, s)?;
            self.prepared = Some((frames.to_vec(), prefix));
        }
        Ok(model.backend.flush()?)
    }

    fn read(&mut self, instruction: Instruction) -> Result<Language<B>> {
        let (model, s, count) = (&*self.model, &mut self.scratch, instruction.ids.len());
        let (tokens, mut prefix) = (model.language_tokens(&instruction, s)?, None);
        if let Some(tokens) = tokens.as_ref().filter(|_| instruction.is_real) {
            model.backend.select(tokens, &Vec::from_iter(0..count as u32), &mut s.stream);
            let plan = Plan { spans: vec![span(count, 0, count)], readouts: Vec::new() };
            prefix = Some(model.transformer.prefill(&model.backend, &[], &plan, &mut self.kv, s)?);
        }
        Ok(Language { instruction, tokens, prefix })
    }

    /// The index in `frames` of what a tokenizer makes of a frame.
    fn tokenize(&mut self, frame: &Arc<Frame>, index: usize) -> usize {
        let is_wanted = |kept: &FrameTokens<B>| Arc::ptr_eq(&kept.frame, frame) && kept.tokenizer == index;
        if let Some(known) = self.frames.iter().position(is_wanted) {
            return known;
        }
        let (b, tokenizer, s) = (&*self.model.backend, &self.model.observations[index], &mut self.scratch);
        let goal = self.goal_features.entry(index).or_insert_with(|| tokenizer.goal_features(b, &self.goals, s));
        let mut tokens = B::Buffer::default();
        tokenizer.forward(b, &frame.inputs, goal.as_ref(), s, &mut tokens);
        self.frames.push(FrameTokens { frame: frame.clone(), tokenizer: index, tokens });
        self.frames.len() - 1
    }

    fn task_keys(&self) -> usize {
        self.language.as_ref().and_then(|language| language.prefix.as_ref()).map_or(0, |prefix| prefix.tokens)
    }

    fn is_real(&self, window: &[Arc<Frame>]) -> impl IsReal {
        |group, timestep: usize| match group {
            Group::Observed(index) => window[timestep].is_real_to(&self.model.config.observations[index]),
            Group::TaskCopy => self.language.as_ref().map(|language| language.instruction.is_real),
            Group::Readout(_) => Some(true),
        }
    }

    /// Fills the stream.
    fn embed(&mut self, sequence: &Sequence, window: &[Arc<Frame>]) {
        let model = self.model.clone();
        for run in &sequence.runs {
            let tokens = match run.group {
                Group::Observed(index) => {
                    let kept = self.tokenize(&window[run.timestep], index);
                    model.positions(run.group, run.timestep, run.tokens.clone(), &mut self.scratch.attended);
                    model.backend.add(1.0, &self.frames[kept].tokens, &mut self.scratch.attended);
                    &self.scratch.attended
                }
                Group::TaskCopy => {
                    let tokens = self.language.as_ref().and_then(|language| language.tokens.as_ref());
                    tokens.expect("a copy that is seen or read has tokens")
                }
                Group::Readout(_) => {
                    model.positions(run.group, run.timestep, run.tokens.clone(), &mut self.scratch.attended);
                    &self.scratch.attended
                }
            };
            model.backend.place(tokens, run.row, sequence.rows(), &mut self.scratch.stream);
        }
    }
}

fn are_same(first: &[Arc<Frame>], second: &[Arc<Frame>]) -> bool {
    first.iter().map(Arc::as_ptr).eq(second.iter().map(Arc::as_ptr))
}
