//! The whole model as the paper has it: every token of a window in one pass, with nothing kept between calls.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use relume_compute::Backend;
use relume_diagnostic::Result;

use super::config::{Config, Group};
use super::head::{Head, Pool};
use super::inputs::{self, Frame, Instruction, Task};
use super::mask::{BlockMask, Segment};
use super::tokens::{LanguageTokenizer, ObservationTokenizer};
use super::transformer::{KvCache, Transformer};
use crate::contract::Weights;
use crate::layers::stack::Scratch;

pub struct Octo<B: Backend> {
    pub backend: Arc<B>,
    pub config: Config,
    language: Option<LanguageTokenizer<B>>,
    pub observations: Vec<ObservationTokenizer<B>>,
    /// Each is `[max_window · tokens, width]`.
    positions: BTreeMap<Group, B::Table>,
    pub transformer: Transformer<B>,
    pub pool: Pool<B>,
    pub head: Head<B>,
    is_quantized: bool,
}

/// The transformer's outputs for a window.
pub struct Outputs<B: Backend> {
    /// `[tokens, width]`.
    tokens: B::Buffer,
    mask: BlockMask,
}

impl<B: Backend> Octo<B> {
    pub fn bind(c: &Config, mut w: Weights<B>) -> Result<Self> {
        let observations = c.observations.iter().map(|tokenizer| ObservationTokenizer::bind(tokenizer, &mut w));
        let groups = c.groups().filter(|&group| group != Group::TaskCopy);
        Ok(Self {
            observations: observations.collect::<relume_compute::Result<_>>()?,
            positions: groups.map(|group| (group, w.table(&format!("{}.positions", c.name(group))))).collect(),
            language: c.language.as_ref().map(|language| LanguageTokenizer::bind(language, &mut w)),
            transformer: Transformer::bind(c, &mut w),
            pool: Pool::bind(c, &mut w),
            head: Head::bind(c, &mut w)?,
            config: c.clone(),
            is_quantized: w.quantized_matrices > 0,
            backend: w.backend,
        })
    }

    pub fn kv_cache(&self) -> KvCache<B> {
        let Config { heads, width, .. } = self.config;
        KvCache::new(&*self.backend, heads, width / heads, self.is_quantized)
    }

    /// The sequence is the task's tokens, and then for each frame its observations, the task again, and its readouts.
    pub fn transform(&self, task: &Task, window: &[Frame], s: &mut Scratch<B>) -> Result<Outputs<B>> {
        let (b, c) = (&*self.backend, &self.config);
        inputs::check_goals(c, &task.goals)?;
        inputs::check_window(c, window.iter())?;
        let (mut x, mut mask) = (B::Buffer::default(), BlockMask::default());
        let mut append = |tokens: &B::Buffer, place: Option<(usize, Group)>, is_real| {
            let (row, count) = (mask.tokens(), c.tokens(place.map_or(Group::TaskCopy, |(_, group)| group)));
            b.place(tokens, row, row + count, &mut x);
            mask.push(c, place, count, is_real);
        };

        let has_language = task.instruction.as_ref().is_some_and(|instruction| instruction.is_real);
        let language = task.instruction.as_ref().map(|it| self.language_tokens(it, s)).transpose()?.flatten();
        language.iter().for_each(|tokens| append(tokens, None, has_language));
        let [mut tokens, mut features] = <[B::Buffer; 2]>::default();
        for (timestep, frame) in window.iter().enumerate() {
            for group in c.groups() {
                let place = Some((timestep, group));
                match group {
                    Group::Observed(index) => {
                        let Some(is_real) = frame.is_real_to(&c.observations[index]) else { continue };
                        let goal = self.observations[index].goal_features(b, &task.goals, s);
                        self.observations[index].forward(b, &frame.inputs, goal.as_ref(), s, &mut features);
                        self.positions(group, timestep, 0..c.tokens(group), &mut tokens);
                        b.add(1.0, &features, &mut tokens);
                        append(&tokens, place, is_real);
                    }
                    Group::TaskCopy => language.iter().for_each(|tokens| append(tokens, place, has_language)),
                    // A readout is nothing but its position, and is real even in a frame that is padding.
                    Group::Readout(_) => {
                        self.positions(group, timestep, 0..c.tokens(group), &mut tokens);
                        append(&tokens, place, true);
                    }
                }
            }
        }

        let mut kv = self.kv_cache();
        kv.reserve(b, mask.tokens())?;
        s.stream = x;
        self.transformer.forward(b, mask.tokens(), &mask.rows(), &mut kv, s);
        Ok(Outputs { tokens: std::mem::take(&mut s.normed), mask })
    }

    /// The head's input for one frame of the window.
    pub fn embedding(&self, outputs: &Outputs<B>, timestep: usize, s: &mut Scratch<B>) -> Result<B::Buffer> {
        let (b, c) = (&*self.backend, &self.config);
        // A plain mean counts tokens that are not real; pooling by attention does not.
        let is_read = |segment: &&Segment| {
            segment.place.is_some_and(|(own, group)| own == timestep && c.head_reads(group))
                && (segment.is_real || !c.attention_pooling)
        };
        let read: Vec<_> = outputs.mask.segments.iter().filter(is_read).collect();
        if read.is_empty() || read.iter().any(|segment| outputs.mask.keys(segment).is_empty()) {
            return Err(inputs::nothing_to_read(c));
        }
        let rows: Vec<_> = read.iter().flat_map(|segment| segment.rows.clone()).collect();
        b.select(&outputs.tokens, &rows, &mut s.normed);
        Ok(self.pool.forward(b, rows.len(), &mut Pool::kv_cache(b, c), s)?)
    }

    /// Appends the outputs of a group in every frame, `[window, tokens, width]`.
    pub fn read(&self, outputs: &Outputs<B>, group: Group, s: &mut Scratch<B>, out: &mut Vec<f32>) -> Result<()> {
        let own = outputs.mask.segments.iter().filter(|segment| segment.place.is_some_and(|(_, own)| own == group));
        self.backend.select(
            &outputs.tokens,
            &Vec::from_iter(own.flat_map(|segment| segment.rows.clone())),
            &mut s.hidden,
        );
        Ok(self.backend.read(&s.hidden, out)?)
    }

    /// With their positions. A masked instruction has none, unless the head averages over its copy.
    pub fn language_tokens(&self, instruction: &Instruction, s: &mut Scratch<B>) -> Result<Option<B::Buffer>> {
        let c = &self.config;
        let Some(language) = self.language.as_ref().filter(|_| c.reads_instruction(instruction.is_real)) else {
            return Ok(None);
        };
        inputs::check_instruction(c, instruction)?;
        Ok(Some(language.forward(&self.backend, instruction, s)?))
    }

    /// The position embeddings of some of a group's tokens. Timesteps count from the oldest frame of the window.
    pub fn positions(&self, group: Group, timestep: usize, tokens: Range<usize>, out: &mut B::Buffer) {
        let first = timestep * self.config.tokens(group);
        self.backend.gather(&self.positions[&group], &Vec::from_iter(tokens.map(|token| (first + token) as u32)), out);
    }
}
