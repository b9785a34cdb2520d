//! Reverse-mode autodiff: a backend that runs on the CPU, keeps every result, and records each operation.

mod backend;
mod backward;
mod dropout;
mod forward;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use relume_compute::learn::{Activations, Attended, Learner, MatrixView, QueryKeyRanges, Slab};
use relume_compute::{Activation, Cpu};
use relume_diagnostic::Result;

pub use self::dropout::Dropout;
use self::dropout::OwnedMasks;
use crate::parameters::Layout;

pub struct Tape {
    /// The parameters, by the family's own names.
    parameters: HashMap<String, Matrix>,
    recording: Mutex<Recording>,
}

/// The weights, and the pass that is being made with them.
pub struct Recording {
    pub learner: Learner,
    pub weights: Slab,
    pub dropout: Dropout,
    /// Every pass makes the same results in the same order, so each reuses its buffer from the pass before.
    results: Vec<Activations>,
    used: usize,
    operations: Vec<Operation>,
    /// Buffers of gradients that have been propagated.
    free: Vec<Activations>,
}

/// An activation, by its index in `Recording::results`.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Value(usize);

/// A parameter as a matrix product uses it: `[inputs, outputs]`, unless it `is_transposed`.
#[derive(Clone)]
pub struct Matrix {
    range: Range<usize>,
    columns: usize,
    is_transposed: bool,
}

/// Elements of a small parameter, by their indices in the weights.
#[derive(Clone)]
pub struct Vector(Arc<[usize]>);

enum Operation {
    Gather {
        table: Matrix,
        ids: Vec<u32>,
        out: Value,
    },
    Norm {
        scale: Vector,
        epsilon: f32,
        x: Value,
        out: Value,
    },
    Product {
        parts: Vec<Matrix>,
        x: Value,
        out: Value,
    },
    Activate {
        activations: Vec<Activation>,
        masks: Option<OwnedMasks>,
        x: Value,
        out: Value,
    },
    Attend {
        attention: Attention,
        out: Value,
    },
    /// `x = x · factor · masks + addend`, in place: no gradient needs what `x` was.
    Mix {
        factor: f32,
        masks: Option<OwnedMasks>,
        addend: Option<Value>,
        x: Value,
    },
}

struct Attention {
    queries: Value,
    memory: Value,
    sequences: Vec<QueryKeyRanges>,
    heads: usize,
    head_size: usize,
    is_causal: bool,
    bias: Option<(Vector, Vec<f32>)>,
    dropout: Option<Vec<f32>>,
}

impl Tape {
    /// A tape whose weights are all zero.
    pub fn new(cpu: Cpu, layout: &Layout) -> Result<Self> {
        let mut parameters = HashMap::new();
        for (master, range) in &layout.masters {
            let matrix = |is_transposed| Matrix { range: range.clone(), columns: master.columns, is_transposed };
            parameters.insert(master.name.clone(), matrix(false));
            parameters.extend(master.tied.clone().map(|name| (name, matrix(true))));
        }
        let (dropout, results, used, operations, free) = Default::default();
        let (learner, weights) = (Learner::new(cpu), Slab::new(layout.len)?);
        let recording = Recording { learner, weights, dropout, results, used, operations, free };
        Ok(Self { parameters, recording: Mutex::new(recording) })
    }

    pub fn lock(&self) -> MutexGuard<'_, Recording> {
        self.recording.lock().expect("no operation has panicked")
    }
}

impl Recording {
    /// Forgets the last pass.
    pub fn begin(&mut self, dropout: Dropout) {
        self.operations.clear();
        (self.used, self.dropout) = (0, dropout);
    }

    /// The last result of a pass, which the loss is to overwrite with its gradient.
    pub fn output(&mut self, value: Value) -> (&Learner, &mut Activations) {
        (&self.learner, &mut self.results[value.0])
    }
}

impl Matrix {
    fn view<'a>(&self, weights: &'a [f32]) -> MatrixView<'a> {
        let stored = MatrixView::new(&weights[self.range.clone()], self.columns);
        if self.is_transposed { stored.turned() } else { stored }
    }

    fn outputs(&self) -> usize {
        if self.is_transposed { self.range.len() / self.columns } else { self.columns }
    }
}

impl Vector {
    fn read(&self, weights: &[f32]) -> Vec<f32> {
        self.0.iter().map(|&place| weights[place]).collect()
    }

    fn add_to(&self, gradients: &mut [f32], own: &[f32]) {
        self.0.iter().zip(own).for_each(|(&place, gradient)| gradients[place] += gradient);
    }
}

impl Attention {
    fn operands<'a>(&'a self, results: &'a [Activations]) -> Attended<'a> {
        Attended {
            queries: &results[self.queries.0],
            memory: &results[self.memory.0],
            sequences: &self.sequences,
            heads: self.heads,
            head_size: self.head_size,
            is_causal: self.is_causal,
            bias: self.bias.as_ref().map(|(_, table)| &table[..]),
            dropout: self.dropout.as_deref(),
        }
    }
}
