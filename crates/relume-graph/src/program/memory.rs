//! Gives buffers whose lives do not overlap the same array.

use std::collections::HashMap;

use relume_compute::array::Array;
use relume_compute::{Error, Result};

use super::operation::Instruction;
use crate::plan::{Buffer, Value};

/// Asks for so many f32 at once. A system that overcommits grants them piece by piece, and then kills the process.
pub fn check_available(elements: usize) -> Result<()> {
    let mut whole = Vec::<f32>::new();
    whole.try_reserve_exact(elements).map_err(|_| Error::OutOfMemory(elements.saturating_mul(4)))?;
    std::hint::black_box(whole);
    Ok(())
}

/// Renumbers every value's buffer. Returns the sizes of a run's arrays, and the constants that are still read.
pub fn assign(
    buffers: &[Buffer],
    mut folded: HashMap<usize, Array>,
    instructions: &mut [Instruction],
    inputs: &mut [Value],
    outputs: &mut [Value],
) -> (Vec<usize>, Vec<Array>) {
    let mut last_read = vec![0; buffers.len()];
    for (time, instruction) in instructions.iter().enumerate() {
        instruction.operands.iter().for_each(|operand| last_read[operand.buffer] = time);
    }
    inputs.iter().chain(&*outputs).for_each(|kept| last_read[kept.buffer] = usize::MAX);

    let (mut arrays, mut numbers) = (Arrays::default(), vec![None; buffers.len()]);
    for input in &*inputs {
        numbers[input.buffer] = Some(arrays.take(input.elements()));
    }
    for (time, Instruction { operands, result, .. }) in instructions.iter().enumerate() {
        numbers[result.buffer].get_or_insert_with(|| arrays.take(buffers[result.buffer].elements));
        for operand in operands {
            if last_read[operand.buffer] == time {
                // Both operands may be of one buffer.
                last_read[operand.buffer] = usize::MAX;
                arrays.free.extend(numbers[operand.buffer]);
            }
        }
    }

    let mut constants = Vec::new();
    let used = instructions.iter_mut().flat_map(|step| step.operands.iter_mut().chain([&mut step.result]));
    for value in used.chain(inputs).chain(outputs) {
        value.buffer = *numbers[value.buffer].get_or_insert_with(|| {
            constants.push(folded.remove(&value.buffer).expect("what no instruction writes is a constant"));
            arrays.sizes.len() + constants.len() - 1
        });
    }
    (arrays.sizes, constants)
}

#[derive(Default)]
struct Arrays {
    sizes: Vec<usize>,
    /// The last was freed last.
    free: Vec<usize>,
}

impl Arrays {
    /// The array that fits and was used last, as it may still be in cache; or else the largest, grown.
    fn take(&mut self, size: usize) -> usize {
        let recent = self.free.len().saturating_sub(32)..self.free.len();
        let size_at = |place: &usize| self.sizes[self.free[*place]];
        let fitting = recent.clone().rfind(|place| size_at(place) >= size);
        let Some(place) = fitting.or_else(|| recent.max_by_key(size_at)) else {
            self.sizes.push(size);
            return self.sizes.len() - 1;
        };
        let array = self.free.remove(place);
        self.sizes[array] = self.sizes[array].max(size);
        array
    }
}
