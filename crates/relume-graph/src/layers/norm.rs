//! Normalisations, and scaling by channel.

use relume_compute::array::{Fold, Function, Normalisation, Operator};
use relume_formats::ncnn::Parameters;

use super::axes::{self, UNSET};
use super::elementwise::SQRT;
use super::{Rule, choose};
use crate::Checked;
use crate::plan::{Plan, Value};

/// A scale and then a bias, as far as `weights` go.
const AFFINE: [Operator; 2] = [Operator::Multiply, Operator::Add];

fn scale_channels(plan: &mut Plan, x: Value, weights: &[Value]) -> Checked<Value> {
    AFFINE.into_iter().zip(weights).try_fold(x, |x, (operator, &values)| plan.per_channel(operator, x, values))
}

pub fn batch(p: &Parameters) -> Checked<Rule> {
    let epsilon = p.float(1, 0.0)?;
    // ncnn puts a small number in place of a deviation of zero.
    let deviation = Function::Scalar(|variance, _| if variance == 0.0 { 1e-4 } else { variance.sqrt() }, 0.0);
    Rule::single(move |plan, x, weights| {
        let &[scale, mean, variance, bias] = weights else { unreachable!("BatchNorm has four arrays") };
        let deviation = plan.map(variance, &[Function::Affine(1.0, epsilon), deviation])?;
        let gain = plan.combine(Operator::Divide, scale, deviation)?;
        let scaled_mean = plan.combine(Operator::Multiply, mean, gain)?;
        let shift = plan.combine(Operator::Subtract, bias, scaled_mean)?;
        scale_channels(plan, x, &[gain, shift])
    })
}

pub fn scale(p: &Parameters) -> Checked<Rule> {
    match (p.int(0, 0)?, p.flag(1, false)?) {
        (UNSET, true) => Err("a bias is not supported with a scale that comes as a blob".into()),
        (UNSET, false) => Rule::joining(2..=2, |plan, x, _| scale_channels(plan, x[0], &x[1..])),
        _ => Rule::single(scale_channels),
    }
}

/// LayerNorm and RMSNorm, whose size says how many of the inner axes they take in.
pub fn inner(kind: &str, p: &Parameters) -> Checked<Rule> {
    let (size, epsilon) = (p.size(0, 0)?, p.float(1, 0.001)?);
    let to = if kind == "RMSNorm" { Normalisation::RootMeanSquare(epsilon) } else { Normalisation::Standard(epsilon) };
    Rule::single(move |plan, x, weights| {
        let length_from = |axis: usize| x.shape()[axis..].iter().product::<usize>();
        let widest = 1.min(x.rank() - 1);
        let first = (widest..x.rank()).rfind(|&axis| length_from(axis) == size).unwrap_or(widest);
        if !weights.is_empty() && length_from(first) != size {
            return Err(format!("it wants {size} values in the inner axes"));
        }
        let normalised = plan.normalise(x, length_from(first), to)?;
        AFFINE.into_iter().zip(weights).try_fold(normalised, |y, (operator, values)| {
            plan.combine(operator, y, values.viewed(&x.shape()[first..]).raised(x.rank()))
        })
    })
}

pub fn group(kind: &str, p: &Parameters) -> Checked<Rule> {
    let (groups, epsilon) = match kind {
        "GroupNorm" => (Some(p.count(0, 1)?), p.float(2, 0.001)?),
        _ => (None, p.float(1, 0.001)?),
    };
    Rule::single(move |plan, x, weights| {
        let groups = groups.map_or_else(|| axes::three_axes(x).map(|[channels, ..]| channels), Ok)?;
        if !x.shape()[0].is_multiple_of(groups) {
            return Err(format!("it wants channels that make {groups} groups"));
        }
        let normalised = plan.normalise(x, x.elements() / groups, Normalisation::Standard(epsilon))?;
        scale_channels(plan, normalised, weights)
    })
}

/// Normalize, which divides by the L2 norm over the pixels, the channels or both, and then scales.
pub fn unit_length(p: &Parameters) -> Checked<Rule> {
    let (over_pixels, over_channels, is_shared) = (p.flag(0, false)?, p.flag(4, true)?, p.flag(1, false)?);
    let epsilon = p.float(2, 1e-4)?;
    let at_least = Function::Clamp(epsilon, f32::INFINITY);
    // How Caffe, PyTorch and TensorFlow keep the norm from zero.
    let root = choose(p, 9, &[[Function::Affine(1.0, epsilon), SQRT], [SQRT, at_least], [at_least, SQRT]])?;
    Rule::single(move |plan, x, weights| {
        let channels = match *x.shape() {
            [channels, _, _] => channels,
            [_] | [_, _] => 1,
            _ => return Err("it wants up to 3 axes".into()),
        };
        let (pixels, scales) = (x.elements() / channels, if is_shared { 1 } else { channels });
        if weights[0].elements() != scales {
            return Err(format!("it has {} scales, and needs {scales}", weights[0].elements()));
        }
        let planes = plan.reshape(x, &[channels, pixels])?;
        let (rows, norms_shape) = match (over_pixels, over_channels) {
            (true, true) => (plan.reshape(planes, &[1, x.elements()])?, [1, 1]),
            (true, false) => (planes, [channels, 1]),
            (false, true) => (planes.permuted(&[1, 0]), [1, pixels]),
            (false, false) => return Ok(x),
        };
        let squares = plan.map(rows, &[Function::Square])?;
        let sums = plan.fold(squares, Fold::Sum)?;
        let norms = plan.apply(sums, &root)?;
        let unit = plan.combine(Operator::Divide, planes, norms.viewed(&norms_shape))?;
        let scaled = plan.combine(Operator::Multiply, unit, weights[0].viewed(&[scales, 1]))?;
        plan.reshape(scaled, x.shape())
    })
}

pub fn softmax(p: &Parameters) -> Checked<Rule> {
    let axis = p.int(0, 0)?;
    if axis != 0 && !p.flag(1, false)? {
        return Err("it has an axis without 1=1, from before the meaning of that changed; convert it again".into());
    }
    Rule::single(move |plan, x, _| {
        let axis = axes::axis(axis, x.rank())?;
        // The other axes keep their order in memory, so that nothing is copied if this one is innermost there.
        let order: Vec<_> = x.view.order().filter(|&other| other != axis).chain([axis]).collect();
        let mut back = order.clone();
        order.iter().enumerate().for_each(|(place, &axis)| back[axis] = place);
        Ok(plan.normalise(x.permuted(&order), x.shape()[axis], Normalisation::Softmax)?.permuted(&back))
    })
}
