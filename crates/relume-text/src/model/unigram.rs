//! Unigram: the most likely segmentation of a text, by Viterbi search. Pieces are looked up by hash, since building a trie would take
//! longer than most runs spend encoding.

use relume_diagnostic::Result;

use super::Span;
use crate::error::damaged;
use crate::vocabulary::{Kind, Vocabulary};

/// In bytes. The search tries every length up to the longest piece's at each character.
const MAX_PIECE: usize = 1024;
/// How much worse than the rarest piece an unknown character is.
const UNKNOWN_PENALTY: f32 = 10.0;

pub(crate) struct Unigram {
    pub scores: Vec<f32>,
    unknown_score: f32,
    longest: usize,
}

/// The best way found to reach a position: its total score and its last piece.
#[derive(Clone, Copy)]
struct Node {
    score: f32,
    start: usize,
    id: Option<u32>,
}

impl Unigram {
    /// `scores` has one entry for each piece of `vocabulary`.
    pub(crate) fn new(vocabulary: &Vocabulary, mut scores: Vec<f32>) -> Result<Self> {
        let (mut lowest, mut longest) = (0.0_f32, 0);
        for ((_, text, kind), score) in vocabulary.iter().zip(&mut scores) {
            match kind {
                Kind::Normal => lowest = lowest.min(*score),
                // Above any log-probability, and the more so the longer it is.
                Kind::Added => *score = 0.1 * (text.len() as f32 - 1.0),
                _ => continue,
            }
            longest = longest.max(text.len());
        }
        if longest > MAX_PIECE {
            return Err(damaged(format_args!("a piece has {longest} bytes")));
        }
        Ok(Self { scores, unknown_score: lowest - UNKNOWN_PENALTY, longest })
    }

    pub(super) fn encode(&self, vocabulary: &Vocabulary, text: &str) -> Vec<Span> {
        let mut best: Vec<Option<Node>> = vec![None; text.len() + 1];
        for (start, first) in text.char_indices() {
            let so_far = best[start].map_or(0.0, |node| node.score);
            let next = start + first.len_utf8();
            for end in (next..=text.len().min(start + self.longest).max(next)).filter(|&end| text.is_char_boundary(end))
            {
                let (id, score) = match self.piece(vocabulary, &text[start..end]) {
                    Some((id, score)) => (Some(id), score),
                    None if end == next => (None, self.unknown_score),
                    None => continue,
                };
                let score = so_far + score;
                if best[end].is_none_or(|rival| score > rival.score) {
                    best[end] = Some(Node { score, start, id });
                }
            }
        }
        let mut spans = Vec::new();
        let mut end = text.len();
        while let Some(Node { start, id, .. }) = best[end] {
            spans.push(Span { start, end, id });
            end = start;
        }
        spans.reverse();
        spans
    }

    fn piece(&self, vocabulary: &Vocabulary, text: &str) -> Option<(u32, f32)> {
        let id = vocabulary.id(text).filter(|&id| matches!(vocabulary.kind(id), Kind::Normal | Kind::Added))?;
        Some((id, *self.scores.get(id as usize)?))
    }
}
