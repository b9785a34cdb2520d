//! Transposed convolutions, as plain ones.
//!
//! Cut the result into cells of one stride. All positions at the same place in their cell, a *phase*, are reached by
//! the same taps of the kernel, and so are a convolution of the input with those taps, back to front.

use std::ops::Range;

use relume_compute::Slide;
use relume_compute::array::{Reduce, Taps, Window};
use relume_formats::ncnn::Parameters;

use super::Rule;
use super::axes::{self, Space};
use super::convolution::{Options, Padding, halves};
use super::int8::Weights;
use crate::Checked;
use crate::plan::{Plan, Value};

pub fn deconvolution(kind: &str, p: &Parameters) -> Checked<Rule> {
    let options = Options::read(kind, p)?;
    let (right, width) = (p.size(18, 0)?, p.size(20, 0)?);
    let (extra, wanted) = match options.space {
        Space::Plane => ([p.size(19, right)?, right], [p.size(21, width)?, width]),
        Space::Line => ([0, right], [1, width]),
    };
    Rule::single(move |plan, x, arrays| {
        let (image, weights) = options.operands(x, arrays)?;
        let reach =
            |axis: usize| (image.shape()[axis] - 1) * options.slides[axis].stride + options.slides[axis].extent();
        let size = [0, 1].map(|axis| reach(axis) + extra[axis]);
        let canvas = canvas(plan, &options, image, weights, size)?;
        let canvas = plan.apply(canvas, &options.activation)?;
        let cut = (0..2).try_fold(canvas, |y, axis| {
            let misfit = || format!("it makes {size:?}, and cannot cut that to {wanted:?}");
            let [before, after] = match options.padding {
                Padding::Given(pads) if pads != [[0; 2]; 2] => pads[axis],
                _ if wanted.contains(&0) || wanted == size => [0, 0],
                Padding::Same { larger_first } => {
                    halves(size[axis].checked_sub(wanted[axis]).ok_or_else(misfit)?, larger_first)
                }
                Padding::Given(_) => return Err(misfit()),
            };
            match before + after < size[axis] {
                true => Ok(y.sliced(axis, before..size[axis] - after)),
                false => Err(format!("its pads leave nothing of {size:?}; give a larger input")),
            }
        })?;
        Ok(options.space.blob(cut))
    })
}

/// The result before it is cut, in whole cells that cover `size`.
fn canvas(plan: &mut Plan, options: &Options, image: Value, weights: Weights, size: [usize; 2]) -> Checked<Value> {
    let ([down, across], [outputs, channels]) = (options.slides, [0, 1].map(|axis| weights.matrix.shape()[axis]));
    let [height, width] = [size[0].div_ceil(down.stride), size[1].div_ceil(across.stride)];
    let cells = plan.fresh(&[height, down.stride, width, across.stride, outputs], 0..5)?;
    let image = plan.adjacent(image)?;
    // With the kernel as an image, picking its taps is resampling it.
    let kernel = weights.matrix.viewed(&[outputs * channels, down.kernel, across.kernel]).permuted(&[1, 2, 0]);
    let kernel = plan.adjacent(kernel)?;
    // The phases of a row lie side by side in a cell, so without groups they are outputs of one convolution.
    let together = if options.groups == 1 { across.stride } else { 1 };
    let bias = weights.bias.map(|bias| plan.repeat(bias, 0, outputs, together)).transpose()?;

    for (row, column) in (0..down.stride).flat_map(|row| (0..across.stride).step_by(together).map(move |c| (row, c))) {
        let (rows, row_slide) = phases(down, row..row + 1, height - image.shape()[0])?;
        let (columns, column_slide) = phases(across, column..column + together, width - image.shape()[1])?;
        let taps = [row_slide.kernel, column_slide.kernel];
        let picked = plan.resample(kernel, Reduce::Sum, [rows, columns])?;
        let picked = picked.viewed(&[taps[0], together, taps[1], outputs, channels]).permuted(&[1, 3, 4, 0, 2]);
        let matrix = plan.reshape(picked, &[together * outputs, channels, taps[0], taps[1]])?;

        let window = Window { slides: [row_slide, column_slide], fill: 0.0 };
        let y = plan.convolve(image, (matrix, bias), options.groups, window)?;
        plan.place(y, cells.sliced(1, row..row + 1).sliced(3, column..column + together).viewed(y.shape()));
    }
    Ok(cells.viewed(&[height * down.stride, width * across.stride, outputs]))
}

/// The kernel's taps for each of some phases in turn, and the slide that gives `more` cells than the input has.
fn phases(slide: Slide, phases: Range<usize>, more: usize) -> Checked<(Taps, Slide)> {
    let count = slide.extent().saturating_sub(phases.start).div_ceil(slide.stride).max(1);
    let taps = axes::taps(phases.len() * count, |index| {
        let offset = (count - 1 - index % count) * slide.stride + phases.start + index / count;
        let is_tap = offset < slide.extent() && offset.is_multiple_of(slide.dilation);
        is_tap.then_some((offset / slide.dilation, 1.0)).into_iter()
    })?;
    Ok((taps, Slide { padding: [count - 1, more], ..Slide::new(count, 1, 0) }))
}
