//! Layers that read a blob between its cells, at places that another blob gives.

use relume_formats::ncnn::Parameters;

use super::patches::Filters;
use super::resize::keys;
use super::{Rule, choose};
use crate::Checked;

/// Cells of one axis with their weights. Those that it lacks have the weight 0.
type Taps = [(usize, f32); 4];

fn taps<const N: usize>(length: usize, cells: [(f32, f32); N]) -> Taps {
    let mut taps = [(0, 0.0); 4];
    let inside = cells.into_iter().filter(|&(cell, _)| cell >= 0.0 && (cell as usize) < length);
    taps.iter_mut().zip(inside).for_each(|(tap, (cell, weight))| *tap = (cell as usize, weight));
    taps
}

fn linear(length: usize, at: f32) -> Taps {
    taps(length, [(at.floor(), 1.0 - (at - at.floor())), (at.floor() + 1.0, at - at.floor())])
}

/// Replaces `cells` with the places and weights of all combinations of the axes' taps.
fn combine(axes: impl Iterator<Item = (usize, Taps)>, cells: &mut Vec<(usize, f32)>) {
    cells.clear();
    cells.push((0, 1.0));
    for (length, taps) in axes {
        let outer = cells.len();
        for index in 0..outer {
            let (place, share) = cells[index];
            let used = taps.into_iter().filter(|&(_, weight)| weight != 0.0);
            cells.extend(used.map(|(cell, weight)| (place * length + cell, share * weight)));
        }
        cells.drain(..outer);
    }
}

fn weighted_sum(cells: &[(usize, f32)], values: &[f32]) -> f32 {
    cells.iter().map(|&(place, weight)| values[place] * weight).sum()
}

#[derive(Clone, Copy)]
enum Interpolation {
    Linear,
    Nearest,
    Cubic,
}

#[derive(Clone, Copy)]
enum Outside {
    Zeros,
    Border,
    Reflection,
}

/// torch's `grid_sample`, of a plane or a volume.
pub fn grid(p: &Parameters) -> Checked<Rule> {
    use Interpolation::{Cubic, Linear, Nearest};
    let interpolation = match p.int(0, 1)? {
        1 => Linear,
        2 => Nearest,
        3 => Cubic,
        other => return Err(format!("parameter 0 is {other}, and only 1 to 3 are supported")),
    };
    let outside = choose(p, 1, &[Outside::Zeros, Outside::Zeros, Outside::Border, Outside::Reflection])?;
    let (aligns_corners, is_planar) = (p.flag(2, false)?, p.flag(3, false)?);
    let axis_taps = move |length: usize, coordinate: f32| {
        let (size, last) = (length as f32, (length - 1) as f32);
        let at = if aligns_corners { (coordinate + 1.0) / 2.0 * last } else { ((coordinate + 1.0) * size - 1.0) / 2.0 };
        let reflect = |at: f32, end: f32| end - (at.abs() - end).abs();
        let bound = |at: f32| match outside {
            Outside::Zeros => at,
            Outside::Border => at.clamp(0.0, last),
            Outside::Reflection if aligns_corners => reflect(at, last),
            Outside::Reflection => (reflect(at + 0.5, size) - 0.5).clamp(0.0, last),
        };
        match interpolation {
            Linear => linear(length, bound(at)),
            Nearest => taps(length, [((bound(at) + 0.5).floor(), 1.0)]),
            Cubic => taps(
                length,
                [-1.0, 0.0, 1.0, 2.0].map(|step| (bound(at.floor() + step), keys((at.floor() + step - at).abs()))),
            ),
        }
    };
    Rule::joining(2..=2, move |plan, x, _| {
        let (image, rank) = (x[0], x[0].rank());
        let last_first: Vec<_> = (1..x[1].rank()).chain([0]).collect();
        let grid = if is_planar { x[1].permuted(&last_first) } else { x[1] };
        if rank < 3 || grid.rank() != rank || grid.width() != rank - 1 {
            return Err("it wants a plane and a grid of pairs, or a volume and a grid of triples".into());
        }
        let (size, shape) = (image.shape()[1..].to_vec(), [&image.shape()[..1], &grid.shape()[..rank - 1]].concat());
        plan.routine("grid sample", &[image, grid], &shape, move |x, out| {
            let (mut cells, points) = (Vec::new(), x[1].len() / size.len());
            for (index, point) in x[1].chunks_exact(size.len()).enumerate() {
                // A point has x first.
                combine(
                    size.iter().zip(point.iter().rev()).map(|(&length, &at)| (length, axis_taps(length, at))),
                    &mut cells,
                );
                for (channel, values) in x[0].chunks_exact(size.iter().product()).enumerate() {
                    out[channel * points + index] = weighted_sum(&cells, values);
                }
            }
        })
    })
}

/// A convolution each of whose taps is moved by an offset, and perhaps scaled by a mask.
pub fn deformable(p: &Parameters) -> Checked<Rule> {
    let filters = Filters::read("DeformableConv2D", p)?;
    Rule::joining(2..=3, move |plan, x, arrays| {
        let size = filters.geometry.size(x[0])?;
        let (geometry, outputs) = filters.geometry.over(size)?;
        let ([_, down, across], [_, height, width], taps) = (geometry.slides, outputs, geometry.taps());
        if x[1].shape() != [2 * taps, height, width]
            || x.get(2).is_some_and(|mask| mask.shape() != [taps, height, width])
        {
            return Err(format!(
                "it wants offsets of {:?}, and a mask of half as many channels",
                [2 * taps, height, width]
            ));
        }
        let positions = height * width;
        let patches = plan.routine("deform", x, &[x[0].shape()[0] * taps, positions], move |x, out| {
            let mut cells = Vec::new();
            for (tap, position) in (0..taps).flat_map(|tap| (0..positions).map(move |position| (tap, position))) {
                let axes =
                    [(down, tap / across.kernel, position / width), (across, tap % across.kernel, position % width)];
                let axes = axes.into_iter().enumerate().map(|(axis, (slide, own, output))| {
                    let start = (output * slide.stride + own * slide.dilation) as f32 - slide.padding[0] as f32;
                    (size[1 + axis], linear(size[1 + axis], start + x[1][(2 * tap + axis) * positions + position]))
                });
                combine(axes, &mut cells);
                let gain = x.get(2).map_or(1.0, |mask| mask[tap * positions + position]);
                for (channel, values) in x[0].chunks_exact(size[1] * size[2]).enumerate() {
                    out[(channel * taps + tap) * positions + position] = gain * weighted_sum(&cells, values);
                }
            }
        })?;
        filters.apply(plan, (patches, outputs), arrays)
    })
}
