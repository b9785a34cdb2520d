//! The transformer over the tokens that are not in a prefix, computing only the outputs that are wanted.

use relume_compute::Epilogue::{AddTo, Store};
use relume_compute::{Backend, Result};

use super::sequence::{Plan, Sequence};
use crate::families::octo::transformer::{Block, KvCache, Transformer, span};
use crate::layers::stack::Scratch;

/// The keys and values of tokens that see nothing after them: a task's, or those of a window's first frames.
pub struct Prefix<B: Backend> {
    pub tokens: usize,
    by_block: Vec<B::Buffer>,
}

impl<B: Backend> Transformer<B> {
    /// Makes a prefix of the tokens in `s.stream`, which come after the `earlier` ones.
    pub fn prefill(
        &self,
        b: &B,
        earlier: &[&Prefix<B>],
        plan: &Plan,
        kv: &mut KvCache<B>,
        s: &mut Scratch<B>,
    ) -> Result<Prefix<B>> {
        let (tokens, mut by_block) = (plan.rows(), Vec::new());
        kv.reserve(b, earlier.iter().map(|prefix| prefix.tokens).sum::<usize>() + tokens)?;
        for (index, block) in self.blocks.iter().enumerate() {
            block.append_kv(b, tokens, restore(b, earlier, index, kv), kv, s);
            by_block.push(std::mem::take(&mut kv.rows));
            if index + 1 < self.blocks.len() {
                block.update(b, plan, kv, s);
            }
        }
        Ok(Prefix { tokens, by_block })
    }

    /// From the sequence's tokens in `s.stream` to the outputs that the head reads, in `s.normed`.
    pub fn forward_after(
        &self,
        b: &B,
        prefixes: &[&Prefix<B>],
        sequence: &Sequence,
        kv: &mut KvCache<B>,
        s: &mut Scratch<B>,
    ) -> Result<()> {
        let (for_all, for_head) = sequence.plans();
        kv.reserve(b, prefixes.iter().map(|prefix| prefix.tokens).sum::<usize>() + sequence.rows())?;
        for (index, block) in self.blocks.iter().enumerate() {
            block.append_kv(b, sequence.rows(), restore(b, prefixes, index, kv), kv, s);
            let is_last = index + 1 == self.blocks.len();
            if is_last {
                for buffer in [&mut s.stream, &mut s.normed] {
                    b.select(buffer, &sequence.head_rows(), &mut s.qkv);
                    std::mem::swap(buffer, &mut s.qkv);
                }
            }
            block.update(b, if is_last { &for_head } else { &for_all }, kv, s);
        }
        b.norm(&self.norm, &s.stream, &mut s.normed);
        Ok(())
    }
}

/// Puts the prefixes' keys and values for a block at the start of the cache, and returns the position after them.
fn restore<B: Backend>(b: &B, prefixes: &[&Prefix<B>], block: usize, kv: &mut KvCache<B>) -> usize {
    prefixes.iter().fold(0, |position, Prefix { tokens, by_block }| {
        b.append_kv(&by_block[block], &[span(*tokens, position, position + tokens)], &mut kv.cache, 0);
        position + tokens
    })
}

impl<B: Backend> Block<B> {
    /// The first half of a block: the keys and values of so many `rows`, which go to `position` of the cache.
    fn append_kv(&self, b: &B, rows: usize, position: usize, kv: &mut KvCache<B>, s: &mut Scratch<B>) {
        b.norm(&self.norm, &s.stream, &mut s.normed);
        b.linear(&self.attention.key_value, &s.normed, Store(&mut kv.rows));
        b.append_kv(&kv.rows, &[span(rows, position, position + rows)], &mut kv.cache, 0);
    }

    /// The second half: attention and the MLP.
    fn update(&self, b: &B, plan: &Plan, kv: &mut KvCache<B>, s: &mut Scratch<B>) {
        b.linear(&self.attention.query, &s.normed, Store(&mut s.qkv));
        self.attention.attend(b, &s.qkv, &plan.spans, &kv.cache, &mut s.attended);
        self.attention.attend_masked(b, plan.rows(), &plan.readouts, kv, s);
        b.linear(&self.attention.out, &s.attended, AddTo(&mut s.stream));
        self.mlp.forward(b, s);
    }
}
