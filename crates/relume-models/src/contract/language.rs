//! A model that continues sequences of ids, whatever its family and backend.
//!
//! Callers keep ids within the vocabulary and sequences within the context, and pass no empty prompt or feed.

use std::sync::Arc;

use relume_compute::{Error, Result};

/// Loaded weights: immutable, and shared by any number of sessions.
pub trait LanguageModel: Send + Sync {
    /// What a caller needs to know to drive it.
    fn facts(&self) -> &Facts;

    /// Working memory, with no sequences yet.
    fn session(&self, cancellation: Cancellation) -> Box<dyn Session + '_>;

    /// The logits of the wanted rows, from one pass over whole sequences. It is the pass that training differentiates.
    fn teacher_force(&self, _forced: Forced<'_>) -> Result<Vec<f32>> {
        Err(Error::Unavailable("this model takes one token at a time".into()))
    }
}

/// Sequences whose decoder is fed the right answers, and so takes all their positions at once. None is empty.
#[derive(Clone, Copy)]
pub struct Forced<'a> {
    /// What the encoder reads for each, if there is one.
    pub sources: &'a [&'a [u32]],
    /// What the decoder is fed. Their tokens, end to end, are the rows.
    pub fed: &'a [&'a [u32]],
    /// The rows whose logits are wanted, in groups. Only one group's are held at a time.
    pub wanted: &'a [&'a [u32]],
}

/// Tells a session, before each pass, whether its caller has given up.
#[derive(Clone, Default)]
pub struct Cancellation(pub Option<Arc<dyn Fn() -> bool + Send + Sync>>);

impl Cancellation {
    /// Fails if the work is no longer wanted.
    pub fn check(&self) -> Result<()> {
        if self.0.as_ref().is_some_and(|gives_up| gives_up()) { Err(Error::Interrupted) } else { Ok(()) }
    }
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
    /// [`Session::encode`] reads it, and the sequence is then fed this id first.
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

/// One sequence's part of a step.
#[derive(Clone, Copy, Debug)]
pub struct Feed {
    /// A step feeds a sequence at most once.
    pub sequence: Sequence,
    /// How many tokens.
    pub tokens: usize,
    /// How many of the last tokens have their output reported.
    pub outputs: usize,
}

/// What a step reports, in the order of its tokens.
pub enum Output<'a> {
    /// Appends the likeliest next id.
    Argmax(&'a mut Vec<u32>),
    /// Is called with the logits.
    Logits(&'a mut dyn FnMut(&[f32])),
}

/// Sequences that advance together. Memory is reused, so a steady run of steps allocates nothing.
///
/// After a step has failed, its sequences hold some of their feeds, and must be rewound or ended.
pub trait Session: Send {
    /// An empty sequence for a prompt of so many tokens, with room for up to `new_tokens` after it.
    fn open(&mut self, prompt_tokens: usize, new_tokens: usize) -> Result<Sequence>;

    /// Gives sequences their prompts through the encoder, if there is one.
    fn encode(&mut self, _sequences: &[Sequence], _prompts: &[&[u32]]) -> Result<()> {
        Ok(())
    }

    /// Does about the work of `tokens` towards encoding a prompt, and returns how many tokens' work is left.
    /// An encoder sees all of its prompt at once, so a part is some of the layers.
    fn encode_part(&mut self, _sequence: Sequence, _prompt: &[u32], _tokens: usize) -> Result<usize> {
        Ok(0)
    }

    /// Opens a sequence for each prompt, and encodes them.
    fn begin(&mut self, prompts: &[&[u32]], new_tokens: usize) -> Result<Vec<Sequence>> {
        let sequences = prompts.iter().map(|prompt| self.open(prompt.len(), new_tokens)).collect::<Result<Vec<_>>>()?;
        self.encode(&sequences, prompts).map(|()| sequences)
    }

    /// Feeds `tokens`, which are those of each feed in turn.
    fn step(&mut self, feeds: &[Feed], tokens: &[u32], output: Output<'_>) -> Result<()>;

    /// A sequence with the first `tokens` of another, whose memory it shares where it can. A recurrent model copies all.
    fn fork(&mut self, sequence: Sequence, tokens: usize) -> Result<Sequence>;

    /// Forgets all but the first `tokens` that were fed, and returns how many are left. A recurrent model cannot go
    /// back part of the way, and forgets all.
    fn rewind(&mut self, sequence: Sequence, tokens: usize) -> usize;

    /// Whether a sequence is one state, which each token overwrites.
    fn is_recurrent(&self) -> bool;

    /// Whether what a sequence holds is what a prompt of so many tokens would compute for the same start.
    fn suits(&self, _sequence: Sequence, _prompt_tokens: usize) -> bool {
        true
    }

    /// How many tokens can be fed together with the results that they would have one by one.
    fn lookahead(&self, _sequence: Sequence) -> usize {
        usize::MAX
    }

    /// Frees a sequence's memory for another.
    fn end(&mut self, sequence: Sequence);

    /// Ends a sequence, and gives its memory back to the system.
    fn release(&mut self, sequence: Sequence) {
        self.end(sequence);
    }

    /// Gives back the memory of the sequences that have ended.
    fn release_ended(&mut self) {}

    /// The bytes of one token's keys and values. A recurrent model has none.
    fn token_bytes(&self) -> usize {
        0
    }

    /// The tokens whose keys and values take memory now. One that several sequences share counts once.
    fn cached_tokens(&self) -> usize {
        0
    }

    /// `[tokens, width]` for the prompts in turn: the encoder's output, or else the decoder's after its last norm.
    fn hidden_states(&mut self, prompts: &[&[u32]]) -> Result<Vec<f32>>;
}
