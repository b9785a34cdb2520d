//! From ids to the head's input, through a version's blocks.

use std::sync::{Arc, Mutex};

use relume_compute::{Backend, Linear, Norm, Span};
use relume_diagnostic::Result;

use super::stack::{EPSILON, Stack};
use crate::contract::{Facts, Kind, Network, Weights};

/// One layer: time mixing, then channel mixing.
pub trait Block<B: Backend>: Send + Sync + 'static {
    /// Its activations, which all layers reuse.
    type Scratch: Default + Send;

    /// Adds to the residual stream `x`, which is `[tokens, width]`.
    fn forward(&self, b: &B, spans: &[Span], state: &mut State<B>, x: &mut B::Buffer, s: &mut Self::Scratch);
}

/// What a layer carries from token to token, with a row for each slot.
pub struct State<B: Backend> {
    /// `[slots, width]`: the last input of time mixing.
    pub time_shift: B::Buffer,
    /// `[slots, heads · keys · values]`.
    pub wkv: B::Buffer,
    /// `[slots, width]`: the last input of channel mixing.
    pub channel_shift: B::Buffer,
}

impl<B: Backend> State<B> {
    pub(super) fn buffers(&mut self) -> [&mut B::Buffer; 3] {
        [&mut self.time_shift, &mut self.wkv, &mut self.channel_shift]
    }
}

/// Token shift: the input of a time or channel mixing, and that of the token before. Both are `[tokens, width]`.
#[derive(Default)]
pub struct Shifted<Buffer> {
    pub current: Buffer,
    pub previous: Buffer,
}

impl<Buffer> Shifted<Buffer> {
    pub fn fill<B: Backend<Buffer = Buffer>>(
        &mut self,
        b: &B,
        norm: &Norm<B>,
        x: &Buffer,
        spans: &[Span],
        last: &mut Buffer,
    ) {
        b.norm(norm, x, &mut self.current);
        b.shift(&self.current, spans, last, &mut self.previous);
    }
}

pub struct Rwkv<B: Backend, L: Block<B>> {
    pub(super) backend: Arc<B>,
    pub(super) facts: Facts,
    head_size: usize,
    embedding: B::Table,
    embedding_norm: Option<Norm<B>>,
    blocks: Vec<L>,
    /// The first state of each layer's WKV, if it was tuned.
    pub(super) tuned_states: Option<Vec<Vec<f32>>>,
    norm: Norm<B>,
    pub(super) head: Linear<B>,
    /// What the last session left to the next. Faulting it in anew takes a twentieth of a small model's prompt.
    pub(super) spare_scratch: Mutex<Scratch<B::Buffer, L::Scratch>>,
}

/// The activations of a pass.
#[derive(Default)]
pub(super) struct Scratch<Buffer, OfBlock> {
    /// `[tokens, width]`: the residual stream.
    x: Buffer,
    /// `[wanted tokens, width]`.
    pub normed: Buffer,
    block: OfBlock,
}

impl<B: Backend, L: Block<B>> Rwkv<B, L> {
    pub fn bind(
        stack: Stack,
        end_tokens: &[u32],
        mut w: Weights<B>,
        block: impl Fn(&mut Weights<B>, usize) -> L,
    ) -> Result<Network> {
        let Stack { vocabulary, width, context, head_size, .. } = stack;
        w.backend.check_head_size(head_size)?;
        let (end_tokens, float_matrices) = (end_tokens.to_vec(), w.float_matrices);
        let tuned_state = |index| keys_first(&w.values(&format!("{index}.time.state")), head_size);
        Ok(Network::Language(Box::new(Self {
            facts: Facts { kind: Kind::Decoder, vocabulary, width, context, end_tokens, float_matrices },
            head_size,
            tuned_states: stack.time_state.then(|| (0..stack.layers).map(tuned_state).collect()),
            embedding: w.table("embedding"),
            embedding_norm: stack.embedding_norm.then(|| w.layer_norm("embedding_norm", EPSILON)),
            blocks: (0..stack.layers).map(|index| block(&mut w, index)).collect(),
            norm: w.layer_norm("norm", EPSILON),
            head: w.linear("", &["head"]),
            spare_scratch: Mutex::default(),
            backend: w.backend,
        })))
    }

    /// Each layer's state, with one slot, as it is before the first token.
    pub(super) fn states(&self) -> Vec<State<B>> {
        let row = |values: &[f32]| {
            let mut row = B::Buffer::default();
            self.backend.write(values, values.len(), &mut row);
            row
        };
        let (width, zeros) = (self.facts.width, vec![0.0; self.facts.width * self.head_size]);
        let state = |index: usize| State {
            time_shift: row(&zeros[..width]),
            wkv: row(self.tuned_states.as_ref().map_or(&zeros, |states| &states[index])),
            channel_shift: row(&zeros[..width]),
        };
        (0..self.blocks.len()).map(state).collect()
    }

    /// Leaves the head's input in `s.normed`, for the `wanted` rows or else all.
    pub(super) fn forward(
        &self,
        ids: &[u32],
        spans: &[Span],
        wanted: Option<&[u32]>,
        states: &mut [State<B>],
        s: &mut Scratch<B::Buffer, L::Scratch>,
    ) {
        let b = &*self.backend;
        b.gather(&self.embedding, ids, &mut s.x);
        if let Some(norm) = &self.embedding_norm {
            b.norm(norm, &s.x, &mut s.normed);
            std::mem::swap(&mut s.x, &mut s.normed);
        }
        for (block, state) in self.blocks.iter().zip(states) {
            block.forward(b, spans, state, &mut s.x, &mut s.block);
        }
        if let Some(rows) = wanted {
            b.select(&s.x, rows, &mut s.normed);
            std::mem::swap(&mut s.x, &mut s.normed);
        }
        b.norm(&self.norm, &s.x, &mut s.normed);
    }
}

/// Transposes each head of a stored state, which has the value's index first in every version.
fn keys_first(stored: &[f32], size: usize) -> Vec<f32> {
    let heads = stored.chunks_exact(size * size);
    heads.flat_map(|head| (0..size * size).map(move |place| head[place % size * size + place / size])).collect()
}
