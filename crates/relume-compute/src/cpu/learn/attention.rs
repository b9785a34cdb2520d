//! Attention over whole sequences, and its gradients. A task is one head of one sequence.
//!
//! The weights are not kept between the two directions: working them out again costs a seventh more arithmetic here,
//! and saves memory that would grow with the square of the length.

use std::ops::Range;

use super::product::{Desk, Place};
use super::{Activations, Learner, MatrixView, share};
use crate::Mask;
use crate::cpu::isa::dispatch;
use crate::cpu::pool::Disjoint;
use crate::cpu::simd::{LANES, Simd, inlined, kernel};
use crate::cpu::tiles::Sums;
use crate::cpu::{Local, rows};

/// The queries whose weights are held at once.
const BLOCK: usize = 96;

/// The rows of one sequence's queries, and those of the keys that they meet.
#[derive(Clone, Debug)]
pub struct QueryKeyRanges {
    /// Not empty, and after those of the sequence before.
    pub queries: Range<usize>,
    /// The same.
    pub keys: Range<usize>,
}

/// `(softmax(q·kᵀ + bias) · dropout) · v`, for each head of each sequence.
#[derive(Clone, Copy)]
pub struct Attended<'a> {
    /// Its rows start with the queries.
    pub queries: &'a Activations,
    /// Its rows end with the keys and then the values.
    pub memory: &'a Activations,
    /// Between them they have every row of both.
    pub sequences: &'a [QueryKeyRanges],
    /// How many.
    pub heads: usize,
    /// The width of each.
    pub head_size: usize,
    /// Whether a query sees no key after its own position.
    pub is_causal: bool,
    /// `[heads, 2 · reach + 1]`, by the key's position minus the query's. Greater distances count as the last.
    pub bias: Option<&'a [f32]>,
    /// `[heads, rows of memory]`: a factor for each key's weight, the same for all queries.
    pub dropout: Option<&'a [f32]>,
}

impl Learner {
    /// `out` is `[rows of queries, heads · head_size]`.
    pub fn attend(&self, attended: Attended<'_>, out: &mut Activations) {
        let width = attended.heads * attended.head_size;
        let out = Disjoint::new(out.reshape(attended.queries.rows(), width));
        self.cpu.engine().workers.run(attended.tasks(), attended.work(), |task, local| {
            dispatch!(self.cpu.kernels, s => attended.head(task).forward(s, Place::new(&out, width), local));
        });
    }

    /// Sets the gradients of the queries, keys and values, and adds to that of the bias. Without `dmemory`, the memory
    /// is the queries' own sheet.
    pub fn attend_back(
        &mut self,
        attended: Attended<'_>,
        dy: &Activations,
        dqueries: &mut Activations,
        dmemory: Option<&mut Activations>,
        dbias: Option<&mut [f32]>,
    ) {
        let Attended { queries, memory, heads, .. } = attended;
        let dqueries = Disjoint::new(dqueries.reshape(queries.rows(), queries.width()));
        let dmemory = dmemory.map(|dmemory| Disjoint::new(dmemory.reshape(memory.rows(), memory.width())));
        let places =
            [Place::new(&dqueries, queries.width()), Place::new(dmemory.as_ref().unwrap_or(&dqueries), memory.width())];
        let shares = self.partial.take::<f32>(heads * (queries.rows() + memory.rows()));
        let disjoint = Disjoint::new(shares);
        self.cpu.engine().workers.run(attended.tasks(), attended.work(), |task, local| {
            let head = attended.head(task);
            // SAFETY: no other task has this head of these rows.
            let by_distance = unsafe { disjoint.slice(head.distances()) };
            dispatch!(self.cpu.kernels, s => head.back(s, dy, places, by_distance, local));
        });
        let Some(dbias) = dbias else { return };
        for head in (0..attended.tasks()).map(|task| attended.head(task)) {
            head.bias_places(dbias.len()).zip(&shares[head.distances()]).for_each(|(at, share)| dbias[at] += share);
        }
    }
}

impl<'a> Attended<'a> {
    /// Also makes sure that no two tasks will write the same rows.
    fn tasks(self) -> usize {
        let is_before =
            |a: &QueryKeyRanges, b: &QueryKeyRanges| a.queries.end <= b.queries.start && a.keys.end <= b.keys.start;
        assert!(self.sequences.iter().all(|ranges| !ranges.queries.is_empty() && !ranges.keys.is_empty()));
        assert!(self.sequences.is_sorted_by(is_before));
        self.sequences.len() * self.heads
    }

