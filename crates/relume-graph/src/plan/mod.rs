//! A graph as steps over buffers, for one shape of its inputs.
//!
//! A value is a strided view of a buffer, so most changes of shape make no step. Weights are values too: whatever
//! must be done to them is written as steps, which compiling folds away.

mod fusion;
mod layout;
mod operations;

use std::collections::HashSet;

use relume_compute::array::{Fold, Function, Normalisation, Operator, Reduce, Taps, View, Window};
use relume_formats::StoredTensor;
use relume_tensor::{DType, element_count};

use crate::Checked;

/// The elements of one buffer: 4 GiB.
const MOST_ELEMENTS: usize = 1 << 30;
/// A recurrent layer makes a dozen for each time step.
const MOST_STEPS: usize = 1 << 20;

/// A part of a buffer. Its shape is the logical one, whatever the order in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub buffer: usize,
    pub view: View,
}

/// Where a buffer's content comes from.
pub enum Origin {
    Input,
    Stored(Box<StoredTensor>),
    Scalar(f32),
    /// From the steps at these places, each of which writes a part.
    Steps(Vec<usize>),
}

pub struct Buffer {
    pub elements: usize,
    pub origin: Origin,
    /// Whether it depends on an input.
    pub is_variable: bool,
    /// How often the layers that are not yet lowered will read it.
    use_count: usize,
    is_read: bool,
}

/// What a step computes. A product's operands are its input, its weights, and perhaps a bias.
pub enum Kernel {
    Copy,
    Combine(Operator),
    /// Rows of the second operand, by the ids in the first.
    Gather,
    Linear,
    Multiply,
    Convolve(Window),
    ConvolveChannels(Window),
    /// Of whole numbers, whose exact sums are scaled. The operands are the input, the weights, and perhaps gains and
    /// then a bias. The input is first quantised by this scale.
    ConvolveInt8(Window, f32),
    /// The same for each channel by itself, with gains, and an input that is quantised already.
    ConvolveChannelsInt8(Window),
    Routine(Routine),
    Resample(Reduce, Box<[Taps; 2]>),
    Normalise(Normalisation),
    Fold(Fold),
}

/// Plain code, for what is too irregular for the kernels. It is given dense operands, and fills its whole result.
pub struct Routine {
    pub name: &'static str,
    pub run: Box<RoutineBody>,
}

type RoutineBody = dyn Fn(&[&[f32]], &mut [f32]) + Send + Sync;

pub struct Step {
    pub kernel: Kernel,
    pub operands: Vec<Value>,
    pub result: Value,
    /// Applied to the result, in order.
    pub functions: Vec<Function>,
}

/// A graph, lowered for one shape of its inputs.
#[derive(Default)]
pub struct Plan {
    pub(crate) buffers: Vec<Buffer>,
    /// A step that was moved leaves a gap.
    pub(crate) steps: Vec<Option<Step>>,
    pub(crate) inputs: Vec<Value>,
    pub(crate) outputs: Vec<Value>,
    /// Lists of which only some rows count. How many lies just before each, as the bits of a u32.
    pub(crate) lists: HashSet<Value>,
}

impl Plan {
    /// The shape of each output, in the graph's order. A list of boxes has its most rows.
    pub fn output_shapes(&self) -> Vec<Vec<usize>> {
        self.outputs.iter().map(|output| output.shape().to_vec()).collect()
    }

    /// Whether an output is a list of boxes, whose length is only known once it is computed.
    pub fn is_list(&self, output: usize) -> bool {
        self.rows_vary(self.outputs[output])
    }

    pub(crate) fn rows_vary(&self, x: Value) -> bool {
        self.lists.contains(&x)
    }

    /// The first value of a stored array. If that cannot be read, compiling will say why.
    pub(crate) fn number(&self, x: Value) -> f32 {
        let Origin::Stored(tensor) = &self.buffers[x.buffer].origin else { unreachable!("it is a layer's array") };
        tensor.read().map_or(1.0, |tensor| tensor.to_f32()[0])
    }

