//! Where a model's parameters are: among the trained weights, or frozen.

use std::ops::Range;
use std::sync::Arc;

use relume_compute::learn::MatrixView;
use relume_compute::{Backend, Cpu};
use relume_tensor::Tensor;

/// The parameters that do not learn, each kind in the order of the model's naming.
#[derive(Default)]
pub struct Frozen {
    /// The small ones, end to end.
    pub values: Vec<f32>,
    pub tables: Vec<Tensor>,
    pub matrices: Vec<<Cpu as Backend>::Matrix>,
}

/// The weights of a product, or an embedding, whose ids count as its outputs.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub outputs: usize,
    pub inputs: usize,
    pub home: Home,
}

#[derive(Clone, Copy)]
pub enum Home {
    /// Among the weights, as `[outputs, inputs]` unless it `is_transposed`.
    Trained { start: usize, is_transposed: bool },
    /// Its index among the frozen matrices, or tables.
    Frozen(usize),
}

/// A matrix as a model holds it: `base + scale · b · a`.
#[derive(Clone, Copy)]
pub struct Weight {
    pub base: Matrix,
    pub factors: Option<Factors>,
}

#[derive(Clone, Copy)]
pub struct Factors {
    pub a: Matrix,
    pub b: Matrix,
    pub scale: f32,
}

/// Elements of small parameters, each plus `offset`.
#[derive(Clone, Default)]
pub struct Vector {
    /// Among the weights, or else among the frozen values.
    pub places: Arc<[usize]>,
    pub is_trained: bool,
    pub offset: f32,
}

impl Matrix {
    pub fn is_trained(&self) -> bool {
        matches!(self.home, Home::Trained { .. })
    }

    /// Its place among the weights, if it starts there.
    pub fn range(&self, start: usize) -> Range<usize> {
        start..start + self.outputs * self.inputs
    }

    /// `[outputs, inputs]`, of the values in its range.
    pub fn view<'a>(&self, own: &'a [f32], is_transposed: bool) -> MatrixView<'a> {
        if is_transposed { MatrixView::new(own, self.outputs).turned() } else { MatrixView::new(own, self.inputs) }
    }
}
