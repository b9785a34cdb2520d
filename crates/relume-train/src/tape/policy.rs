//! Passes over a loss that a family has written as a [`Graph`].

use relume_compute::learn::{self, Activations, Learner};
use relume_diagnostic::Result;
use relume_models::graph::{Graph, Loss, Targets, Value};

use super::by_name::ByName;
use super::graph::{Node, Operation};
use super::plan::Plan;
use super::trainer::{Trainer, WORKING_BYTES};
use crate::random::{Purpose, Random};

/// What a pass over a loss is for.
#[derive(Clone, Copy, Debug)]
pub enum Direction {
    /// The loss alone.
    Forward,
    /// It also adds to the gradients. The seed and the step decide the dropout.
    Backward {
        /// The run's.
        seed: u64,
        /// The updates so far.
        step: u64,
    },
}

impl Trainer {
    /// The value of the loss that `write` records.
    pub fn loss(&mut self, direction: Direction, write: impl FnOnce(&mut dyn Graph) -> Result<Loss>) -> Result<f64> {
        let mut graph = self.graph(direction);
        let (loss, mut sum) = (write(&mut graph)?, 0.0);
        let (nodes, learns) = (graph.finish(loss.output), matches!(direction, Direction::Backward { .. }));
        self.execute(&nodes, learns, &mut |learner, output| sum = score(learner, &loss, output));
        Ok(sum)
    }

    /// The values of what `write` records, and whatever else it gives.
    pub fn values<T>(&mut self, write: impl FnOnce(&mut dyn Graph) -> Result<(Value, T)>) -> Result<(Vec<f32>, T)> {
        let mut graph = self.graph(Direction::Forward);
        let ((output, more), mut values) = (write(&mut graph)?, Vec::new());
        let nodes = graph.finish(output);
        self.execute(&nodes, false, &mut |_, output| values = output.values().to_vec());
        Ok((values, more))
    }

    /// The bytes of a pass over what `write` records, with its gradients. It needs no weights.
    pub fn pass_bytes(&self, write: impl FnOnce(&mut dyn Graph) -> Result<Value>) -> Result<usize> {
        let mut graph = self.graph(Direction::Forward);
        let output = write(&mut graph)?;
        let nodes = graph.finish(output);
        let working = nodes.iter().map(|node| match &node.operation {
            Operation::Convolve(window) => Learner::convolution_bytes(window, nodes[node.inputs[1]].shape[0]),
            _ => node.working_bytes(),
        });
        let constants = nodes.iter().filter(|node| matches!(node.operation, Operation::Constant(_)));
        let beside = WORKING_BYTES + working.max().unwrap_or(0) + constants.map(Node::bytes).sum::<usize>();
        Ok(Plan::training(&nodes, self.activation_bytes).bytes().saturating_add(beside))
    }

    fn graph(&self, direction: Direction) -> ByName<'_> {
        let (seed, step) = if let Direction::Backward { seed, step } = direction { (seed, step) } else { (0, 0) };
        ByName::new(&self.tape, Random::new(Purpose::Dropout, seed).fork(step))
    }
}

/// Replaces the output with its gradient.
fn score(learner: &Learner, Loss { targets, weights, .. }: &Loss, output: &mut Activations) -> f64 {
    let (targets, is_squared) = match targets {
        Targets::Absolute(targets) => (targets, false),
        Targets::Squared(targets) => (targets, true),
        Targets::Classes(ids) => {
            let [rows, width] = output.shape();
            output.reshape(ids.len(), rows * width / ids.len());
            let scores = learner.score(learn::Loss::default(), ids, weights, output);
            output.reshape(rows, width);
            return scores.iter().zip(weights).map(|(score, weight)| f64::from(score.loss * weight)).sum();
        }
    };
    let mut sum = 0.0;
    for ((value, target), weight) in output.values_mut().iter_mut().zip(targets).zip(weights) {
        let difference = *value - target;
        let slope = if is_squared { difference } else { difference.signum() };
        sum += f64::from(weight * slope * difference);
        *value = weight * if is_squared { 2.0 * slope } else { slope };
    }
    sum
}
