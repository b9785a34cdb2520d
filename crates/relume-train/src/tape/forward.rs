//! The value of each operation.

use std::f32::consts::TAU;

use relume_compute::learn::Activations;

use super::dropout::OwnedMasks;
use super::graph::{Node, Operation, Term};
use super::machine::{Machine, Values};
use super::store::{Home, Matrix};

impl Machine<'_> {
    pub fn forward(&mut self, node: &Node, values: &Values) -> Activations {
        let mut result = self.pool.take(node);
        let (out, learner, input) = (&mut result, &mut *self.learner, |index| values.of(node, index));
        match &node.operation {
            Operation::Constant(constant) => out.values_mut().copy_from_slice(constant),
            Operation::Vector(vector) => {
                let all = if vector.is_trained { self.weights } else { &self.frozen.values };
                out.values_mut().iter_mut().zip(&*vector.places).for_each(|(out, &at)| *out = all[at] + vector.offset);
            }
            &Operation::Parameter { start, is_trained } => {
                let all = if is_trained { self.weights } else { &self.frozen.values };
                out.values_mut().copy_from_slice(&all[start..][..node.shape[0] * node.shape[1]]);
            }
            Operation::Gather { table, ids } => self.gather(table, ids, out),
            Operation::Select(rows) => learner.select(input(0), rows, out),
            Operation::Concatenate => {
                let mut rest = out.values_mut();
                for part in (0..node.inputs.len()).map(|index| input(index).values()) {
                    rest.split_off_mut(..part.len()).expect("the rows were counted").copy_from_slice(part);
                }
            }
            Operation::Mean(runs) => {
                for (run, mean) in runs.iter().zip(out.values_mut().chunks_exact_mut(node.shape[1])) {
                    mean.fill(0.0);
                    learner.sum_rows(input(0).grid().rows(run.clone()), mean);
                    mean.iter_mut().for_each(|sum| *sum /= run.len() as f32);
                }
            }
            &Operation::Norm { ref columns, centred, epsilon } => {
                learner.norm(&values.norm(node, 1, centred, epsilon), columns.clone(), input(0), out);
            }
            Operation::Product { terms, biases } => {
                for (index, term) in terms.iter().enumerate() {
                    let adds = terms[..index].iter().any(|earlier| earlier.first_output == term.first_output);
                    self.term(term, input(term.input), adds, out);
                }
                for (&column, index) in biases.iter().zip(node.inputs.len() - biases.len()..) {
                    self.learner.add_bias(input(index).values(), column, out);
                }
            }
            Operation::Activate { activations, masks } => {
                learner.activate(activations, masks.as_ref().map(OwnedMasks::view), input(0), out);
            }
            Operation::ActivateApart(runs) => learner.activate_apart(runs, input(0), None, out),
            Operation::Mix { factor, masks } => {
                let addend = (node.inputs.len() > 1).then(|| input(1));
                learner.mix(Some(input(0)), *factor, masks.as_ref().map(OwnedMasks::view), addend, out);
            }
            Operation::Gate => learner.gate(input(0), input(1), out),
            Operation::Drop { rate, streams, site } => {
                learner.drop_out(*rate, |row| streams[row].fork(*site).bits(), input(0), out);
            }
            Operation::Rope(heads) => learner.rope(input(1), *heads, false, input(0), out),
            Operation::Attend(with) => learner.attend(values.attended(node, with), out),
            Operation::Shift(sequences) => learner.shift(sequences, false, input(0), out),
            Operation::Lerp => learner.lerp(values.first(node), out),
            Operation::Wkv(with) => values.recurrence(node, with, |it| learner.wkv(it, &with.sequences, out)),
            Operation::Fourier(times) => {
                for (time, row) in times.iter().zip(out.values_mut().chunks_exact_mut(node.shape[1])) {
                    for (index, frequency) in input(0).values().iter().enumerate() {
                        (row[node.shape[1] / 2 + index], row[index]) = (TAU * time * frequency).sin_cos();
                    }
                }
            }
            Operation::Patches(window) => learner.patches(window, input(0), out),
            Operation::MaxPool(window) => learner.max_pool(window, input(0), out),
            &Operation::Standardise(epsilon) => learner.standardise(epsilon, input(0), out),
            Operation::Convolve(window) => learner.convolve(window, input(0), input(1), out),
            Operation::GroupNorm(with) => learner.norm_groups(values.group_norm(node, with), input(0), out),
            Operation::Loss => {}
        }
        result
    }

    fn gather(&self, table: &Matrix, ids: &[u32], out: &mut Activations) {
        match table.home {
            Home::Frozen(index) => self.learner.gather_frozen(&self.frozen.tables[index], ids, out),
            Home::Trained { start, .. } => {
                let (rows, width) = (&self.weights[table.range(start)], table.inputs);
                for (out, &id) in out.values_mut().chunks_exact_mut(width).zip(ids) {
                    out.copy_from_slice(&rows[id as usize * width..][..width]);
                }
            }
        }
    }

    fn term(&mut self, term: &Term, x: &Activations, adds: bool, out: &mut Activations) {
        let (x, stride, matrix) = (x.grid().columns(term.inputs()), out.width(), &term.matrix);
        let out = &mut out.values_mut()[term.first_output..];
        match matrix.home {
            Home::Frozen(index) => self.learner.multiply_frozen(x, &self.frozen.matrices[index], out, stride, adds),
            Home::Trained { start, is_transposed } => {
                let w = matrix.view(&self.weights[matrix.range(start)], is_transposed);
                self.learner.multiply(x, w.turned(), out, stride, adds);
            }
        }
    }
}
