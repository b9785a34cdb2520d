//! RWKV-7's block ("RWKV-7 'Goose'", section 4). Only WKV is sequential: all else is a product over every token.

use relume_compute::Activation::{Identity, ReluSquared, Sigmoid, Tanh};
use relume_compute::Epilogue::{AddTo, Apply, Store};
use relume_compute::LerpWeights::{Fixed, Rows};
use relume_compute::{Backend, Linear, Norm, Span, Wkv7, Wkv7Inputs};

use super::config::Config;
use crate::contract::Weights;
use crate::families::rwkv::model::{Block, Shifted, State};
use crate::families::rwkv::stack::EPSILON;

pub struct Layer<B: Backend> {
    time: TimeMixing<B>,
    channel: ChannelMixing<B>,
}

impl<B: Backend> Layer<B> {
    pub fn bind(c: &Config, w: &mut Weights<B>, index: usize) -> Self {
        Self { time: TimeMixing::bind(c, w, index), channel: ChannelMixing::bind(w, &format!("{index}.channel.")) }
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
    /// `[tokens, 5 · width]`: lerps of each token with the one before.
    x_wagrk: Buffer,
    /// `[tokens, three ranks + 2 · width]`: the low ranks of `w`, `a` and `g`, then `r` and `k`.
    wagrk: Buffer,
    /// `[tokens, 3 · width]`: the decay's exponent, the in-context learning rate, and the gate.
    wag: Buffer,
    /// `[tokens, width]`: the lerp that the value is made of.
    x_v: Buffer,
    /// `[tokens, width]`: the first layer's value, which every later one takes some of.
    v_first: Buffer,
    /// `[tokens, width]`: a later layer's own value.
    v_own: Buffer,
    /// `[tokens, value_rank]`.
    v_low_rank: Buffer,
    /// `[tokens, width]`: how much of `v_first` is taken.
    v_gate: Buffer,
    /// `[tokens, width]`.
    v: Buffer,
    /// `[tokens, width]`: the heads' outputs, normalised and gated.
    o: Buffer,
    /// `[tokens, width]`: the lerp that the key of channel mixing is made of.
    x_k: Buffer,
    /// `[tokens, hidden]`: that key.
    k: Buffer,
}

struct TimeMixing<B: Backend> {
    norm: Norm<B>,
    mu_wagrk: B::Vector,
    wagrk: Linear<B>,
    wag_up: Linear<B>,
    mu_v: B::Vector,
    value: Linear<B>,
    /// The two factors of the LoRA that gates `v_first`. The first layer has none.
    value_residual: Option<[Linear<B>; 2]>,
    wkv: Wkv7<B>,
    output: Linear<B>,
}

impl<B: Backend> TimeMixing<B> {
    fn bind(c: &Config, w: &mut Weights<B>, index: usize) -> Self {
        let scope = &format!("{index}.time.");
        let mu_wagrk = ["w", "a", "g", "r", "k"].map(|name| format!("{scope}mu_{name}"));
        Self {
            norm: w.layer_norm(&format!("{scope}norm"), EPSILON),
            mu_wagrk: w.joined(&mu_wagrk.each_ref().map(String::as_str)),
            wagrk: w.linear(scope, &["w_down", "a_down", "g_down", "receptance", "key"]),
            wag_up: w.linear(scope, &["w_up", "a_up", "g_up"]),
            mu_v: w.vector(&format!("{scope}mu_v")),
            value: w.linear(scope, &["value"]),
            value_residual: (index > 0).then(|| ["v_down", "v_up"].map(|name| w.linear(scope, &[name]))),
            wkv: Wkv7 {
                head_size: c.head_size,
                k_k: w.vector(&format!("{scope}k_k")),
                k_a: w.vector(&format!("{scope}k_a")),
                r_k: w.vector(&format!("{scope}r_k")),
                key_epsilon: c.key_epsilon,
                norm: w.layer_norm(&format!("{scope}head_norm"), c.head_epsilon),
            },
            output: w.linear(scope, &["output"]),
        }
    }

    fn forward(&self, b: &B, spans: &[Span], state: &mut State<B>, x: &mut B::Buffer, s: &mut Scratch<B::Buffer>) {
        s.shifted.fill(b, &self.norm, x, spans, &mut state.time_shift);
        let Shifted { current, previous } = &s.shifted;

        b.lerp(current, previous, Fixed(&self.mu_wagrk), &mut s.x_wagrk);
        b.linear_apart(&self.wagrk, &[Tanh, Identity, Sigmoid, Identity, Identity], &s.x_wagrk, &mut s.wagrk);
        b.linear_apart(&self.wag_up, &[Sigmoid, Sigmoid, Identity], &s.wagrk, &mut s.wag);

        b.lerp(current, previous, Fixed(&self.mu_v), &mut s.x_v);
        let v = if let Some([down, up]) = &self.value_residual {
            b.linear(&self.value, &s.x_v, Store(&mut s.v_own));
            b.linear(down, &s.x_v, Store(&mut s.v_low_rank));
            b.linear(up, &s.v_low_rank, Apply(&[Sigmoid], &mut s.v_gate));
            b.lerp(&s.v_own, &s.v_first, Rows(&s.v_gate), &mut s.v);
            &s.v
        } else {
            b.linear(&self.value, &s.x_v, Store(&mut s.v_first));
            &s.v_first
        };

        b.wkv7(&self.wkv, Wkv7Inputs { rk: &s.wagrk, v, wag: &s.wag }, spans, &mut state.wkv, &mut s.o);
        b.linear(&self.output, &s.o, AddTo(x));
    }
}

struct ChannelMixing<B: Backend> {
    norm: Norm<B>,
    mu_k: B::Vector,
    key: Linear<B>,
    value: Linear<B>,
}

impl<B: Backend> ChannelMixing<B> {
    fn bind(w: &mut Weights<B>, scope: &str) -> Self {
        Self {
            norm: w.layer_norm(&format!("{scope}norm"), EPSILON),
            mu_k: w.vector(&format!("{scope}mu_k")),
            key: w.linear(scope, &["key"]),
            value: w.linear(scope, &["value"]),
        }
    }

    fn forward(&self, b: &B, spans: &[Span], state: &mut State<B>, x: &mut B::Buffer, s: &mut Scratch<B::Buffer>) {
        s.shifted.fill(b, &self.norm, x, spans, &mut state.channel_shift);
        b.lerp(&s.shifted.current, &s.shifted.previous, Fixed(&self.mu_k), &mut s.x_k);
        b.linear(&self.key, &s.x_k, Apply(&[ReluSquared], &mut s.k));
        b.linear(&self.value, &s.k, AddTo(x));
    }
}
