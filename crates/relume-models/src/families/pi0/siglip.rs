//! SigLIP: a vision transformer whose every patch becomes a token of the backbone.

use relume_compute::Epilogue::{AddTo, Store};
use relume_compute::{Activation, Backend, CacheShape, FeedForward, Linear, Norm, Result, Span};

use super::config::{EPSILON, Pi0};
use crate::contract::Weights;
use crate::layers::passes::room_for;
use crate::layers::stack::{Scratch, bidirectional};

pub struct Siglip<B: Backend> {
    patches: Linear<B>,
    positions: B::Table,
    layers: Vec<Layer<B>>,
    norm: Norm<B>,
    head: Linear<B>,
    /// One layer deep: no layer's keys are needed twice.
    pub cache: CacheShape,
}

struct Layer<B: Backend> {
    norm: Norm<B>,
    qkv: Linear<B>,
    out: Linear<B>,
    mlp: FeedForward<B>,
}

impl<B: Backend> Layer<B> {
    fn bind(mut w: Weights<B>) -> Self {
        let (norm, up, down) = (w.layer_norm("mlp_norm", EPSILON), w.linear("", &["up"]), w.linear("", &["down"]));
        Self {
            norm: w.layer_norm("norm", EPSILON),
            qkv: w.linear("", &["query", "key", "value"]),
            out: w.linear("", &["out"]),
            mlp: FeedForward { norm: Some(norm), up, activation: Activation::GeluTanh, down },
        }
    }
}

impl<B: Backend> Siglip<B> {
    pub fn bind(c: &Pi0, mut w: Weights<B>) -> Result<Self> {
        let head_size = c.vision_width / c.vision_heads;
        w.backend.check_head_size(head_size)?;
        Ok(Self {
            patches: w.linear("", &["patches"]),
            positions: w.table("positions"),
            layers: (0..c.vision_layers).map(|index| Layer::bind(w.within(&format!("{index}.")))).collect(),
            norm: w.layer_norm("norm", EPSILON),
            head: w.linear("", &["head"]),
            cache: CacheShape { layers: 1, heads: c.vision_heads, head_size, compact: w.quantized_matrices > 0 },
        })
    }

    /// From pictures of the trained size, each `[side, side, 3]`, to their tokens in `s.stream`.
    pub fn forward(&self, b: &B, c: &Pi0, pictures: &[&[u8]], cache: &mut B::Cache, s: &mut Scratch<B>) -> Result<()> {
        let rows = c.image_tokens();
        let spans = &Vec::from_iter((0..pictures.len()).map(|slot| Span { rows, position: 0, slot, keys: rows }));
        spans.iter().try_for_each(|span| b.reserve(cache, span.slot, room_for(rows)))?;
        let attention = bidirectional(self.cache.heads, self.cache.head_size);

        b.gather(&self.positions, &Vec::from_iter(0..rows as u32).repeat(pictures.len()), &mut s.stream);
        b.write(&patches(c, pictures), 3 * c.patch_size * c.patch_size, &mut s.hidden);
        b.linear(&self.patches, &s.hidden, AddTo(&mut s.stream));
        for layer in &self.layers {
            b.norm(&layer.norm, &s.stream, &mut s.normed);
            b.linear(&layer.qkv, &s.normed, Store(&mut s.qkv));
            b.append_kv(&s.qkv, spans, cache, 0);
            b.attend(&attention, &s.qkv, spans, cache, 0, &mut s.attended);
            b.linear(&layer.out, &s.attended, AddTo(&mut s.stream));
            b.feed_forward(&layer.mlp, &mut s.stream, [&mut s.normed, &mut s.hidden]);
        }
        b.norm(&self.norm, &s.stream, &mut s.normed);
        b.linear(&self.head, &s.normed, Store(&mut s.stream));
        Ok(())
    }
}

/// `[pictures · patches, patch rows · patch columns · 3]`, from -1 to 1.
fn patches(c: &Pi0, pictures: &[&[u8]]) -> Vec<f32> {
    let (line, run) = (3 * c.image_size, 3 * c.patch_size);
    let mut values = Vec::with_capacity(pictures.len() * line * c.image_size);
    for band in pictures.iter().flat_map(|picture| picture.chunks_exact(line * c.patch_size)) {
        for left in (0..line).step_by(run) {
            let bytes = band.chunks_exact(line).flat_map(|row| &row[left..left + run]);
            values.extend(bytes.map(|&byte| f32::from(byte) / 255.0 * 2.0 - 1.0));
        }
    }
    values
}
