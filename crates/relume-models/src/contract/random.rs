//! JAX's random numbers, so that a seed gives the actions that it gives there.

use std::f32::consts::SQRT_2;

/// A key of JAX's Threefry generator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    words: [u32; 2],
    /// JAX's `jax_threefry_partitionable`.
    partitionable: bool,
}

impl Key {
    /// `jax.random.PRNGKey(seed)`, which keeps 32 bits.
    pub fn new(seed: u64, partitionable: bool) -> Self {
        Self { words: [0, seed as u32], partitionable }
    }

    /// `self, fresh = jax.random.split(self)`.
    pub fn split(&mut self) -> Self {
        let half = |index: usize| match self.partitionable {
            true => self.threefry([0, index as u32]),
            false => [self.bits(2 * index, 4), self.bits(2 * index + 1, 4)],
        };
        let (kept, fresh) = (half(0), half(1));
        self.words = kept;
        Self { words: fresh, ..*self }
    }

    /// Element `index` of `jax.random.normal(self, [count])`.
    pub fn normal(self, index: usize, count: usize) -> f32 {
        let u = 2.0 * self.uniform(index, count) + (-1f32).next_up();
        SQRT_2 * inverse_erf(u, -(-u * u).ln_1p())
    }

    /// Element `index` of `jax.random.gumbel(self, [count])`.
    pub fn gumbel(self, index: usize, count: usize) -> f32 {
        -(-self.uniform(index, count).max(f32::MIN_POSITIVE).ln()).ln()
    }

    /// Element `index` of `jax.random.uniform(self, [count])`.
    pub fn uniform(self, index: usize, count: usize) -> f32 {
        f32::from_bits(self.bits(index, count) >> 9 | 1f32.to_bits()) - 1.0
    }

    fn bits(self, index: usize, count: usize) -> u32 {
        if self.partitionable {
            let [a, b] = self.threefry([0, index as u32]);
            return a ^ b;
        }
        // The two halves of the array share their blocks, and an odd one is padded with a counter of zero.
        let half = count.div_ceil(2);
        let (first, second) = (index % half, index % half + half);
        self.threefry([first as u32, if second < count { second as u32 } else { 0 }])[index / half]
    }

    fn threefry(self, [mut a, mut b]: [u32; 2]) -> [u32; 2] {
        const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
        let schedule = [self.words[0], self.words[1], self.words[0] ^ self.words[1] ^ 0x1bd1_1bda];
        (a, b) = (a.wrapping_add(schedule[0]), b.wrapping_add(schedule[1]));
        for round in 0..5 {
            for rotation in ROTATIONS[round % 2] {
                a = a.wrapping_add(b);
                b = b.rotate_left(rotation) ^ a;
            }
            a = a.wrapping_add(schedule[(round + 1) % 3]);
            b = b.wrapping_add(schedule[(round + 2) % 3]).wrapping_add(round as u32 + 1);
        }
        [a, b]
    }
}

/// The inverse of the standard normal's CDF.
pub fn normal_quantile(level: f32) -> f32 {
    // In the tails, 2·level − 1 has lost the digits that the logarithm needs.
    let w = -(4.0 * f64::from(level) * (1.0 - f64::from(level))).ln();
    SQRT_2 * inverse_erf(2.0 * level - 1.0, w as f32)
}

/// Giles's single-precision fit, which is the one in JAX. `w` is −ln(1 − u²).
#[rustfmt::skip]
#[allow(clippy::excessive_precision)]
fn inverse_erf(u: f32, w: f32) -> f32 {
    const CENTRE: [f32; 9] = [
        2.81022636e-8, 3.43273939e-7, -3.5233877e-6, -4.39150654e-6, 0.00021858087, -0.00125372503, -0.00417768164,
        0.246640727, 1.50140941,
    ];
    const TAILS: [f32; 9] = [
        -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613, 0.00943887047,
        1.00167406, 2.83297682,
    ];
    let (x, highest_first) = if w < 5.0 { (w - 2.5, CENTRE) } else { (w.sqrt() - 3.0, TAILS) };
    u * highest_first.iter().fold(0.0, |sum, coefficient| sum * x + coefficient)
}
