//! The whole model, and the work that it keeps between control steps.

use std::sync::Arc;

use relume_compute::Epilogue::AddTo;
use relume_compute::{Backend, Linear};
use relume_diagnostic::{Diagnostic, Result};
use relume_tensor::Quantization;

use super::blocks::{Blocks, Keys, KnownKeys};
use super::config::{Config, Group, Language, POOLING_HEADS, REPORTED_READOUT};
use super::head::{Draw, Head, Pool};
use super::inputs;
use super::sequence::{IsReal, Plan, Sequence, span};
use super::tokens::{Arrays, Observer};
use crate::contract::Weights;
use crate::contract::policy::{Frame, Instruction, Noise, PolicyModel, Rollout, Task};
use crate::families::t5;
use crate::layers::stack::{Encoder, Scratch};

pub struct Octo<B: Backend> {
    backend: Arc<B>,
    config: Config,
    reader: Option<Reader<B>>,
    /// Each with its positions, `[max_window · tokens, width]`.
    observers: Vec<(Observer<B>, B::Table)>,
    /// A readout is nothing but its position.
    readouts: Vec<B::Table>,
    blocks: Blocks<B>,
    pool: Pool<B>,
    head: Head<B>,
}

pub fn bind<B: Backend>(
    c: &Config,
    mut w: Weights<B>,
    quantize: Option<Quantization>,
) -> relume_compute::Result<Octo<B>> {
    let (mut observers, mut readouts) = (Vec::new(), Vec::new());
    for group in c.groups().filter(|&group| group != Group::TaskCopy) {
        let positions = w.table(&format!("{}.positions", c.name(group)));
        match group {
            Group::Observed(i) => {
                observers.push((Observer::bind(&c.observations[i], &c.name(group), &mut w, quantize)?, positions))
            }
            _ => readouts.push(positions),
        }
    }
    Ok(Octo {
        config: c.clone(),
        reader: c.language.as_ref().map(|language| Reader::bind(language, &mut w)),
        observers,
        readouts,
        blocks: Blocks::bind(c, &mut w),
        pool: Pool::bind(c, &mut w),
        head: Head::bind(c, &mut w)?,
        backend: w.backend,
    })
}

/// Makes the task's tokens.
struct Reader<B: Backend> {
    sizes: t5::EncoderSizes,
    embedding: B::Table,
    encoder: t5::EncoderStack<B>,
    projection: Linear<B>,
    positions: B::Table,
}

impl<B: Backend> Reader<B> {
    fn bind(c: &Language, w: &mut Weights<B>) -> Self {
        let scope = format!("task_{}.", c.name);
        Self {
            sizes: c.encoder,
            embedding: w.table("embedding"),
            encoder: t5::EncoderStack::bind(&c.encoder.config(), w),
            projection: w.linear(&scope, &["projection"]),
            positions: w.table(&format!("{scope}positions")),
        }
    }

    /// Padding is hidden from T5, but its outputs are tokens like the others.
    fn forward(&self, b: &B, instruction: &Instruction, s: &mut Scratch<B>) -> Result<B::Buffer> {
        let (count, mut tokens) = (instruction.ids.len(), B::Buffer::default());
        let mut keys = Keys::new(b, self.sizes.heads, self.sizes.head_size);
        keys.reserve(b, count)?;
        b.gather(&self.embedding, &instruction.ids, &mut s.stream);
        self.encoder.forward(b, &[span(count, 0, instruction.length)], &mut keys.cache, s);
        b.gather(&self.positions, &Vec::from_iter(0..count as u32), &mut tokens);
        b.linear(&self.projection, &s.normed, AddTo(&mut tokens));
        Ok(tokens)
    }
}

impl<B: Backend> PolicyModel for Octo<B> {
    fn rollout(self: Arc<Self>) -> Box<dyn Rollout> {
        let (b, c) = (&*self.backend, &self.config);
        Box::new(State {
            read: None,
            goals: Arrays::new(),
            goal_shares: Vec::new(),
            seen: Vec::new(),
            prepared: None,
            pooled: None,
            keys: Keys::new(b, c.heads, c.width / c.heads),
            pool_keys: Keys::new(b, POOLING_HEADS, c.width / POOLING_HEADS),
            scratch: Scratch::default(),
            has_failed: false,
            model: self,
        })
    }
}

