//! Caffe's layers over a blob's channels, of which one of fewer than 3 axes has one.

use relume_compute::Slide;
use relume_compute::array::Function::{Affine, Scalar, Square};
use relume_compute::array::{Fold, Operator, Reduce};
use relume_formats::ncnn::Parameters;

use super::axes::{self, Letter, Space};
use super::elementwise::SQRT;
use super::{Rule, choose};
use crate::Checked;
use crate::plan::{Plan, Value};

pub fn bias() -> Checked<Rule> {
    Rule::single(|plan, x, weights| match x.rank() {
        1 | 2 => plan.combine(Operator::Add, x, weights[0].sliced(0, 0..1).raised(x.rank())),
        _ => plan.per_channel(Operator::Add, x, weights[0]),
    })
}

/// LRN: `x · (bias + α · the mean of x² over its neighbours)^-β`, across channels or within one.
pub fn local_response(p: &Parameters) -> Checked<Rule> {
    let (is_within, size) = (choose(p, 0, &[false, true])?, p.count(1, 5)?);
    let (alpha, beta, bias) = (p.float(2, 1.0)?, p.float(3, 0.75)?, p.float(4, 1.0)?);
    let cells = if is_within { size as f32 * size as f32 } else { size as f32 };
    // Two square roots cost far less than a power, and nearly every graph has this β.
    let power =
        if beta == 0.75 { Scalar(|x, _| (x.sqrt() * x.sqrt().sqrt()).recip(), 0.0) } else { Scalar(f32::powf, -beta) };
    Rule::single(move |plan, x, _| {
        let image = Space::Plane.image(x)?;
        let squares = plan.map(image, &[Square])?;
        let sums = if is_within {
            let slide = Slide { padding: [size / 2, size - size / 2 - 1], ..Slide::new(size, 1, 0) };
            let taps = |length: usize| {
                let cells = |at: usize| at.saturating_sub(slide.padding[0])..length.min(at + slide.padding[1] + 1);
                axes::taps(length, |at| cells(at).map(|cell| (cell, 1.0)))
            };
            plan.resample(squares, Reduce::Sum, [taps(image.shape()[0])?, taps(image.shape()[1])?])?
        } else {
            let (channels, reach) = (image.width(), (size / 2).min(image.width() - 1));
            let margin = (reach > 0).then(|| plan.scalar(0.0, 3).stretched(&image.shape_with(2, reach)));
            let padded = plan.concatenate(&[margin.as_slice(), &[squares], margin.as_slice()].concat(), 2)?;
            let shifted = |shift: usize| padded.sliced(2, shift..shift + channels);
            (1..=2 * reach).try_fold(shifted(0), |sums, shift| plan.combine(Operator::Add, sums, shifted(shift)))?
        };
        let gains = plan.apply(sums, &[Affine(alpha / cells, bias), power])?;
        let y = plan.combine(Operator::Multiply, image, gains)?;
        Ok(Space::Plane.blob(y).viewed(x.shape()))
    })
}

/// Of so many equal runs of `x`: their means, as a column, and the runs less those.
fn centred(plan: &mut Plan, x: Value, runs: usize) -> Checked<[Value; 2]> {
    let rows = plan.reshape(x, &[runs, x.elements() / runs])?;
    let means = mean(plan, rows)?;
    Ok([means, plan.combine(Operator::Subtract, rows, means)?])
}

fn mean(plan: &mut Plan, rows: Value) -> Checked<Value> {
    let sums = plan.fold(rows, Fold::Sum)?;
    plan.apply(sums, &[Affine((rows.width() as f32).recip(), 0.0)])
}

fn deviation(plan: &mut Plan, centred: Value) -> Checked<Value> {
    let squares = plan.map(centred, &[Square])?;
    let variance = mean(plan, squares)?;
    plan.apply(variance, &[SQRT])
}

/// MVN.
pub fn mean_variance(p: &Parameters) -> Checked<Rule> {
    let (divides, is_across, epsilon) = (p.flag(0, false)?, p.flag(1, false)?, p.float(2, 1e-4)?);
    Rule::single(move |plan, x, _| {
        let [_, mut y] = centred(plan, x, if is_across { 1 } else { Letter::C.size(x) })?;
        if divides {
            let deviation = deviation(plan, y)?;
            let divisor = plan.apply(deviation, &[Affine(1.0, epsilon)])?;
            y = plan.combine(Operator::Divide, y, divisor)?;
        }
        plan.reshape(y, x.raised(x.rank().max(3)).shape())
    })
}

/// StatisticsPooling: each channel's mean, and then perhaps each one's standard deviation.
pub fn moments(p: &Parameters) -> Checked<Rule> {
    let has_deviation = p.flag(0, false)?;
    Rule::single(move |plan, x, _| {
        let [means, centred] = centred(plan, x, Letter::C.size(x))?;
        let deviations = has_deviation.then(|| deviation(plan, centred)).transpose()?;
        let both = plan.concatenate(&[&[means], deviations.as_slice()].concat(), 0)?;
        plan.flatten(both)
    })
}
