//! The whole model, and the work that it keeps between control steps.

use std::sync::Arc;

use relume_compute::Epilogue::AddTo;
use relume_compute::{Backend, Linear};
use relume_tensor::Quantization;

use super::blocks::{Blocks, Keys, TaskKeys};
use super::config::{Config, Group, Language, POOLING_HEADS, REPORTED_READOUT};
use super::head::{Draw, Head, Pool};
use super::inputs;
use super::sequence::{Sequence, span};
use super::tokens::{Arrays, Observer};
use crate::policy::{Error, Frame, Instruction, Noise, PolicyModel, Result, Rollout, Task};
use crate::t5;
use crate::transformer::Scratch;
use crate::weights::Weights;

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
    encoder: t5::Encoder<B>,
    projection: Linear<B>,
    positions: B::Table,
}

impl<B: Backend> Reader<B> {
    fn bind(c: &Language, w: &mut Weights<B>) -> Self {
        let scope = format!("task_{}.", c.name);
        Self {
            sizes: c.encoder,
            embedding: w.table("embedding"),
            encoder: t5::Encoder::bind(&c.encoder.config(), w),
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
            pooled: None,
            keys: Keys::new(b, c.heads, c.width / c.heads),
            pool_keys: Keys::new(b, POOLING_HEADS, c.width / POOLING_HEADS),
            scratch: Scratch::default(),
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
    /// The head's input, and the length of the window that it is from.
    pooled: Option<(B::Buffer, usize)>,
    keys: Keys<B>,
    pool_keys: Keys<B>,
    scratch: Scratch<B>,
}

struct Read<B: Backend> {
    instruction: Instruction,
    /// Made only if something will look at them.
    tokens: Option<B::Buffer>,
    keys: Option<TaskKeys<B>>,
}

impl<B: Backend> State<B> {
    fn read(&mut self, instruction: &Instruction) -> Result<Read<B>> {
        let Octo { backend: b, config: c, reader, blocks, .. } = &*self.model;
        let is_averaged = c.repeat_task_tokens && c.head_reads(Group::TaskCopy) && !c.attention_pooling;
        let mut read = Read { instruction: instruction.clone(), tokens: None, keys: None };
        if let Some(reader) = reader.as_ref().filter(|_| instruction.is_real || is_averaged) {
            inputs::check_instruction(c, instruction).map_err(Error::Input)?;
            let (tokens, count) = (reader.forward(b, instruction, &mut self.scratch)?, instruction.ids.len());
            if instruction.is_real {
                b.select(&tokens, &Vec::from_iter(0..count as u32), &mut self.scratch.stream);
                read.keys = Some(blocks.read_task(b, count, &mut self.keys, &mut self.scratch)?);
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
        inputs::check_goals(&self.model.config, &task.goals).map_err(Error::Input)?;
        if self.read.as_ref().map(|read| &read.instruction) != task.instruction.as_ref() {
            self.read = task.instruction.as_ref().map(|instruction| self.read(instruction)).transpose()?;
        }
        (self.goals, self.goal_shares, self.seen, self.pooled) = (task.goals.clone(), Vec::new(), Vec::new(), None);
        Ok(())
    }

    fn look(&mut self, window: &[Arc<Frame>], readouts: Option<&mut Vec<f32>>) -> Result<()> {
        let model = self.model.clone();
        let (b, c) = (&*model.backend, &model.config);
        self.pooled = None;
        inputs::check_window(c, window).map_err(Error::Input)?;
        let is_real = |group, slot: usize| match group {
            Group::Observed(index) => inputs::is_real(&c.observations[index], &window[slot]),
            Group::TaskCopy => self.read.as_ref().map(|read| read.instruction.is_real),
            Group::Readout(_) => Some(true),
        };
        let reported = c.readouts.iter().position(|readout| readout.name == REPORTED_READOUT && readouts.is_some());
        let task_keys = self.read.as_ref().and_then(|read| read.keys.as_ref()).map_or(0, |keys| keys.tokens);
        let sequence =
            Sequence::new(c, window.len(), task_keys, is_real, reported.map(Group::Readout)).map_err(Error::Input)?;

        self.seen.retain(|(seen, ..)| window.iter().any(|frame| Arc::ptr_eq(seen, frame)));
        self.embed(&sequence, window);
        let (task, s) = (self.read.as_ref().and_then(|read| read.keys.as_ref()), &mut self.scratch);
        model.blocks.forward(b, task, &sequence, &mut self.keys, s)?;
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

    fn sample(&mut self, noise: Noise, live: usize) -> Result<Vec<f32>> {
        let Octo { backend, config, head, .. } = &*self.model;
        let (pooled, window) = self.pooled.as_ref().ok_or_else(|| Error::Input("no frame has been seen".into()))?;
        Ok(head.sample(backend, config, pooled, Draw { noise, window: *window, live }, &mut self.scratch)?)
    }
}
