//! T5's maths. Every block reads the normalised stream and adds to it; scores are not scaled, and there are no biases.

use std::sync::Arc;

use relume_compute::Epilogue::{AddTo, Apply, Store};
use relume_compute::{Activation, Attention, Backend, CacheShape, Linear, Mask, Norm, PositionBias, Site, Span};

use super::config::{Config, Side};
use super::naming::mlp_inputs;
use super::position;
use crate::contract::{Facts, Kind, Weights};
use crate::layers::stack::{Decoder, Encoder, Pass, Scratch};
use crate::layers::transformer::Transformer;

pub fn bind<B: Backend>(c: &Config, mut w: Weights<B>) -> Transformer<B> {
    let has_decoder = c.decoder_layers > 0;
    let kind = if has_decoder { Kind::EncoderDecoder { start: c.start_token } } else { Kind::Encoder };
    let (vocabulary, width, context, end_tokens) = (c.vocabulary, c.width, c.context, c.end_tokens.clone());
    Transformer {
        facts: Facts { kind, vocabulary, width, context, end_tokens, float_matrices: w.float_matrices },
        embedding: w.table("embedding"),
        cache: CacheShape {
            layers: c.decoder_layers,
            heads: c.heads,
            head_size: c.head_size,
            compact: w.quantized_matrices > 0,
        },
        encoder: Some(Box::new(EncoderStack::bind(c, &mut w))),
        decoder: has_decoder.then(|| (Box::new(DecoderStack::bind(c, &mut w)) as _, w.linear("", &["head"]))),
        logit_cap: None,
        backend: w.backend,
    }
}

pub struct EncoderStack<B: Backend> {
    layers: Vec<(SelfAttention<B>, Mlp<B>)>,
    norm: Norm<B>,
}

impl<B: Backend> EncoderStack<B> {
    pub fn bind(c: &Config, w: &mut Weights<B>) -> Self {
        let layers = SelfAttention::bind_all(c, w, Side::Encoder).into_iter().enumerate();
        Self {
            layers: layers.map(|(i, attention)| (attention, Mlp::bind(c, w, &format!("encoder.{i}.mlp.")))).collect(),
            norm: w.rms_norm("encoder.norm", c.epsilon),
        }
    }
}

impl<B: Backend> Encoder<B> for EncoderStack<B> {
    fn depth(&self) -> usize {
        self.layers.len()
    }

    fn layer(&self, b: &B, index: usize, spans: &[Span], cache: &mut B::Cache, s: &mut Scratch<B>) {
        let (attention, mlp) = &self.layers[index];
        if index == 0 {
            b.dropout(Site::Embedding, &mut s.stream);
        }
        attention.forward(b, spans, cache, 0, s);
        mlp.forward(b, s);
        if index + 1 == self.depth() {
            b.norm(&self.norm, &s.stream, &mut s.normed);
            b.dropout(Site::Output, &mut s.normed);
        }
    }
}

struct DecoderStack<B: Backend> {
    layers: Vec<(SelfAttention<B>, CrossAttention<B>, Mlp<B>)>,
    norm: Norm<B>,
    output_scale: Option<f32>,
}

impl<B: Backend> DecoderStack<B> {
    fn bind(c: &Config, w: &mut Weights<B>) -> Self {
        let layers = SelfAttention::bind_all(c, w, Side::Decoder).into_iter().enumerate().map(|(i, attention)| {
            let cross = CrossAttention::bind(c, w, &format!("decoder.{i}.cross."));
            (attention, cross, Mlp::bind(c, w, &format!("decoder.{i}.mlp.")))
        });
        Self {
            layers: layers.collect(),
            norm: w.rms_norm("decoder.norm", c.epsilon),
            output_scale: c.scale_output.then(|| (c.width as f32).sqrt().recip()),
        }
    }
}

impl<B: Backend> Decoder<B> for DecoderStack<B> {
    fn forward(&self, b: &B, pass: &mut Pass<'_, B>, s: &mut Scratch<B>) {
        b.dropout(Site::Embedding, &mut s.stream);
        for (index, (attention, cross, mlp)) in self.layers.iter().enumerate() {
            attention.forward(b, pass.spans, pass.cache, index, s);
            cross.forward(b, pass.source_spans, pass.sources, index, s);
            if index + 1 == self.layers.len() {
                s.keep_only(b, pass.wanted);
            }
            mlp.forward(b, s);
        }
        b.norm(&self.norm, &s.stream, &mut s.normed);
        b.dropout(Site::Output, &mut s.normed);
        if let Some(factor) = self.output_scale {
            b.scale(factor, &mut s.normed);
        }
    }

