//! Octo's transformer: layer norm before attention and before the MLP, and both add to the stream.

use relume_compute::Epilogue::{AddTo, Store};
use relume_compute::{Activation, Backend, CacheShape, FeedForward, Linear, Norm, Result, Span};

use super::config::Config;
use super::tokenizer::EPSILON;
use crate::contract::Weights;
use crate::layers::passes::room_for;
use crate::layers::stack::{Scratch, bidirectional};

pub struct Transformer<B: Backend> {
    pub blocks: Vec<Block<B>>,
    pub norm: Norm<B>,
}

impl<B: Backend> Transformer<B> {
    pub fn bind(c: &Config, w: &mut Weights<B>) -> Self {
        let mut block = |index| Block {
            norm: w.layer_norm(&format!("blocks.{index}.attention.norm"), EPSILON),
            attention: SelfAttention::bind(w, &format!("blocks.{index}.attention."), c.width, c.heads),
            mlp: Mlp::bind(w, &format!("blocks.{index}.mlp."), Activation::GeluTanh),
        };
        Self { blocks: (0..c.layers).map(&mut block).collect(), norm: w.layer_norm("norm", EPSILON) }
    }

    /// From so many `tokens` in `s.stream` to their outputs in `s.normed`. `kv` has room for them all.
    pub fn forward(&self, b: &B, tokens: usize, mask: &[MaskRow], kv: &mut KvCache<B>, s: &mut Scratch<B>) {
        for Block { norm, attention, mlp } in &self.blocks {
            b.norm(norm, &s.stream, &mut s.normed);
            b.linear(&attention.query, &s.normed, Store(&mut s.qkv));
            b.linear(&attention.key_value, &s.normed, Store(&mut kv.rows));
            attention.attend_masked(b, tokens, mask, kv, s);
            b.linear(&attention.out, &s.attended, AddTo(&mut s.stream));
            mlp.forward(b, s);
        }
        b.norm(&self.norm, &s.stream, &mut s.normed);
    }
}

pub struct Block<B: Backend> {
    pub norm: Norm<B>,
    pub attention: SelfAttention<B>,
    pub mlp: Mlp<B>,
}

/// A row of blocks in an attention mask: consecutive queries, and the keys that they all see.
pub struct MaskRow {
    pub queries: Vec<u32>,
    /// How many keys they see at the start of the KV cache.
    pub cached: usize,
    /// The further ones, as rows of the stream.
    pub keys: Vec<u32>,
}

/// Queries are apart from keys and values, as a control step needs few of them in the last block.
pub struct SelfAttention<B: Backend> {
    pub query: Linear<B>,
    pub key_value: Linear<B>,
    pub out: Linear<B>,
    heads: usize,
    head_size: usize,
}

impl<B: Backend> SelfAttention<B> {
    pub fn bind(w: &mut Weights<B>, scope: &str, width: usize, heads: usize) -> Self {
        Self {
            query: w.linear(scope, &["query"]),
            key_value: w.linear(scope, &["key", "value"]),
            out: w.linear(scope, &["out"]),
            heads,
            head_size: width / heads,
        }
    }

    /// Each span of `queries` sees a start of the cache.
    pub fn attend(&self, b: &B, queries: &B::Buffer, spans: &[Span], cache: &B::Cache, out: &mut B::Buffer) {
        b.attend(&bidirectional(self.heads, self.head_size), queries, spans, cache, 0, out);
    }

    /// From queries in `s.qkv` and keys in `kv.rows` to the same rows of `s.attended`, which has so many `rows`.
    pub fn attend_masked(&self, b: &B, rows: usize, mask: &[MaskRow], kv: &mut KvCache<B>, s: &mut Scratch<B>) {
        let [selected, attended] = &mut kv.scratch;
        for MaskRow { queries, cached, keys } in mask {
            let visible = cached + keys.len();
            b.select(&kv.rows, keys, selected);
            b.append_kv(selected, &[span(keys.len(), *cached, visible)], &mut kv.cache, 0);
            b.select(&s.qkv, queries, selected);
            self.attend(b, selected, &[span(queries.len(), 0, visible)], &kv.cache, attended);
            b.place(attended, queries[0] as usize, rows, &mut s.attended);
        }
    }
}

pub struct Mlp<B: Backend>(FeedForward<B>);

impl<B: Backend> Mlp<B> {
    pub fn bind(w: &mut Weights<B>, scope: &str, activation: Activation) -> Self {
        let norm = format!("{scope}norm");
        let norm = w.has(&norm).then(|| w.layer_norm(&norm, EPSILON));
        Self(FeedForward { norm, up: w.linear(scope, &["up"]), activation, down: w.linear(scope, &["down"]) })
    }

    pub fn forward(&self, b: &B, s: &mut Scratch<B>) {
        b.feed_forward(&self.0, &mut s.stream, [&mut s.normed, &mut s.hidden]);
    }
}

/// A KV cache of one layer and one slot, which each block fills anew.
pub struct KvCache<B: Backend> {
    pub cache: B::Cache,
    /// For each row of the stream, its keys and then its values.
    pub rows: B::Buffer,
    scratch: [B::Buffer; 2],
}

impl<B: Backend> KvCache<B> {
    pub fn new(b: &B, heads: usize, head_size: usize, compact: bool) -> Self {
        let cache = b.cache(CacheShape { layers: 1, heads, head_size, compact });
        Self { cache, rows: Default::default(), scratch: Default::default() }
    }

    pub fn reserve(&mut self, b: &B, positions: usize) -> Result<()> {
        b.reserve(&mut self.cache, 0, room_for(positions))
    }
}

/// Rows of the one slot that a [`KvCache`] has.
pub fn span(rows: usize, position: usize, keys: usize) -> Span {
    Span { rows, position, slot: 0, keys }
}
