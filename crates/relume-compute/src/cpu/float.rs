//! The micro-kernel for float weights, which attention uses too. Sixteen-bit weights are widened in registers.

use bytemuck::{Pod, cast_mut, cast_ref};
use half::{bf16, f16};

use super::fetch::Ahead;
use super::simd::{LANES, Simd};
use super::tiles::{Product, runs, turn_of};

/// The inputs in one turn of the inner loop, which has one set of prefetches and counters.
const TURN: usize = 4;

/// A type that panels are kept in.
pub trait Element: Pod + Send + Sync {
    fn widen<S: Simd>(s: S, from: &[Self; LANES]) -> S::F;

    /// The bit patterns, one to a lane, for moving them about.
    #[inline(always)]
    fn load_raw<S: Simd>(s: S, from: &[Self; LANES]) -> S::F {
        match size_of::<Self>() {
            4 => s.load(cast_ref(from)),
            _ => s.as_float(s.load_u16(cast_ref(from))),
        }
    }

    /// Undoes [`Element::load_raw`].
    #[inline(always)]
    fn store_raw<S: Simd>(s: S, v: S::F, to: &mut [Self; LANES]) {
        match size_of::<Self>() {
            4 => s.store(v, cast_mut(to)),
            _ => s.store_u16(s.to_bits(v), cast_mut(to)),
        }
    }
}

impl Element for f32 {
    #[inline(always)]
    fn widen<S: Simd>(s: S, from: &[Self; LANES]) -> S::F {
        s.load(from)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen<S: Simd>(s: S, from: &[Self; LANES]) -> S::F {
        s.load_f16(from)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen<S: Simd>(s: S, from: &[Self; LANES]) -> S::F {
        s.as_float(s.shift_left(s.load_u16(cast_ref(from)), 16))
    }
}

/// `sums[token][panel] = Σ x[token][k] · panels[panel][k]`, for `k` below `depth`.
#[derive(Clone, Copy)]
pub struct FloatProduct<'a, E> {
    pub panels: &'a [[E; LANES]],
    pub panel_stride: usize,
    pub x: &'a [f32],
    pub x_stride: usize,
    pub depth: usize,
}

impl<'a, E> FloatProduct<'a, E> {
    /// For operands without gaps.
    pub fn dense(panels: &'a [[E; LANES]], x: &'a [f32], depth: usize) -> Self {
        Self { panels, panel_stride: depth, x, x_stride: depth, depth }
    }
}

impl<S: Simd, E: Element> Product<S> for FloatProduct<'_, E> {
    const FITTING: &'static [usize] = if S::ROOMY { &[4, 4, 4, 4, 4, 4] } else { &[4, 2, 2, 1, 1, 1] };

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
            ahead.fetch(panels, turn, TURN * size_of::<[E; LANES]>());
            let (w, x) = (turn_of::<_, P, TURN>(panels, turn), turn_of::<_, T, TURN>(rows, turn));
            for k in 0..TURN {
                add_input(s, w, x, k, sums);
            }
        }
        for k in depth - depth % TURN..depth {
            add_input(s, panels, rows, k, sums);
        }
    }
}

#[inline(always)]
fn add_input<S: Simd, E: Element, const P: usize, const T: usize>(
    s: S,
    panels: [&[[E; LANES]]; P],
    rows: [&[f32]; T],
    k: usize,
    sums: &mut [[S::F; P]; T],
) {
    let mut w = [s.splat(0.0); P];
    for p in 0..P {
        w[p] = E::widen(s, &panels[p][k]);
    }
    for t in 0..T {
        let x = s.splat(rows[t][k]);
        for p in 0..P {
            sums[t][p] = s.as_float(s.pin(s.to_bits(s.mul_add(x, w[p], sums[t][p]))));
        }
    }
}
