//! RWKV-6's maths. Only the recurrence is sequential: all else is a product over every row of a pass.

use std::sync::Arc;

use relume_compute::Activation::{Identity, ReluSquared, Sigmoid, Silu, Tanh};
use relume_compute::Epilogue::{AddGated, AddTo, Apply};
use relume_compute::{Backend, LerpWeights, Linear, Norm, Span, Wkv};

use super::config::{Config, MIXES};
use crate::contract::{Facts, Kind, Weights};

const EPSILON: f32 = 1e-5;

pub struct Rwkv<B: Backend> {
    pub(super) backend: Arc<B>,
    pub(super) facts: Facts,
    embedding: B::Table,
    embedding_norm: Option<Norm<B>>,
    layers: Vec<(TimeMixing<B>, ChannelMixing<B>)>,
    norm: Norm<B>,
    pub(super) head: Linear<B>,
}

/// What a layer carries from token to token, each with a row for every slot: the last input of time mixing, the
/// heads' matrices, and the last input of channel mixing.
pub type State<B> = [<B as Backend>::Buffer; 3];

/// Activations, each `[rows, …]`.
#[derive(Default)]
pub struct Scratch<Buffer> {
    stream: Buffer,
    pub normed: Buffer,
    /// `normed` of the token before.
    previous: Buffer,
    mixed: Buffer,
    /// Two that take turns between the products of a block.
    inner: Buffer,
    outer: Buffer,
}

impl<B: Backend> Rwkv<B> {
    pub fn bind(c: &Config, mut w: Weights<B>) -> Self {
        let (vocabulary, width, context, end_tokens) = (c.vocabulary, c.width, c.context, c.end_tokens.clone());
        Self {
            facts: Facts {
                kind: Kind::Decoder,
                vocabulary,
                width,
                context,
                end_tokens,
                float_matrices: w.float_matrices,
            },
            embedding: w.table("embedding"),
            embedding_norm: c.embedding_norm.then(|| w.layer_norm("embedding_norm", EPSILON)),
            layers: (0..c.layers).map(|i| (TimeMixing::bind(c, &mut w, i), ChannelMixing::bind(&mut w, i))).collect(),
            norm: w.layer_norm("norm", EPSILON),
            head: w.linear("", &["head"]),
            backend: w.backend,
        }
    }

    /// That of each layer, with one slot.
    pub(super) fn states(&self) -> Vec<State<B>> {
        let row = |size: usize| {
            let mut row = B::Buffer::default();
            self.backend.write(&vec![0.0; size], size, &mut row);
            row
        };
        let width = self.facts.width;
        self.layers.iter().map(|(time, _)| [width, width * time.recurrence.head_size, width].map(row)).collect()
    }

    /// From ids to the head's input in `s.normed`, for the `wanted` rows or else all.
    pub(super) fn forward(
        &self,
        ids: &[u32],
        spans: &[Span],
        wanted: Option<&[u32]>,
        states: &mut [State<B>],
        s: &mut Scratch<B::Buffer>,
    ) {
        let b = &*self.backend;
        b.gather(&self.embedding, ids, &mut s.stream);
        if let Some(norm) = &self.embedding_norm {
            b.norm(norm, &s.stream, &mut s.normed);
            std::mem::swap(&mut s.stream, &mut s.normed);
        }
        for ((time, channel), [time_carried, heads, channel_carried]) in self.layers.iter().zip(states) {
            time.forward(b, spans, time_carried, heads, s);
            channel.forward(b, spans, channel_carried, s);
        }
        if let Some(rows) = wanted {
            b.select(&s.stream, rows, &mut s.normed);
            std::mem::swap(&mut s.stream, &mut s.normed);
        }
        b.norm(&self.norm, &s.stream, &mut s.normed);
    }
}

struct TimeMixing<B: Backend> {
    norm: Norm<B>,
    share: B::Vector,
    /// Through a low rank, to the shares of the five mixes.
    mix_down: Linear<B>,
    mix_up: Linear<B>,
    /// One part for each mix: the decay's low rank, keys, values, receptances and gates.
    project: Linear<B>,
    decay_up: Linear<B>,
    recurrence: Wkv<B>,
    output: Linear<B>,
}

