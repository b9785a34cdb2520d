//! The backward pass: runs the recorded operations in reverse.

use std::mem;

use relume_compute::learn::{Activations, Learner};

use super::dropout::OwnedMasks;
use super::{Attention, Matrix, Operation, Recording, Value};

/// The gradients of the results whose operations have not been reached yet.
struct OutputGradients<'a> {
    by_value: Vec<Option<Activations>>,
    free: &'a mut Vec<Activations>,
    results: &'a [Activations],
}

impl OutputGradients<'_> {
    fn take(&mut self, value: Value) -> Activations {
        self.by_value[value.0].take().expect("every result leads to the loss")
    }

    /// Memory for the gradient of `value`. Reusing it at one width keeps a narrow buffer from taking a wide one's room.
    fn allocate(&mut self, value: Value) -> Activations {
        let like = &self.results[value.0];
        let found = self.free.iter().rposition(|buffer| buffer.width() == like.width());
        let mut buffer = found.map(|at| self.free.remove(at)).unwrap_or_default();
        buffer.reshape(like.rows(), like.width());
        buffer
    }

    /// The gradient of `value`, and whether anything has been accumulated in it.
    fn accumulated(&mut self, value: Value) -> (&mut Activations, bool) {
        let exists = self.by_value[value.0].is_some();
        let buffer = if exists { self.take(value) } else { self.allocate(value) };
        (self.by_value[value.0].insert(buffer), exists)
    }

    fn set(&mut self, value: Value, gradient: Activations) {
        assert!(self.by_value[value.0].replace(gradient).is_none(), "only a product or a norm adds to a gradient");
    }
}

struct BackwardPass<'a> {
    learner: &'a mut Learner,
    weights: &'a [f32],
    gradients: &'a mut [f32],
    pending: OutputGradients<'a>,
}

impl Recording {
    /// Adds to the weights' `gradients`. The pass must end in a product, whose buffer now holds its gradient.
    pub fn backward(&mut self, gradients: &mut [f32]) {
        let Self { learner, weights, results, used, operations, free, .. } = self;
        let pending = OutputGradients { by_value: (0..*used).map(|_| None).collect(), free, results };
        let mut pass = BackwardPass { learner, weights, gradients, pending };
        let Some(Operation::Product { parts, x, out }) = operations.pop() else { panic!("a pass ends with its head") };
        pass.product(&parts, x, &results[out.0]);
        for operation in mem::take(operations).into_iter().rev() {
            pass.propagate(operation);
        }
    }
}

impl BackwardPass<'_> {
    fn propagate(&mut self, operation: Operation) {
        let results = self.pending.results;
        let consumed = match operation {
            Operation::Gather { table, ids, out } => {
                let (dy, rows) = (self.pending.take(out), &mut self.gradients[table.range]);
                for (dy, id) in dy.values().chunks_exact(table.columns).zip(ids) {
                    rows[id as usize * table.columns..].iter_mut().zip(dy).for_each(|(sum, dy)| *sum += dy);
                }
                dy
            }
            Operation::Norm { scale, epsilon, x, out } => {
                let (dy, (dx, exists)) = (self.pending.take(out), self.pending.accumulated(x));
                if !exists {
                    dx.values_mut().fill(0.0);
                }
                let mut dscale = vec![0.0; dy.width()];
                self.learner.norm_back((&scale.read(self.weights), epsilon), &results[x.0], &dy, dx, &mut dscale);
                scale.add_to(self.gradients, &dscale);
                dy
            }
            Operation::Product { parts, x, out } => {
                let dy = self.pending.take(out);
                self.product(&parts, x, &dy);
                dy
            }
            Operation::Activate { activations, masks, x, out } => {
                let (dy, mut dx) = (self.pending.take(out), self.pending.allocate(x));
                let masks = masks.as_ref().map(OwnedMasks::view);
                self.learner.activate_back(&activations, masks, &results[x.0], &dy, &mut dx);
                self.pending.set(x, dx);
                dy
            }
            Operation::Attend { attention, out } => {
                let dy = self.pending.take(out);
                self.attend(&attention, &dy);
                dy
            }
            Operation::Mix { factor, masks, addend, x } => {
                let (dy, mut dx) = (self.pending.take(x), self.pending.allocate(x));
                self.learner.mix(Some(&dy), factor, masks.as_ref().map(OwnedMasks::view), None, &mut dx);
                self.pending.set(x, dx);
                match addend {
                    Some(addend) => return self.pending.set(addend, dy),
                    None => dy,
                }
            }
        };
        self.pending.free.push(consumed);
    }

    fn product(&mut self, parts: &[Matrix], x: Value, dy: &Activations) {
        let (input, (dx, exists)) = (self.pending.results[x.0].grid(), self.pending.accumulated(x));
        let (mut column, width) = (0, dx.width());
        for part in parts {
            let dy = dy.grid().columns(column..column + part.outputs());
            let (a, b) = if part.is_transposed { (dy, input) } else { (input, dy) };
            self.learner.multiply(a.turned(), b, &mut self.gradients[part.range.clone()], part.columns, true);
            let adds = exists || column > 0;
            self.learner.multiply(dy, part.view(self.weights).turned(), dx.values_mut(), width, adds);
            column += part.outputs();
        }
    }

    fn attend(&mut self, attention: &Attention, dy: &Activations) {
        let Attention { queries, memory, bias, .. } = attention;
        let mut dqueries = self.pending.allocate(*queries);
        let mut dmemory = (memory != queries).then(|| self.pending.allocate(*memory));
        let mut dbias = bias.as_ref().map(|(_, table)| vec![0.0; table.len()]);
        let operands = attention.operands(self.pending.results);
        self.learner.attend_back(operands, dy, &mut dqueries, dmemory.as_mut(), dbias.as_deref_mut());
        self.pending.set(*queries, dqueries);
        if let Some(dmemory) = dmemory {
            self.pending.set(*memory, dmemory);
        }
        if let (Some((places, _)), Some(dbias)) = (bias, dbias) {
            places.add_to(self.gradients, &dbias);
        }
    }
}
