//! A model's weights and gradients, and the buffers in which its passes run.

use std::collections::HashMap;
use std::sync::Arc;

use relume_compute::Cpu;
use relume_compute::learn::{Learner, Slab};
use relume_diagnostic::{At, Result};
use relume_models::LanguageModel;
use relume_models::export::Role;
use relume_models::training::{Loaded, Trainable};

use super::backend::Tape;
use super::graph::Node;
use super::machine::{Machine, Pool, Score};
use super::plan::Plan;
use super::store::Frozen;
use crate::parameters::Layout;

/// The graph, and what the kernels work in whatever the number of tokens.
pub const WORKING_BYTES: usize = 16 << 20;

/// A model that gives gradients. Updating its weights is left to an optimizer.
pub struct Trainer {
    /// The kernels, which an optimizer may use too.
    pub learner: Learner,
    /// Where each trained parameter is among the weights and the gradients.
    pub layout: Layout,
    /// In f32.
    pub weights: Slab,
    /// They add up until they are cleared.
    pub gradients: Slab,
    /// A batch is cut into microbatches of at most so many tokens, or else one example.
    pub microbatch_tokens: usize,
    /// Beyond this, a pass recomputes layers and does not keep their results.
    pub activation_bytes: usize,
    /// The most logits that are held at once, unless one token has more.
    pub most_logits: usize,
    /// A policy has none: its loss comes with each pass.
    pub(super) language_model: Option<Box<dyn LanguageModel>>,
    pub(super) tape: Arc<Tape>,
    frozen: Frozen,
    pub(crate) frozen_bytes: usize,
    pool: Pool,
}

impl Trainer {
    /// Reads no weights, and touches no memory for them, until [`load`](Self::load).
    pub fn new(model: &Trainable<'_>, cpu: Cpu) -> Result<Self> {
        let (layout, frozen, learner) = (Layout::new(model), model.frozen(), Learner::new(cpu));
        let tape = Arc::new(Tape::new(&layout, &frozen));
        let bytes = frozen.iter().map(|parameter| match (parameter.role, &parameter.shape[..]) {
            (Role::Values, shape) => shape.iter().product::<usize>() * size_of::<f32>(),
            (Role::Embedding, shape) => parameter.dtype.byte_count(shape).unwrap_or(0),
            (_, shape) => learner.packed_bytes(parameter.dtype, [shape[0], shape[1]], parameter.quantize),
        });
        let trainer = Self {
            frozen_bytes: bytes.sum(),
            language_model: model.bind(tape.clone())?,
            weights: Slab::new(layout.len)?,
            gradients: Slab::new(layout.len)?,
            microbatch_tokens: 2048,
            activation_bytes: 1 << 30,
            most_logits: 1 << 25,
            frozen: Frozen::default(),
            pool: Pool::default(),
            learner,
            layout,
            tape,
        };
        trainer.check_differentiable().at(model.path())?;
        Ok(trainer)
    }

    /// Reads all weights of the model that it was made for.
    pub fn load(&mut self, model: &Trainable<'_>) -> Result<()> {
        self.frozen = Frozen::default();
        for parameter in model.load_frozen(self.learner.cpu().clone(), self.learner.threads())? {
            match parameter {
                Loaded::Values(values) => self.frozen.values.extend(values),
                Loaded::Table(table) => self.frozen.tables.push(table),
                Loaded::Matrix(matrix) => self.frozen.matrices.push(matrix),
            }
        }
        self.layout.read(model, &mut self.weights)
    }

    pub(super) fn execute(&mut self, nodes: &[Node], learns: bool, score: &mut Score<'_>) {
        let plan = if learns { Plan::training(nodes, self.activation_bytes) } else { Plan::forward(nodes) };
        self.pool.fit(&plan, self.activation_bytes);
        let Self { learner, weights, gradients, frozen, pool, .. } = self;
        Machine { nodes, learner, weights, gradients, frozen, pool, pending: HashMap::new() }.run(&plan, score);
    }
}