struct State<B: Backend> {
    model: Arc<Octo<B>>,
    /// Lasts for an instruction.
    read: Option<Read<B>>,
    goals: Arrays,
    /// By observer, once it has seen a frame. They last for a goal.
    goal_shares: Vec<(usize, Option<B::Buffer>)>,
    /// Tokens by frame and observer, without their positions. They last while the frame is in the window.
    seen: Vec<(Arc<Frame>, usize, B::Buffer)>,
    /// The first frames of the next window, with their keys.
    prepared: Option<(Vec<Arc<Frame>>, KnownKeys<B>)>,
    /// The head's input, and the length of the window that it is from.
    pooled: Option<(B::Buffer, usize)>,
    keys: Keys<B>,
    pool_keys: Keys<B>,
    scratch: Scratch<B>,
    /// Whether a result could not be read. A backend that queues its work may then have failed at anything kept here.
    has_failed: bool,
}

struct Read<B: Backend> {
    instruction: Instruction,
    /// Made only if something will look at them.
    tokens: Option<B::Buffer>,
    keys: Option<KnownKeys<B>>,
}

impl<B: Backend> State<B> {
    fn read(&mut self, instruction: &Instruction) -> Result<Read<B>> {
        let Octo { backend: b, config: c, reader, blocks, .. } = &*self.model;
        let is_averaged = c.repeat_task_tokens && c.head_reads(Group::TaskCopy) && !c.attention_pooling;
        let mut read = Read { instruction: instruction.clone(), tokens: None, keys: None };
        if let Some(reader) = reader.as_ref().filter(|_| instruction.is_real || is_averaged) {
            inputs::check_instruction(c, instruction).map_err(Diagnostic::input)?;
            let (tokens, count) = (reader.forward(b, instruction, &mut self.scratch)?, instruction.ids.len());
            if instruction.is_real {
                b.select(&tokens, &Vec::from_iter(0..count as u32), &mut self.scratch.stream);
                let plan = Plan { spans: vec![span(count, 0, count)], asides: Vec::new() };
                read.keys = Some(blocks.know(b, &[], &plan, &mut self.keys, &mut self.scratch)?);
            }
            read.tokens = Some(tokens);
        }
        Ok(read)
    }

    /// The index in `seen` of a frame's tokens.
    fn see(&mut self, frame: &Arc<Frame>, index: usize) -> usize {
        if let Some(known) = self.seen.iter().position(|(seen, by, _)| Arc::ptr_eq(seen, frame) && *by == index) {
            return known;
        }
        let (b, observer, s) = (&*self.model.backend, &self.model.observers[index].0, &mut self.scratch);
        let share = self.goal_shares.iter().position(|(of, _)| *of == index).unwrap_or_else(|| {
            self.goal_shares.push((index, observer.goal_share(b, &self.goals, s)));
            self.goal_shares.len() - 1
        });
        let mut tokens = B::Buffer::default();
        observer.forward(b, &frame.inputs, self.goal_shares[share].1.as_ref(), s, &mut tokens);
        self.seen.push((frame.clone(), index, tokens));
        self.seen.len() - 1
    }

    fn task_keys(&self) -> usize {
        self.read.as_ref().and_then(|read| read.keys.as_ref()).map_or(0, |keys| keys.tokens)
    }

    fn is_real(&self, window: &[Arc<Frame>]) -> impl IsReal {
        |group, slot: usize| match group {
            Group::Observed(index) => inputs::is_real(&self.model.config.observations[index], &window[slot]),
            Group::TaskCopy => self.read.as_ref().map(|read| read.instruction.is_real),
            Group::Readout(_) => Some(true),
        }
    }

    /// Fills the stream.
    fn embed(&mut self, sequence: &Sequence, window: &[Arc<Frame>]) {
        let model = self.model.clone();
        let (b, c) = (&*model.backend, &model.config);
        for run in &sequence.runs {
            let first = run.slot * c.tokens(run.group);
            let positions: Vec<_> = run.tokens.clone().map(|token| (first + token) as u32).collect();
            let tokens = match run.group {
                Group::Observed(index) => {
                    let seen = self.see(&window[run.slot], index);
                    b.gather(&model.observers[index].1, &positions, &mut self.scratch.attended);
                    b.add(1.0, &self.seen[seen].2, &mut self.scratch.attended);
                    &self.scratch.attended
                }
                Group::TaskCopy => self.read.as_ref().and_then(|read| read.tokens.as_ref()).expect("it was foreseen"),
                Group::Readout(index) => {
                    b.gather(&model.readouts[index], &positions, &mut self.scratch.attended);
                    &self.scratch.attended
                }
            };
            b.place(tokens, run.row, sequence.rows(), &mut self.scratch.stream);
        }
    }
}

