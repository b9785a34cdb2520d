//! Random values from a seed, the same on any number of threads.

use std::sync::Mutex;
use std::thread;

use oorandom::Rand64;
use relume_tensor::Tensor;

/// The elements that one generator draws.
const RUN: usize = 1 << 16;
/// The deviation of a standard normal that is cut off at ±2.
const TRUNCATED: f32 = 0.879_625_7;

/// How a parameter's first values are drawn.
#[derive(Clone, Debug, PartialEq)]
pub enum Initialiser {
    /// Every value is this.
    Constant(f32),
    /// Around zero, with this deviation.
    Normal(f32),
    /// From a normal cut off at twice its deviation, and stretched back to this one.
    TruncatedNormal(f32),
    /// Within this distance of zero.
    Uniform(f32),
    /// A matrix whose rows, or its columns if they are fewer, are at right angles and of this length.
    Orthogonal(f32),
    /// Exactly these values.
    Values(Vec<f32>),
}

impl Initialiser {
    /// Each `stream` of a seed is independent of the others. `None` if memory is short.
    pub fn draw(self, shape: &[usize], seed: u64, stream: usize) -> Option<Tensor> {
        if let Self::Values(values) = self {
            return Some(Tensor::from_f32(shape.to_vec(), values));
        }
        let (mut values, count) = (Vec::new(), shape.iter().product());
        values.try_reserve_exact(count).ok()?;
        values.resize(count, 0.0);
        let runs = Mutex::new(values.chunks_mut(RUN).zip(0u128..));
        let next = || runs.lock().expect("drawing does not panic").next();
        let work = || {
            while let Some((run, number)) = next() {
                self.fill(run, generator(u128::from(seed) << 64 | (stream as u128) << 32 | number));
            }
        };
        let threads = thread::available_parallelism().map_or(1, usize::from).min(count.div_ceil(RUN));
        thread::scope(|scope| {
            // A thread that cannot be had only leaves more for the others.
            (1..threads).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work)));
            work();
        });
        Some(match (self, shape) {
            (Self::Orthogonal(gain), &[rows, columns]) => {
                orthogonalise(&mut values, rows.max(columns), gain);
                let wide = Tensor::from_f32(vec![rows.min(columns), rows.max(columns)], values);
                if rows > columns { wide.turned() } else { wide }
            }
            _ => Tensor::from_f32(shape.to_vec(), values),
        })
    }

    fn fill(&self, run: &mut [f32], mut random: Rand64) {
        let pairs = std::iter::repeat_with(|| {
            let bits = random.rand_u64();
            [bits as i32, (bits >> 32) as i32].map(|half| half as f32 / 2_147_483_648.0)
        });
        fn put(run: &mut [f32], values: impl Iterator<Item = f32>, gain: f32) {
            run.iter_mut().zip(values).for_each(|(place, value)| *place = gain * value);
        }
        match *self {
            Self::Constant(value) => run.fill(value),
            Self::Uniform(limit) => put(run, pairs.flatten(), limit),
            Self::Normal(deviation) => put(run, normals(pairs), deviation),
            Self::TruncatedNormal(deviation) => {
                put(run, normals(pairs).filter(|z| z.abs() < 2.0), deviation / TRUNCATED)
            }
            Self::Orthogonal(_) | Self::Values(_) => put(run, normals(pairs), 1.0),
        }
    }
}

/// Neighbouring keys would start in neighbouring states, so the key is stirred first.
fn generator(key: u128) -> Rand64 {
    let mut stirrer = Rand64::new(key);
    Rand64::new(u128::from(stirrer.rand_u64()) << 64 | u128::from(stirrer.rand_u64()))
}

/// Marsaglia's polar method, from points in a square.
fn normals(points: impl Iterator<Item = [f32; 2]>) -> impl Iterator<Item = f32> {
    let pair = |[x, y]: [f32; 2]| {
        let square = x * x + y * y;
        (square > 0.0 && square < 1.0).then(|| (-2.0 * square.ln() / square).sqrt()).map(|gain| [x * gain, y * gain])
    };
    points.filter_map(pair).flatten()
}

/// Gram and Schmidt's method, on rows of `length`.
fn orthogonalise(values: &mut [f32], length: usize, gain: f32) {
    for start in (0..values.len()).step_by(length) {
        let (done, rest) = values.split_at_mut(start);
        let row = &mut rest[..length];
        for earlier in done.chunks(length) {
            let projection = dot(earlier, row);
            row.iter_mut().zip(earlier).for_each(|(value, earlier)| *value -= projection * earlier);
        }
        let norm = dot(row, row).sqrt();
        row.iter_mut().for_each(|value| *value /= norm);
    }
    values.iter_mut().for_each(|value| *value *= gain);
}

/// With several sums, which vectorises.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest), mut sums) = (a.as_chunks::<16>(), b.as_chunks::<16>(), [0.0; 16]);
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
