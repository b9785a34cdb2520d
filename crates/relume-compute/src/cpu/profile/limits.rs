//! Measures what the threads can do at best, with the kernels' own instructions.

use std::hint::black_box;
use std::time::Instant;

use super::Cost;
use crate::Result;
use crate::cpu::isa::dispatch;
use crate::cpu::memory::Pages;
use crate::cpu::simd::{LANES, Simd, kernel};
use crate::cpu::{Cpu, Workers};

/// Several times the largest caches.
const MEMORY_BYTES: usize = 512 << 20;
/// Each thread reads so many places at once, as a tile does.
const STREAMS: usize = 4;
const TURNS: usize = 400_000;
const TRIES: usize = 5;

/// The best rates of all threads together, per second.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Read from memory that is not in any cache.
    pub bytes: f64,
    /// In f32.
    pub float_operations: f64,
    /// On bytes.
    pub integer_operations: f64,
}

impl Limits {
    /// The seconds that its arithmetic takes at best, and those that its bytes do.
    pub fn seconds(&self, cost: Cost) -> [f64; 2] {
        let floats = cost.float_operations / self.float_operations;
        [floats + cost.integer_operations / self.integer_operations, cost.bytes / self.bytes]
    }
}

impl Cpu {
    /// Takes about half a second, and half a gigabyte.
    pub fn limits(&self) -> Result<Limits> {
        dispatch!(self.kernels, s => measure(s, &mut self.engine().workers))
    }
}

fn measure<S: Simd>(s: S, workers: &mut Workers) -> Result<Limits> {
    let mut pages = Pages::new(MEMORY_BYTES, true)?;
    pages.get_mut::<u8>().fill(1);
    let shares: Vec<&[[f32; LANES]]> = pages.get().chunks_exact(MEMORY_BYTES / 64 / workers.threads()).collect();
    let mut rate = |amount: usize, task: &(dyn Fn(usize) + Sync)| {
        let threads = workers.threads();
        let mut time = |_| {
            let start = Instant::now();
            workers.run(threads, usize::MAX, |thread, _| task(thread));
            start.elapsed()
        };
        (threads * amount) as f64 / (0..TRIES).map(&mut time).min().unwrap_or_default().as_secs_f64()
    };
    // Enough sums to hide an instruction's latency, and no more than fit in the registers.
    let sums = if S::ROOMY { 12 } else { 6 };
    let floats = |_| if S::ROOMY { floats::<S, 12>(s) } else { floats::<S, 6>(s) };
    let integers = |_| if S::ROOMY { integers::<S, 12>(s) } else { integers::<S, 6>(s) };
    Ok(Limits {
        bytes: rate(size_of_val(shares[0]), &|thread| read(s, shares[thread])),
        float_operations: rate(TURNS * sums * 2 * LANES, &floats),
        integer_operations: rate(TURNS * sums * 8 * LANES, &integers),
    })
}

fn read<S: Simd>(s: S, vectors: &[[f32; LANES]]) {
    kernel!(s, {
        let (length, mut seen) = (vectors.len() / STREAMS, s.splat_bits(0));
        for index in 0..length {
            for stream in 0..STREAMS {
                let vector = &vectors[stream * length + index];
                s.prefetch(vector.as_ptr().wrapping_add(24 * LANES).cast());
                seen = s.or(seen, s.to_bits(s.load(vector)));
            }
        }
        black_box(seen);
    });
}

fn floats<S: Simd, const SUMS: usize>(s: S) {
    kernel!(s, {
        let (mut sums, x) = (black_box([s.splat(0.0); SUMS]), s.splat(black_box(0.5)));
        for _ in 0..TURNS {
            for sum in &mut sums {
                *sum = s.mul_add(x, x, *sum);
            }
        }
        black_box(s.sum(sums.into_iter().fold(
            x,
            #[inline(always)]
            |a, b| s.add(a, b),
        )));
    });
}

fn integers<S: Simd, const SUMS: usize>(s: S) {
    kernel!(s, {
        let (mut sums, x) = (black_box([s.splat_bits(0); SUMS]), s.splat_bits(black_box(1)));
        for _ in 0..TURNS {
            for sum in &mut sums {
                *sum = s.dot_nibbles(*sum, *sum, x);
            }
        }
        black_box(sums.into_iter().fold(
            x,
            #[inline(always)]
            |a, b| s.or(a, b),
        ));
    });
}
