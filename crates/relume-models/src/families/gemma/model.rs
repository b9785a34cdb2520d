//! Gemma's maths: Llama's layer, in which Gemma 2 and 3 also normalise what attention and the MLP add to the stream.

use relume_compute::Epilogue::{AddTo, Store};
use relume_compute::{Backend, Linear, Mask, Norm};
use relume_diagnostic::Result;

use super::config::Gemma;
use crate::contract::{Network, Weights};
use crate::layers::causal::{self, Config, GatedMlp, SelfAttention};
use crate::layers::rope::Rotary;
use crate::layers::stack::{Decoder, Pass, Scratch};

pub fn bind<B: Backend>(c: &Gemma, mut w: Weights<B>) -> Result<Network> {
    let stack = Stack {
        embedding_scale: (c.decoder.width as f32).sqrt(),
        rotaries: [c.decoder.rotary()?].into_iter().chain(c.local_rotary()?).collect(),
        layers: (0..c.decoder.layers).map(|index| Layer::bind(c, &mut w, index)).collect(),
        norm: norm(&c.decoder, &mut w, "norm"),
    };
    causal::with_stack(&c.decoder, stack, c.logit_cap, w)
}

/// An RMS norm that multiplies by one more than its weight.
pub fn norm<B: Backend>(c: &Config, w: &mut Weights<B>, name: &str) -> Norm<B> {
    Norm { scale: w.plus_one(name), bias: None, centred: false, epsilon: c.epsilon }
}

struct Stack<B: Backend> {
    embedding_scale: f32,
    /// The global layers' RoPE, and then the local ones' if they have their own.
    rotaries: Vec<Rotary>,
    layers: Vec<Layer<B>>,
    norm: Norm<B>,
}

impl<B: Backend> Decoder<B> for Stack<B> {
    fn forward(&self, b: &B, pass: &mut Pass<'_, B>, s: &mut Scratch<B>) {
        for (rotary, angles) in self.rotaries.iter().zip(&mut s.angles) {
            rotary.write_angles(b, pass.spans, pass.lengths, angles);
        }
        b.scale(self.embedding_scale, &mut s.stream);
        self.layers.iter().for_each(|layer| layer.forward(b, pass, s));
        b.norm(&self.norm, &s.stream, &mut s.normed);
    }
}

struct Layer<B: Backend> {
    norm: Norm<B>,
    attention: SelfAttention<B>,
    post_attention_norm: Option<Norm<B>>,
    mlp_norm: Norm<B>,
    mlp: GatedMlp<B>,
    post_mlp_norm: Option<Norm<B>>,
}

impl<B: Backend> Layer<B> {
    fn bind(c: &Gemma, w: &mut Weights<B>, index: usize) -> Self {
        let (d, is_global) = (&c.decoder, c.is_global(index));
        let mut attention = SelfAttention::bind(d, w, index, norm);
        attention.scale = c.query_scalar.sqrt().recip() as f32;
        attention.soft_cap = c.attention_cap;
        attention.mask = d.window.filter(|_| !is_global).map_or(Mask::Causal, Mask::Window);
        attention.rotary = usize::from(!is_global && c.local_rope_theta.is_some());
        let mlp = GatedMlp::bind(d, w, index);
        let mut norm = |name: &str| norm(d, w, &format!("{index}.{name}"));
        Self {
            norm: norm("norm"),
            attention,
            post_attention_norm: c.has_post_norms().then(|| norm("post_attention_norm")),
            mlp_norm: norm("mlp_norm"),
            mlp,
            post_mlp_norm: c.has_post_norms().then(|| norm("post_mlp_norm")),
        }
    }

    fn forward(&self, b: &B, pass: &mut Pass<'_, B>, s: &mut Scratch<B>) {
        b.norm(&self.norm, &s.stream, &mut s.normed);
        self.attention.attend(b, pass, s);
        add(b, &self.attention.out, &s.attended, &self.post_attention_norm, [&mut s.qkv, &mut s.normed], &mut s.stream);

        b.norm(&self.mlp_norm, &s.stream, &mut s.normed);
        self.mlp.expand(b, s);
        add(b, &self.mlp.down, &s.hidden, &self.post_mlp_norm, [&mut s.qkv, &mut s.normed], &mut s.stream);
    }
}

/// `stream += norm(linear(x))`, or without the norm.
fn add<B: Backend>(
    b: &B,
    linear: &Linear<B>,
    x: &B::Buffer,
    norm: &Option<Norm<B>>,
    [product, normed]: [&mut B::Buffer; 2],
    stream: &mut B::Buffer,
) {
    let Some(norm) = norm else { return b.linear(linear, x, AddTo(stream)) };
    b.linear(linear, x, Store(product));
    b.norm(norm, product, normed);
    b.add(1.0, normed, stream);
}