impl<B: Backend> TimeMixing<B> {
    fn bind(c: &Config, w: &mut Weights<B>, index: usize) -> Self {
        let scope = format!("{index}.time.");
        Self {
            norm: w.layer_norm(&format!("{scope}norm"), EPSILON),
            share: w.vector(&format!("{scope}share")),
            mix_down: w.linear(&scope, &["mix_down"]),
            mix_up: w.linear(&format!("{scope}mix_up."), &MIXES),
            project: w.linear(&scope, &["decay_down", "key", "value", "receptance", "gate"]),
            decay_up: w.linear(&scope, &["decay_up"]),
            recurrence: Wkv {
                head_size: c.head_size,
                bonus: w.vector(&format!("{scope}bonus")),
                clamps_keys: c.key_clamp,
                norm: w.layer_norm(&format!("{scope}head_norm"), c.head_epsilon),
            },
            output: w.linear(&scope, &["output"]),
        }
    }

    fn forward(
        &self,
        b: &B,
        spans: &[Span],
        carried: &mut B::Buffer,
        heads: &mut B::Buffer,
        s: &mut Scratch<B::Buffer>,
    ) {
        b.norm(&self.norm, &s.stream, &mut s.normed);
        b.shift(&s.normed, spans, carried, &mut s.previous);
        b.lerp(&s.normed, &s.previous, LerpWeights::Fixed(&self.share), &mut s.mixed);
        b.linear(&self.mix_down, &s.mixed, Apply(&[Tanh], &mut s.inner));
        b.linear_apart(&self.mix_up, &[Identity; 5], &s.inner, &mut s.outer);
        b.lerp(&s.normed, &s.previous, LerpWeights::Rows(&s.outer), &mut s.mixed);

        b.linear_apart(&self.project, &[Tanh, Identity, Identity, Identity, Silu], &s.mixed, &mut s.outer);
        b.linear_apart(&self.decay_up, &[Identity], &s.outer, &mut s.inner);
        b.wkv(&self.recurrence, &s.outer, &s.inner, spans, heads, &mut s.mixed);
        b.linear(&self.output, &s.mixed, AddTo(&mut s.stream));
    }
}

struct ChannelMixing<B: Backend> {
    norm: Norm<B>,
    key_share: B::Vector,
    key: Linear<B>,
    receptance_share: B::Vector,
    receptance: Linear<B>,
    value: Linear<B>,
}

impl<B: Backend> ChannelMixing<B> {
    fn bind(w: &mut Weights<B>, index: usize) -> Self {
        let scope = format!("{index}.channel.");
        Self {
            norm: w.layer_norm(&format!("{scope}norm"), EPSILON),
            key_share: w.vector(&format!("{scope}share_k")),
            key: w.linear(&scope, &["key"]),
            receptance_share: w.vector(&format!("{scope}share_r")),
            receptance: w.linear(&scope, &["receptance"]),
            value: w.linear(&scope, &["value"]),
        }
    }

    fn forward(&self, b: &B, spans: &[Span], carried: &mut B::Buffer, s: &mut Scratch<B::Buffer>) {
        b.norm(&self.norm, &s.stream, &mut s.normed);
        b.shift(&s.normed, spans, carried, &mut s.previous);
        b.lerp(&s.normed, &s.previous, LerpWeights::Fixed(&self.receptance_share), &mut s.mixed);
        b.linear(&self.receptance, &s.mixed, Apply(&[Sigmoid], &mut s.outer));
        b.lerp(&s.normed, &s.previous, LerpWeights::Fixed(&self.key_share), &mut s.mixed);
        b.linear(&self.key, &s.mixed, Apply(&[ReluSquared], &mut s.inner));
        b.linear(&self.value, &s.inner, AddGated { gate: &s.outer, out: &mut s.stream });
    }
}
