//! Attention over whole sequences, and its gradients. A task is one head of one sequence.
//!
//! The weights are not kept between the two directions: working them out again costs a seventh more arithmetic here,
//! and saves memory that would grow with the square of the length.

use std::ops::Range;

use super::product::{Desk, Place};
use super::{Activations, Learner, MatrixView, add_shares, share};
use crate::cpu::isa::dispatch;
use crate::cpu::pool::Disjoint;
use crate::cpu::simd::{LANES, Simd, inlined, kernel, math};
use crate::cpu::tiles::Sums;
use crate::cpu::{Local, rows};
use crate::{Activation, Mask};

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

/// The keys of its sequence that a query sees: those before `end`, but for a gap.
#[derive(Clone, Debug)]
pub struct Visible {
    /// The key before it is seen.
    pub end: usize,
    /// May be empty.
    pub gap: Range<usize>,
}

/// `(softmax(soft_cap(scale · q·kᵀ) + bias) · dropout) · v`, for each head of each sequence.
#[derive(Clone, Copy)]
pub struct Attended<'a> {
    /// Its rows start with the queries.
    pub queries: &'a Activations,
    /// Its rows end with the keys and then the values.
    pub memory: &'a Activations,
    /// Between them they have every row of both.
    pub sequences: &'a [QueryKeyRanges],
    /// Those of the queries.
    pub heads: usize,
    /// Those of the keys, and of the values. Consecutive heads of the queries share one.
    pub key_value_heads: usize,
    /// The width of each.
    pub head_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// The bound of the scores, if they have one.
    pub soft_cap: Option<f32>,
    /// Which keys a query sees.
    pub mask: Mask,
    /// One for each row of the queries, in place of `mask`.
    pub visible: Option<&'a [Visible]>,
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
        let Attended { queries, memory, heads, key_value_heads, head_size, .. } = attended;
        let dqueries = Disjoint::new(dqueries.reshape(queries.rows(), queries.width()));
        let dmemory = dmemory.map(|dmemory| Disjoint::new(dmemory.reshape(memory.rows(), memory.width())));
        let (width, shared) = (heads * head_size, key_value_heads * head_size);
        let dkeys =
            Place::new(dmemory.as_ref().unwrap_or(&dqueries), memory.width()).at(0, memory.width() - 2 * shared);
        // Heads that share their keys are still tasks of their own, so their gradients are first kept apart.
        let apart = Disjoint::new(self.widened.take::<f32>(if shared < width { memory.rows() * 2 * width } else { 0 }));
        let own = if shared < width { Place::new(&apart, 2 * width) } else { dkeys };
        let places = [Place::new(&dqueries, queries.width()), own, own.at(0, width)];
        let shares = self.partial.take::<f32>(heads * (queries.rows() + memory.rows()));
        let disjoint = Disjoint::new(shares);
        self.cpu.engine().workers.run(attended.tasks(), attended.work(), |task, local| {
            let head = attended.head(task);
            // SAFETY: no other task has this head of these rows.
            let by_distance = unsafe { disjoint.slice(head.distances()) };
            dispatch!(self.cpu.kernels, s => head.back(s, dy, places, by_distance, local));
        });
        if shared < width {
            self.cpu.engine().workers.run(memory.rows(), memory.rows() * 2 * width, |row, _| {
                // SAFETY: each row is one task's.
                let (all, sums) = unsafe { (own.row(row, 2 * width), dkeys.row(row, 2 * shared)) };
                sums.fill(0.0);
                let groups = all.chunks_exact(width / key_value_heads).zip(sums.chunks_exact_mut(head_size));
                groups.for_each(|(group, sum)| add_shares(group, sum));
            });
        }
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
        let (column, shared) = (index * self.head_size, index / (self.heads / self.key_value_heads));
        let cut = |sheet: &'a Activations, rows: &Range<usize>, first: usize| {
            sheet.grid().rows(rows.clone()).columns(first..first + self.head_size)
        };
        let [k, v] = [2, 1].map(|from_end| {
            cut(
                self.memory,
                &ranges.keys,
                self.memory.width() - (from_end * self.key_value_heads - shared) * self.head_size,
            )
        });
        let dropout = self.dropout.map(|factors| &factors[index * self.memory.rows()..][ranges.keys.clone()]);
        Head { of: self, ranges, index, column, q: cut(self.queries, &ranges.queries, column), k, v, dropout }
    }
}