    fn read_source(&self, b: &B, spans: &[Span], sources: &mut B::Cache, s: &mut Scratch<B>) {
        for (index, (_, cross, _)) in self.layers.iter().enumerate() {
            b.linear(&cross.key_value, &s.normed, Store(&mut s.qkv));
            b.append_kv(&s.qkv, spans, sources, index);
        }
    }
}

fn unscaled<B: Backend>(heads: usize, mask: Mask, bias: Option<&PositionBias<B>>) -> Attention<'_, B> {
    Attention { heads, scale: 1.0, soft_cap: None, mask, bias, dropout: Some(Site::AttentionWeights) }
}

struct SelfAttention<B: Backend> {
    norm: Norm<B>,
    qkv: Linear<B>,
    out: Linear<B>,
    bias: Arc<PositionBias<B>>,
    heads: usize,
    mask: Mask,
}

impl<B: Backend> SelfAttention<B> {
    /// Those of a whole side, because a layer without a position bias of its own shares the first's.
    fn bind_all(c: &Config, w: &mut Weights<B>, side: Side) -> Vec<Self> {
        let mut all = Vec::<Self>::new();
        for index in 0..c.layers(side) {
            let scope = format!("{}.{index}.", side.name());
            let bias = if index == 0 || c.bias_per_layer {
                let table = w.picked(&format!("{scope}position_bias"), Some(&position::by_distance(side, c)));
                Arc::new(PositionBias { table, reach: c.max_distance })
            } else {
                all[0].bias.clone()
            };
            let scope = format!("{scope}attention.");
            all.push(Self {
                norm: w.rms_norm(&format!("{scope}norm"), c.epsilon),
                qkv: w.linear(&scope, &["query", "key", "value"]),
                out: w.linear(&scope, &["out"]).dropping(Site::Residual),
                bias,
                heads: c.heads,
                mask: if side == Side::Decoder { Mask::Causal } else { Mask::None },
            });
        }
        all
    }

    fn forward(&self, b: &B, spans: &[Span], cache: &mut B::Cache, layer: usize, s: &mut Scratch<B>) {
        b.norm(&self.norm, &s.stream, &mut s.normed);
        b.linear(&self.qkv, &s.normed, Store(&mut s.qkv));
        b.append_kv(&s.qkv, spans, cache, layer);
        b.attend(&unscaled(self.heads, self.mask, Some(&self.bias)), &s.qkv, spans, cache, layer, &mut s.attended);
        b.linear(&self.out, &s.attended, AddTo(&mut s.stream));
    }
}

struct CrossAttention<B: Backend> {
    norm: Norm<B>,
    query: Linear<B>,
    key_value: Linear<B>,
    out: Linear<B>,
    heads: usize,
}

impl<B: Backend> CrossAttention<B> {
    fn bind(c: &Config, w: &mut Weights<B>, scope: &str) -> Self {
        Self {
            norm: w.rms_norm(&format!("{scope}norm"), c.epsilon),
            query: w.linear(scope, &["query"]),
            key_value: w.linear(scope, &["key", "value"]),
            out: w.linear(scope, &["out"]).dropping(Site::Residual),
            heads: c.heads,
        }
    }

    fn forward(&self, b: &B, spans: &[Span], sources: &B::Cache, layer: usize, s: &mut Scratch<B>) {
        b.norm(&self.norm, &s.stream, &mut s.normed);
        b.linear(&self.query, &s.normed, Store(&mut s.qkv));
        b.attend(&unscaled(self.heads, Mask::None, None), &s.qkv, spans, sources, layer, &mut s.attended);
        b.linear(&self.out, &s.attended, AddTo(&mut s.stream));
    }
}

struct Mlp<B: Backend> {
    norm: Norm<B>,
    up: Linear<B>,
    activations: Vec<Activation>,
    down: Linear<B>,
}

impl<B: Backend> Mlp<B> {
    fn bind(c: &Config, w: &mut Weights<B>, scope: &str) -> Self {
        Self {
            norm: w.rms_norm(&format!("{scope}norm"), c.epsilon),
            up: w.linear(scope, mlp_inputs(c.activations.len())).dropping(Site::Hidden),
            activations: c.activations.iter().map(|named| named.0).collect(),
            down: w.linear(scope, &["wo"]).dropping(Site::Residual),
        }
    }

    fn forward(&self, b: &B, s: &mut Scratch<B>) {
        b.norm(&self.norm, &s.stream, &mut s.normed);
        b.linear(&self.up, &s.normed, Apply(&self.activations, &mut s.hidden));
        b.linear(&self.down, &s.hidden, AddTo(&mut s.stream));
    }
}
