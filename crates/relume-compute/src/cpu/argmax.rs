//! The greedy choice of a token, without reading most of a float vocabulary matrix.
//!
//! That matrix is 43% of what flan-t5-small reads for a token. An int8 copy scores every row, with a bound on its
//! error; only the panels that could then still win are scored in floats. The choice is exactly the float one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use relume_tensor::{BlockType, GROUP};

use super::Engine;
use super::activations;
use super::float::Element;
use super::layout::{CODE_VECTOR, Packer, byte_zero};
use super::linear::{Part, linear};
use super::matrix::{Input, Matrix, Packed, Rounding};
use super::memory::{Arena, Buffer, Scratch};
use super::rows;
use super::simd::math::ROUNDER;
use super::simd::{LANES, Simd, inlined, kernel};
use crate::{Epilogue, Error, Result};

/// A smaller vocabulary is not worth a screen.
const FEWEST_OUTPUTS: usize = 1024;
/// With more rows than this, reading the floats is no longer the cost.
pub const MOST_ROWS: usize = 8;
/// If more than one panel in so many could win, all threads score them all.
const SIEVE: usize = 8;

pub struct Screen {
    pub matrix: Matrix,
    /// For each output, a bound on the error of its score, over the length of the input.
    spread: Vec<f32>,
}

impl Screen {
    /// From float panels. `None` if the vocabulary is small, or its rows are not whole blocks.
    pub fn new<S: Simd, E: Element>(
        s: S,
        floats: &[[E; LANES]],
        [outputs, inputs]: [usize; 2],
        arena: &Arena,
    ) -> Result<Option<Box<Self>>> {
        if outputs < FEWEST_OUTPUTS || !inputs.is_multiple_of(GROUP) {
            return Ok(None);
        }
        let packer = Packer::new::<S>(BlockType::Q8_0).expect("bytes have a layout");
        let mut pages = arena.allocate(floats.len() / GROUP * packer.layout.block_bytes())?;
        let mut blocks = pages.get_mut().chunks_exact_mut(packer.layout.block_bytes());
        let mut spread = vec![0.0; outputs.next_multiple_of(LANES)];
        // Two roundings leave at most √32 / 127² of an input's length, and float sums round too.
        let other_errors = s.splat(3.6e-4 + (inputs + 64) as f32 * f32::EPSILON);
        for (panel, spread) in floats.chunks_exact(inputs).zip(spread.as_chunks_mut().0) {
            let (blocks, mut squares) = (&mut blocks, [[0.0; LANES]; 2]);
            let [errors, weights] = kernel!(s, {
                let mut sums = [s.splat(0.0); 2];
                for (weights, block) in panel.as_chunks().0.iter().zip(blocks) {
                    round_block(s, weights, block, &mut sums);
                }
                s.store(sums[0], &mut squares[0]);
                s.store(sums[1], &mut squares[1]);
                squares.map(|squares| squares.map(f32::sqrt))
            });
            // Cauchy and Schwarz: a dot product is at most the product of the lengths.
            kernel!(s, {
                let (error, length) = (s.load(&errors), s.load(&weights));
                s.store(s.mul_add(s.add(length, error), other_errors, error), spread);
            });
        }
        let matrix = Matrix { outputs, inputs, packed: Packed::Integers(packer, pages), screen: None };
        Ok(Some(Box::new(Self { matrix, spread })))
    }

    /// The best output for `x`, given the int8 `scores` of its two terms, which it overwrites. `None` if they are
    /// not finite, or leave too many candidates.
    fn confirm<S: Simd>(
        &self,
        s: S,
        head: Part<'_>,
        x: &[f32],
        scores: &mut [f32],
        scratch: &mut Scratch,
    ) -> Option<usize> {
        let (matrix, bias, _) = head;
        let (ceilings, remainders) = scores.split_at_mut(matrix.outputs);
        let length = x.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32;
        let scores = &mut *ceilings;
        kernel!(s, {
            let ceiling =
                inlined!(|score, [rest, spread]: [S::F; 2]| { s.mul_add(spread, s.splat(length), s.add(score, rest)) });
            s.update(scores, [remainders, &self.spread], ceiling);
            // Rounding keeps order, so a ceiling is still one after the bias.
            if let Some(bias) = bias {
                s.update(scores, [bias], inlined!(|score, [bias]: [S::F; 1]| s.add(score, bias)));
            }
        });

        let mut best_of = |panel: usize, mut best: (f32, usize)| {
            let mut sums = [[0.0; LANES]];
            let input = Input { floats: x, stride: x.len(), rounded: &[] };
            matrix.multiply(s, input, panel..panel + 1, 0..1, &mut sums, scratch);
            for (output, sum) in (panel * LANES..matrix.outputs).zip(sums[0]) {
                let score = bias.map_or(sum, |bias| sum + bias[output]);
                if score > best.0 || (score == best.0 && output < best.1) {
                    best = (score, output);
                }
            }
            best
        };
        let leader = rows::argmax(s, ceilings)? / LANES;
        let (mut best, mut start) = (best_of(leader, (f32::NEG_INFINITY, 0)), 0);
        for _ in 0..matrix.panels() / SIEVE {
            let Some(output) = rows::first_at_least(s, ceilings, start, best.0) else {
                return best.0.is_finite().then_some(best.1);
            };
            if output / LANES != leader {
                best = best_of(output / LANES, best);
            }
            start = (output + 1).next_multiple_of(LANES);
        }
        None
    }
}

