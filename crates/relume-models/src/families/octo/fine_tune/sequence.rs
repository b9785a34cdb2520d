//! Which tokens of a window a loss needs, in which order, and which keys each of them sees.
//!
//! Tokens that everything sees come first, by frame; then the readouts that the head reads, by frame; then any padding
//! that the head averages. So a query sees a start of the sequence, and a readout a second run after a gap.

use std::ops::Range;

use relume_compute::learn::Visible;
use relume_diagnostic::Result;

use super::example::Inputs;
use crate::families::octo::config::{Config, Group};
use crate::families::octo::inputs::nothing_to_read;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SeenBy {
    All,
    Readouts,
    Nobody,
}

/// Consecutive tokens of one group and frame. Those of the task itself are a copy's, without a frame.
pub struct Run {
    pub group: Group,
    pub timestep: Option<usize>,
    pub tokens: Range<usize>,
    seen_by: SeenBy,
}

pub struct Sequence {
    pub runs: Vec<Run>,
    /// One for each token.
    pub visible: Vec<Visible>,
    /// For each frame, the tokens that the head reads. A frame that is padding has none.
    pub read: Vec<Vec<usize>>,
}

/// Refuses the one config whose readouts would see three runs of keys.
pub fn check(c: &Config) -> Result<()> {
    let is_split = |index: usize| c.head_reads(Group::Readout(index)) && c.readouts[index].tokens > 1;
    crate::contract::check(
        c.correct_attention || !(1..c.readouts.len()).any(is_split),
        "without use_correct_attention, training a head on several tokens of a later readout is not implemented",
    )
}

impl Sequence {
    pub fn new(c: &Config, inputs: &Inputs) -> Result<Self> {
        let mut runs = runs(c, inputs);
        let is_read = |run: &Run| {
            let is_counted = run.seen_by != SeenBy::Nobody || !c.attention_pooling;
            c.head_reads(run.group) && is_counted && run.timestep.is_some_and(|at| inputs.frames[at].is_real)
        };
        runs.retain(|run| run.seen_by != SeenBy::Nobody || is_read(run));
        runs.sort_by_key(|run| run.seen_by);

        let count = |seen_by: SeenBy, last: Option<usize>| -> usize {
            runs.iter().filter(|run| run.seen_by == seen_by && run.timestep <= last).map(|run| run.tokens.len()).sum()
        };
        let (all, mut visible) = (count(SeenBy::All, Some(usize::MAX)), Vec::new());
        let mut read = vec![Vec::new(); inputs.frames.len()];
        for run in &runs {
            let common = count(SeenBy::All, run.timestep);
            let own = match run.seen_by {
                SeenBy::Readouts => Visible { end: all + count(SeenBy::Readouts, run.timestep), gap: common..all },
                _ if common == 0 => return Err(nothing_to_read(c)),
                _ => Visible { end: common, gap: 0..0 },
            };
            let rows = visible.len()..visible.len() + run.tokens.len();
            visible.resize(rows.end, own);
            if let Some(timestep) = run.timestep.filter(|_| is_read(run)) {
                read[timestep].extend(rows);
            }
        }
        if read.iter().zip(&inputs.frames).any(|(rows, frame)| frame.is_real && rows.is_empty()) {
            return Err(nothing_to_read(c));
        }
        Ok(Self { runs, visible, read })
    }
}

/// In the order of their frames. Readouts that the head's do not see are left out.
fn runs(c: &Config, Inputs { task, frames }: &Inputs) -> Vec<Run> {
    let has_language = task.instruction.as_ref().map(|instruction| instruction.is_real);
    // In Octo 1.0 a readout's first token counts as one of the group before it.
    let shift = usize::from(!c.correct_attention);
    let read = (0..c.readouts.len()).find(|&index| c.head_reads(Group::Readout(index)));
    let wanted = read.and_then(|index| index.checked_sub(if c.readouts[index].tokens > 1 { 0 } else { shift }));

    let mut runs = Vec::new();
    if has_language == Some(true) {
        let tokens = 0..c.tokens(Group::TaskCopy);
        runs.push(Run { group: Group::TaskCopy, timestep: None, tokens, seen_by: SeenBy::All });
    }
    for (timestep, frame) in frames.iter().enumerate() {
        for group in c.groups() {
            let mut add = |tokens, seen_by| runs.push(Run { group, timestep: Some(timestep), tokens, seen_by });
            let is_real = match group {
                Group::Observed(index) => frame.is_real_to(&c.observations[index]),
                Group::TaskCopy => has_language,
                Group::Readout(index) => {
                    for (tokens, kind) in [(0..shift, index.checked_sub(1)), (shift..c.tokens(group), Some(index))] {
                        if kind.is_none() || kind == wanted {
                            add(tokens, if kind.is_none() { SeenBy::All } else { SeenBy::Readouts });
                        }
                    }
                    None
                }
            };
            if let Some(is_real) = is_real {
                add(0..c.tokens(group), if is_real { SeenBy::All } else { SeenBy::Nobody });
            }
        }
    }
    runs.retain(|run| !run.tokens.is_empty());
    runs
}
