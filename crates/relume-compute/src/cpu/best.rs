//! The greedy choice of a token, without reading most of a float vocabulary matrix.
//!
//! That matrix is 43% of what flan-t5-small reads for a token. An int8 copy scores every row, with a bound on its
//! error; only the panels that could then still win are scored in floats. The choice is exactly the float one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use relume_tensor::{GROUP, Quantization};

use super::Engine;
use super::integer::Activations;
use super::linear::{Part, linear};
use super::matrix::{Input, Matrix, Packed};
use super::memory::{Arena, Buffer, Scratch};
use super::pack::pack;
use super::rows;
use super::simd::{LANES, Simd, inlined, kernel};
use crate::{Epilogue, Error, Result, Weights};

pub struct Screen {
    matrix: Matrix,
    /// For each output, the root of the sum of its blocks' squared scales.
    spread: Vec<f32>,
}

impl Screen {
    /// `None` if the rows are not whole blocks.
    pub fn new<S: Simd>(s: S, weights: &Weights<'_>, arena: &Arena) -> Result<Option<Box<Self>>> {
        let weights = Weights { quantize: Some(Quantization::Q8), is_head: false, ..*weights };
        if weights.quantization().is_none() {
            return Ok(None);
        }
        let matrix = pack(s, &weights, false, arena)?;
        let Packed::Integers(packer, pages) = &matrix.packed else { unreachable!("it was quantised") };
        let (layout, panels) = (packer.layout, pages.get::<u8>().chunks_exact(matrix.panel_bytes()));
        let mut spread = vec![0.0; matrix.panels() * LANES];
        let squares = spread.as_chunks_mut().0;
        kernel!(s, {
            for (panel, squares) in panels.zip(squares) {
                for block in panel.chunks_exact(layout.block_bytes()) {
                    // The floor covers scales so small that f16 rounds them coarsely.
                    let scale = s.add(layout.scale_vector(s, block, 0), s.splat(1e-5));
                    s.store(s.mul_add(scale, scale, s.load(squares)), squares);
                }
            }
        });
        spread.iter_mut().for_each(|square| *square = square.sqrt());
        Ok(Some(Box::new(Self { matrix, spread })))
    }

    /// The best output, given the int8 `scores`, which it overwrites. `None` if they are not finite.
    fn confirm<S: Simd>(
        &self,
        s: S,
        (matrix, bias): Part<'_>,
        x: Input<'_>,
        scores: &mut [f32],
        scratch: &mut Scratch,
    ) -> Option<usize> {
        let leader = rows::argmax(s, scores)?;
        let exact = |panel: usize, scratch: &mut Scratch| {
            let mut sums = [[0.0; LANES]];
            matrix.multiply(s, x, panel..panel + 1, 0..1, &mut sums, scratch);
            let outputs = panel * LANES..matrix.outputs.min((panel + 1) * LANES);
            outputs.zip(sums[0]).map(|(output, sum)| (bias.map_or(sum, |bias| sum + bias[output]), output))
        };
        let mut best = exact(leader / LANES, scratch).nth(leader % LANES)?;

        let (error, ceilings) = (error_per_spread(s, x.floats, x.quantized), &mut *scores);
        kernel!(s, {
            // The last term covers the rounding of a bias that dwarfs the product.
            let ceiling = inlined!(|score, [spread]: [S::F; 1]| {
                s.mul_add(s.abs(score), s.splat(1e-6), s.mul_add(spread, s.splat(error), score))
            });
            s.update(ceilings, [&self.spread], ceiling);
        });
        let mut panel = 0;
        while let Some(output) = rows::first_at_least(s, scores, panel * LANES, best.0) {
            for candidate in exact(output / LANES, scratch) {
                if candidate.0 > best.0 || (candidate.0 == best.0 && candidate.1 < best.1) {
                    best = candidate;
                }
            }
            panel = output / LANES + 1;
        }
        best.0.is_finite().then_some(best.1)
    }
}

/// Bounds the error of an int8 score, over its output's spread.
///
/// In a block of scale d, a weight is off by at most 0.57d (half a step, and d's own rounding) and is at most 127d,
/// while an activation is off by half of its own scale. Cauchy and Schwarz then part the sum over the blocks.
fn error_per_spread<S: Simd>(s: S, x: &[f32], quantized: &[Activations]) -> f32 {
    let weight_error = 0.57 + 127.0 * f32::EPSILON * x.len() as f32; // Float sums round too.
    kernel!(s, {
        let mut squares = 0.0;
        for (x, block) in x.chunks_exact(GROUP).zip(quantized) {
            let magnitude = s.sum(s.fold(x, 0.0, s.splat(0.0), inlined!(|sum, v| s.add(sum, s.abs(v)))));
            squares += f64::from(weight_error * magnitude + 127.0 * 0.501 * GROUP as f32 * block.scale).powi(2);
        }
        squares.sqrt() as f32
    })
}

pub fn best<S: Simd>(s: S, engine: &mut Engine, head: Part<'_>, x: &Buffer, out: &mut Vec<u32>) -> Result<()> {
    let Engine { workers, quantized, scores, .. } = engine;
    let (matrix, bias) = head;
    let screen = matrix.screen.as_deref();
    let scorer = screen.map_or(matrix, |screen| &screen.matrix);
    linear(s, workers, quantized, std::iter::once((scorer, bias)), x, Epilogue::Store(scores));

    let (all, blocks, failed) = (quantized.input(scorer, x), x.width / GROUP, AtomicBool::new(false));
    let work = scores.values().len();
    workers.run_rows(scores.values_mut(), matrix.outputs, work, |row, scores, local| {
        let choice = match screen {
            Some(screen) => {
                let x = Input { floats: x.row(row), quantized: &all.quantized[row * blocks..][..blocks] };
                screen.confirm(s, head, x, scores, &mut local.widened)
            }
            None => rows::argmax(s, scores),
        };
        failed.fetch_or(choice.is_none(), Relaxed);
        // The row is used up, so it can carry the answer back.
        scores[0] = f32::from_bits(choice.unwrap_or(0) as u32);
    });
    out.extend((0..x.rows).map(|row| scores.row(row)[0].to_bits()));
    if failed.into_inner() { Err(Error::NotFinite) } else { Ok(()) }
}
