//! A transformer's stacks of layers, and the buffers that a pass through one works in.

use relume_compute::{Attention, Backend, Mask, Span};

/// A stack of layers in which every position sees every other.
pub trait Encoder<B: Backend>: Send + Sync {
    fn depth(&self) -> usize;

    /// One layer of [`forward`](Self::forward). Only `s.stream` carries over to the next.
    fn layer(&self, b: &B, index: usize, spans: &[Span], cache: &mut B::Cache, s: &mut Scratch<B>);

    /// From embeddings in `s.stream` to the output in `s.normed`. `cache` needs one layer.
    fn forward(&self, b: &B, spans: &[Span], cache: &mut B::Cache, s: &mut Scratch<B>) {
        (0..self.depth()).for_each(|index| self.layer(b, index, spans, cache, s));
    }
}

/// Scaled dot-product attention in which a query sees all the keys of its span.
pub fn bidirectional<'a, B: Backend>(heads: usize, head_size: usize) -> Attention<'a, B> {
    let scale = (head_size as f32).sqrt().recip();
    Attention { heads, scale, soft_cap: None, mask: Mask::None, bias: None, dropout: None }
}

/// A stack of causal layers.
pub trait Decoder<B: Backend>: Send + Sync {
    /// From embeddings in `s.stream` to the head's input in `s.normed`, for the wanted rows.
    fn forward(&self, b: &B, pass: &mut Pass<'_, B>, s: &mut Scratch<B>);

    /// Stores what every later step needs of the encoder's output, which is in `s.normed`.
    fn read_source(&self, _b: &B, _spans: &[Span], _sources: &mut B::Cache, _s: &mut Scratch<B>) {}

    /// A length beyond which all of a sequence's positions are computed differently, the earlier ones too.
    fn long_after(&self) -> Option<usize> {
        None
    }

    /// Whether prompts of these two lengths give the same keys for the same start, apart from `long_after`.
    fn starts_alike(&self, _a: usize, _b: usize) -> bool {
        true
    }
}

/// What the rotation of a sequence's positions may depend on.
#[derive(Clone, Copy)]
pub struct Length {
    /// The tokens of its prompt.
    pub prompt: usize,
    /// Whether it is beyond [`Decoder::long_after`].
    pub is_long: bool,
}

/// The rows of one pass through a decoder.
pub struct Pass<'a, B: Backend> {
    pub spans: &'a [Span],
    /// Of each span's sequence.
    pub lengths: &'a [Length],
    pub cache: &'a mut B::Cache,
    /// The same rows, with the slots of their encoded prompts.
    pub source_spans: &'a [Span],
    pub sources: &'a B::Cache,
    /// The rows whose output is wanted, unless that is all of them.
    pub wanted: Option<&'a [u32]>,
}

/// Activations, each `[rows, …]`.
pub struct Scratch<B: Backend> {
    /// The residual stream.
    pub stream: B::Buffer,
    pub normed: B::Buffer,
    pub qkv: B::Buffer,
    pub attended: B::Buffer,
    pub hidden: B::Buffer,
    /// The rotary cosines and sines of each row, and where they are worked out: for up to two kinds of layer.
    pub angles: [(B::Buffer, Vec<f32>); 2],
}

impl<B: Backend> Default for Scratch<B> {
    fn default() -> Self {
        let new = B::Buffer::default;
        Self { stream: new(), normed: new(), qkv: new(), attended: new(), hidden: new(), angles: Default::default() }
    }
}

impl<B: Backend> Scratch<B> {
    /// Drops the other rows once the last attention is done, as nothing will look at them again. Uses up `qkv`.
    pub fn keep_only(&mut self, b: &B, rows: Option<&[u32]>) {
        let Some(rows) = rows else { return };
        for buffer in [&mut self.stream, &mut self.normed, &mut self.attended] {
            b.select(buffer, rows, &mut self.qkv);
            std::mem::swap(buffer, &mut self.qkv);
        }
    }
}
