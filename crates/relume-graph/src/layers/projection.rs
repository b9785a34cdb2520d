//! The matrices of Gemm, attention and recurrent layers: floats, or int8 against activations that are quantised on the fly.

use relume_compute::array::{Fold, Function, Operator};

use super::elementwise::ABS;
use super::int8::{self, DESCALE};
use crate::Checked;
use crate::plan::{Plan, Value};

/// Whole numbers, and what the real ones were multiplied by. That has the same rank, and stretches to their shape.
#[derive(Clone, Copy)]
pub struct Quantised {
    pub codes: Value,
    pub scales: Value,
}

impl Quantised {
    /// With one scale for all of the last `axes` axes, which takes their largest magnitude to 127.
    pub fn new(plan: &mut Plan, x: Value, axes: usize) -> Checked<Self> {
        let outer = &x.shape()[..x.rank() - axes];
        let count = outer.iter().product::<usize>();
        let rows = plan.reshape(x, &[count, x.elements() / count])?;
        let magnitudes = plan.map(rows, &[ABS])?;
        let largest = plan.fold(magnitudes, Fold::Max)?;
        let scales =
            plan.apply(largest, &[Function::Scalar(|most, _| if most == 0.0 { 1.0 } else { 127.0 / most }, 0.0)])?;
        let codes = int8::quantise(plan, rows, scales)?;
        Ok(Self { codes: plan.reshape(codes, x.shape())?, scales: scales.viewed(&[outer, &vec![1; axes]].concat()) })
    }

    pub fn transposed(self) -> Self {
        Self { codes: self.codes.transposed(), scales: self.scales.transposed() }
    }

    /// The real product of matrices. Neither has scales that vary along the axis that is summed.
    pub fn times(self, plan: &mut Plan, other: Self) -> Checked<Value> {
        let (a, b) = (self.codes, other.codes);
        let sums = match a.rank() {
            2 if plan.is_constant(b) => int8::linear(plan, (a, None), b.transposed(), None)?,
            2 if plan.is_constant(a) => int8::linear(plan, (b.transposed(), None), a, None)?.transposed(),
            _ => plan.multiply(a, b)?,
        };
        let both = plan.combine(Operator::Multiply, self.scales, other.scales)?;
        let gains = plan.map(both, &[DESCALE])?;
        plan.combine(Operator::Multiply, sums, gains)
    }
}

/// A constant `[outputs, inputs]`, with a scale for each output or one for all if it is int8.
#[derive(Clone, Copy)]
pub struct Projection {
    pub matrix: Value,
    pub scales: Option<Value>,
}

impl Projection {
    /// `x · matrixᵀ + bias`. For int8, `x` gets a scale for each row, or else one for all.
    pub fn apply(self, plan: &mut Plan, x: Value, by_row: bool, bias: Option<Value>) -> Checked<Value> {
        let Some(scales) = self.scales.filter(|_| x.rank() == 2) else { return plan.linear(x, self.matrix, bias) };
        let weights = Quantised { codes: self.matrix, scales: scales.extended(2) };
        let y = Quantised::new(plan, x, if by_row { 1 } else { 2 })?.times(plan, weights.transposed())?;
        bias.map_or(Ok(y), |bias| plan.combine(Operator::Add, y, bias.raised(2)))
    }
}
