//! Group norm. Its twin is `Reference::norm_groups`.

use super::memory::Buffer;
use super::simd::{LANES, Simd, inlined, kernel, math};
use super::{Cpu, Workers};
use crate::{Activation, Norm};

/// About the values of a block of rows, which is read twice and should stay in L1.
const BLOCK_VALUES: usize = 4096;

pub fn normalise<S: Simd>(
    s: S,
    workers: &mut Workers,
    norm: &Norm<Cpu>,
    groups: usize,
    activation: Activation,
    x: &mut Buffer,
) {
    let (width, work) = (x.width, 4 * x.values().len());
    assert!(norm.centred && width.is_multiple_of(groups));
    let (size, block_rows) = (width / groups, (BLOCK_VALUES / width).max(16));
    let block = |index: usize| index * block_rows * width..x.rows.min((index + 1) * block_rows) * width;

    // For each block, each column's mean, then its squared deviations from that.
    let mut moments = vec![0.0; x.rows.div_ceil(block_rows) * 2 * width];
    workers.run_rows(&mut moments, 2 * width, work, |index, out, _| column_moments(s, &x.values()[block(index)], out));

    let (mut means, mut gains) = (Vec::with_capacity(width), Vec::with_capacity(width));
    for group in 0..groups {
        let parts = moments.chunks_exact(2 * width).enumerate().flat_map(|(index, moments)| {
            let rows = (block(index).len() / width) as f64;
            (group * size..(group + 1) * size)
                .map(move |c| (rows, f64::from(moments[c]), f64::from(moments[width + c])))
        });
        let count = (x.rows * size) as f64;
        let mean = parts.clone().map(|(rows, own, _)| rows * own).sum::<f64>() / count;
        let variance = parts.map(|(rows, own, squares)| squares + rows * (own - mean).powi(2)).sum::<f64>() / count;
        let gain = (variance + f64::from(norm.epsilon)).sqrt().recip() as f32;
        means.resize(means.len() + size, mean as f32);
        gains.extend(norm.scale[group * size..][..size].iter().map(|scale| scale * gain));
    }

    let biases = norm.bias.clone().unwrap_or_else(|| vec![0.0; width]);
    let (columns, mut blocks) =
        ([&means[..], &gains, &biases], Vec::from_iter(x.values_mut().chunks_mut(block_rows * width)));
    workers.run_rows(&mut blocks, 1, work, |_, block, _| {
        kernel!(s, {
            for row in block[0].chunks_exact_mut(width) {
                s.update(
                    row,
                    columns,
                    inlined!(|v, [mean, gain, bias]: [S::F; 3]| math::activate(
                        s,
                        activation,
                        s.mul_add(s.sub(v, mean), gain, bias)
                    )),
                );
            }
        });
    });
}

fn column_moments<S: Simd>(s: S, block: &[f32], out: &mut [f32]) {
    let (means, squares) = out.split_at_mut(out.len() / 2);
    let width = means.len();
    kernel!(s, {
        for column in (0..width).step_by(LANES) {
            let (mut sum, mut deviations) = (s.splat(0.0), s.splat(0.0));
            for row in block.chunks_exact(width) {
                sum = s.add(sum, s.load_some(&row[column..], 0.0));
            }
            let mean = s.div(sum, s.splat((block.len() / width) as f32));
            for row in block.chunks_exact(width) {
                let deviation = s.sub(s.load_some(&row[column..], 0.0), mean);
                deviations = s.mul_add(deviation, deviation, deviations);
            }
            s.store_some(mean, &mut means[column..]);
            s.store_some(deviations, &mut squares[column..]);
        }
    });
}
