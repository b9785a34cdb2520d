//! Self-attention with RoPE, the gated MLP, and a stack of any layer that is built from them.

use relume_compute::Epilogue::{AddTo, Apply, Store};
use relume_compute::{Activation, Attention, Backend, CacheShape, Linear, Mask, Norm};
use relume_diagnostic::Result;

use super::config::Config;
use crate::contract::{Facts, Kind, Network, Weights};
use crate::layers::rope::Rotary;
use crate::layers::stack::{Decoder, Pass, Scratch};
use crate::layers::transformer::Transformer;

/// A family's layer.
pub trait Layer<B: Backend>: Send + Sync + 'static {
    fn bind(c: &Config, w: &mut Weights<B>, index: usize) -> Self;
    /// The family's kind of norm.
    fn bind_norm(c: &Config, w: &mut Weights<B>, name: &str) -> Norm<B>;
    fn forward(&self, b: &B, pass: &mut Pass<'_, B>, s: &mut Scratch<B>);
}

pub fn bind<B: Backend, L: Layer<B>>(c: &Config, mut w: Weights<B>) -> Result<Network> {
    let stack = Stack {
        layers: (0..c.layers).map(|index| L::bind(c, &mut w, index)).collect(),
        norm: L::bind_norm(c, &mut w, "norm"),
        rotary: c.rotary().expect("the config was checked"),
    };
    with_stack(c, stack, None, w)
}

/// Puts a stack between the embedding and the head, whose logits may have a soft cap.
pub fn with_stack<B: Backend>(
    c: &Config,
    stack: impl Decoder<B> + 'static,
    soft_cap: Option<f32>,
    mut w: Weights<B>,
) -> Result<Network> {
    w.backend.check_head_size(c.head_size())?;
    let (vocabulary, width, context, end_tokens) = (c.vocabulary, c.width, c.context, c.end_tokens.clone());
    let (heads, head_size) = (c.key_value_heads(), c.head_size());
    Ok(Network::Language(Box::new(Transformer {
        facts: Facts { kind: Kind::Decoder, vocabulary, width, context, end_tokens, float_matrices: w.float_matrices },
        embedding: w.table("embedding"),
        cache: CacheShape { layers: c.layers, heads, head_size, compact: w.quantized_matrices > 0 },
        encoder: None,
        logit_cap: soft_cap,
        decoder: Some((Box::new(stack), w.linear("", &["head"]))),
        backend: w.backend,
    })))
}

struct Stack<B: Backend, L> {
    layers: Vec<L>,
    norm: Norm<B>,
    rotary: Rotary,
}

impl<B: Backend, L: Layer<B>> Decoder<B> for Stack<B, L> {
    fn forward(&self, b: &B, pass: &mut Pass<'_, B>, s: &mut Scratch<B>) {
        self.rotary.write_angles(b, pass.spans, pass.lengths, &mut s.angles[0]);
        self.layers.iter().for_each(|layer| layer.forward(b, pass, s));
        b.norm(&self.norm, &s.stream, &mut s.normed);
    }

    fn long_after(&self) -> Option<usize> {
        self.rotary.long_after
    }

    fn starts_alike(&self, a: usize, b: usize) -> bool {
        self.rotary.rotates_alike(a, b)
    }
}

pub struct SelfAttention<B: Backend> {
    qkv: Linear<B>,
    /// For the queries and the keys.
    head_norms: Option<[Norm<B>; 2]>,
    pub out: Linear<B>,
    heads: usize,
    key_value_heads: usize,
    head_size: usize,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub mask: Mask,
    /// Which of the pass's angles it rotates by.
    pub rotary: usize,
    layer: usize,
    is_last: bool,
}

impl<B: Backend> SelfAttention<B> {
    /// Its heads are normalised, if at all, with the family's kind of `norm`.
    pub fn bind(
        c: &Config,
        w: &mut Weights<B>,
        layer: usize,
        norm: fn(&Config, &mut Weights<B>, &str) -> Norm<B>,
    ) -> Self {
        let scope = format!("{layer}.");
        Self {
            qkv: w.linear(&scope, &["query", "key", "value"]),
            head_norms: (c.head_norms)
                .then(|| ["query_norm", "key_norm"].map(|name| norm(c, w, &format!("{scope}{name}")))),
            out: w.linear(&scope, &["out"]),
            heads: c.heads,
            key_value_heads: c.key_value_heads(),
            head_size: c.head_size(),
            scale: (c.head_size() as f32).sqrt().recip(),
            soft_cap: None,
            mask: c.mask(layer),
            rotary: 0,
            layer,
            is_last: layer + 1 == c.layers,
        }
    }

    /// `s.stream += out(attention(s.normed))`.
    pub fn forward(&self, b: &B, pass: &mut Pass<'_, B>, s: &mut Scratch<B>) {
        self.attend(b, pass, s);
        b.linear(&self.out, &s.attended, AddTo(&mut s.stream));
    }

    /// `s.attended = attention(s.normed)`.
    pub fn attend(&self, b: &B, pass: &mut Pass<'_, B>, s: &mut Scratch<B>) {
        let &Self { heads, key_value_heads, head_size, scale, soft_cap, mask, layer, .. } = self;
        b.linear(&self.qkv, &s.normed, Store(&mut s.qkv));
        if let Some([queries, keys]) = &self.head_norms {
            b.norm_heads(queries, 0..heads * head_size, &mut s.qkv);
            b.norm_heads(keys, heads * head_size..(heads + key_value_heads) * head_size, &mut s.qkv);
        }
        b.rope(&s.angles[self.rotary].0, heads + key_value_heads, head_size, &mut s.qkv);
        b.append_kv(&s.qkv, pass.spans, pass.cache, layer);
        let attention = Attention { heads, scale, soft_cap, mask, bias: None, dropout: None };
        b.attend(&attention, &s.qkv, pass.spans, pass.cache, layer, &mut s.attended);
        if self.is_last {
            s.keep_only(b, pass.wanted);
        }
    }
}

/// `down(activation(gate(x)) · up(x))`.
pub struct GatedMlp<B: Backend> {
    gate_up: Linear<B>,
    activations: [Activation; 2],
    pub down: Linear<B>,
}

impl<B: Backend> GatedMlp<B> {
    pub fn bind(c: &Config, w: &mut Weights<B>, layer: usize) -> Self {
        let scope = format!("{layer}.");
        Self {
            gate_up: w.linear(&scope, &["gate", "up"]),
            activations: [c.activation.0, Activation::Identity],
            down: w.linear(&scope, &["down"]),
        }
    }

    /// `s.stream += mlp(s.normed)`.
    pub fn forward(&self, b: &B, s: &mut Scratch<B>) {
        self.expand(b, s);
        b.linear(&self.down, &s.hidden, AddTo(&mut s.stream));
    }

    /// `s.hidden = activation(gate(s.normed)) · up(s.normed)`.
    pub fn expand(&self, b: &B, s: &mut Scratch<B>) {
        b.linear(&self.gate_up, &s.normed, Apply(&self.activations, &mut s.hidden));
    }
}