    fn work(self) -> usize {
        self.sequences.iter().map(|ranges| ranges.queries.len() * ranges.keys.len()).sum::<usize>() * self.head_size
    }

    fn head(self, task: usize) -> Head<'a> {
        let (ranges, index) = (&self.sequences[task / self.heads], task % self.heads);
        let (column, width) = (index * self.head_size, self.heads * self.head_size);
        let columns = [column, self.memory.width() - 2 * width + column, self.memory.width() - width + column];
        let cut = |sheet: &'a Activations, rows: &Range<usize>, first: usize| {
            sheet.grid().rows(rows.clone()).columns(first..first + self.head_size)
        };
        let [k, v] = [1, 2].map(|which| cut(self.memory, &ranges.keys, columns[which]));
        let dropout = self.dropout.map(|factors| &factors[index * self.memory.rows()..][ranges.keys.clone()]);
        Head { of: self, ranges, index, columns, q: cut(self.queries, &ranges.queries, column), k, v, dropout }
    }
}

struct Head<'a> {
    of: Attended<'a>,
    ranges: &'a QueryKeyRanges,
    index: usize,
    /// Where its queries, keys and values start in their rows.
    columns: [usize; 3],
    q: MatrixView<'a>,
    k: MatrixView<'a>,
    v: MatrixView<'a>,
    dropout: Option<&'a [f32]>,
}

impl Head<'_> {
    /// Its own range among all heads, with a place for each distance from `1 - queries` on.
    fn distances(&self) -> Range<usize> {
        let (QueryKeyRanges { queries, keys }, all) = (self.ranges, self.of.queries.rows() + self.of.memory.rows());
        self.index * all + queries.start + keys.start..self.index * all + queries.end + keys.end
    }

    /// Where each of those distances is in a bias of `size` values.
    fn bias_places(&self, size: usize) -> impl Iterator<Item = usize> {
        let reach = size / self.of.heads / 2;
        (0..self.q.rows + self.k.rows)
            .map(move |at| self.index * (2 * reach + 1) + (at + reach + 1).saturating_sub(self.q.rows).min(2 * reach))
    }

    /// Some queries, and how many keys they see. The last come first, as they see all.
    fn blocks(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let size = self.q.rows.div_ceil(self.q.rows.div_ceil(BLOCK));
        let blocks = (0..self.q.rows).step_by(size).rev().map(move |first| first..self.q.rows.min(first + size));
        blocks.map(|block| (block.clone(), self.seen(block.end - 1)))
    }

    fn seen(&self, query: usize) -> usize {
        if self.of.is_causal { Mask::Causal } else { Mask::None }.visible(query, self.k.rows).end
    }

    fn bias<'b>(&self, room: &'b mut [f32]) -> Option<&'b [f32]> {
        let table = self.of.bias?;
        room.iter_mut().zip(self.bias_places(table.len())).for_each(|(bias, at)| *bias = table[at]);
        Some(room)
    }

    /// The softmax of a block's scores, in rows of whole vectors.
    fn weigh<S: Simd>(&self, s: S, block: Range<usize>, bias: Option<&[f32]>, desk: &mut Desk<'_>, out: &mut [Sums]) {
        let keys = self.seen(block.end - 1);
        product(s, desk, self.q.rows(block.clone()), self.k.rows(0..keys).turned(), out);
        kernel!(s, {
            for (query, scores) in block.zip(out.chunks_exact_mut(keys.div_ceil(LANES))) {
                let (seen, hidden) = scores.as_flattened_mut().split_at_mut(self.seen(query));
                if let Some(bias) = bias {
                    s.update(seen, [&bias[self.q.rows - 1 - query..]], inlined!(|x, [b]: [S::F; 1]| s.add(x, b)));
                }
                hidden.fill(f32::NEG_INFINITY);
                let each = s.splat(rows::exponentiate(s, scores).recip());
                s.update(scores.as_flattened_mut(), [], inlined!(|odds, _| share(s, odds, each)));
            }
        });
    }

    fn drop_out<S: Simd>(&self, s: S, keys: usize, weights: &mut [Sums]) {
        let Some(factors) = self.dropout else { return };
        kernel!(s, {
            for row in weights.chunks_exact_mut(keys.div_ceil(LANES)) {
                s.update(&mut row.as_flattened_mut()[..keys], [factors], inlined!(|x, [f]: [S::F; 1]| s.mul(x, f)));
            }
        });
    }

    fn forward<S: Simd>(&self, s: S, out: Place<'_>, local: &mut Local) {
        let Local { patches: upright, widened: panels, sums, scores, rounded, .. } = local;
        let (desk, bias) = (&mut Desk { upright, panels, sums }, self.bias(rounded.take(self.distances().len())));
        for (block, keys) in self.blocks() {
            let weights = scores.take(block.len() * keys.div_ceil(LANES));
            self.weigh(s, block.clone(), bias, desk, weights);
            self.drop_out(s, keys, weights);
            let out = out.at(self.ranges.queries.start + block.start, self.columns[0]);
            // SAFETY: no other task has this head of these rows.
            unsafe { desk.multiply(s, by_key(weights, keys), self.v.rows(0..keys), out, false) };
        }
    }

    fn back<S: Simd>(
        &self,
        s: S,
        dy: &Activations,
        [dq, dm]: [Place<'_>; 2],
        by_distance: &mut [f32],
        local: &mut Local,
    ) {
        let Local { patches: upright, widened: panels, sums, scores, rounded, .. } = local;
        let (desk, bias) = (&mut Desk { upright, panels, sums }, self.bias(rounded.take(self.distances().len())));
        let dy = dy.grid().rows(self.ranges.queries.clone()).columns(self.columns[0]..self.columns[0] + self.q.columns);
        let [dk, dv] = [1, 2].map(|which| dm.at(self.ranges.keys.start, self.columns[which]));
        by_distance.fill(0.0);
        for (done, (block, keys)) in self.blocks().enumerate() {
            let (size, dy) = (block.len() * keys.div_ceil(LANES), dy.rows(block.clone()));
            let (weights, dscores) = scores.take(2 * size).split_at_mut(size);
            self.weigh(s, block.clone(), bias, desk, weights);
            product(s, desk, dy, self.v.rows(0..keys).turned(), dscores);
            self.drop_out(s, keys, dscores);
            let pairs = weights.chunks_exact(keys.div_ceil(LANES)).zip(dscores.chunks_exact_mut(keys.div_ceil(LANES)));
            for (query, (weights, d)) in block.clone().zip(pairs) {
                let dbias = bias.map(|_| &mut by_distance[self.q.rows - 1 - query..][..keys]);
                softmax_back(s, weights.as_flattened(), &mut d.as_flattened_mut()[..keys], dbias);
            }
            self.drop_out(s, keys, weights);
            let (dscores, dq) =
                (by_key(dscores, keys), dq.at(self.ranges.queries.start + block.start, self.columns[0]));
            // SAFETY: no other task has this head of these rows.
            unsafe {
                desk.multiply(s, dscores, self.k.rows(0..keys), dq, false);
                desk.multiply(s, dscores.turned(), self.q.rows(block), dk, done > 0);
                desk.multiply(s, by_key(weights, keys).turned(), dy, dv, done > 0);
            }
        }
    }
}

