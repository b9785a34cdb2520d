//! Pooling of one region of interest, whose left, top, right and bottom are the first values of the second bottom.

use relume_formats::ncnn::Parameters;

use super::{Rule, axes, choose};
use crate::Checked;

/// The samples of a bin along one axis. A region far larger than its image would take any time.
const MOST_SAMPLES: f32 = 4096.0;

/// A bin along one axis.
#[derive(Clone, Copy)]
struct Bin {
    /// The region's two ends, as they were given.
    ends: [f32; 2],
    index: f32,
    count: f32,
    /// The cells of the image.
    length: usize,
}

impl Bin {
    fn cells(&self, start: f32, end: f32) -> Vec<(usize, f32)> {
        let cells = (start as usize).min(self.length)..(end as usize).min(self.length);
        cells.clone().map(|cell| (cell, (cells.len() as f32).recip())).collect()
    }
}

/// `taps` gives the cells of a bin along one axis, with their shares of its mean. With `channels`, each bin of each
/// of so many channels has a channel of its own in the image.
fn pool(
    [rows, columns]: [usize; 2],
    channels: Option<usize>,
    takes_max: bool,
    taps: impl Fn(Bin) -> Vec<(usize, f32)> + Copy + Send + Sync + 'static,
) -> Checked<Rule> {
    Rule::joining(2..=2, move |plan, x, _| {
        let [planes, height, width] = axes::three_axes(x[0])?;
        let bins = rows * columns;
        if x[1].elements() < 4 || channels.is_some_and(|channels| channels.checked_mul(bins) != Some(planes)) {
            return Err("it wants an image with the channels for its bins, and the 4 corners of a region".into());
        }
        plan.routine("region pooling", x, &[channels.unwrap_or(planes), rows, columns], move |x, out| {
            let along = |axis: usize, count: usize, length: usize| -> Vec<_> {
                let ends = [x[1][axis], x[1][axis + 2]];
                (0..count).map(|index| taps(Bin { ends, index: index as f32, count: count as f32, length })).collect()
            };
            let (down, across) = (along(1, rows, height), along(0, columns, width));
            for (index, out) in out.iter_mut().enumerate() {
                let plane = &x[0][if channels.is_some() { index } else { index / bins } * height * width..];
                let cells = down[index % bins / columns].iter().flat_map(|&(row, share)| {
                    across[index % columns].iter().map(move |&(column, own)| (plane[row * width + column], share * own))
                });
                *out = match takes_max {
                    true => cells.map(|(value, _)| value).reduce(f32::max).unwrap_or(0.0),
                    false => cells.map(|(value, share)| value * share).sum(),
                };
            }
        })
    })
}

/// ROIPooling.
pub fn max(p: &Parameters) -> Checked<Rule> {
    let scale = p.float(2, 1.0)?;
    pool([p.count(1, 0)?, p.count(0, 0)?], None, true, move |bin| {
        let [start, end] = bin.ends.map(|at| (at * scale).round());
        let size = (end - start + 1.0).max(1.0) / bin.count;
        bin.cells(start + (bin.index * size).floor(), start + ((bin.index + 1.0) * size).ceil())
    })
}

/// PSROIPooling.
pub fn position_sensitive(p: &Parameters) -> Checked<Rule> {
    let scale = p.float(2, 0.0625)?;
    pool([p.count(1, 7)?, p.count(0, 7)?], Some(p.count(3, 0)?), false, move |bin| {
        let (start, end) = (bin.ends[0].round() * scale, (bin.ends[1] + 1.0).round() * scale);
        let size = (end - start).max(0.1) / bin.count;
        bin.cells(size.mul_add(bin.index, start).floor(), size.mul_add(bin.index + 1.0, start).ceil())
    })
}

/// ROIAlign: ncnn's first version, which cuts each bin to the image, or Detectron2's.
pub fn align(p: &Parameters) -> Checked<Rule> {
    let (scale, ratio, is_aligned, is_cut) =
        (p.float(2, 1.0)?, p.float(3, 0.0)?, p.flag(4, false)?, choose(p, 5, &[true, false])?);
    pool([p.count(1, 0)?, p.count(0, 0)?], None, false, move |bin| {
        let ([first, last], length) =
            (bin.ends.map(|at| at * scale - if is_aligned { 0.5 } else { 0.0 }), bin.length as f32);
        let size = if is_aligned { last - first } else { (last - first).max(1.0) } / bin.count;
        let [start, end] = [bin.index, bin.index + 1.0].map(|index| size.mul_add(index, first));
        let [start, end] = if is_cut { [start, end].map(|at| at.clamp(0.0, length)) } else { [start, end] };
        let span = if is_cut { end - start } else { size };
        let samples = match ratio > 0.0 {
            _ if is_cut && span <= 0.0 => 0.0,
            true => ratio.trunc().min(MOST_SAMPLES),
            false => span.ceil().min(MOST_SAMPLES),
        };
        let places = (0..samples as usize).map(|sample| start + (sample as f32 + 0.5) * size / samples);
        let neighbours = places.filter(|&at| is_cut || (-1.0..=length).contains(&at)).flat_map(|at| {
            let at = at.clamp(0.0, length - 1.0);
            let [low, high] = [at as usize, at as usize + 1].map(|cell| cell.min(bin.length - 1));
            [(low, (1.0 - at.fract()) / samples), (high, at.fract() / samples)]
        });
        neighbours.collect()
    })
}