/// Rounds 32 inputs of a panel to a block of bytes, and adds up the squares of the errors and of the weights.
#[inline(always)]
fn round_block<S: Simd, E: Element>(s: S, weights: &[[E; LANES]; GROUP], block: &mut [u8], squares: &mut [S::F; 2]) {
    let (codes, stored_scale) = block.split_at_mut(GROUP / 4 * CODE_VECTOR);
    let stored_scale = &mut bytemuck::cast_slice_mut(stored_scale)[0];
    // The floor keeps the scale a normal f16, whose rounding cannot push a code out of range.
    let mut largest = s.splat(0.008);
    for weights in weights {
        largest = s.max(s.abs(E::widen(s, weights)), largest);
    }
    s.store_f16(s.mul(largest, s.splat(1.0 / 127.0)), stored_scale);
    let scale = s.load_f16(stored_scale);
    let (step, rounder) = (s.div(s.splat(1.0), scale), s.splat(ROUNDER + f32::from(byte_zero::<S>())));
    for (four, codes) in weights.as_chunks::<4>().0.iter().zip(bytemuck::cast_slice_mut(codes)) {
        let mut bytes = s.splat_bits(0);
        for i in 0..4 {
            let weight = E::widen(s, &four[i]);
            let rounded = s.mul_add(weight, step, rounder);
            let error = s.mul_add(s.sub(rounder, rounded), scale, weight);
            *squares = [s.mul_add(error, error, squares[0]), s.mul_add(weight, weight, squares[1])];
            bytes = s.or(bytes, s.shift_left(s.and(s.to_bits(rounded), s.splat_bits(255)), 8 * i as u32));
        }
        s.store(s.as_float(bytes), codes);
    }
}

pub fn argmax<S: Simd>(s: S, engine: &mut Engine, head: Part<'_>, x: &Buffer, out: &mut Vec<u32>) -> Result<()> {
    if let Some(screen) = head.0.screen.as_deref().filter(|_| x.rows <= MOST_ROWS && head.2.is_none()) {
        // An input rounded to int8 is too coarse for T5's outliers, so what rounding loses is scored as well.
        let Engine { workers, rounded, scores, terms, .. } = engine;
        let Some(Rounding::Blocks(layout)) = screen.matrix.rounding() else { unreachable!("a screen is quantised") };
        for (row, terms) in terms.reshape(2 * x.rows, x.width).chunks_exact_mut(2 * x.width).enumerate() {
            let (whole, lost) = terms.split_at_mut(x.width);
            whole.copy_from_slice(x.row(row));
            activations::rounding_errors(s, layout, whole, lost);
        }
        linear(s, workers, rounded, std::iter::once((&screen.matrix, None, None)), terms, Epilogue::Store(scores));
        if choose(engine, x.rows, out, |row, scores, scratch| screen.confirm(s, head, x.row(row), scores, scratch)) {
            return Ok(());
        }
    }
    let Engine { workers, rounded, scores, .. } = engine;
    linear(s, workers, rounded, std::iter::once(head), x, Epilogue::Store(scores));
    if choose(engine, x.rows, out, |_, scores, _| rows::argmax(s, scores)) { Ok(()) } else { Err(Error::NotFinite) }
}

/// Cuts the engine's scores into `rows`, and appends a choice for each if all have one.
fn choose(
    engine: &mut Engine,
    rows: usize,
    out: &mut Vec<u32>,
    choice: impl Fn(usize, &mut [f32], &mut Scratch) -> Option<usize> + Sync,
) -> bool {
    let (scores, failed) = (engine.scores.values_mut(), AtomicBool::new(false));
    let (work, width) = (scores.len(), scores.len() / rows.max(1));
    engine.workers.run_rows(scores, width, work, |row, scores, local| {
        let choice = choice(row, scores, &mut local.widened);
        failed.fetch_or(choice.is_none(), Relaxed);
        // The row is used up, so it can carry the answer back.
        scores[0] = f32::from_bits(choice.unwrap_or(0) as u32);
    });
    let is_decided = !failed.into_inner();
    out.extend((0..rows).filter(|_| is_decided).map(|row| scores[row * width].to_bits()));
    is_decided
}
