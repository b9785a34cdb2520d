use std::ops::Range;

use relume_diagnostic::{Diagnostic, Kind, command, message, setting};
use relume_tensor::Tensor;

use crate::Convolution;
use crate::operands::{
    Activation, Attention, CacheShape, Capacity, Epilogue, FeedForward, LerpWeights, Linear, Norm, Site, Span, Weights,
    Wkv6, Wkv7, Wkv7Inputs,
};

/// What can go wrong on a backend.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An allocation was refused.
    #[error("there is not enough memory for another {0} bytes")]
    OutOfMemory(usize),
    /// An allocation was refused on a device with memory of its own.
    #[error("there is not enough memory on the GPU {device} for another {bytes} bytes")]
    DeviceFull {
        /// Its name.
        device: String,
        /// What was asked for.
        bytes: usize,
    },
    /// A result that was to be read is NaN or infinite.
    #[error("the model computed NaN or infinity")]
    NotFinite,
    /// The backend cannot start as asked, or cannot go on.
    #[error("{0}")]
    Unavailable(String),
    /// The device lacks something that the model needs, and the CPU has.
    #[error("{0}")]
    Unsupported(String),
    /// The caller gave up between two passes.
    #[error("the work was interrupted")]
    Interrupted,
}

/// A backend's result.
pub type Result<T> = std::result::Result<T, Error>;

