//! Changes to a step that has been planned, which save planning another.
//!
//! Each overwrites a value, and so is made only if nothing else will read that value: no step has, no later layer
//! holds it, and the lowering at hand has said, by the operation it called, that it is done with it.

use relume_compute::array::{Function, Operator};

use super::{Kernel, Origin, Plan, Step, Value};
use crate::Checked;

impl Plan {
    /// The steps that make `x`, if it is all that they make and is wanted nowhere else.
    fn sole_producers(&self, x: Value) -> &[usize] {
        let buffer = &self.buffers[x.buffer];
        let is_private = buffer.use_count <= 1 && !buffer.is_read && buffer.elements == x.elements() && !x.repeats();
        match &buffer.origin {
            Origin::Steps(writers) if is_private => writers,
            _ => &[],
        }
    }

    fn sole_producer(&self, x: Value) -> Option<(usize, &Step)> {
        let &[place] = self.sole_producers(x) else { return None };
        Some((place, self.steps[place].as_ref()?))
    }

    /// Takes a step out, to be changed and pushed again.
    fn take_step(&mut self, place: usize) -> Step {
        let step = self.steps[place].take().expect("a writer is not a gap");
        self.buffers[step.result.buffer].origin = Origin::Steps(Vec::new());
        step
    }

    /// Has the steps that make `x` apply `functions` to it, if they can.
    pub(super) fn fuse_functions(&mut self, x: Value, functions: &[Function]) -> bool {
        let writers = self.sole_producers(x).to_vec();
        let applies_none = |&place: &usize| {
            matches!(self.steps[place], Some(Step { kernel: Kernel::Gather | Kernel::Routine(_), .. }))
        };
        if writers.is_empty() || writers.iter().any(applies_none) {
            return false;
        }
        for place in writers {
            self.steps[place].as_mut().expect("a writer is not a gap").functions.extend(functions);
        }
        true
    }

    /// Has the step that makes `x` write it to `target` instead, if it can.
    pub(super) fn fuse_copy(&mut self, x: Value, target: Value) -> bool {
        let Some((place, step)) = self.sole_producer(x) else { return false };
        let result = match x.rank() {
            _ if step.result == x => target,
            // Layers see an image with its channels first.
            3 if step.result == x.permuted(&[1, 2, 0]) => target.permuted(&[1, 2, 0]),
            _ => return false,
        };
        let can_write = match step.kernel {
            Kernel::Copy | Kernel::Combine(_) | Kernel::Linear => true,
            Kernel::Gather | Kernel::Routine(_) | Kernel::Normalise(_) | Kernel::Fold(_) => result.view.is_dense(),
            _ => result.view.is_adjacent(result.rank() - 1),
        };
        if can_write {
            let step = self.take_step(place);
            self.push(Step { result, ..step });
        }
        can_write
    }

    /// Has the product that makes `x` take a constant for each of its outputs into its weights and bias, if it can.
    pub(super) fn fuse_constant(&mut self, operator: Operator, x: Value, constant: Value) -> Checked<bool> {
        let Some((place, step)) = self.sole_producer(x) else { return Ok(false) };
        let takes = match (&step.kernel, operator) {
            (Kernel::Convolve(_) | Kernel::ConvolveChannels(_), Operator::Add | Operator::Multiply) => true,
            // Scaling would widen weights that are kept in f16.
            (Kernel::Linear, Operator::Add) => true,
            _ => false,
        };
        let outputs = step.result.width();
        let is_output_axis =
            |axis: usize| constant.shape()[axis] == outputs && x.shape()[axis] == outputs && x.view.is_adjacent(axis);
        let is_per_output = constant.elements() == outputs && (0..x.rank()).any(is_output_axis);
        let is_plain = step.functions.is_empty() && step.result.view.is_dense();
        if !(takes && is_plain && is_per_output && self.is_constant(constant)) {
            return Ok(false);
        }

        let (mut step, constant) = (self.take_step(place), constant.viewed(&[outputs]));
        if let Operator::Multiply = operator {
            step.operands[1] = self.combine(operator, step.operands[1], constant.extended(4))?;
        }
        match step.operands.get(2) {
            Some(&bias) => step.operands[2] = self.combine(operator, bias, constant)?,
            None if matches!(operator, Operator::Add) => step.operands.push(constant),
            None => {}
        }
        self.push(step);
        Ok(true)
    }
}
