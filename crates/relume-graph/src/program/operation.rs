//! A step, with its weights packed.

use std::fmt;
use std::sync::Arc;

use relume_compute::array::{
    Array, ChannelFilters, Filters, Fold, Function, Int8Filters, Normalisation, Operator, Reduce, Runner, Taps, Window,
};
use relume_compute::{Cpu, Linear};
use relume_tensor::Tensor;

use crate::plan::{Routine, Value};

pub enum Operation {
    Copy,
    Combine(Operator),
    Gather(Tensor),
    /// The time steps of a recurrent layer share it.
    Linear(Arc<Linear<Cpu>>),
    Multiply,
    Convolve(Filters, Window),
    ConvolveChannels(ChannelFilters, Window),
    ConvolveInt8(Arc<Int8Filters>, Window),
    Routine(Routine),
    Resample(Reduce, Box<[Taps; 2]>),
    Normalise(Normalisation),
    Fold(Fold),
}

pub struct Instruction {
    pub operation: Operation,
    /// Without those that were packed into the operation.
    pub operands: Vec<Value>,
    pub result: Value,
    pub functions: Vec<Function>,
}

impl Instruction {
    /// `result` is the array that it writes, and `array` finds those that it reads.
    pub fn execute<'a>(&self, runner: &mut Runner<'_>, array: impl Fn(usize) -> &'a Array, result: &mut Array) {
        let dense = |Value { buffer, view }: &Value| &array(*buffer).values()[view.offset()..][..view.elements()];
        if let Operation::Routine(routine) = &self.operation {
            let out = &mut result.values_mut()[self.result.view.offset()..][..self.result.elements()];
            return (routine.run)(&self.operands.iter().map(dense).collect::<Vec<_>>(), out);
        }
        let operand = |index: usize| array(self.operands[index].buffer).source(&self.operands[index].view);
        let (x, out) = (operand(0), result.target(&self.result.view, &self.functions));
        match &self.operation {
            Operation::Copy => runner.copy(x, out),
            Operation::Combine(operator) => runner.combine(*operator, x, operand(1), out),
            Operation::Linear(linear) => runner.linear(linear, x, out),
            Operation::Multiply => runner.multiply(x, operand(1), out),
            Operation::Convolve(filters, window) => runner.convolve(filters, window, x, out),
            Operation::ConvolveChannels(filters, window) => runner.convolve_channels(filters, window, x, out),
            Operation::ConvolveInt8(filters, window) => runner.convolve_int8(filters, window, x, out),
            Operation::Routine(_) => unreachable!("it has run"),
            Operation::Resample(reduce, taps) => runner.resample(*reduce, taps, x, out),
            Operation::Normalise(normalisation) => runner.normalise(*normalisation, x, out),
            Operation::Fold(fold) => runner.fold(*fold, x, out),
            Operation::Gather(table) => {
                gather(table, dense(&self.operands[0]), &mut result.values_mut()[self.result.view.offset()..]);
            }
        }
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kernel = |Window { slides: [down, across], .. }: &Window| format!("{}×{}", down.kernel, across.kernel);
        let name = match &self.operation {
            Operation::Copy => "copy".into(),
            Operation::Combine(operator) => format!("combine {operator:?}"),
            Operation::Gather(_) => "gather".into(),
            Operation::Linear(_) => "linear".into(),
            Operation::Multiply => "multiply".into(),
            Operation::Convolve(filters, _) if filters.is_transformed() => "winograd".into(),
            Operation::Convolve(_, window) => format!("convolve {}", kernel(window)),
            Operation::ConvolveChannels(_, window) => format!("depthwise {}", kernel(window)),
            Operation::ConvolveInt8(_, window) => format!("int8 convolve {}", kernel(window)),
            Operation::Routine(routine) => routine.name.into(),
            Operation::Resample(reduce, _) => format!("resample {reduce:?}"),
            Operation::Normalise(normalisation) => format!("normalise {normalisation:?}"),
            Operation::Fold(fold) => format!("fold {fold:?}"),
        };
        write!(f, "{name} {:?} to {:?}", self.operands[0].shape(), self.result.shape())?;
        self.functions.iter().try_for_each(|function| write!(f, ", {function:?}"))
    }
}

fn gather(table: &Tensor, ids: &[f32], out: &mut [f32]) {
    for (&id, row) in ids.iter().zip(out.chunks_exact_mut(table.shape()[1])) {
        // Ids from the caller are converted, but those in a constant keep the bits of an i32.
        let id = if id.is_subnormal() && id > 0.0 { id.to_bits() as usize } else { id as usize };
        table.dtype().decode(table.row(id.min(table.shape()[0] - 1)), row);
    }
}
