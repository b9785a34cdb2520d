//! What the operations of a [`Backend`] take.

use std::ops::Range;

use relume_tensor::{DType, GROUP, Quantization, Tensor};

use crate::Backend;

/// A stored matrix, and how it is to be packed.
#[derive(Clone, Copy, Debug)]
pub struct Weights<'a> {
    /// `[outputs, inputs]`, unless `transposed`.
    pub tensor: &'a Tensor,
    /// Whether it is `[inputs, outputs]`.
    pub transposed: bool,
    /// The user's wish: see [`Weights::quantization`].
    pub quantize: Option<Quantization>,
    /// Whether it will be given to [`Backend::argmax`].
    pub is_head: bool,
}

impl Weights<'_> {
    /// `[outputs, inputs]`.
    pub fn shape(&self) -> [usize; 2] {
        let &[rows, columns] = self.tensor.shape() else { panic!("weights are a matrix") };
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }

    /// What it is quantised to: nothing if its rows are not whole blocks, or if it has so few bits already.
    pub fn quantization(&self) -> Option<Quantization> {
        let has_more_bits = |target: &Quantization| match self.tensor.dtype() {
            // Within a bit per weight, the difference is only in the scales.
            DType::Blocks(stored) => {
                stored.bytes() * GROUP / stored.weights() >= target.blocks().bytes() + GROUP / 8 - 1
            }
            _ => true,
        };
        self.quantize.filter(|target| self.shape()[1].is_multiple_of(GROUP) && has_more_bits(target))
    }
}

/// One stored matrix within a [`Linear`].
pub struct Part<B: Backend> {
    /// The parameter it was made from, for a backend that works out gradients.
    pub name: String,
    /// Its weights.
    pub matrix: B::Matrix,
    /// One value for each output.
    pub bias: Option<B::Vector>,
    /// LoRA's A and B, with its scale in B: the product gains `x · Aᵀ · Bᵀ`. Convolutions and fused MLPs take none.
    pub low_rank: Option<[B::Matrix; 2]>,
}

/// Matrices that share an input. Their outputs stand side by side.
pub struct Linear<B: Backend> {
    /// In the order of their outputs.
    pub parts: Vec<Part<B>>,
    /// Applies after the activation, and before the result is added to anything.
    pub dropout: Option<Site>,
}

impl<B: Backend> Linear<B> {
    /// The same, with a dropout site.
    pub fn dropping(self, site: Site) -> Self {
        Self { dropout: Some(site), ..self }
    }
}

/// Where training drops values out. Inert at inference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Site {
    Embedding,
    AttentionWeights,
    Hidden,
    Residual,
    /// As `Residual`, but with a mask for each position, where T5X shares one among them.
    Branch,
    Output,
}

/// What becomes of a product `y` while it is still in the processor's cache.
pub enum Epilogue<'a, B: Backend> {
    /// `out = y`.
    Store(&'a mut B::Buffer),
    /// `out += y`.
    AddTo(&'a mut B::Buffer),
    /// `out += y · gate`.
    AddGated {
        /// As large as `out`.
        gate: &'a B::Buffer,
        /// The sum.
        out: &'a mut B::Buffer,
    },
    /// `out = f₀(y₀)` or `out = f₀(y₀) · f₁(y₁)`: an activation for each of one or two parts.
    Apply(&'a [Activation], &'a mut B::Buffer),
}

/// An element-wise function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x`.
    Identity,
    /// `max(x, 0)`.
    Relu,
    /// `½x (1 + tanh(√(2/π) (x + 0.044715x³)))`.
    GeluTanh,
    /// `½x (1 + erf(x / √2))`.
    GeluErf,
    /// `x · sigmoid(x)`.
    Silu,
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `tanh x`.
    Tanh,
    /// `max(x, 0)²`.
    ReluSquared,
}

/// `(x - mean) / √(mean((x - mean)²) + epsilon) · scale + bias`.
pub struct Norm<B: Backend> {
    /// One for each column.
    pub scale: B::Vector,
    /// One for each column.
    pub bias: Option<B::Vector>,
    /// Whether the mean is subtracted, as layer norm does and RMS norm does not.
    pub centred: bool,
    /// Keeps the root from zero.
    pub epsilon: f32,
}

/// `x += down(activation(up(norm(x))))`. Each layer has one part.
pub struct FeedForward<B: Backend> {
    /// Without one, `up` reads `x` as it is.
    pub norm: Option<Norm<B>>,
    /// To the hidden layer.
    pub up: Linear<B>,
    /// Of the hidden layer.
    pub activation: Activation,
    /// Back from it.
    pub down: Linear<B>,
}

impl<B: Backend> FeedForward<B> {
    /// One operation after the other.
    pub(crate) fn in_steps(&self, b: &B, x: &mut B::Buffer, [normed, hidden]: [&mut B::Buffer; 2]) {
        self.norm.iter().for_each(|norm| b.norm(norm, x, normed));
        b.linear(&self.up, if self.norm.is_some() { normed } else { x }, Epilogue::Apply(&[self.activation], hidden));
        b.linear(&self.down, hidden, Epilogue::AddTo(x));
    }
}

