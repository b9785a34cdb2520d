//! A model that continues sequences of ids, whatever its family and backend.
//!
//! Callers keep ids within the vocabulary and sequences within the context, and pass no empty prompt or feed.

use relume_compute::Result;

/// Loaded weights: immutable, and shared by any number of sessions.
pub trait LanguageModel: Send + Sync {
    /// What a caller needs to know to drive it.
    fn facts(&self) -> &Facts;

    /// Working memory, with no sequences yet.
    fn session(&self) -> Box<dyn Session + '_>;
}

/// What a caller needs to know to drive a model.
#[derive(Clone, Debug)]
pub struct Facts {
    /// Where a prompt goes.
    pub kind: Kind,
    /// How many ids there are.
    pub vocabulary: usize,
    /// The length of a hidden state.
    pub width: usize,
    /// The most tokens in a sequence; with an encoder, on either side.
    pub context: usize,
    /// The ids that end an answer.
    pub end_tokens: Vec<u32>,
    /// How many of its matrices are in floats.
    pub float_matrices: usize,
}

/// Where a prompt goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It is fed to its sequence, like the answer after it.
    Decoder,
    /// [`Session::begin`] encodes it, and the sequence is then fed this id first.
    EncoderDecoder {
        /// The decoder's first input.
        start: u32,
    },
    /// Nothing can be generated: there is only [`Session::hidden_states`].
    Encoder,
}

/// A sequence of one [`Session`], under the number which that gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sequence(pub usize);

/// A sequence's share of a step's tokens.
#[derive(Clone, Copy, Debug)]
pub struct Feed {
    /// No two feeds of a step have the same.
    pub sequence: Sequence,
    /// How many tokens.
    pub tokens: usize,
}

/// What a step reports, in the order of its feeds.
pub enum Output<'a> {
    /// Appends each feed's likeliest next id.
    Best(&'a mut Vec<u32>),
    /// Is called with the logits after each feed's last token.
    LastLogits(&'a mut dyn FnMut(&[f32])),
    /// Is called with the logits after every token.
    AllLogits(&'a mut dyn FnMut(&[f32])),
}

/// Sequences that advance together. Memory is reused, so a steady run of steps allocates nothing.
pub trait Session: Send {
    /// An empty sequence for each prompt, with room for up to `new_tokens` after it.
    fn begin(&mut self, prompts: &[&[u32]], new_tokens: usize) -> Result<Vec<Sequence>>;

    /// Feeds `tokens`, which are those of each feed in turn.
    fn step(&mut self, feeds: &[Feed], tokens: &[u32], output: Output<'_>) -> Result<()>;

    /// A copy that goes its own way from here.
    fn fork(&mut self, sequence: Sequence) -> Result<Sequence>;

    /// Forgets all but the first `tokens` that were fed, and returns how many are left. A recurrent model cannot go
    /// back part of the way, and forgets all.
    fn rewind(&mut self, sequence: Sequence, tokens: usize) -> usize;

    /// Frees a sequence's memory for another.
    fn end(&mut self, sequence: Sequence);

    /// `[tokens, width]` for the prompts in turn: the encoder's output, or else the decoder's after its last norm.
    fn hidden_states(&mut self, prompts: &[&[u32]]) -> Result<Vec<f32>>;
}
