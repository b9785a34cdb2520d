//! T5's pre-training task: 15% of a text is hidden in spans of 3 tokens on average, and is to be written out.

use super::Example;
use crate::random::{Purpose, Random};

const NOISE_DENSITY: f64 = 0.15;
const MEAN_SPAN: f64 = 3.0;

/// Makes examples of pieces of text.
#[derive(Clone, Debug)]
pub struct SpanCorruption {
    piece: usize,
    sentinels: Vec<u32>,
    end_token: u32,
}

/// The hidden tokens of a piece, and the spans that they are in.
fn noise_of(piece: usize) -> (usize, usize) {
    let noise = ((piece as f64 * NOISE_DENSITY).round_ties_even() as usize).clamp(1, piece - 1);
    (noise, ((noise as f64 / MEAN_SPAN).round_ties_even() as usize).max(1))
}

fn lengths_of(piece: usize) -> [usize; 2] {
    let (noise, spans) = noise_of(piece);
    [piece - noise + spans + 1, noise + spans + 1]
}

/// The longest piece whose input fits.
fn piece_for(input_length: usize) -> usize {
    (2..).find(|&piece| lengths_of(piece + 1)[0] > input_length).expect("inputs grow with their pieces")
}

impl SpanCorruption {
    /// How many sentinels an input of this length needs.
    pub fn spans_for(input_length: usize) -> usize {
        noise_of(piece_for(input_length)).1
    }

    /// `sentinels` are those of the first span, the second, and so on.
    pub fn new(input_length: usize, sentinels: Vec<u32>, end_token: u32) -> Self {
        assert!(sentinels.len() >= Self::spans_for(input_length));
        Self { piece: piece_for(input_length), sentinels, end_token }
    }

    /// The tokens of text that make an example.
    pub fn piece(&self) -> usize {
        self.piece
    }

    /// Of a whole piece's input, and of its target.
    pub fn lengths(&self) -> [usize; 2] {
        lengths_of(self.piece)
    }

    /// `text` has from two tokens to a whole piece.
    pub fn apply(&self, mut text: &[u32], seed: u64) -> Example {
        let ((noise, spans), random) = (noise_of(text.len()), &mut Random::new(Purpose::Noise, seed));
        let (kept, hidden) = (split(text.len() - noise, spans, random), split(noise, spans, random));
        let (mut inputs, mut targets) = (Vec::new(), Vec::new());
        for ((kept, hidden), &sentinel) in kept.into_iter().zip(hidden).zip(&self.sentinels) {
            inputs.extend(text[..kept].iter().chain([&sentinel]));
            targets.extend([&sentinel].into_iter().chain(&text[kept..kept + hidden]));
            text = &text[kept + hidden..];
        }
        inputs.push(self.end_token);
        targets.push(self.end_token);
        Example::new(inputs, targets)
    }
}

/// So many positive lengths with this sum, every such split being equally likely.
fn split(total: usize, parts: usize, random: &mut Random) -> Vec<usize> {
    let mut is_cut: Vec<_> = (1..total).map(|gap| gap < parts).collect();
    random.shuffle(&mut is_cut);
    is_cut.split(|&is_cut| is_cut).map(|gaps| gaps.len() + 1).collect()
}
