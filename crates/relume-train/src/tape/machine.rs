//! Carries out a plan, in buffers that one pass leaves to the next.

use std::collections::HashMap;

use relume_compute::learn::{self, Activations, Attended, Learner, Recurrence};
use relume_compute::{Cpu, Norm, Wkv6, Wkv7};

use super::graph::{Attention, GroupNorm, Node, Operation, Rows, Value, Version, Wkv};
use super::plan::{Plan, Step};
use super::store::Frozen;

/// Buffers that are not in use. Each stays with one class, so that a narrow value does not take a wide one's room.
#[derive(Default)]
pub struct Pool(HashMap<(Rows, usize), Vec<Activations>>);

impl Pool {
    /// Gives back what a pass does not need. If earlier passes have left the rest too large, that goes too.
    pub fn fit(&mut self, plan: &Plan, budget: usize) {
        let mut excess = 0;
        for (class, buffers) in &mut self.0 {
            let demand = plan.demands.get(class).copied().unwrap_or_default();
            buffers.truncate(demand.count);
            excess += buffers.iter().map(|buffer| buffer.capacity().saturating_sub(demand.bytes_each)).sum::<usize>();
        }
        if plan.bytes() + excess > budget.max(plan.bytes() + plan.bytes() / 16) {
            self.0.clear();
        }
    }

    /// One of the node's shape, with no particular content.
    pub fn take(&mut self, node: &Node) -> Activations {
        let mut buffer = self.0.get_mut(&node.class()).and_then(Vec::pop).unwrap_or_default();
        buffer.reshape(node.shape[0], node.shape[1]);
        buffer
    }

    pub fn give(&mut self, node: &Node, buffer: Activations) {
        self.0.entry(node.class()).or_default().push(buffer);
    }
}

/// Is given the input of each loss in turn, and leaves its gradient in its place.
pub type Score<'a> = dyn FnMut(&Learner, &mut Activations) + 'a;

/// The values that exist now.
pub struct Values(Vec<Option<Activations>>);

pub struct Machine<'a> {
    pub nodes: &'a [Node],
    pub learner: &'a mut Learner,
    pub weights: &'a [f32],
    /// Those of the weights.
    pub gradients: &'a mut [f32],
    pub frozen: &'a Frozen,
    pub pool: &'a mut Pool,
    /// The gradients of the values whose backward step is yet to come.
    pub pending: HashMap<Value, Activations>,
}

impl Machine<'_> {
    pub fn run(&mut self, plan: &Plan, score: &mut Score<'_>) {
        let mut values = Values(self.nodes.iter().map(|_| None).collect());
        let learns = plan.steps.iter().any(|step| matches!(step, Step::Backward(_)));
        for &step in &plan.steps {
            let (Step::Forward(value) | Step::Backward(value) | Step::Free(value)) = step;
            let node = &self.nodes[value];
            match (step, &node.operation) {
                (Step::Forward(_), Operation::Loss) => {
                    let mut logits = values.0[node.inputs[0]].take().expect("they were just worked out");
                    score(self.learner, &mut logits);
                    match learns {
                        true => self.accumulate(node.inputs[0], logits),
                        false => self.pool.give(&self.nodes[node.inputs[0]], logits),
                    }
                }
                (Step::Backward(_), Operation::Loss) => {}
                (Step::Forward(_), _) => values.0[value] = Some(self.forward(node, &values)),
                (Step::Backward(_), _) => self.backward(value, &values),
                (Step::Free(_), _) => values.0[value].take().into_iter().for_each(|it| self.pool.give(node, it)),
            }
        }
    }

    /// Adds to the gradient of `value`, if it needs one.
    pub fn accumulate(&mut self, value: Value, gradient: Activations) {
        let node = &self.nodes[value];
        match self.pending.get_mut(&value) {
            None if node.needs_gradient => return drop(self.pending.insert(value, gradient)),
            None => {}
            Some(sum) => self.learner.add(&gradient, sum),
        }
        self.pool.give(node, gradient);
    }
}

/// The inputs of an operation, as its kernels take them.
impl Values {
    pub fn of(&self, node: &Node, input: usize) -> &Activations {
        self.0[node.inputs[input]].as_ref().expect("the plan keeps what is read")
    }

    pub fn first<const N: usize>(&self, node: &Node) -> [&Activations; N] {
        std::array::from_fn(|input| self.of(node, input))
    }

    /// Its scale is the input `first`, and any input after that is its bias.
    pub fn norm(&self, node: &Node, first: usize, centred: bool, epsilon: f32) -> Norm<Cpu> {
        let bias = (first + 1 < node.inputs.len()).then(|| self.vector(node, first + 1));
        Norm { scale: self.vector(node, first), bias, centred, epsilon }
    }

    pub fn attended<'a>(&'a self, node: &Node, with: &'a Attention) -> Attended<'a> {
        let &Attention { heads, key_value_heads, head_size, scale, soft_cap, mask, .. } = with;
        let ([queries, memory], sequences, dropout) = (self.first(node), &with.sequences, with.dropout.as_deref());
        let bias = (node.inputs.len() > 2).then(|| self.of(node, 2).values());
        let visible = with.visible.as_deref();
        Attended {
            queries,
            memory,
            sequences,
            heads,
            key_value_heads,
            head_size,
            scale,
            soft_cap,
            mask,
            visible,
            bias,
            dropout,
        }
    }

    pub fn group_norm(&self, node: &Node, with: &GroupNorm) -> learn::GroupNorm<'_> {
        let (&GroupNorm { pixels, groups, epsilon, rectifies }, [_, scale, bias]) = (with, self.first(node));
        let shift = (node.inputs.len() > 3).then(|| self.of(node, 3).values());
        learn::GroupNorm { pixels, groups, epsilon, rectifies, scale: scale.values(), bias: bias.values(), shift }
    }

    pub fn recurrence(&self, node: &Node, with: &Wkv, run: impl FnOnce(Recurrence<'_>)) {
        let (head_size, norm) = (with.head_size, self.norm(node, node.inputs.len() - 2, true, with.epsilon));
        match with.version {
            Version::Six { clamps_keys } => run(Recurrence::Six(
                &Wkv6 { head_size, bonus: self.vector(node, 2), clamps_keys, norm },
                self.first(node),
            )),
            Version::Seven { key_epsilon } => {
                let [k_k, k_a, r_k] = [3, 4, 5].map(|input| self.vector(node, input));
                run(Recurrence::Seven(&Wkv7 { head_size, k_k, k_a, r_k, key_epsilon, norm }, self.first(node)))
            }
        }
    }

    fn vector(&self, node: &Node, input: usize) -> Vec<f32> {
        self.of(node, input).values().to_vec()
    }
}