impl<B: Backend> Rollout for State<B> {
    fn begin(&mut self, task: &Task) -> Result<()> {
        inputs::check_goals(&self.model.config, &task.goals).map_err(Diagnostic::input)?;
        if std::mem::take(&mut self.has_failed) {
            (self.read, self.scratch) = Default::default();
        }
        if self.read.as_ref().map(|read| &read.instruction) != task.instruction.as_ref() {
            self.read = task.instruction.as_ref().map(|instruction| self.read(instruction)).transpose()?;
        }
        (self.goals, self.goal_shares, self.seen, self.pooled) = (task.goals.clone(), Vec::new(), Vec::new(), None);
        self.prepared = None;
        Ok(())
    }

    fn look(&mut self, window: &[Arc<Frame>], readouts: Option<&mut Vec<f32>>) -> Result<()> {
        let model = self.model.clone();
        let (b, c) = (&*model.backend, &model.config);
        self.pooled = None;
        inputs::check_window(c, window).map_err(Diagnostic::input)?;
        // A readout that is reported may be among the shared tokens, whose outputs are not kept.
        let fits = |frames: &[_]| readouts.is_none() && are_same(frames, &window[..window.len() - 1]);
        let prepared = self.prepared.take().filter(|(frames, _)| fits(frames));
        let reported = c.readouts.iter().position(|readout| readout.name == REPORTED_READOUT && readouts.is_some());
        let frames = (window.len(), prepared.as_ref().map_or(0, |(frames, _)| frames.len()));
        let sequence = Sequence::new(c, frames, self.task_keys(), self.is_real(window), reported.map(Group::Readout));
        let sequence = sequence.map_err(Diagnostic::input)?;

        self.seen.retain(|(seen, ..)| window.iter().any(|frame| Arc::ptr_eq(seen, frame)));
        self.embed(&sequence, window);
        let (task, s) = (self.read.as_ref().and_then(|read| read.keys.as_ref()), &mut self.scratch);
        let known = Vec::from_iter(task.into_iter().chain(prepared.as_ref().map(|(_, keys)| keys)));
        model.blocks.forward(b, &known, &sequence, &mut self.keys, s)?;
        if let Some(readouts) = readouts {
            let mut outputs = Vec::new();
            b.read(&s.normed, &mut outputs)?;
            readouts.extend(&outputs[sequence.head_rows * c.width..]);
        }
        let mut pooled = B::Buffer::default();
        model.pool.forward(b, sequence.head_rows, &mut self.pool_keys, s, &mut pooled)?;
        self.pooled = Some((pooled, window.len()));
        Ok(())
    }

    fn prepare(&mut self, frames: &[Arc<Frame>]) -> Result<()> {
        let model = self.model.clone();
        if frames.is_empty() || self.prepared.as_ref().is_some_and(|(prepared, _)| are_same(prepared, frames)) {
            return Ok(());
        }
        inputs::check_window(&model.config, frames).map_err(Diagnostic::input)?;
        let sequence = Sequence::shared(&model.config, frames.len(), self.task_keys(), self.is_real(frames));
        if sequence.rows() > 0 {
            self.embed(&sequence, frames);
            let (task, plan) =
                (Vec::from_iter(self.read.as_ref().and_then(|read| read.keys.as_ref())), sequence.plans().0);
            let keys = model.blocks.know(&model.backend, &task, &plan, &mut self.keys, &mut self.scratch)?;
            self.prepared = Some((frames.to_vec(), keys));
        }
        Ok(model.backend.flush()?)
    }

    fn sample(&mut self, noise: Noise, live: usize) -> Result<Vec<f32>> {
        let Octo { backend, config, head, .. } = &*self.model;
        let (pooled, window) = self.pooled.as_ref().ok_or_else(|| Diagnostic::input("no frame has been seen"))?;
        let actions = head.sample(backend, config, pooled, Draw { noise, window: *window, live }, &mut self.scratch);
        Ok(actions.inspect_err(|_| self.has_failed = true)?)
    }
}

fn are_same(first: &[Arc<Frame>], second: &[Arc<Frame>]) -> bool {
    first.iter().map(Arc::as_ptr).eq(second.iter().map(Arc::as_ptr))
}
