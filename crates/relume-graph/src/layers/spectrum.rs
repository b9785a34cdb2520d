//! The short-time Fourier transform and its inverse, as products with the matrix of a windowed DFT.

use std::f64::consts::TAU;

use relume_compute::array::{Fold, Function};
use relume_formats::ncnn::Parameters;

use super::elementwise::SQRT;
use super::{Rule, choose};
use crate::Checked;
use crate::plan::check_size;

#[derive(Clone, Copy)]
struct Transform {
    points: usize,
    hop: usize,
    window_length: usize,
    /// The window is `level - (1 - level) · cos`: flat, Hann's or Hamming's.
    level: f64,
    is_centred: bool,
    /// By nothing, by the points, or by the window's energy.
    normalisation: u8,
}

impl Transform {
    fn read(p: &Parameters) -> Checked<Self> {
        let points = p.count(0, 0)?;
        check_size(&[points, points])?;
        let window_length = p.count(3, points)?;
        if window_length > points {
            return Err(format!("its window of {window_length} is longer than its {points} points"));
        }
        let (hop, level) = (p.count(2, points / 4)?, choose(p, 4, &[1.0, 0.5, 0.54])?);
        Ok(Self {
            points,
            hop,
            window_length,
            level,
            is_centred: p.flag(5, true)?,
            normalisation: choose(p, 7, &[0, 1, 2])?,
        })
    }

    /// With zeros on either side, to fill the points.
    fn window(&self) -> Vec<f64> {
        let inside = |point: usize| {
            point.checked_sub((self.points - self.window_length) / 2).filter(|&at| at < self.window_length)
        };
        let value = |at: usize| self.level - (1.0 - self.level) * (TAU * at as f64 / self.window_length as f64).cos();
        (0..self.points).map(|point| inside(point).map_or(0.0, value)).collect()
    }

    /// What the spectrum is divided by.
    fn norm(&self) -> f64 {
        match self.normalisation {
            0 => 1.0,
            1 => (self.points as f64).sqrt(),
            _ => self.window().iter().map(|w| w * w).sum::<f64>().sqrt(),
        }
    }

    /// The sine and the cosine for a frequency at a point.
    fn turn(&self, frequency: usize, point: usize) -> (f64, f64) {
        (TAU * (frequency * point % self.points) as f64 / self.points as f64).sin_cos()
    }
}

pub fn forward(p: &Parameters) -> Checked<Rule> {
    let (t, power, margin) = (Transform::read(p)?, choose(p, 1, &[0, 1, 2])?, p.size(6, 2)?);
    let frequencies = if p.flag(8, true)? { t.points / 2 + 1 } else { t.points };
    Rule::single(move |plan, x, _| {
        let (length, padding) = (x.elements(), if t.is_centred { t.points / 2 } else { 0 });
        if x.width() != length || length + 2 * padding < t.points || (margin == 2 && padding >= length) {
            return Err(format!("it wants one signal that is long enough for {} points", t.points));
        }
        let count = (length + 2 * padding - t.points) / t.hop + 1;
        let frames = plan.routine("frames", &[x], &[count, t.points], move |x, out| {
            for (index, value) in out.iter_mut().enumerate() {
                let (at, last) =
                    ((index / t.points * t.hop + index % t.points) as isize - padding as isize, length as isize - 1);
                *value = match margin {
                    0 if at < 0 || at > last => 0.0,
                    2 => x[0][(last - (at.abs() - last).abs()) as usize],
                    _ => x[0][at.clamp(0, last) as usize],
                };
            }
        })?;
        let matrix = plan.routine("DFT", &[], &[2 * frequencies, t.points], move |_, out| {
            let (window, norm) = (t.window(), t.norm());
            for (index, value) in out.iter_mut().enumerate() {
                let (row, point) = (index / t.points, index % t.points);
                let (sine, cosine) = t.turn(row / 2, point);
                *value = ([cosine, -sine][row % 2] * window[point] / norm) as f32;
            }
        })?;
        let pairs = plan.linear(frames, matrix, None)?;
        if power == 0 {
            return Ok(pairs.viewed(&[count, frequencies, 2]).swapped(0, 1));
        }
        let squares = plan.apply(pairs, &[Function::Square])?;
        let energy = plan.fold(squares.viewed(&[count * frequencies, 2]), Fold::Sum)?;
        let y = plan.apply(energy, (power == 1).then_some(SQRT).as_slice())?;
        Ok(y.viewed(&[count, frequencies]).transposed())
    })
}

pub fn inverse(p: &Parameters) -> Checked<Rule> {
    // Which of the real and the imaginary part it gives.
    let (t, parts): (_, &[usize]) = (Transform::read(p)?, choose(p, 1, &[&[0, 1][..], &[0], &[1]])?);
    Rule::single(move |plan, x, _| {
        let (frequencies, count) = match *x.shape() {
            [frequencies, count, 2] if [t.points / 2 + 1, t.points].contains(&frequencies) => (frequencies, count),
            _ => return Err(format!("it wants [{} or {}, frames, 2]", t.points / 2 + 1, t.points)),
        };
        let matrix = plan.routine("inverse DFT", &[], &[t.points * parts.len(), 2 * frequencies], move |_, out| {
            let (window, gain) = (t.window(), t.norm() / t.points as f64);
            for (index, pair) in out.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                let (row, frequency) = (index / frequencies, index % frequencies);
                let (point, part) = (row / parts.len(), parts[row % parts.len()]);
                let (sine, cosine) = t.turn(frequency, point);
                // Half of a spectrum stands for its conjugate too, which doubles the real part and cancels the other.
                let is_mirrored = frequency > 0 && t.points - frequency >= frequencies;
                let share = if is_mirrored { [2.0, 0.0][part] } else { 1.0 };
                *pair =
                    [[cosine, -sine], [sine, cosine]][part].map(|turn| (turn * share * window[point] * gain) as f32);
            }
        })?;
        let rows = plan.reshape(x.swapped(0, 1), &[count, 2 * frequencies])?;
        let frames = plan.linear(rows, matrix, None)?;
        let padding = if t.is_centred { t.points / 2 } else { 0 };
        let length = (count - 1) * t.hop + t.points - 2 * padding;
        let y = plan.routine("overlap-add", &[frames], &[length, parts.len()], move |x, out| {
            let window = t.window();
            for (index, value) in out.iter_mut().enumerate() {
                let (at, part) = (index / parts.len() + padding, index % parts.len());
                let (mut sum, mut energy) = (0.0, 0.0);
                for frame in (at + 1).saturating_sub(t.points).div_ceil(t.hop)..count.min(at / t.hop + 1) {
                    let point = at - frame * t.hop;
                    sum += x[0][(frame * t.points + point) * parts.len() + part];
                    energy += window[point].powi(2) as f32;
                }
                *value = if energy == 0.0 { sum } else { sum / energy };
            }
        })?;
        Ok(if parts.len() == 1 { y.viewed(&[length]) } else { y })
    })
}
