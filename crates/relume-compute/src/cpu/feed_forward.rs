//! A whole MLP for a few rows at a time, so that its hidden layer never leaves the core's cache.

use super::memory::{Buffer, Scratch};
use super::simd::{LANES, Simd, inlined, kernel, math};
use super::tiles::GROUP_PANELS;
use super::{Cpu, Local, Workers, rows};
use crate::{Activation, FeedForward, Part};

/// The most rows of a task. Each task reads all the weights, so fewer would wait for them.
pub const BLOCK: usize = 72;

pub fn feed_forward<S: Simd>(s: S, workers: &mut Workers, mlp: &FeedForward<Cpu>, x: &mut Buffer) {
    let ([up], [down]) = (&mlp.up.parts[..], &mlp.down.parts[..]) else { panic!("each layer has one part") };
    let (width, hidden) = (x.width, up.matrix.outputs);
    assert!([up.matrix.inputs, down.matrix.outputs, down.matrix.inputs] == [width, width, hidden]);
    let block = x.rows.div_ceil(x.rows.div_ceil(BLOCK).next_multiple_of(workers.threads()));
    let work = 2 * x.rows * width * hidden;
    let mut blocks = Vec::from_iter(x.values_mut().chunks_mut(block * width));
    workers.run_rows(&mut blocks, 1, work, |_, block, local| {
        let (x, Local { sums, patches, rounded, widened, .. }) = (&mut *block[0], local);
        let (normed, activated) = patches.take(x.len() / width * (hidden + width)).split_at_mut(x.len());
        normed.copy_from_slice(x);
        if let Some(norm) = &mlp.norm {
            normed.chunks_exact_mut(width).for_each(|row| rows::normalise(s, norm, 0, row));
        }
        layer(s, up, normed, Some(mlp.activation), activated, [sums, rounded, widened]);
        layer(s, down, activated, None, x, [sums, rounded, widened]);
    });
}

/// `out = activation(x · Wᵀ + bias)`, or without an activation `out += x · Wᵀ + bias`.
fn layer<S: Simd>(
    s: S,
    part: &Part<Cpu>,
    x: &[f32],
    activation: Option<Activation>,
    out: &mut [f32],
    scratch: [&mut Scratch; 3],
) {
    part.matrix.multiply_whole(s, x, scratch, |columns, sums| {
        let bias = part.bias.as_ref().map_or(&[0.0; GROUP_PANELS * LANES][..], |bias| &bias[columns.clone()]);
        let rows = out.chunks_exact_mut(part.matrix.outputs).zip(sums.chunks_exact(columns.len().div_ceil(LANES)));
        kernel!(s, {
            for (out, y) in rows {
                let (out, terms) = (&mut out[columns.clone()], [y.as_flattened(), bias]);
                match activation {
                    Some(f) => {
                        s.update(out, terms, inlined!(|_, [y, bias]: [S::F; 2]| math::activate(s, f, s.add(y, bias))))
                    }
                    None => s.update(out, terms, inlined!(|out, [y, bias]: [S::F; 2]| s.add(out, s.add(y, bias)))),
                }
            }
        });
    });
}
