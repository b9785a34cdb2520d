//! From the gradient of each operation's value to those of its inputs and weights.

use std::f32::consts::TAU;

use relume_compute::learn::Activations;

use super::dropout::OwnedMasks;
use super::graph::{Attention, Node, Operation, Term, Value};
use super::machine::{Machine, Values};
use super::store::Home;

impl Machine<'_> {
    pub fn backward(&mut self, value: Value, values: &Values) {
        let node = &self.nodes[value];
        let (dy, input) = (self.pending.remove(&value).expect("it leads to a loss"), |index| values.of(node, index));
        match &node.operation {
            Operation::Constant(_) | Operation::Loss => {}
            Operation::Vector(vector) => {
                vector.places.iter().zip(dy.values()).for_each(|(&at, gradient)| self.gradients[at] += gradient);
            }
            &Operation::Parameter { start, .. } => {
                self.gradients[start..].iter_mut().zip(dy.values()).for_each(|(sum, dy)| *sum += dy);
            }
            Operation::Gather { table, ids } => {
                if let Home::Trained { start, .. } = table.home {
                    scatter(&dy, ids, &mut self.gradients[table.range(start)]);
                }
            }
            Operation::Select(rows) => self.add_to(node.inputs[0], |_, dx| scatter(&dy, rows, dx.values_mut())),
            Operation::Concatenate => {
                let mut rest = dy.values();
                for &part in &node.inputs {
                    let own = rest.split_off(..self.nodes[part].shape[0] * dy.width()).expect("the rows were counted");
                    self.set(part, |_, dx| dx.values_mut().copy_from_slice(own));
                }
            }
            Operation::Mean(runs) => self.add_to(node.inputs[0], |_, dx| {
                for (run, dy) in runs.iter().zip(dy.values().chunks_exact(dy.width())) {
                    for row in dx.values_mut()[run.start * dy.len()..run.end * dy.len()].chunks_exact_mut(dy.len()) {
                        row.iter_mut().zip(dy).for_each(|(sum, dy)| *sum += dy / run.len() as f32);
                    }
                }
            }),
            &Operation::Norm { ref columns, centred, epsilon } => {
                let (norm, mut dx) = (values.norm(node, 1, centred, epsilon), self.so_far(node.inputs[0]));
                let sums = self.learner.norm_back(&norm, columns.clone(), input(0), &dy, &mut dx);
                self.accumulate(node.inputs[0], dx);
                self.set_vectors(&node.inputs[1..], &sums);
            }
            Operation::Product { terms, biases } => {
                terms.iter().for_each(|term| self.term_back(node, term, values, &dy));
                for (&column, &bias) in biases.iter().zip(&node.inputs[node.inputs.len() - biases.len()..]) {
                    self.add_to(bias, |machine, sum| {
                        machine.learner.sum_rows(dy.grid().columns(column..column + sum.width()), sum.values_mut());
                    });
                }
            }
            Operation::Activate { activations, masks } => self.set(node.inputs[0], |machine, dx| {
                machine.learner.activate_back(activations, masks.as_ref().map(OwnedMasks::view), input(0), &dy, dx);
            }),
            Operation::ActivateApart(runs) => {
                self.set(node.inputs[0], |machine, dx| machine.learner.activate_apart(runs, input(0), Some(&dy), dx));
            }
            Operation::Mix { factor, masks } => {
                let masks = masks.as_ref().map(OwnedMasks::view);
                self.set(node.inputs[0], |machine, dx| machine.learner.mix(Some(&dy), *factor, masks, None, dx));
                if let Some(&addend) = node.inputs.get(1) {
                    return self.accumulate(addend, dy);
                }
            }
            Operation::Gate => {
                for own in 0..2 {
                    self.set(node.inputs[own], |machine, dx| machine.learner.gate(&dy, input(1 - own), dx));
                }
            }
            Operation::Drop { rate, streams, site } => self.set(node.inputs[0], |machine, dx| {
                machine.learner.drop_out(*rate, |row| streams[row].fork(*site).bits(), &dy, dx);
            }),
            Operation::Rope(heads) => {
                self.set(node.inputs[0], |machine, dx| machine.learner.rope(input(1), *heads, true, &dy, dx));
            }
            Operation::Attend(with) => self.attend_back(node, with, values, &dy),
            Operation::Shift(sequences) => {
                self.set(node.inputs[0], |machine, dx| machine.learner.shift(sequences, true, &dy, dx));
            }
            Operation::Lerp => {
                let mut gradients = [0, 1, 2].map(|index| self.pool.take(&self.nodes[node.inputs[index]]));
                self.learner.lerp_back(values.first(node), &dy, gradients.each_mut());
                node.inputs.iter().zip(gradients).for_each(|(&input, gradient)| self.accumulate(input, gradient));
            }
            Operation::Wkv(with) => {
                let mut gradients: Vec<_> = node.inputs.iter().map(|&input| self.so_far(input)).collect();
                values.recurrence(node, with, |it| self.learner.wkv_back(it, &with.sequences, &dy, &mut gradients));
                node.inputs.iter().zip(gradients).for_each(|(&input, gradient)| self.accumulate(input, gradient));
            }
            Operation::Fourier(times) => self.add_to(node.inputs[0], |_, dfrequencies| {
                for (time, dy) in times.iter().zip(dy.values().chunks_exact(dy.width())) {
                    for (index, (sum, frequency)) in
                        dfrequencies.values_mut().iter_mut().zip(input(0).values()).enumerate()
                    {
                        let (sin, cos) = (TAU * time * frequency).sin_cos();
                        *sum += TAU * time * (cos * dy[dy.len() / 2 + index] - sin * dy[index]);
                    }
                }
            }),
            Operation::Patches(window) => {
                self.set(node.inputs[0], |machine, dx| machine.learner.patches_back(window, &dy, dx));
            }
            Operation::MaxPool(window) => {
                self.set(node.inputs[0], |machine, dx| machine.learner.max_pool_back(window, input(0), &dy, dx));
            }
            &Operation::Standardise(epsilon) => {
                self.set(node.inputs[0], |machine, dx| machine.learner.standardise_back(epsilon, input(0), &dy, dx));
            }
            Operation::Convolve(window) => {
                self.set(node.inputs[0], |machine, dx| machine.learner.convolve_back(window, input(1), &dy, dx));
                self.set(node.inputs[1], |machine, dkernel| {
                    machine.learner.convolve_back_to_kernel(window, input(0), &dy, dkernel);
                });
            }
            Operation::GroupNorm(with) => {
                let mut dx = self.pool.take(&self.nodes[node.inputs[0]]);
                let sums = self.learner.norm_groups_back(values.group_norm(node, with), input(0), &dy, &mut dx);
                self.accumulate(node.inputs[0], dx);
                self.set_vectors(&node.inputs[1..], &sums);
            }
        }
        self.pool.give(node, dy);
    }

    /// Takes out the gradient that `value` has so far, or else zeros.
    fn so_far(&mut self, value: Value) -> Activations {
        self.pending.remove(&value).unwrap_or_else(|| {
            let mut zeros = self.pool.take(&self.nodes[value]);
            self.learner.zero(self.nodes[value].shape, &mut zeros);
            zeros
        })
    }

    /// If `value` needs a gradient, runs a kernel that writes a part of it.
    fn set(&mut self, value: Value, kernel: impl FnOnce(&mut Self, &mut Activations)) {
        if self.nodes[value].needs_gradient {
            let mut gradient = self.pool.take(&self.nodes[value]);
            kernel(self, &mut gradient);
            self.accumulate(value, gradient);
        }
    }

    /// From their gradients end to end. They are all as long.
    fn set_vectors(&mut self, vectors: &[Value], sums: &[f32]) {
        for (&vector, sums) in vectors.iter().zip(sums.chunks_exact(self.nodes[vectors[0]].shape[1])) {
            self.set(vector, |_, gradient| gradient.values_mut().copy_from_slice(sums));
        }
    }

    /// If `value` needs a gradient, runs a kernel that adds to it.
    fn add_to(&mut self, value: Value, kernel: impl FnOnce(&mut Self, &mut Activations)) {
        if self.nodes[value].needs_gradient {
            let mut gradient = self.so_far(value);
            kernel(self, &mut gradient);
            self.accumulate(value, gradient);
        }
    }

    fn term_back(&mut self, node: &Node, term: &Term, values: &Values, dy: &Activations) {
        let (dy, matrix, x) = (dy.grid().columns(term.outputs()), &term.matrix, node.inputs[term.input]);
        if let Home::Trained { start, is_transposed } = matrix.home {
            let x = values.of(node, term.input).grid().columns(term.inputs());
            let (a, b) = if is_transposed { (x, dy) } else { (dy, x) };
            self.learner.multiply(a.turned(), b, &mut self.gradients[matrix.range(start)], b.shape()[1], true);
        }
        let adds = self.pending.contains_key(&x) || matrix.inputs < self.nodes[x].shape[1];
        let kernel = |Self { learner, frozen, weights, .. }: &mut Self, dx: &mut Activations| {
            let (stride, dx) = (dx.width(), &mut dx.values_mut()[term.first_input..]);
            match matrix.home {
                Home::Frozen(index) => learner.multiply_frozen_back(dy, &frozen.matrices[index], dx, stride, adds),
                Home::Trained { start, is_transposed } => {
                    learner.multiply(dy, matrix.view(&weights[matrix.range(start)], is_transposed), dx, stride, adds);
                }
            }
        };
        if adds { self.add_to(x, kernel) } else { self.set(x, kernel) }
    }

    fn attend_back(&mut self, node: &Node, with: &Attention, values: &Values, dy: &Activations) {
        let (queries, memory) = (node.inputs[0], node.inputs[1]);
        let mut dqueries = self.pool.take(&self.nodes[queries]);
        let mut dmemory = (memory != queries).then(|| self.pool.take(&self.nodes[memory]));
        let bias = node.inputs.get(2).copied().filter(|&bias| self.nodes[bias].needs_gradient);
        let mut dbias = bias.map(|bias| self.so_far(bias));
        let attended = values.attended(node, with);
        self.learner.attend_back(
            attended,
            dy,
            &mut dqueries,
            dmemory.as_mut(),
            dbias.as_mut().map(|it| it.values_mut()),
        );
        for (&input, gradient) in node.inputs.iter().zip([Some(dqueries), dmemory, dbias]) {
            gradient.into_iter().for_each(|gradient| self.accumulate(input, gradient));
        }
    }
}

/// `sums[rows[i]] += dy[i]`.
fn scatter(dy: &Activations, rows: &[u32], sums: &mut [f32]) {
    for (own, &row) in dy.values().chunks_exact(dy.width()).zip(rows) {
        sums[row as usize * own.len()..].iter_mut().zip(own).for_each(|(sum, dy)| *sum += dy);
    }
}
