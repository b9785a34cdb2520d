//! The forward pass: runs each operation, and records it.

use std::mem;

use relume_compute::learn::Activations;
use relume_compute::{Activation, Site};

use super::dropout::OwnedMasks;
use super::{Attention, Matrix, Operation, Recording, Value, Vector};

impl Recording {
    /// A new result, which `fill` writes.
    fn result(&mut self, fill: impl FnOnce(&mut Self, &mut Activations)) -> Value {
        if self.used == self.results.len() {
            self.results.push(Activations::default());
        }
        let mut buffer = mem::take(&mut self.results[self.used]);
        fill(self, &mut buffer);
        self.results[self.used] = buffer;
        self.used += 1;
        Value(self.used - 1)
    }

    pub(super) fn gather(&mut self, table: &Matrix, ids: &[u32]) -> Value {
        let out = self.result(|tape, out| {
            let (rows, width) = (&tape.weights[table.range.clone()], table.columns);
            for (out, &id) in out.reshape(ids.len(), width).chunks_exact_mut(width).zip(ids) {
                out.copy_from_slice(&rows[id as usize * width..][..width]);
            }
        });
        self.operations.push(Operation::Gather { table: table.clone(), ids: ids.to_vec(), out });
        out
    }

    pub(super) fn norm(&mut self, scale: &Vector, epsilon: f32, x: Value) -> Value {
        let out =
            self.result(|tape, out| tape.learner.norm(&scale.read(&tape.weights), epsilon, &tape.results[x.0], out));
        self.operations.push(Operation::Norm { scale: scale.clone(), epsilon, x, out });
        out
    }

    pub(super) fn product(&mut self, parts: Vec<Matrix>, x: Value) -> Value {
        let out = self.result(|Self { learner, weights, results, .. }, out| {
            let width = parts.iter().map(Matrix::outputs).sum();
            let mut out = out.reshape(results[x.0].rows(), width);
            for part in &parts {
                learner.multiply(results[x.0].grid(), part.view(weights), out, width, false);
                out = &mut out[part.outputs()..];
            }
        });
        self.operations.push(Operation::Product { parts, x, out });
        out
    }

    pub(super) fn activate(&mut self, activations: &[Activation], site: Option<Site>, x: Value) -> Value {
        let masks = self.dropout.masks(site, self.results[x.0].width() / activations.len());
        let out = self.result(|tape, out| {
            tape.learner.activate(activations, masks.as_ref().map(OwnedMasks::view), &tape.results[x.0], out);
        });
        self.operations.push(Operation::Activate { activations: activations.to_vec(), masks, x, out });
        out
    }

    pub(super) fn attend(&mut self, attention: Attention) -> Value {
        let out = self.result(|tape, out| tape.learner.attend(attention.operands(&tape.results), out));
        self.operations.push(Operation::Attend { attention, out });
        out
    }

    pub(super) fn mix(&mut self, factor: f32, site: Option<Site>, addend: Option<Value>, x: Value) {
        assert_eq!(x.0 + 1, self.used, "only the newest result, which nothing has read, may change");
        let (earlier, [buffer, ..]) = self.results.split_at_mut(x.0) else { unreachable!("it was just made") };
        let masks = self.dropout.masks(site, buffer.width());
        if factor != 1.0 || masks.is_some() || addend.is_some() {
            let added = addend.map(|addend| &earlier[addend.0]);
            self.learner.mix(None, factor, masks.as_ref().map(OwnedMasks::view), added, buffer);
            self.operations.push(Operation::Mix { factor, masks, addend, x });
        }
    }
}