/// `d = weights · (d - Σ weights · d)`, which is also added to `dbias`.
fn softmax_back<S: Simd>(s: S, weights: &[f32], d: &mut [f32], dbias: Option<&mut [f32]>) {
    kernel!(s, {
        let mut mean = s.splat(0.0);
        for (weights, d) in weights.chunks(LANES).zip(d.chunks(LANES)) {
            mean = s.mul_add(s.load_some(weights, 0.0), s.load_some(d, 0.0), mean);
        }
        let mean = s.splat(s.sum(mean));
        s.update(d, [weights], inlined!(|d, [weight]: [S::F; 1]| s.mul(weight, s.sub(d, mean))));
        if let Some(dbias) = dbias {
            s.update(dbias, [d], inlined!(|sum, [d]: [S::F; 1]| s.add(sum, d)));
        }
    });
}

/// `out = a · b`, in rows of whole vectors.
fn product<S: Simd>(s: S, desk: &mut Desk<'_>, a: MatrixView<'_>, b: MatrixView<'_>, out: &mut [Sums]) {
    let out = Disjoint::new(out.as_flattened_mut());
    // SAFETY: `out` is borrowed mutably.
    unsafe { desk.multiply(s, a, b, Place::new(&out, b.columns.next_multiple_of(LANES)), false) };
}

fn by_key(rows: &[Sums], keys: usize) -> MatrixView<'_> {
    MatrixView::new(rows.as_flattened(), keys.next_multiple_of(LANES)).columns(0..keys)
}
