//! The operations that a policy's loss over a batch is written in. A trainer notes them, and works out the gradients.

use std::ops::Range;

use relume_compute::learn::{QueryKeyRanges, Visible};
use relume_compute::{Activation, Convolution};

/// A result, `[rows, width]`. Images are `[images · height · width, channels]`.
pub type Value = usize;

/// Parameters go by the family's own names, and a layer `NAME` has the bias `NAME.bias` if there is one.
pub trait Graph {
    /// `values`, as rows of `width`.
    fn constant(&mut self, values: Vec<f32>, width: usize) -> Value;
    /// Rows of an embedding.
    fn look_up(&mut self, table: &str, ids: Vec<u32>) -> Value;
    /// Rows of `x`, each any number of times.
    fn select(&mut self, x: Value, rows: Vec<u32>) -> Value;
    /// The rows of one part after another's.
    fn concatenate(&mut self, parts: &[Value]) -> Value;
    /// A row for each run of the rows of `x`.
    fn mean(&mut self, x: Value, runs: &[Range<usize>]) -> Value;
    /// `x + y`.
    fn add(&mut self, x: Value, y: Value) -> Value;
    /// `factor · x`.
    fn scale(&mut self, factor: f32, x: Value) -> Value;
    /// Value by value.
    fn activate(&mut self, activation: Activation, x: Value) -> Value;
    /// Each row's mask follows from its key, the step, and how many masks the pass has had.
    fn dropout(&mut self, rate: f32, keys: &[u64], x: Value) -> Value;
    /// The results of some linear layers, side by side.
    fn linear(&mut self, layers: &[&str], x: Value) -> Value;
    /// Over each row.
    fn layer_norm(&mut self, layer: &str, epsilon: f32, x: Value) -> Value;
    /// Scaled dot-product attention. A row of `memory` has its keys and then its values.
    fn attend(&mut self, heads: usize, queries: Value, memory: Value, mask: AttentionMask) -> Value;
    /// For each time `t`, `cos 2πft` and then `sin 2πft` of each of the parameter's frequencies `f`.
    fn fourier_features(&mut self, frequencies: &str, times: Vec<f32>) -> Value;
    /// A row for each place of the window: `[kernel rows, kernel columns, channels]`.
    fn patches(&mut self, window: Convolution, images: Value) -> Value;
    /// The largest value under the window. The padding does not count.
    fn max_pool(&mut self, window: Convolution, images: Value) -> Value;
    /// A convolution with standardised weights, and its group norm.
    fn normed_convolution(&mut self, layer: &NormedConvolution<'_>, images: Value) -> Value;
}

/// Which queries meet which keys.
#[derive(Clone, Default)]
pub struct AttentionMask {
    /// Between them they have every row of the queries and of the memory.
    pub sequences: Vec<QueryKeyRanges>,
    /// One for each query, unless each sees all the keys of its sequence.
    pub visible: Option<Vec<Visible>>,
}

/// Its parameters are `SCOPE.kernel` (`[rows, columns, inputs, outputs]`), any `SCOPE.bias`, and the norm `SCOPE.norm`.
pub struct NormedConvolution<'a> {
    /// Starts its parameters' names.
    pub scope: &'a str,
    /// How the kernel slides over the images.
    pub window: Convolution,
    /// Is added to the deviation of each output's weights.
    pub kernel_epsilon: f32,
    /// The group norm's count of groups.
    pub groups: usize,
    /// The group norm's epsilon.
    pub epsilon: f32,
    /// Whether a ReLU follows.
    pub rectifies: bool,
}

/// A weighted sum of errors.
pub struct Loss {
    /// What the model gives.
    pub output: Value,
    /// What it should give.
    pub targets: Targets,
    /// One for each target.
    pub weights: Vec<f32>,
}

/// What an output is scored against, and how.
pub enum Targets {
    /// L1, with a target for each value.
    Absolute(Vec<f32>),
    /// Squared error, with a target for each value.
    Squared(Vec<f32>),
    /// Cross-entropy, with a class for each of as many equal runs of logits.
    Classes(Vec<u32>),
}
