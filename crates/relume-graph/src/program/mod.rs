//! A plan with its weights packed and its buffers shared out, and how it runs.

mod compile;
mod memory;
mod operation;

use std::sync::Arc;

use relume_compute::Cpu;
use relume_compute::array::{Array, Runner};

use self::operation::Instruction;
use crate::plan::Value;

/// A compiled graph: immutable, and shared by any number of runs.
///
/// Its values number their buffers anew: first those of a run, then the constants.
pub struct Program {
    cpu: Arc<Cpu>,
    instructions: Vec<Instruction>,
    /// The size of each of a run's arrays.
    sizes: Vec<usize>,
    constants: Vec<Array>,
    inputs: Vec<Value>,
    outputs: Vec<Value>,
    /// For each output, whether the number of its rows lies just before it.
    is_list: Vec<bool>,
}

/// The inputs, the outputs and the working memory of one caller.
pub struct Run<'a> {
    program: &'a Program,
    runner: Runner<'a>,
    arrays: Vec<Array>,
}

impl Program {
    /// Memory to run in, with every input zero.
    pub fn start(&self) -> relume_compute::Result<Run<'_>> {
        memory::check_available(self.sizes.iter().sum())?;
        let arrays = self.sizes.iter().map(|&size| Array::zeroed(size)).collect::<Result<_, _>>()?;
        Ok(Run { program: self, runner: Runner::new(&self.cpu), arrays })
    }

    /// A line on each kernel that an execution calls.
    pub fn steps(&self) -> impl ExactSizeIterator<Item = String> {
        self.instructions.iter().map(Instruction::to_string)
    }

    /// The bytes of a run's arrays.
    pub fn working_bytes(&self) -> usize {
        size_of::<f32>() * self.sizes.iter().sum::<usize>()
    }

    fn array<'a>(&'a self, arrays: &'a [Array], buffer: usize) -> &'a Array {
        arrays.get(buffer).unwrap_or_else(|| &self.constants[buffer - arrays.len()])
    }
}

impl Run<'_> {
    /// An input, in C order, by its place in the graph. Executing leaves it as it is.
    pub fn input(&mut self, index: usize) -> &mut [f32] {
        self.arrays[self.program.inputs[index].buffer].values_mut()
    }

    /// Computes the outputs from the inputs.
    pub fn execute(&mut self) {
        self.program.instructions.iter().for_each(|instruction| self.step(instruction));
    }

    fn step(&mut self, instruction: &Instruction) {
        let mut result = std::mem::take(&mut self.arrays[instruction.result.buffer]);
        instruction.execute(&mut self.runner, |buffer| self.program.array(&self.arrays, buffer), &mut result);
        self.arrays[instruction.result.buffer] = result;
    }

    /// An output of the last execution, in C order, by its place in the graph.
    pub fn output(&self, index: usize) -> &[f32] {
        let Value { buffer, view } = self.program.outputs[index];
        let elements = view.elements() / view.shape()[0] * self.output_rows(index);
        &self.program.array(&self.arrays, buffer).values()[view.offset()..][..elements]
    }

    /// The size of an output's first axis. That of a list of boxes changes from one execution to the next.
    pub fn output_rows(&self, index: usize) -> usize {
        let Value { buffer, view } = self.program.outputs[index];
        match self.program.is_list[index] {
            true => (self.program.array(&self.arrays, buffer).values()[view.offset() - 1].to_bits() as usize)
                .min(view.shape()[0]),
            false => view.shape()[0],
        }
    }
}
