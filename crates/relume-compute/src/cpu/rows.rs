//! Kernels that work on one row at a time. Their twins are in `reference`.

use super::Cpu;
use super::simd::{LANES, Simd, inlined, kernel, math};
use crate::Norm;

/// `x` starts at column `first` of the norm.
pub fn normalise<S: Simd>(s: S, norm: &Norm<Cpu>, first: usize, x: &mut [f32]) {
    kernel!(s, {
        let (zero, count) = (s.splat(0.0), x.len() as f32);
        let mean =
            if norm.centred { s.sum(s.fold(x, 0.0, zero, inlined!(|sum, v| s.add(sum, v)))) / count } else { 0.0 };
        let add_square = inlined!(|sum, v| {
            let deviation = s.sub(v, s.splat(mean));
            s.mul_add(deviation, deviation, sum)
        });
        let variance = s.sum(s.fold(x, mean, zero, add_square)) / count;
        let gain = s.splat((variance + norm.epsilon).sqrt().recip());
        s.update(
            x,
            [&norm.scale[first..]],
            inlined!(|v, [scale]: [S::F; 1]| s.mul(s.mul(s.sub(v, s.splat(mean)), gain), scale)),
        );
        if let Some(bias) = &norm.bias {
            s.update(x, [&bias[first..]], inlined!(|v, [bias]: [S::F; 1]| s.add(v, bias)));
        }
    });
}

pub fn lerp<S: Simd>(s: S, from: &[f32], to: &[f32], weights: &[f32], out: &mut [f32]) {
    kernel!(s, {
        let between = inlined!(|_, [from, to, share]: [S::F; 3]| s.mul_add(s.sub(to, from), share, from));
        for (out, weights) in out.chunks_exact_mut(from.len()).zip(weights.chunks_exact(from.len())) {
            s.update(out, [from, to, weights], between);
        }
    });
}

pub fn rope<S: Simd>(s: S, angles: &[f32], head_size: usize, heads: &mut [f32]) {
    let (cos, sin) = angles.split_at(angles.len() / 2);
    kernel!(s, {
        for head in heads.chunks_exact_mut(head_size) {
            let (low, high) = head[..angles.len()].split_at_mut(cos.len());
            for (index, (low, high)) in low.chunks_mut(LANES).zip(high.chunks_mut(LANES)).enumerate() {
                let (a, b) = (s.load_some(low, 0.0), s.load_some(high, 0.0));
                let (cos, sin) = (s.load_some(&cos[index * LANES..], 0.0), s.load_some(&sin[index * LANES..], 0.0));
                s.store_some(s.sub(s.mul(a, cos), s.mul(b, sin)), low);
                s.store_some(s.add(s.mul(b, cos), s.mul(a, sin)), high);
            }
        }
    });
}

/// `scores = exp(scores - their maximum)`. Returns the sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(s: S, scores: &mut [[f32; LANES]]) -> f32 {
    let most = s.splat(largest(s, scores.as_flattened()));
    let mut total = s.splat(0.0);
    for scores in scores {
        let weights = math::exp(s, s.sub(s.load(scores), most));
        s.store(weights, scores);
        total = s.add(total, weights);
    }
    s.sum(total)
}

#[inline(always)]
pub fn largest<S: Simd>(s: S, x: &[f32]) -> f32 {
    // Four at a time, or each would wait for the last.
    let (fours, rest) = x.as_chunks::<{ 4 * LANES }>();
    let mut most = s.fold(rest, f32::NEG_INFINITY, s.splat(f32::NEG_INFINITY), inlined!(|most, v| s.max(v, most)));
    for four in fours {
        let four = four.as_chunks().0;
        let pairs = [s.max(s.load(&four[0]), s.load(&four[1])), s.max(s.load(&four[2]), s.load(&four[3]))];
        most = s.max(s.max(pairs[0], pairs[1]), most);
    }
    s.largest(most)
}

pub fn is_finite<S: Simd>(s: S, x: &[f32]) -> bool {
    // x - x is zero, unless x is NaN or infinite. Or-ing bits has no latency to hide.
    kernel!(s, {
        s.sum(s.as_float(s.fold(x, 0.0, s.splat_bits(0), inlined!(|seen, v| s.or(seen, s.to_bits(s.sub(v, v)))))))
    }) == 0.0
}

/// The first place of the maximum, or `None` unless all are finite.
pub fn argmax<S: Simd>(s: S, x: &[f32]) -> Option<usize> {
    first_at_least(s, x, 0, kernel!(s, { largest(s, x) })).filter(|_| is_finite(s, x))
}

/// The first place from `start` on whose value reaches `floor`.
pub fn first_at_least<S: Simd>(s: S, x: &[f32], start: usize, floor: f32) -> Option<usize> {
    const RUN: usize = 8 * LANES;
    kernel!(s, {
        for (index, run) in x.get(start..)?.chunks(RUN).enumerate() {
            if largest(s, run) >= floor {
                return run.iter().position(|&value| value >= floor).map(|place| start + index * RUN + place);
            }
        }
        None
    })
}
