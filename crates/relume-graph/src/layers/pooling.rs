//! The maximum or the mean under a window.

use std::ops::Range;

use relume_compute::Slide;
use relume_compute::array::{Reduce, Taps};
use relume_formats::ncnn::Parameters;

use super::axes::{self, Space, UNSET};
use super::{Rule, choose, convolution};
use crate::Checked;
use crate::plan::{Plan, Value};

/// Up to so many pixels, a global pooling is not worth sharing among threads.
const FEW_PIXELS: usize = 128;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// As given, and then as far as the last window needs.
    Full,
    Given,
    SameUpper,
    SameLower,
}

const MODES: [Mode; 4] = [Mode::Full, Mode::Given, Mode::SameUpper, Mode::SameLower];

pub fn pooling(kind: &str, p: &Parameters) -> Checked<Rule> {
    let (space, reduce) = (Space::of(kind), choose(p, 0, &[Reduce::Max, Reduce::Sum])?);
    if p.flag(4, false)? {
        return Rule::single(move |plan, x, _| global(plan, space.image(x)?, reduce));
    }
    if p.flag(7, false)? {
        let size = |id, default| if p.int(id, default)? == UNSET { Ok(None) } else { p.count(id, 0).map(Some) };
        let width = size(8, 0)?;
        let sizes = match (space, p.get(18)) {
            (Space::Line, _) => [None, width],
            (_, None) => [width, width],
            _ => [size(18, 0)?, width],
        };
        return pool(space, reduce, move |axis, length| adaptive(length, sizes[axis].unwrap_or(length)));
    }

    let mode = choose(p, 5, &MODES)?;
    let is_same = matches!(mode, Mode::SameUpper | Mode::SameLower);
    // Converters write a convolution's "same" beside the mode that says so.
    let pad = |id, default| if is_same && p.int(id, 0)? < 0 { Ok(0) } else { p.size(id, default) };
    let left = pad(3, 0)?;
    let across = Slide { padding: [left, pad(14, left)?], ..Slide::new(p.count(1, 0)?, p.count(2, 1)?, 0) };
    let mut down = Slide::new(1, 1, 0);
    if space == Space::Plane {
        let top = pad(13, left)?;
        (down.kernel, down.stride) = (p.count(11, across.kernel)?, p.count(12, across.stride)?);
        down.padding = [top, pad(15, top)?];
    }
    let skips_padding = reduce == Reduce::Sum && !p.flag(6, false)?;
    pool(space, reduce, move |axis, length| sliding([down, across][axis], length, mode, skips_padding))
}

/// Pooling3D, an axis at a time.
pub fn volume(p: &Parameters) -> Checked<Rule> {
    let (reduce, is_global, is_adaptive) =
        (choose(p, 0, &[Reduce::Max, Reduce::Sum])?, p.flag(4, false)?, p.flag(7, false)?);
    let mode = choose(p, 5, &MODES)?;
    let skips_padding = reduce == Reduce::Sum && !p.flag(6, false)?;
    let mut axis_taps = Vec::<Box<dyn Fn(usize) -> Checked<Taps>>>::new();
    // The ids of the kernel, the stride, the two pads and the adaptive size, for depth, height and width.
    for [kernel, stride, before, after, size] in [[21, 22, 23, 16, 28], [11, 12, 13, 15, 18], [1, 2, 3, 14, 8]] {
        if is_global || is_adaptive {
            let size = if is_global { 1 } else { p.int(size, p.int(8, 0)?)? };
            let size = usize::try_from(size).ok().filter(|&size| size > 0);
            axis_taps.push(Box::new(move |length| adaptive(length, size.unwrap_or(length))));
            continue;
        }
        let before = p.size(before, p.size(3, 0)?)?;
        let slide = Slide::new(p.count(kernel, p.count(1, 0)?)?, p.count(stride, p.count(2, 1)?)?, 0);
        let slide = Slide { padding: [before, p.size(after, before)?], ..slide };
        axis_taps.push(Box::new(move |length| sliding(slide, length, mode, skips_padding)));
    }
    Rule::single(move |plan, x, _| {
        if x.rank() != 4 {
            return Err("it wants [channels, depth, height, width], without a batch axis".into());
        }
        let pool = |x: Value, axis: usize| plan.resample_axis(x, axis, reduce, axis_taps[axis](x.shape()[axis])?);
        let y = (0..3).try_fold(x.permuted(&[1, 2, 3, 0]), pool)?;
        Ok(if is_global { y.viewed(&[y.width()]) } else { y.permuted(&[3, 0, 1, 2]) })
    })
}

/// `taps` is given an axis of the image, and its length.
fn pool(space: Space, reduce: Reduce, taps: impl Fn(usize, usize) -> Checked<Taps> + 'static) -> Checked<Rule> {
    Rule::single(move |plan, x, _| {
        let image = space.image(x)?;
        Ok(space.blob(plan.resample(image, reduce, [taps(0, image.shape()[0])?, taps(1, image.shape()[1])?])?))
    })
}

/// From `[height, width, channels]` to `[channels]`.
pub fn global(plan: &mut Plan, mut image: Value, reduce: Reduce) -> Checked<Value> {
    let [height, width, channels] = axes::three_axes(image)?;
    if height * width > FEW_PIXELS {
        image = plan.resample(image, reduce, [axes::same_taps(height)?, adaptive(width, 1)?])?;
    }
    Ok(plan.resample(image, reduce, [adaptive(height, 1)?, adaptive(image.shape()[1], 1)?])?.viewed(&[channels]))
}

fn mean_taps(cells: Range<usize>, count: usize) -> impl Iterator<Item = (usize, f32)> {
    cells.map(move |cell| (cell, (count as f32).recip()))
}

fn adaptive(length: usize, outputs: usize) -> Checked<Taps> {
    axes::taps(outputs, |output| {
        let cells = output * length / outputs..((output + 1) * length).div_ceil(outputs);
        mean_taps(cells.clone(), cells.len())
    })
}

fn sliding(given: Slide, length: usize, mode: Mode, skips_padding: bool) -> Checked<Taps> {
    let [before, after] = match mode {
        Mode::Full | Mode::Given => given.padding,
        _ => convolution::same(given, length, mode == Mode::SameLower),
    };
    let padded = before + length + after;
    // The remainder is C's, and so negative if the kernel is the longer: ncnn then adds a window more than it needs.
    let tail = match (padded as i64 - given.kernel as i64) % given.stride as i64 {
        rest if mode == Mode::Full && rest != 0 => given.stride as i64 - rest,
        _ => 0,
    };
    let outputs = Slide { padding: [before, after + tail as usize], ..given }.outputs(length);
    if outputs == 0 {
        return Err(format!("its kernel spans {} cells; give a larger input", given.kernel));
    }
    // ncnn skips the padding that was given, even where it has made another.
    let counted = if skips_padding { given.padding[0]..padded.saturating_sub(given.padding[1]) } else { 0..usize::MAX };
    axes::taps(outputs, |output| {
        let start = output * given.stride;
        let window = start.max(counted.start)..(start + given.kernel).min(counted.end);
        mean_taps(window.start.saturating_sub(before)..window.end.saturating_sub(before).min(length), window.len())
    })
}
