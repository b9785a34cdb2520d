//! Octo's transformer: layer norm before attention and before the MLP, and both add to the stream.

use relume_compute::Epilogue::{AddTo, Store};
use relume_compute::{Activation, Attention, Backend, CacheShape, Capacity, FeedForward, Linear, Mask, Norm, Result};

use super::config::Config;
use super::sequence::{Plan, Sequence, span};
use super::tokenizer::EPSILON;
use crate::contract::Weights;
use crate::layers::stack::Scratch;

/// A cache of one layer and one slot: no key outlives its block, because a sliding window changes them all.
pub struct Keys<B: Backend> {
    pub cache: B::Cache,
    /// A row's keys, then its values.
    pub rows: B::Buffer,
    /// A few rows taken aside, and what they attend to.
    aside: [B::Buffer; 2],
}

impl<B: Backend> Keys<B> {
    pub fn new(b: &B, heads: usize, head_size: usize) -> Self {
        let cache = b.cache(CacheShape { layers: 1, heads, head_size, compact: false });
        Self { cache, rows: Default::default(), aside: Default::default() }
    }

    pub fn reserve(&mut self, b: &B, positions: usize) -> Result<()> {
        b.reserve(&mut self.cache, 0, Capacity { held: 0, certain: positions, possible: positions })
    }

    /// Puts what is known for a block at the start of the cache, and returns the position after it.
    fn recall(&mut self, b: &B, known: &[&KnownKeys<B>], block: usize) -> usize {
        known.iter().fold(0, |position, KnownKeys { tokens, by_block }| {
            b.append_kv(&by_block[block], &[span(*tokens, position, position + tokens)], &mut self.cache, 0);
            position + tokens
        })
    }
}

/// The keys and values of tokens that see nothing after them: a task's, or those of a window's first frames.
pub struct KnownKeys<B: Backend> {
    pub tokens: usize,
    by_block: Vec<B::Buffer>,
}

/// Queries are apart from keys and values, as the last block needs few of them.
pub struct SelfAttention<B: Backend> {
    pub query: Linear<B>,
    pub key_value: Linear<B>,
    pub out: Linear<B>,
    heads: usize,
    scale: f32,
}

impl<B: Backend> SelfAttention<B> {
    pub fn bind(w: &mut Weights<B>, scope: &str, width: usize, heads: usize) -> Self {
        Self {
            query: w.linear(scope, &["query"]),
            key_value: w.linear(scope, &["key", "value"]),
            out: w.linear(scope, &["out"]),
            heads,
            scale: ((width / heads) as f32).sqrt().recip(),
        }
    }

    /// From the queries' input in `s.normed` to `s.attended`. The cache holds the shared keys.
    pub fn attend(&self, b: &B, plan: &Plan, keys: &mut Keys<B>, s: &mut Scratch<B>) {
        let attention = Attention {
            heads: self.heads,
            scale: self.scale,
            soft_cap: None,
            mask: Mask::None,
            bias: None,
            dropout: None,
        };
        b.linear(&self.query, &s.normed, Store(&mut s.qkv));
        b.attend(&attention, &s.qkv, &plan.spans, &keys.cache, 0, &mut s.attended);
        let ([taken, attended], rows) = (&mut keys.aside, plan.spans.iter().map(|span| span.rows).sum());
        for aside in &plan.asides {
            let seen = aside.position + aside.keys.len();
            b.select(&keys.rows, &aside.keys, taken);
            b.append_kv(taken, &[span(aside.keys.len(), aside.position, seen)], &mut keys.cache, 0);
            b.select(&s.qkv, &aside.queries, taken);
            b.attend(&attention, taken, &[span(aside.queries.len(), 0, seen)], &keys.cache, 0, attended);
            b.place(attended, aside.queries[0] as usize, rows, &mut s.attended);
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

struct Block<B: Backend> {
    norm: Norm<B>,
    attention: SelfAttention<B>,
    mlp: Mlp<B>,
}

impl<B: Backend> Block<B> {
    /// The first half: `rows` keys and values, which go to `position` of the cache.
    fn make_keys(&self, b: &B, rows: usize, position: usize, keys: &mut Keys<B>, s: &mut Scratch<B>) {
        b.norm(&self.norm, &s.stream, &mut s.normed);
        b.linear(&self.attention.key_value, &s.normed, Store(&mut keys.rows));
        b.append_kv(&keys.rows, &[span(rows, position, position + rows)], &mut keys.cache, 0);
    }

    fn update(&self, b: &B, plan: &Plan, keys: &mut Keys<B>, s: &mut Scratch<B>) {
        self.attention.attend(b, plan, keys, s);
        b.linear(&self.attention.out, &s.attended, AddTo(&mut s.stream));
        self.mlp.forward(b, s);
    }
}

pub struct Blocks<B: Backend> {
    blocks: Vec<Block<B>>,
    norm: Norm<B>,
}

impl<B: Backend> Blocks<B> {
    pub fn bind(c: &Config, w: &mut Weights<B>) -> Self {
        let mut block = |index| Block {
            norm: w.layer_norm(&format!("blocks.{index}.attention.norm"), EPSILON),
            attention: SelfAttention::bind(w, &format!("blocks.{index}.attention."), c.width, c.heads),
            mlp: Mlp::bind(w, &format!("blocks.{index}.mlp."), Activation::GeluTanh),
        };
        Self { blocks: (0..c.layers).map(&mut block).collect(), norm: w.layer_norm("norm", EPSILON) }
    }

    /// For the tokens in `s.stream`, which come after the `known` ones and attend as `plan` says.
    pub fn know(
        &self,
        b: &B,
        known: &[&KnownKeys<B>],
        plan: &Plan,
        keys: &mut Keys<B>,
        s: &mut Scratch<B>,
    ) -> Result<KnownKeys<B>> {
        let (tokens, mut by_block) = (plan.spans.iter().map(|span| span.rows).sum(), Vec::new());
        keys.reserve(b, known.iter().map(|known| known.tokens).sum::<usize>() + tokens)?;
        for (index, block) in self.blocks.iter().enumerate() {
            block.make_keys(b, tokens, keys.recall(b, known, index), keys, s);
            by_block.push(std::mem::take(&mut keys.rows));
            if index + 1 < self.blocks.len() {
                block.update(b, plan, keys, s);
            }
        }
        Ok(KnownKeys { tokens, by_block })
    }

    /// From the sequence's tokens in `s.stream` to its wanted outputs in `s.normed`.
    pub fn forward(
        &self,
        b: &B,
        known: &[&KnownKeys<B>],
        sequence: &Sequence,
        keys: &mut Keys<B>,
        s: &mut Scratch<B>,
    ) -> Result<()> {
        let (for_all, for_wanted) = sequence.plans();
        keys.reserve(b, known.iter().map(|known| known.tokens).sum::<usize>() + sequence.rows())?;
        for (index, block) in self.blocks.iter().enumerate() {
            block.make_keys(b, sequence.rows(), keys.recall(b, known, index), keys, s);
            let is_last = index + 1 == self.blocks.len();
            if is_last {
                for buffer in [&mut s.stream, &mut s.normed] {
                    b.select(buffer, &sequence.wanted_rows(), &mut s.qkv);
                    std::mem::swap(buffer, &mut s.qkv);
                }
            }
            block.update(b, if is_last { &for_wanted } else { &for_all }, keys, s);
        }
        b.norm(&self.norm, &s.stream, &mut s.normed);
        Ok(())
    }
}
