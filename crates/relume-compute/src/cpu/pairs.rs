//! The micro-kernel for weights and activations of sixteen bits: bf16 with sums in f32, or integers.
//!
//! A lane holds two consecutive inputs, the even one in its low half.

use half::bf16;

use super::fetch::Ahead;
use super::float::Element;
use super::simd::{LANES, Simd, kernel};
use super::tiles::{Product, runs, turn_of};

/// The pairs in one turn of the inner loop.
const TURN: usize = 8;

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

/// bf16, multiplied as it is by the processor.
pub const NATIVE: u8 = 0;
/// bf16, widened in registers.
pub const WIDENED: u8 = 1;
/// i16. The sums are then the bits of an i32.
pub const WORDS: u8 = 2;

/// `sums[token][panel] = Σ x[token][k] · panels[panel][k]`, for the pairs `k` below `depth`.
#[derive(Clone, Copy)]
pub struct PairProduct<'a, const KIND: u8> {
    pub panels: &'a [Pairs],
    pub panel_stride: usize,
    pub x: &'a [u32],
    pub x_stride: usize,
    pub depth: usize,
}

impl<S: Simd, const KIND: u8> Product<S> for PairProduct<'_, KIND> {
    const FITTING: &'static [usize] = match (S::ROOMY, KIND) {
        (true, WIDENED) => &[4, 4, 4, 4, 4],
        (true, _) => &[4, 4, 4, 4, 4, 4],
        (false, WORDS) => &[4, 2, 1, 1, 1, 1],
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
        let depth = self.depth;
        let panels: [_; P] = runs(self.panels, panel, self.panel_stride, depth);
        let rows: [_; T] = runs(self.x, token, self.x_stride, depth);
        for turn in 0..depth / TURN {
            ahead.fetch(panels, turn, TURN * size_of::<Pairs>());
            let (w, x) = (turn_of::<_, P, TURN>(panels, turn), turn_of::<_, T, TURN>(rows, turn));
            for k in 0..TURN {
                Self::add_pair(s, w, x, k, sums);
            }
        }
        for k in depth - depth % TURN..depth {
            Self::add_pair(s, panels, rows, k, sums);
        }
    }
}

impl<const KIND: u8> PairProduct<'_, KIND> {
    #[inline(always)]
    fn add_pair<S: Simd, const P: usize, const T: usize>(
        s: S,
        panels: [&[Pairs]; P],
        rows: [&[u32]; T],
        k: usize,
        sums: &mut [[S::F; P]; T],
    ) {
        let mut w = [s.splat_bits(0); P];
        for p in 0..P {
            w[p] = s.load_bytes(bytemuck::cast_ref(&panels[p][k]));
        }
        for t in 0..T {
            let x = s.splat_bits(rows[t][k]);
            for p in 0..P {
                sums[t][p] = s.as_float(s.pin(match KIND {
                    NATIVE => s.to_bits(s.dot_pairs(sums[t][p], w[p], x)),
                    WIDENED => s.to_bits(s.widen_pairs(sums[t][p], w[p], x)),
                    _ => s.dot_words(s.to_bits(sums[t][p]), w[p], x),
                }));
            }
        }
    }
}
