//! RWKV-6's block ("Eagle and Finch", section 4.2). Only WKV is sequential: all else is a product over every token.

use relume_compute::Activation::{Identity, ReluSquared, Sigmoid, Silu, Tanh};
use relume_compute::Epilogue::{AddGated, AddTo, Apply};
use relume_compute::LerpWeights::{Fixed, Rows};
use relume_compute::{Backend, Linear, Norm, Span, Wkv6};

use super::config::{Config, MIXES};
use crate::contract::Weights;
use crate::families::rwkv::model::{Block, Shifted, State};
use crate::families::rwkv::stack::EPSILON;

pub struct Layer<B: Backend> {
    time: TimeMixing<B>,
    channel: ChannelMixing<B>,
}

impl<B: Backend> Layer<B> {
    pub fn bind(c: &Config, w: &mut Weights<B>, index: usize) -> Self {
        Self {
            time: TimeMixing::bind(c, w, &format!("{index}.time.")),
            channel: ChannelMixing::bind(w, &format!("{index}.channel.")),
        }
    }
}

impl<B: Backend> Block<B> for Layer<B> {
    type Scratch = Scratch<B::Buffer>;

    fn forward(&self, b: &B, spans: &[Span], state: &mut State<B>, x: &mut B::Buffer, s: &mut Self::Scratch) {
        self.time.forward(b, spans, state, x, s);
        self.channel.forward(b, spans, state, x, s);
    }
}

/// A name of several letters holds those vectors side by side, so that one product computes them all.
#[derive(Default)]
pub struct Scratch<Buffer> {
    shifted: Shifted<Buffer>,
    /// `[tokens, width]`: a lerp of each token with the one before, by fixed weights.
    x_mu: Buffer,
    /// `[tokens, 5 · mix_rank]`.
    mu_low_rank: Buffer,
    /// `[tokens, 5 · width]`: the weights of the data-dependent lerps.
    mu_wkvrg: Buffer,
    /// `[tokens, 5 · width]`: those lerps.
    x_wkvrg: Buffer,
    /// `[tokens, decay_rank + 4 · width]`: the low rank of `w`, then `k`, `v`, `r` and `g`.
    wkvrg: Buffer,
    /// `[tokens, width]`: the decay is `exp(-exp w)`.
    w: Buffer,
    /// `[tokens, width]`: the heads' outputs, normalised and gated.
    o: Buffer,
    /// `[tokens, width]`: the receptance of channel mixing.
    r: Buffer,
    /// `[tokens, hidden]`: the key of channel mixing.
    k: Buffer,
}

struct TimeMixing<B: Backend> {
    norm: Norm<B>,
    mu_x: B::Vector,
    mix_down: Linear<B>,
    mix_up: Linear<B>,
    wkvrg: Linear<B>,
    decay_up: Linear<B>,
    wkv: Wkv6<B>,
    output: Linear<B>,
}

impl<B: Backend> TimeMixing<B> {
    fn bind(c: &Config, w: &mut Weights<B>, scope: &str) -> Self {
        Self {
            norm: w.layer_norm(&format!("{scope}norm"), EPSILON),
            mu_x: w.vector(&format!("{scope}mu_x")),
            mix_down: w.linear(scope, &["mix_down"]),
            mix_up: w.linear(&format!("{scope}mix_up."), &MIXES),
            wkvrg: w.linear(scope, &["decay_down", "key", "value", "receptance", "gate"]),
            decay_up: w.linear(scope, &["decay_up"]),
            wkv: Wkv6 {
                head_size: c.head_size,
                bonus: w.vector(&format!("{scope}bonus")),
                clamps_keys: c.key_clamp,
                norm: w.layer_norm(&format!("{scope}head_norm"), c.head_epsilon),
            },
            output: w.linear(scope, &["output"]),
        }
    }

    fn forward(&self, b: &B, spans: &[Span], state: &mut State<B>, x: &mut B::Buffer, s: &mut Scratch<B::Buffer>) {
        s.shifted.fill(b, &self.norm, x, spans, &mut state.time_shift);
        let Shifted { current, previous } = &s.shifted;

        // ddlerp: a LoRA of one fixed lerp gives the weights of five more.
        b.lerp(current, previous, Fixed(&self.mu_x), &mut s.x_mu);
        b.linear(&self.mix_down, &s.x_mu, Apply(&[Tanh], &mut s.mu_low_rank));
        b.linear_apart(&self.mix_up, &[Identity; 5], &s.mu_low_rank, &mut s.mu_wkvrg);
        b.lerp(current, previous, Rows(&s.mu_wkvrg), &mut s.x_wkvrg);

        b.linear_apart(&self.wkvrg, &[Tanh, Identity, Identity, Identity, Silu], &s.x_wkvrg, &mut s.wkvrg);
        b.linear_apart(&self.decay_up, &[Identity], &s.wkvrg, &mut s.w);
        b.wkv6(&self.wkv, &s.wkvrg, &s.w, spans, &mut state.wkv, &mut s.o);
        b.linear(&self.output, &s.o, AddTo(x));
    }
}

struct ChannelMixing<B: Backend> {
    norm: Norm<B>,
    mu_r: B::Vector,
    receptance: Linear<B>,
    mu_k: B::Vector,
    key: Linear<B>,
    value: Linear<B>,
}

impl<B: Backend> ChannelMixing<B> {
    fn bind(w: &mut Weights<B>, scope: &str) -> Self {
        Self {
            norm: w.layer_norm(&format!("{scope}norm"), EPSILON),
            mu_r: w.vector(&format!("{scope}mu_r")),
            receptance: w.linear(scope, &["receptance"]),
            mu_k: w.vector(&format!("{scope}mu_k")),
            key: w.linear(scope, &["key"]),
            value: w.linear(scope, &["value"]),
        }
    }

    fn forward(&self, b: &B, spans: &[Span], state: &mut State<B>, x: &mut B::Buffer, s: &mut Scratch<B::Buffer>) {
        s.shifted.fill(b, &self.norm, x, spans, &mut state.channel_shift);
        let Shifted { current, previous } = &s.shifted;

        b.lerp(current, previous, Fixed(&self.mu_r), &mut s.x_mu);
        b.linear(&self.receptance, &s.x_mu, Apply(&[Sigmoid], &mut s.r));
        b.lerp(current, previous, Fixed(&self.mu_k), &mut s.x_mu);
        b.linear(&self.key, &s.x_mu, Apply(&[ReluSquared], &mut s.k));
        b.linear(&self.value, &s.k, AddGated { gate: &s.r, out: x });
    }
}