struct Head<'a> {
    of: Attended<'a>,
    ranges: &'a QueryKeyRanges,
    index: usize,
    /// Where its queries start in their rows.
    column: usize,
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

    /// Some queries, and the keys that they see between them.
    fn blocks(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let size = self.q.rows.div_ceil(self.q.rows.div_ceil(BLOCK));
        let blocks = (0..self.q.rows).step_by(size).rev().map(move |first| first..self.q.rows.min(first + size));
        let end = |block: Range<usize>| block.map(|query| self.seen(query).end).max().unwrap_or(0);
        blocks.map(move |block| (block.clone(), self.seen(block.start).start..end(block)))
    }

    fn seen(&self, query: usize) -> Range<usize> {
        self.visible(query).map_or_else(|| self.of.mask.visible(query, self.k.rows), |visible| 0..visible.end)
    }

    fn visible(&self, query: usize) -> Option<&Visible> {
        self.of.visible.map(|all| &all[self.ranges.queries.start + query])
    }

    fn bias<'b>(&self, room: &'b mut [f32]) -> Option<&'b [f32]> {
        let table = self.of.bias?;
        room.iter_mut().zip(self.bias_places(table.len())).for_each(|(bias, at)| *bias = table[at]);
        Some(room)
    }

    /// The softmax of a block's scores, in rows of whole vectors. `slopes` gets those of a soft cap, if it has room.
    fn weigh<S: Simd>(
        &self,
        s: S,
        (block, keys): (Range<usize>, Range<usize>),
        bias: Option<&[f32]>,
        desk: &mut Desk<'_>,
        [out, slopes]: [&mut [Sums]; 2],
    ) {
        product(s, desk, self.q.rows(block.clone()), self.k.rows(keys.clone()).turned(), out);
        let Attended { scale, soft_cap, .. } = self.of;
        kernel!(s, {
            if let Some(cap) = soft_cap {
                for (index, scores) in out.iter_mut().enumerate() {
                    let tanh = math::activate(s, Activation::Tanh, s.mul(s.load(scores), s.splat(scale / cap)));
                    s.store(s.mul(tanh, s.splat(cap)), scores);
                    if let Some(slope) = slopes.get_mut(index) {
                        s.store(s.mul(s.sub(s.splat(1.0), s.mul(tanh, tanh)), s.splat(scale)), slope);
                    }
                }
            } else if scale != 1.0 {
                s.update(out.as_flattened_mut(), [], inlined!(|x, _| s.mul(x, s.splat(scale))));
            }
            for (query, scores) in block.zip(out.chunks_exact_mut(keys.len().div_ceil(LANES))) {
                let (seen, row) = (self.seen(query), scores.as_flattened_mut());
                if let Some(bias) = bias {
                    let bias = &bias[self.q.rows - 1 - query + keys.start..];
                    s.update(&mut row[..seen.end - keys.start], [bias], inlined!(|x, [b]: [S::F; 1]| s.add(x, b)));
                }
                row[..seen.start - keys.start].fill(f32::NEG_INFINITY);
                row[seen.end - keys.start..].fill(f32::NEG_INFINITY);
                if let Some(Visible { gap, .. }) = self.visible(query) {
                    row[gap.clone()].fill(f32::NEG_INFINITY);
                }
                let each = s.splat(rows::exponentiate(s, scores).recip());
                s.update(scores.as_flattened_mut(), [], inlined!(|odds, _| share(s, odds, each)));
            }
        });
    }

    fn drop_out<S: Simd>(&self, s: S, keys: &Range<usize>, weights: &mut [Sums]) {
        let Some(factors) = self.dropout.map(|factors| &factors[keys.clone()]) else { return };
        kernel!(s, {
            for row in weights.chunks_exact_mut(keys.len().div_ceil(LANES)) {
                s.update(
                    &mut row.as_flattened_mut()[..keys.len()],
                    [factors],
                    inlined!(|x, [f]: [S::F; 1]| s.mul(x, f)),
                );
            }
        });
    }

    fn forward<S: Simd>(&self, s: S, out: Place<'_>, local: &mut Local) {
        let Local { patches: upright, widened: panels, sums, scores, rounded, .. } = local;
        let (desk, bias) = (&mut Desk { upright, panels, sums }, self.bias(rounded.take(self.distances().len())));
        for (block, keys) in self.blocks() {
            let weights = scores.take(block.len() * keys.len().div_ceil(LANES));
            self.weigh(s, (block.clone(), keys.clone()), bias, desk, [weights, &mut []]);
            self.drop_out(s, &keys, weights);
            let out = out.at(self.ranges.queries.start + block.start, self.column);
            // SAFETY: no other task has this head of these rows.
            unsafe { desk.multiply(s, by_key(weights, keys.len()), self.v.rows(keys), out, false) };
        }
    }

    fn back<S: Simd>(
        &self,
        s: S,
        dy: &Activations,
        [dq, dk, dv]: [Place<'_>; 3],
        by_distance: &mut [f32],
        local: &mut Local,
    ) {
        let Local { patches: upright, widened: panels, sums, scores, rounded, .. } = local;
        let (desk, bias) = (&mut Desk { upright, panels, sums }, self.bias(rounded.take(self.distances().len())));
        let dy = dy.grid().rows(self.ranges.queries.clone()).columns(self.column..self.column + self.q.columns);
        let [dk, dv] = [dk, dv].map(|place| place.at(self.ranges.keys.start, self.column));
        for place in [dk, dv] {
            // SAFETY: no other task has this head of these rows.
            (0..self.k.rows).for_each(|row| unsafe { place.row(row, self.k.columns) }.fill(0.0));
        }
        by_distance.fill(0.0);
        for (block, keys) in self.blocks() {
            let (vectors, dy) = (keys.len().div_ceil(LANES), dy.rows(block.clone()));
            let (weights, rest) = scores.take(3 * block.len() * vectors).split_at_mut(block.len() * vectors);
            let (dscores, slopes) = rest.split_at_mut(weights.len());
            self.weigh(s, (block.clone(), keys.clone()), bias, desk, [weights, slopes]);
            product(s, desk, dy, self.v.rows(keys.clone()).turned(), dscores);
            self.drop_out(s, &keys, dscores);
            let pairs = weights.chunks_exact(vectors).zip(dscores.chunks_exact_mut(vectors));
            for (query, (weights, d)) in block.clone().zip(pairs) {
                let dbias = bias.map(|_| &mut by_distance[self.q.rows - 1 - query..][keys.clone()]);
                softmax_back(s, weights.as_flattened(), &mut d.as_flattened_mut()[..keys.len()], dbias);
            }
            self.scale_back(s, slopes.as_flattened(), dscores.as_flattened_mut());
            self.drop_out(s, &keys, weights);
            let (weights, dscores) = (by_key(weights, keys.len()), by_key(dscores, keys.len()));
            let dq = dq.at(self.ranges.queries.start + block.start, self.column);
            // SAFETY: no other task has this head of these rows.
            unsafe {
                desk.multiply(s, dscores, self.k.rows(keys.clone()), dq, false);
                desk.multiply(s, dscores.turned(), self.q.rows(block), dk.at(keys.start, 0), true);
                desk.multiply(s, weights.turned(), dy, dv.at(keys.start, 0), true);
            }
        }
    }

    /// From the gradient of the scores to that of `q·kᵀ`.
    fn scale_back<S: Simd>(&self, s: S, slopes: &[f32], d: &mut [f32]) {
        let Attended { scale, soft_cap, .. } = self.of;
        kernel!(s, {
            if soft_cap.is_some() {
                s.update(d, [slopes], inlined!(|d, [slope]: [S::F; 1]| s.mul(d, slope)));
            } else if scale != 1.0 {
                s.update(d, [], inlined!(|d, _| s.mul(d, s.splat(scale))));
            }
        });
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
