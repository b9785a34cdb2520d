//! Products of matrices, and rows looked up in one.

use relume_compute::array::{Function, Operator};
use relume_formats::ncnn::{Parameters, has_int8_matrices};

use super::int8::{DESCALE, Weights};
use super::projection::Quantised;
use super::{Rule, axes, elementwise};
use crate::Checked;
use crate::plan::Value;

pub fn embed(p: &Parameters) -> Checked<Rule> {
    let (has_bias, is_int8) = (p.flag(2, false)?, p.flag(18, false)?);
    Rule::single(move |plan, ids, weights| {
        let ids = plan.flatten(ids)?.sliced(0, 0..ids.width());
        let mut rows = plan.gather(ids, weights[0])?;
        if is_int8 {
            let gain = plan.map(weights[weights.len() - 1], &[DESCALE])?;
            rows = plan.combine(Operator::Multiply, rows, gain.raised(2))?;
        }
        if has_bias { plan.combine(Operator::Add, rows, weights[1].raised(2)) } else { Ok(rows) }
    })
}

pub fn inner_product(p: &Parameters, takes_int8: bool) -> Checked<Rule> {
    let (has_bias, activation) = (p.flag(1, false)?, elementwise::activation(p)?);
    Rule::single(move |plan, x, arrays| {
        let inputs = arrays[0].width();
        let is_rows = x.rank() == 2 && x.width() == inputs;
        if !is_rows && x.elements() != inputs {
            return Err(format!("it wants {inputs} values, or rows of {inputs}"));
        }
        let rows = plan.reshape(x, &[x.elements() / inputs, inputs])?;
        let y = Weights::new(arrays, has_bias).project(plan, (rows, takes_int8), &activation)?;
        Ok(if is_rows { y } else { y.viewed(&[y.width()]) })
    })
}

pub fn gemm(p: &Parameters) -> Checked<Rule> {
    let (alpha, beta, transposes) = (p.float(0, 1.0)?, p.float(1, 1.0)?, [p.flag(2, false)?, p.flag(3, false)?]);
    let is_stored = [p.flag(4, false)?, p.flag(5, false)?, p.flag(6, false)?];
    let (is_column, adds_axis, transposes_result) =
        (matches!(p.int(10, 0)?, 1 | 2), p.flag(11, false)?, p.flag(14, false)?);
    let least = is_stored[..2].iter().filter(|&&is_stored| !is_stored).count();
    let is_int8 = has_int8_matrices(p)?;
    let scale_arrays = if is_int8 { 2 - least } else { 0 };
    Rule::joining(least..=least + usize::from(!is_stored[2]), move |plan, bottoms, arrays| {
        let (weights, scales) = arrays.split_at(arrays.len() - scale_arrays);
        let mut sources = [bottoms.iter(), weights.iter()];
        let operands = is_stored.map(|is_stored| sources[usize::from(is_stored)].next().copied());
        let factor = |index: usize| {
            let x = operands[index].expect("the bottoms were counted");
            let matrix = match *x.shape() {
                [_] | [_, _] => x.raised(2),
                [rows, 1, columns] => x.viewed(&[rows, columns]),
                _ => return Err(String::from("it wants matrices")),
            };
            Ok(if transposes[index] { matrix.transposed() } else { matrix })
        };
        let (a, b) = (factor(0)?, factor(1)?);
        let mut y = match plan.is_constant(a) && !plan.is_constant(b) && a.width() == b.shape()[0] {
            _ if is_int8 => {
                let mut quantised = |x, scales: Option<&Value>, axes| match scales.filter(|_| plan.is_stored_int8(x)) {
                    Some(scales) => Ok(Quantised { codes: x, scales: scales.extended(2) }),
                    None => Quantised::new(plan, x, axes),
                };
                let a = quantised(a, scales.first().filter(|_| is_stored[0]), 1)?;
                let b = quantised(b, scales.last().filter(|_| is_stored[1]), 2)?;
                a.times(plan, b)?
            }
            true => plan.multiply(b.transposed(), a.transposed())?.transposed(),
            false => plan.multiply(a, b)?,
        };
        if let Some(c) = operands[2] {
            let is_column = if is_stored[2] { is_column } else { c.elements() != y.width() };
            let c = match c.rank() {
                1 if is_column => c.extended(2),
                1 | 2 => c.raised(2),
                _ => return Err("it wants a C of at most 2 axes".into()),
            };
            if c.shape().iter().zip(y.shape()).any(|(&own, &size)| own != 1 && own != size) {
                return Err(format!("its C is {:?}, and the product {:?}", c.shape(), y.shape()));
            }
            let c = plan.apply(c, &[Function::Affine(beta, 0.0)])?;
            y = plan.combine(Operator::Add, y, c)?;
        }
        let y = plan.apply(y, &[Function::Affine(alpha, 0.0)])?;
        let y = if transposes_result { y.transposed() } else { y };
        Ok(if adds_axis { y.viewed(&[y.shape()[0], 1, y.width()]) } else { y })
    })
}

/// As numpy's.
pub fn matmul(p: &Parameters) -> Checked<Rule> {
    let transposes = p.flag(0, false)?;
    Rule::joining(2..=2, move |plan, x, _| {
        let b = match x[1].rank() {
            1 => x[1].extended(2),
            _ if transposes => x[1].transposed(),
            _ => x[1],
        };
        let rank = x[0].rank().max(b.rank());
        let y = plan.multiply(x[0].raised(rank), b.raised(rank))?;
        let was_added = |axis: usize| (axis == rank - 2 && x[0].rank() == 1) || (axis == rank - 1 && x[1].rank() == 1);
        Ok(y.viewed(&axes::blob_shape((0..rank).filter(|&axis| !was_added(axis)).map(|axis| y.shape()[axis]))?))
    })
}
