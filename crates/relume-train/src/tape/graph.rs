//! The operations of a pass. Each makes one new value from earlier ones, and changes none.

use std::ops::Range;
use std::sync::Arc;

use relume_compute::learn::{QueryKeyRanges, Visible};
use relume_compute::{Activation, Convolution, Mask};

use super::dropout::OwnedMasks;
use super::store::{Matrix, Vector};
use crate::random::Random;

/// A result, by the index of its node.
pub type Value = usize;

pub struct Node {
    pub operation: Operation,
    pub inputs: Vec<Value>,
    /// `[rows, width]`.
    pub shape: [usize; 2],
    pub rows: Rows,
    /// Whether it depends on anything that is trained.
    pub needs_gradient: bool,
}

/// What a value's rows stand for. Values of one kind and width share buffers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Rows {
    /// The one row of a small parameter.
    Vector,
    Constant,
    /// The tokens of the encoder or the decoder, counted in the order in which they run.
    Tokens(usize),
    /// Some of those that have a label.
    Labelled,
    /// The pixels of images that have so many each.
    Pixels(usize),
    /// The so many inputs of a convolution's kernel.
    Kernel(usize),
}

/// Each comment lists the inputs, unless there is just `x`.
pub enum Operation {
    /// None.
    Constant(Vec<f32>),
    /// None.
    Vector(Vector),
    /// None. It is the whole of a parameter, which starts there among the weights, or else among the frozen values.
    Parameter {
        start: usize,
        is_trained: bool,
    },
    /// None.
    Gather {
        table: Matrix,
        ids: Vec<u32>,
    },
    Select(Vec<u32>),
    /// The parts, whose rows follow each other.
    Concatenate,
    /// A row for each of these runs of rows.
    Mean(Vec<Range<usize>>),
    /// `x`, the scale, and any bias.
    Norm {
        columns: Range<usize>,
        centred: bool,
        epsilon: f32,
    },
    /// What the terms read. The biases are the last inputs, and start at these columns.
    Product {
        terms: Vec<Term>,
        biases: Vec<usize>,
    },
    /// The product of one or two activations, whose inputs stand side by side.
    Activate {
        activations: Vec<Activation>,
        masks: Option<OwnedMasks>,
    },
    /// An activation for each run of so many columns.
    ActivateApart(Vec<(Activation, usize)>),
    /// `x · factor · masks`, plus a second input if there is one.
    Mix {
        factor: f32,
        masks: Option<OwnedMasks>,
    },
    /// Two factors.
    Gate,
    /// Dropout whose mask is drawn again when it is needed, from each row's stream.
    Drop {
        rate: f32,
        streams: Arc<[Random]>,
        site: u64,
    },
    /// `x`, and the angles. It has the count and the size of the heads.
    Rope([usize; 2]),
    /// The queries, the memory, and any position bias.
    Attend(Attention),
    /// It has the rows of each sequence.
    Shift(Vec<Range<usize>>),
    /// From, to, and the weights.
    Lerp,
    /// The inputs of the backend's operation, its own parameters, and the scale and bias of its norm.
    Wkv(Wkv),
    /// The frequencies. It has the time of each row.
    Fourier(Vec<f32>),
    Patches(Convolution),
    MaxPool(Convolution),
    /// Each column of a kernel, with this added to its deviation.
    Standardise(f32),
    /// The images, and the kernel.
    Convolve(Convolution),
    /// `x`, the scale, the bias, and any bias that `x` is yet to get.
    GroupNorm(GroupNorm),
    /// What is scored, such as the logits for the next labels. Its own value is nothing.
    Loss,
}

/// One matrix of a product. It adds to its columns if an earlier term has them.
#[derive(Clone, Copy)]
pub struct Term {
    pub matrix: Matrix,
    pub input: usize,
    pub first_input: usize,
    pub first_output: usize,
}

pub struct Attention {
    pub sequences: Vec<QueryKeyRanges>,
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_size: usize,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub mask: Mask,
    pub visible: Option<Vec<Visible>>,
    pub dropout: Option<Vec<f32>>,
}

pub struct GroupNorm {
    pub pixels: usize,
    pub groups: usize,
    pub epsilon: f32,
    pub rectifies: bool,
}

pub struct Wkv {
    pub sequences: Vec<Range<usize>>,
    pub head_size: usize,
    pub epsilon: f32,
    pub version: Version,
}

pub enum Version {
    Six { clamps_keys: bool },
    Seven { key_epsilon: f32 },
}

impl Term {
    pub fn inputs(&self) -> Range<usize> {
        self.first_input..self.first_input + self.matrix.inputs
    }

    pub fn outputs(&self) -> Range<usize> {
        self.first_output..self.first_output + self.matrix.outputs
    }
}

impl Node {
    /// The inputs whose values the backward pass reads.
    pub fn saved(&self) -> Vec<Value> {
        use Operation::*;
        match &self.operation {
            Product { terms, .. } => {
                terms.iter().filter(|term| term.matrix.is_trained()).map(|term| self.inputs[term.input]).collect()
            }
            Norm { .. } | Activate { .. } | ActivateApart(_) | Gate | Attend(_) | Lerp | Wkv(_) => self.inputs.clone(),
            Fourier(_) | MaxPool(_) | Standardise(_) | Convolve(_) | GroupNorm(_) => self.inputs.clone(),
            Rope(_) => vec![self.inputs[1]],
            Parameter { .. } | Concatenate | Mean(_) | Patches(_) => Vec::new(),
            Constant(_) | Vector(_) | Gather { .. } | Select(_) | Mix { .. } | Drop { .. } | Shift(_) | Loss => {
                Vec::new()
            }
        }
    }

    /// Whether it is the residual stream, or has no inputs. Recomputation starts from these.
    pub fn is_checkpoint(&self) -> bool {
        self.inputs.is_empty() || (matches!(self.operation, Operation::Mix { .. }) && self.inputs.len() == 2)
    }

    /// Whether it takes much more than one sweep to work out.
    pub fn is_costly(&self) -> bool {
        use Operation::*;
        matches!(self.operation, Product { .. } | Attend(_) | Wkv(_) | Convolve(_))
    }

    pub fn bytes(&self) -> usize {
        self.shape[0] * self.shape[1] * size_of::<f32>()
    }

    /// About the largest copy of an operand that its kernels make.
    pub fn working_bytes(&self) -> usize {
        let rows = self.shape[0];
        let of_term = |Term { matrix, .. }: &Term| match matrix.is_trained() {
            true => rows.min(512) * matrix.inputs.max(matrix.outputs) * size_of::<f32>(),
            false => rows * matrix.inputs * 2,
        };
        match &self.operation {
            Operation::Product { terms, .. } => terms.iter().map(of_term).max().unwrap_or(0),
            Operation::Attend(_) | Operation::Wkv(_) => 2 * self.bytes(),
            _ => 0,
        }
    }

    /// Which buffers it can have.
    pub fn class(&self) -> (Rows, usize) {
        (self.rows, self.shape[1])
    }
}