    pub(crate) fn is_stored_int8(&self, x: Value) -> bool {
        matches!(&self.buffers[x.buffer].origin, Origin::Stored(tensor) if tensor.dtype == Some(DType::I8))
    }

    /// The values in all its buffers, before they share memory.
    pub fn elements(&self) -> usize {
        self.buffers.iter().map(|buffer| buffer.elements).sum()
    }

    pub(crate) fn input(&mut self, shape: &[usize]) -> Checked<Value> {
        if !(1..=4).contains(&shape.len()) {
            return Err(format!("it is given {shape:?}, but a blob has 1 to 4 axes, and none for a batch"));
        }
        check_size(shape)?;
        let input = self.buffer(View::dense(shape), Origin::Input);
        self.inputs.push(input);
        Ok(input)
    }

    pub(crate) fn output(&mut self, x: Value) -> Checked<()> {
        let dense = self.dense(x)?;
        self.outputs.push(dense);
        Ok(())
    }

    pub(crate) fn stored(&mut self, tensor: &StoredTensor) -> Checked<Value> {
        let shape = tensor.shape.as_deref().ok_or("its weights are too many to count")?;
        check_size(shape)?;
        Ok(self.buffer(View::dense(shape), Origin::Stored(Box::new(tensor.clone()))))
    }

    /// One number, with `rank` axes of size 1.
    pub(crate) fn scalar(&mut self, value: f32, rank: usize) -> Value {
        self.buffer(View::dense(&vec![1; rank]), Origin::Scalar(value))
    }

    /// A buffer for steps to write, with its axes in memory in this order.
    pub(crate) fn fresh(&mut self, shape: &[usize], order: impl Iterator<Item = usize>) -> Checked<Value> {
        check_size(shape)?;
        if self.steps.len() >= MOST_STEPS {
            return Err(format!("the graph would take over {MOST_STEPS} steps; give it a shorter input"));
        }
        Ok(self.buffer(View::ordered(shape, &order.collect::<Vec<_>>()), Origin::Steps(Vec::new())))
    }

    pub(crate) fn is_constant(&self, x: Value) -> bool {
        !self.buffers[x.buffer].is_variable
    }

    pub(crate) fn hold(&mut self, x: Value, readers: usize) {
        self.buffers[x.buffer].use_count += readers;
    }

    pub(crate) fn release(&mut self, x: Value) {
        self.buffers[x.buffer].use_count -= 1;
    }

    fn buffer(&mut self, view: View, origin: Origin) -> Value {
        let is_variable = matches!(origin, Origin::Input);
        self.buffers.push(Buffer { elements: view.elements(), origin, is_variable, use_count: 0, is_read: false });
        Value { buffer: self.buffers.len() - 1, view }
    }

    /// A step into a new buffer in C order.
    fn compute(&mut self, kernel: Kernel, operands: Vec<Value>, shape: &[usize]) -> Checked<Value> {
        let result = self.fresh(shape, 0..shape.len())?;
        Ok(self.push(Step { kernel, operands, result, functions: Vec::new() }))
    }

    fn push(&mut self, step: Step) -> Value {
        let result = step.result;
        for operand in &step.operands {
            self.buffers[operand.buffer].is_read = true;
            self.buffers[result.buffer].is_variable |= self.buffers[operand.buffer].is_variable;
        }
        if let Origin::Steps(writers) = &mut self.buffers[result.buffer].origin {
            writers.push(self.steps.len());
        }
        self.steps.push(Some(step));
        result
    }
}

/// Whether a buffer can have this shape.
pub fn check_size(shape: &[usize]) -> Checked<()> {
    match element_count(shape) {
        Some(0) => Err(format!("that would make an empty blob, {shape:?}")),
        Some(..=MOST_ELEMENTS) => Ok(()),
        _ => Err(format!("that would make a blob of {shape:?}, and the limit is {MOST_ELEMENTS} values")),
    }
}
