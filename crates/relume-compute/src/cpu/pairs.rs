//! The micro-kernel for weights and activations that are both rounded to bf16. Sums stay in f32.
//!
//! A lane holds two consecutive inputs, the even one in its low half.

use half::bf16;

use super::fetch::Ahead;
use super::float::Element;
use super::simd::{LANES, Simd, kernel};
use super::tiles::{Product, runs};

/// The pairs in one turn of the inner loop.
const TURN: usize = 4;

/// Two inputs of a panel's sixteen outputs.
pub type Pairs = [u32; LANES];

#[inline(always)]
fn pair(even: f32, odd: f32) -> u32 {
    u32::from(bf16::from_f32(even).to_bits()) | u32::from(bf16::from_f32(odd).to_bits()) << 16
}

/// Rounds a row of activations.
pub fn round<S: Simd>(s: S, x: &[f32], out: &mut [u32]) {
    kernel!(s, {
        let (whole, last) = x.as_chunks();
        for (out, &[even, odd]) in out.iter_mut().zip(whole) {
            *out = pair(even, odd);
        }
        if let [even] = last {
            out[whole.len()] = pair(*even, 0.0);
        }
    });
}

/// Rounds a panel of floats.
pub fn pack<S: Simd, E: Element>(s: S, panel: &[[E; LANES]], out: &mut [Pairs]) {
    kernel!(s, {
        for (inputs, out) in panel.chunks(2).zip(out) {
            let mut floats = [[0.0; LANES]; 2];
            for (input, floats) in inputs.iter().zip(&mut floats) {
                s.store(E::widen(s, input), floats);
            }
            for lane in 0..LANES {
                out[lane] = pair(floats[0][lane], floats[1][lane]);
            }
        }
    });
}

/// With `NATIVE`, the processor multiplies the pairs as they are. Without, they are widened in registers.
#[derive(Clone, Copy)]
pub struct PairProduct<'a, const NATIVE: bool> {
    pub panels: &'a [Pairs],
    pub x: &'a [u32],
    /// Of a panel, and of a row of `x`.
    pub stride: usize,
    pub depth: usize,
}

impl<S: Simd, const NATIVE: bool> Product<S> for PairProduct<'_, NATIVE> {
    const PANELS: &'static [usize] = match (S::ROOMY, NATIVE) {
        (true, true) => &[4, 4, 4, 4, 4, 4],
        (true, false) => &[4, 4, 4, 4, 4],
        (false, _) => &[2, 1, 1, 1],
    };

    fn turns(self) -> usize {
        self.depth.div_ceil(TURN)
    }

    #[inline(always)]
    fn tile<const P: usize, const T: usize>(
        self,
        s: S,
        [panel, token]: [usize; 2],
        ahead: &mut Ahead,
        sums: &mut [[S::F; P]; T],
    ) {
        let panels: [_; P] = runs(self.panels, panel, self.stride, self.depth);
        let rows: [_; T] = runs(self.x, token, self.stride, self.depth);
        for k in 0..self.depth {
            if k.is_multiple_of(TURN) {
                ahead.fetch(panels, k / TURN, TURN * size_of::<Pairs>());
            }
            let mut w = [s.splat_bits(0); P];
            for p in 0..P {
                w[p] = s.load_bytes(bytemuck::cast_ref(&panels[p][k]));
            }
            for t in 0..T {
                let x = s.splat_bits(rows[t][k]);
                for p in 0..P {
                    let sum =
                        if NATIVE { s.dot_pairs(sums[t][p], w[p], x) } else { s.widen_pairs(sums[t][p], w[p], x) };
                    sums[t][p] = s.as_float(s.pin(s.to_bits(sum)));
                }
            }
        }
    }
}