/// The sizes of a cache.
#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    /// The layers that attend.
    pub layers: usize,
    /// The heads of the keys, and of the values.
    pub heads: usize,
    /// The width of a head.
    pub head_size: usize,
    /// Whether the model is quantised, so that sixteen bits will do.
    pub compact: bool,
}

/// The room that a slot of a cache needs, in positions.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// What it holds now, and must keep.
    pub held: usize,
    /// What it is sure to reach.
    pub certain: usize,
    /// What it may reach.
    pub possible: usize,
}

/// The consecutive rows of a batch that belong to one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// How many rows.
    pub rows: usize,
    /// The position of the first.
    pub position: usize,
    /// The slot of the cache that they write or read.
    pub slot: usize,
    /// How many positions that slot holds, once these rows are appended.
    pub keys: usize,
}

/// Which keys a query sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    /// All.
    None,
    /// Those up to its own position.
    Causal,
    /// So many, ending with its own position.
    Window(usize),
}

impl Mask {
    /// The keys seen from `position`, out of `keys`.
    pub fn visible(self, position: usize, keys: usize) -> Range<usize> {
        match self {
            Self::None => 0..keys,
            Self::Causal => 0..position + 1,
            Self::Window(size) => (position + 1).saturating_sub(size)..position + 1,
        }
    }
}

/// What is added to a score, by the key's position minus the query's.
pub struct PositionBias<B: Backend> {
    /// `[heads, 2 · reach + 1]`, for distances from `-reach` to `reach`.
    pub table: B::Vector,
    /// Greater distances count as this one.
    pub reach: usize,
}

/// `softmax(soft_cap(scale · q·kᵀ) + bias) · v`. Consecutive query heads share a head of the cache.
pub struct Attention<'a, B: Backend> {
    /// The heads of the queries.
    pub heads: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// The bound of [`Backend::soft_cap`], if the scores have one.
    pub soft_cap: Option<f32>,
    /// Which keys count.
    pub mask: Mask,
    /// Added to the scores.
    pub bias: Option<&'a PositionBias<B>>,
    /// Applies to the softmax's result.
    pub dropout: Option<Site>,
}

/// How far [`Backend::lerp`] goes, for each of its columns.
pub enum LerpWeights<'a, B: Backend> {
    /// The same in every row.
    Fixed(&'a B::Vector),
    /// A row for each.
    Rows(&'a B::Buffer),
}

/// RWKV-6's WKV. For each head, with its keys `k`, values `v`, receptance `r`, gate `g` and decay `w`:
///
/// ```text
/// out = norm(r · (S + diag(bonus) kᵀv)) · g
/// S = diag(exp(-exp w)) S + kᵀv
/// ```
pub struct Wkv6<B: Backend> {
    /// The width of a head.
    pub head_size: usize,
    /// One for each key of each head.
    pub bonus: B::Vector,
    /// Whether `k` is first multiplied by `exp(min(w, 0))`.
    pub clamps_keys: bool,
    /// As wide as all heads, and applied to each on its own.
    pub norm: Norm<B>,
}

/// RWKV-7's WKV, a generalised delta rule. For each head, with `*` for a product element by element:
///
/// ```text
/// c = k * k_k / max(|k * k_k|, key_epsilon)           the removal key
/// k = k * (1 + (a - 1) * k_a)                         the replacement key
/// S = diag(exp(-MAX_DECAY_RATE w)) S - (c * a)ᵀ (c · S) + kᵀv
/// out = (norm(r · S) + (r · (k * r_k)) v) * g
/// ```
pub struct Wkv7<B: Backend> {
    /// The width of a head.
    pub head_size: usize,
    /// One for each key of each head.
    pub k_k: B::Vector,
    /// One for each key of each head.
    pub k_a: B::Vector,
    /// One for each key of each head.
    pub r_k: B::Vector,
    /// Keeps the removal key's length from zero.
    pub key_epsilon: f32,
    /// As wide as all heads, and applied to each on its own.
    pub norm: Norm<B>,
}

impl<B: Backend> Wkv7<B> {
    /// `exp(-½)`, to the digits that RWKV's own code has.
    pub const MAX_DECAY_RATE: f32 = 0.606531;
}

/// What each token gives [`Backend::wkv7`]. Each vector is as wide as all heads.
pub struct Wkv7Inputs<'a, B: Backend> {
    /// A row ends with the receptance `r` and the key `k`.
    pub rk: &'a B::Buffer,
    /// The value.
    pub v: &'a B::Buffer,
    /// The decay's exponent `w` and the in-context learning rate `a`, both from 0 to 1, then the gate `g`.
    pub wag: &'a B::Buffer,
}
