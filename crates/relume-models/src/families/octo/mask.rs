//! The block-causal attention mask.

use std::ops::Range;

use super::config::{Config, Group};
use super::transformer::MaskRow;

/// What tokens are to the mask.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Task,
    Observation,
    Readout(usize),
}

/// Consecutive tokens that see, and are seen by, the same ones.
pub struct Segment {
    /// Its frame in the window, and its group there. The task has none, and so sorts before every frame.
    pub place: Option<(usize, Group)>,
    pub rows: Range<u32>,
    pub is_real: bool,
    kind: Kind,
}

impl Segment {
    fn sees(&self, key: &Self) -> bool {
        let timestep = |segment: &Self| segment.place.map(|(timestep, _)| timestep);
        let is_allowed = matches!(key.kind, Kind::Task | Kind::Observation) || key.kind == self.kind;
        key.is_real && timestep(key) <= timestep(self) && is_allowed
    }
}

/// The segments of a sequence, in order.
#[derive(Default)]
pub struct BlockMask {
    pub segments: Vec<Segment>,
}

impl BlockMask {
    pub fn tokens(&self) -> usize {
        self.segments.last().map_or(0, |last| last.rows.end as usize)
    }

    /// Appends a group of tokens.
    pub fn push(&mut self, c: &Config, place: Option<(usize, Group)>, tokens: usize, is_real: bool) {
        let kind = match place {
            None => Kind::Task,
            Some((_, Group::Readout(index))) => Kind::Readout(index),
            Some(_) => Kind::Observation,
        };
        // Octo 1.0 is off by one: a group's first token counts as the last of the group before it.
        let first = match kind {
            Kind::Readout(index) if !c.correct_attention => {
                index.checked_sub(1).map_or(Kind::Observation, Kind::Readout)
            }
            _ => kind,
        };
        let (start, shifted) = (self.tokens() as u32, u32::from(first != kind));
        let parts = [(start..start + shifted, first), (start + shifted..start + tokens as u32, kind)];
        let parts = parts.into_iter().filter(|(rows, _)| !rows.is_empty());
        self.segments.extend(parts.map(|(rows, kind)| Segment { place, rows, is_real, kind }));
    }

    /// The rows that a segment attends to. One that is padding may have none.
    pub fn keys(&self, query: &Segment) -> Vec<u32> {
        self.segments.iter().filter(|key| query.sees(key)).flat_map(|key| key.rows.clone()).collect()
    }

    /// A segment that sees nothing attends to itself. It is padding, so nothing sees the result.
    pub fn rows(&self) -> Vec<MaskRow> {
        let row = |query: &Segment| {
            let (queries, keys) = (Vec::from_iter(query.rows.clone()), self.keys(query));
            MaskRow { keys: if keys.is_empty() { queries.clone() } else { keys }, queries, cached: 0 }
        };
        self.segments.iter().map(row).collect()
    }
}
