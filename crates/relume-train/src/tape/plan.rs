//! The steps of a pass, and when each value is let go.
//!
//! Activation checkpointing: all that the backward pass reads is kept, if that fits the budget. If not, what is cheap to
//! recompute is dropped, and then all but the residual stream, from the first layer on until the rest fits. A dropped
//! value is recomputed when the backward pass first asks for it. That gives the same bits.

use std::collections::HashMap;

use super::graph::{Node, Operation, Rows, Value};

#[derive(Clone, Copy)]
pub enum Step {
    Forward(Value),
    /// From a value's gradient to those of its inputs.
    Backward(Value),
    Free(Value),
}

/// The buffers of one class that a pass uses at once.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub count: usize,
    pub bytes_each: usize,
}

pub struct Plan {
    pub steps: Vec<Step>,
    pub demands: HashMap<(Rows, usize), Demand>,
}

impl Plan {
    /// A pass that only scores.
    pub fn forward(nodes: &[Node]) -> Self {
        Self::with_frees(nodes, used(nodes).map(Step::Forward).collect())
    }

    /// The pass with the least recomputation that fits in `budget` bytes, or else the smallest.
    pub fn training(nodes: &[Node], budget: usize) -> Self {
        let whole = Self::keeping(nodes, |_| true);
        if whole.bytes() <= budget {
            return whole;
        }
        let from = |first: Value| Self::keeping(nodes, |value| value >= first && nodes[value].is_costly());
        let firsts: Vec<_> = (0..nodes.len()).collect();
        from(firsts.partition_point(|&first| from(first).bytes() > budget))
    }

    pub fn bytes(&self) -> usize {
        self.demands
            .values()
            .map(|demand| demand.count.saturating_mul(demand.bytes_each))
            .fold(0, usize::saturating_add)
    }

    fn keeping(nodes: &[Node], is_kept: impl Fn(Value) -> bool) -> Self {
        let (mut steps, mut body, mut head) = (Vec::new(), Vec::new(), Vec::new());
        for value in used(nodes) {
            steps.push(Step::Forward(value));
            let node = &nodes[value];
            if node.needs_gradient {
                if node.rows == Rows::Labelled { head.push(value) } else { body.push(value) }
            }
            // The backward pass through the head follows each loss at once, so that logits never pile up.
            if matches!(node.operation, Operation::Loss) {
                steps.extend(head.drain(..).rev().map(Step::Backward));
            }
        }
        let mut is_present: Vec<_> = (0..nodes.len()).map(|it| nodes[it].is_checkpoint() || is_kept(it)).collect();
        for value in body.into_iter().rev() {
            nodes[value].saved().into_iter().for_each(|saved| recompute(nodes, saved, &mut is_present, &mut steps));
            steps.push(Step::Backward(value));
        }
        Self::with_frees(nodes, steps)
    }

    fn with_frees(nodes: &[Node], work: Vec<Step>) -> Self {
        let (mut steps, mut is_needed) = (Vec::new(), vec![false; nodes.len()]);
        for step in work.into_iter().rev() {
            let read = match step {
                Step::Forward(value) => {
                    steps.extend((!std::mem::take(&mut is_needed[value])).then_some(Step::Free(value)));
                    nodes[value].inputs.clone()
                }
                Step::Backward(value) => nodes[value].saved(),
                Step::Free(_) => Vec::new(),
            };
            steps.extend(read.into_iter().filter(|&it| !std::mem::replace(&mut is_needed[it], true)).map(Step::Free));
            steps.push(step);
        }
        steps.reverse();
        Self { demands: demands(nodes, &steps), steps }
    }
}

/// The values that lead to a loss, in order.
fn used(nodes: &[Node]) -> impl Iterator<Item = Value> {
    let mut is_used: Vec<_> = nodes.iter().map(|node| matches!(node.operation, Operation::Loss)).collect();
    for (value, node) in nodes.iter().enumerate().rev() {
        if is_used[value] {
            node.inputs.iter().for_each(|&input| is_used[input] = true);
        }
    }
    (0..nodes.len()).filter(move |&value| is_used[value])
}

fn recompute(nodes: &[Node], value: Value, is_present: &mut [bool], steps: &mut Vec<Step>) {
    if !std::mem::replace(&mut is_present[value], true) {
        nodes[value].inputs.iter().for_each(|&input| recompute(nodes, input, is_present, steps));
        steps.push(Step::Forward(value));
    }
}

/// Plays the steps through. A gradient that arrives where there is one already needs a buffer until it is added.
fn demands(nodes: &[Node], steps: &[Step]) -> HashMap<(Rows, usize), Demand> {
    let (mut classes, mut has_gradient) = (HashMap::<_, (isize, Demand)>::new(), vec![false; nodes.len()]);
    let mut count = |value: Value, change: isize| {
        let (held, demand) = classes.entry(nodes[value].class()).or_default();
        *held += change;
        demand.count = demand.count.max(usize::try_from(*held).unwrap_or(0));
        demand.bytes_each = demand.bytes_each.max(nodes[value].bytes());
    };
    for &step in steps {
        match step {
            Step::Forward(value) => count(value, 1),
            Step::Free(value) => count(value, -1),
            Step::Backward(value) => {
                let inputs = nodes[value].inputs.iter().copied().filter(|&input| nodes[input].needs_gradient);
                inputs.clone().for_each(|input| count(input, 1));
                inputs.filter(|&input| std::mem::replace(&mut has_gradient[input], true)).for_each(|it| count(it, -1));
                count(value, -isize::from(has_gradient[value]));
            }
        }
    }
    classes.into_iter().map(|(class, (_, demand))| (class, demand)).collect()
}