/// The operations of a model.
///
/// Loading and reading can fail. Everything between only queues work, and panics on operands that do not fit
/// together, which binding has ruled out. An operation gives its output the right shape, reusing its memory.
/// A row's result never depends on the other rows of a batch, nor on the number of threads.
pub trait Backend: Sized + Send + Sync + 'static {
    /// Activations: f32 `[rows, width]`, a row per token.
    type Buffer: Default + Send;
    /// A small f32 parameter.
    type Vector: Send + Sync;
    /// Rows that are looked up by id.
    type Table: Send + Sync;
    /// The weights of a product, packed.
    type Matrix: Send + Sync;
    /// The attention keys and values of every layer, in numbered slots: one for each sequence.
    type Cache: Send;

    /// Takes a small parameter.
    fn vector(&self, values: Vec<f32>) -> Self::Vector;
    /// Takes an embedding, `[ids, width]`.
    fn table(&self, rows: Tensor) -> Self::Table;
    /// Packs a matrix. Several threads may call this at once.
    fn matrix(&self, weights: &Weights<'_>) -> Result<Self::Matrix>;

    /// Fails unless it can run heads of this size, so that a model is refused as it loads.
    fn check_head_size(&self, _size: usize) -> Result<()> {
        Ok(())
    }

    /// A cache with no slots. The backend's own precision may overrule `shape.compact`.
    fn cache(&self, shape: CacheShape) -> Self::Cache;
    /// Makes room in a slot, new or not, keeping the positions that `room` says it holds.
    fn reserve(&self, cache: &mut Self::Cache, slot: usize, room: Capacity) -> Result<()>;
    /// Gives back the memory of a slot, which must be reserved again before it is used.
    fn release(&self, _cache: &mut Self::Cache, _slot: usize) {}
    /// Reserves the slot `to`, and gives it the first `room.held` positions of `from`. The two may share that memory, so
    /// either must be reserved again before one of those positions is written.
    fn fork_slot(&self, cache: &mut Self::Cache, from: usize, to: usize, room: Capacity) -> Result<()>;
    /// What one position takes, in all layers.
    fn position_bytes(&self, _cache: &Self::Cache) -> usize {
        0
    }
    /// The positions that take memory in all slots. One that several share counts once.
    fn cached_positions(&self, _cache: &Self::Cache) -> usize {
        0
    }

    /// `out = values`, as rows of `width`.
    fn write(&self, values: &[f32], width: usize, out: &mut Self::Buffer);
    /// `out[i] = table[ids[i]]`.
    fn gather(&self, table: &Self::Table, ids: &[u32], out: &mut Self::Buffer);
    /// `out[i] = x[rows[i]]`.
    fn select(&self, x: &Self::Buffer, rows: &[u32], out: &mut Self::Buffer);
    /// `x[to] = x[from]`.
    fn copy_row(&self, from: usize, to: usize, x: &mut Self::Buffer);
    /// `out[first + i] = x[i]`. `out` gets so many `rows`, and keeps those that it had.
    fn place(&self, x: &Self::Buffer, first: usize, rows: usize, out: &mut Self::Buffer);
    /// `out += factor · x`.
    fn add(&self, factor: f32, x: &Self::Buffer, out: &mut Self::Buffer);
    /// `x = min(max(x, low), high)`, value by value. A NaN stays one.
    fn clamp(&self, low: &Self::Buffer, high: &Self::Buffer, x: &mut Self::Buffer);
    /// `x = activation(x)`.
    fn activate(&self, activation: Activation, x: &mut Self::Buffer);
    /// `x *= factor`.
    fn scale(&self, factor: f32, x: &mut Self::Buffer);
    /// `x = cap · tanh(x / cap)`.
    fn soft_cap(&self, cap: f32, x: &mut Self::Buffer) {
        self.scale(cap.recip(), x);
        self.activate(Activation::Tanh, x);
        self.scale(cap, x);
    }
    /// Normalises each row.
    fn norm(&self, norm: &Norm<Self>, x: &Self::Buffer, out: &mut Self::Buffer);
    /// Normalises, in place, each head that lies in `columns`. A head is as wide as the norm.
    fn norm_heads(&self, norm: &Norm<Self>, columns: Range<usize>, x: &mut Self::Buffer);
    /// Normalises each group of adjacent columns over all rows, which are the pixels of one image, then activates.
    fn norm_groups(&self, norm: &Norm<Self>, groups: usize, activation: Activation, x: &mut Self::Buffer);
    /// `x · Wᵀ + bias`, handed to `epilogue`.
    fn linear(&self, linear: &Linear<Self>, x: &Self::Buffer, epilogue: Epilogue<'_, Self>);
    /// Adds an MLP of `x` to it. `scratch` is for a backend that takes the steps one by one.
    fn feed_forward(&self, mlp: &FeedForward<Self>, x: &mut Self::Buffer, scratch: [&mut Self::Buffer; 2]) {
        mlp.in_steps(self, x, scratch);
    }
    /// [`Backend::linear`] of each patch of some images. `x` is `[images · height · width, channels]`, as the result
    /// is, and a row of the weights is `[kernel rows, kernel columns, channels]`.
    fn convolve(
        &self,
        convolution: &Convolution,
        linear: &Linear<Self>,
        x: &Self::Buffer,
        epilogue: Epilogue<'_, Self>,
    );
    /// As `linear`, but each part has an input and an activation of its own: the inputs stand side by side from the
    /// start of `x`, and the results in `out`.
    fn linear_apart(&self, linear: &Linear<Self>, activations: &[Activation], x: &Self::Buffer, out: &mut Self::Buffer);
    /// Turns the start of the first `heads` heads of each row. A row of `angles` holds n cosines, then n sines;
    /// angle i turns the pair (i, i + n).
    fn rope(&self, angles: &Self::Buffer, heads: usize, head_size: usize, x: &mut Self::Buffer);
    /// Stores the keys and values that end each row of `x` in a layer of the cache. The spans' slots must differ.
    fn append_kv(&self, x: &Self::Buffer, spans: &[Span], cache: &mut Self::Cache, layer: usize);
    /// Attends with the queries that start each row of `x`, over a layer of the cache.
    fn attend(
        &self,
        attention: &Attention<'_, Self>,
        x: &Self::Buffer,
        spans: &[Span],
        cache: &Self::Cache,
        layer: usize,
        out: &mut Self::Buffer,
    );
    /// Gives each row the one before it in its sequence, or zeros at position 0. `carried` has a row for each slot,
    /// which keeps a sequence's last for the next call.
    fn shift(&self, x: &Self::Buffer, spans: &[Span], carried: &mut Self::Buffer, out: &mut Self::Buffer);
    /// `out = from + (to - from) · weights`. If `weights` is several times as wide, so is `out`.
    fn lerp(&self, from: &Self::Buffer, to: &Self::Buffer, weights: LerpWeights<'_, Self>, out: &mut Self::Buffer);
    /// Runs RWKV-6's WKV over each span. A row of `x` ends with `k`, `v`, `r` and `g`, and `decay` is `w`.
    /// `state` has a row for each slot, `[heads, keys, values]`, which counts as zeros at position 0.
    fn wkv6(
        &self,
        with: &Wkv6<Self>,
        x: &Self::Buffer,
        decay: &Self::Buffer,
        spans: &[Span],
        state: &mut Self::Buffer,
        out: &mut Self::Buffer,
    );
    /// Runs RWKV-7's WKV over each span, with a `state` as for [`Backend::wkv6`].
    fn wkv7(
        &self,
        with: &Wkv7<Self>,
        x: Wkv7Inputs<'_, Self>,
        spans: &[Span],
        state: &mut Self::Buffer,
        out: &mut Self::Buffer,
    );
    /// Marks a dropout site that no other operation covers. Only training acts on it.
    fn dropout(&self, _site: Site, _x: &mut Self::Buffer) {}

    /// Does the queued work now, for a backend that would leave it until a result is read.
    fn flush(&self) -> Result<()> {
        Ok(())
    }
    /// Appends the values of `x`, row by row.
    fn read(&self, x: &Self::Buffer, out: &mut Vec<f32>) -> Result<()>;
    /// Appends, for each row of `x · Wᵀ + bias`, the first column that holds its maximum. `head` has one part.
    fn argmax(&self, head: &Linear<Self>, x: &Self::Buffer, out: &mut Vec<u32>) -> Result<()>;
}

impl From<Error> for Diagnostic {
    fn from(error: Error) -> Self {
        let failure = Self::new(Kind::Compute, error.to_string());
        match error {
            Error::NotFinite => failure.remedy(message!(
                "{} with {} finds damaged weights, and a quantised model may need {}",
                command("inspect"),
                setting("stats"),
                setting("exact")
            )),
            Error::OutOfMemory(_) | Error::DeviceFull { .. } => {
                failure.remedy(message!("try {}, a smaller batch or fewer tokens", setting("quantize").to("q8")))
            }
            Error::Unavailable(_) => failure,
            Error::Unsupported(_) => failure.remedy(message!("use {}", setting("device").to("cpu"))),
            Error::Interrupted => Self::new(Kind::Interrupted, failure),
        }
    }
}
