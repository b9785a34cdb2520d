//! Byte-pair encoding: start from characters, and merge the best pair of neighbours until none is left.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hashbrown::HashMap;
use relume_diagnostic::Result;

use super::Span;
use crate::error::damaged;
use crate::vocabulary::{Kind, Vocabulary};

/// What two neighbours become. The lowest rank is merged first.
#[derive(Clone, Copy)]
struct Merge {
    rank: i32,
    id: u32,
}

/// SentencePiece's variant: any two neighbours that spell a piece may merge, the highest score first.
pub(crate) struct ScoredBpe {
    pub scores: Vec<f32>,
}

impl ScoredBpe {
    pub(super) fn encode(&self, vocabulary: &Vocabulary, text: &str) -> Vec<Span> {
        let piece =
            |text: &str| vocabulary.id(text).filter(|&id| matches!(vocabulary.kind(id), Kind::Normal | Kind::Added));
        merge_all(characters(text, piece), |left, right| {
            let id = piece(&text[left.start..right.end])?;
            // Integers in the order of the negated scores.
            let bits = (0.0 - self.scores.get(id as usize)?).to_bits().cast_signed();
            Some(Merge { rank: if bits < 0 { bits ^ i32::MAX } else { bits }, id })
        })
    }
}

/// GPT-2's variant: only the listed pairs merge, in the order of the list.
#[derive(Default)]
pub(crate) struct Merges {
    pairs: HashMap<(u32, u32), Merge>,
    /// A word that is a piece is taken whole, whether or not the merges lead to it.
    pub whole_words: bool,
}

impl Merges {
    pub(crate) fn new<'a>(
        vocabulary: &Vocabulary,
        pairs: impl ExactSizeIterator<Item = Result<(&'a str, &'a str)>>,
        whole_words: bool,
    ) -> Result<Self> {
        let mut merges = Self { pairs: HashMap::with_capacity(pairs.len()), whole_words };
        let mut joined = String::new();
        for (rank, pair) in (0..).zip(pairs) {
            let (left, right) = pair?;
            joined.clear();
            joined.extend([left, right]);
            let id = |text: &str| {
                vocabulary.id(text).ok_or_else(|| damaged(format_args!("a merge needs {text:?}, which is no piece")))
            };
            merges.pairs.insert((id(left)?, id(right)?), Merge { rank, id: id(&joined)? });
        }
        Ok(merges)
    }

    /// By rank: the pair of ids that each merge takes, and the id that it makes.
    pub(crate) fn in_order(&self) -> Vec<((u32, u32), u32)> {
        let mut pairs: Vec<_> = self.pairs.iter().collect();
        pairs.sort_by_key(|(_, merge)| merge.rank);
        pairs.into_iter().map(|(&pair, merge)| (pair, merge.id)).collect()
    }

    /// Reads a merge written as `left right`.
    pub(crate) fn pair(line: &str) -> Result<(&str, &str)> {
        line.split_once(' ').ok_or_else(|| damaged(format_args!("the merge {line:?} is not two pieces")))
    }

    pub(super) fn encode(&self, vocabulary: &Vocabulary, text: &str) -> Vec<Span> {
        // Text that spells a special token is only text by now.
        let is_text = |id: u32| vocabulary.kind(id) != Kind::Control;
        if self.whole_words
            && let id @ Some(_) = vocabulary.id(text).filter(|&id| is_text(id))
        {
            return vec![Span { start: 0, end: text.len(), id }];
        }
        merge_all(characters(text, |text| vocabulary.id(text)), |left, right| {
            self.pairs.get(&(left.id?, right.id?)).copied().filter(|merge| is_text(merge.id))
        })
    }
}

fn characters(text: &str, piece: impl Fn(&str) -> Option<u32>) -> Vec<Span> {
    let span = |(start, c): (usize, char)| {
        let end = start + c.len_utf8();
        Span { start, end, id: piece(&text[start..end]) }
    };
    text.char_indices().map(span).collect()
}

/// A heap over a linked list, so that a long word costs n log n. A span that was absorbed is left empty.
fn merge_all(mut spans: Vec<Span>, merge: impl Fn(Span, Span) -> Option<Merge>) -> Vec<Span> {
    let count = spans.len();
    let mut next: Vec<usize> = (1..=count).collect();
    let mut previous: Vec<Option<usize>> = (0..count).map(|at| at.checked_sub(1)).collect();
    let candidate = |spans: &[Span], left: usize, right: usize| {
        let neighbour = *spans.get(right)?;
        merge(spans[left], neighbour).map(|Merge { rank, id }| Reverse((rank, left, neighbour.end, id)))
    };
    let mut candidates: BinaryHeap<_> = (0..count).filter_map(|left| candidate(&spans, left, left + 1)).collect();
    while let Some(Reverse((_, left, end, id))) = candidates.pop() {
        let right = next[left];
        let is_current = spans[left].start < spans[left].end && spans.get(right).is_some_and(|span| span.end == end);
        if !is_current {
            continue;
        }
        spans[left] = Span { start: spans[left].start, end, id: Some(id) };
        spans[right].start = end;
        next[left] = next[right];
        if let Some(link) = previous.get_mut(next[left]) {
            *link = Some(left);
        }
        candidates.extend(previous[left].and_then(|before| candidate(&spans, before, left)));
        candidates.extend(candidate(&spans, left, next[left]));
    }
    spans.retain(|span| span.start < span.end);
    spans
}
