//! Which tokens of a window a control step computes, in which order, and which keys each of them sees.
//!
//! Task and observation tokens are seen by everything from their frame on. Sorted by frame, what a query sees of them
//! is a start of the KV cache, and needs no mask. A readout also sees its own kind, whose keys are put after that start.

use std::ops::Range;

use relume_compute::Span;
use relume_diagnostic::Result;

use crate::families::octo::config::{Config, Group};
use crate::families::octo::inputs::nothing_to_read;
use crate::families::octo::transformer::{MaskRow, span};

/// Who may see a token, from its frame on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum VisibleTo {
    All,
    Readout(usize),
    /// It is padding.
    Nobody,
}

/// Consecutive tokens of one group and frame.
#[derive(Clone, Debug)]
pub struct Run {
    pub group: Group,
    pub timestep: usize,
    pub tokens: Range<usize>,
    /// Its first row in the stream.
    pub row: usize,
    visible_to: VisibleTo,
}

impl Run {
    fn rows(&self) -> Range<u32> {
        self.row as u32..(self.row + self.tokens.len()) as u32
    }
}

/// Whether a group of a frame is real, or `None` if it has no tokens.
pub trait IsReal: Fn(Group, usize) -> Option<bool> {}

impl<F: Fn(Group, usize) -> Option<bool>> IsReal for F {}

pub struct Sequence {
    pub runs: Vec<Run>,
    /// The runs that the head reads.
    head: Vec<Run>,
    /// For each frame, how many keys all of its tokens see, the task's included.
    common_keys: Vec<usize>,
}

/// What some rows attend to.
pub struct Plan {
    /// Those of a readout only hold its place.
    pub spans: Vec<Span>,
    /// From the last frame to the first, so that each overwrites only keys that are done with.
    pub readouts: Vec<MaskRow>,
}

impl Plan {
    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.rows).sum()
    }
}

impl Sequence {
    /// The tokens of so many `frames` that all later ones see. None of them depends on a later frame.
    pub fn prefix(c: &Config, frames: usize, task_keys: usize, is_real: impl IsReal) -> Self {
        let mut runs = all_runs(c, frames, is_real);
        runs.retain(|run| run.visible_to == VisibleTo::All);
        let common_keys = common_keys(&runs, frames, task_keys);
        give_rows(&mut runs);
        Self { runs, head: Vec::new(), common_keys }
    }

    /// `task_keys` come before the stream's. So does the [prefix](Self::prefix) of the first `prepared` frames.
    pub fn new(c: &Config, window: usize, prepared: usize, task_keys: usize, is_real: impl IsReal) -> Result<Self> {
        let mut runs = all_runs(c, window, is_real);
        let common_keys = common_keys(&runs, window, task_keys);
        // A plain mean counts tokens that are not real; pooling by attention does not.
        let is_read = |run: &Run| {
            run.timestep + 1 == window
                && c.head_reads(run.group)
                && !(c.attention_pooling && run.visible_to == VisibleTo::Nobody)
        };
        let read: Vec<_> = runs.iter().filter(|run| is_read(run)).map(|run| run.visible_to).collect();
        runs.retain(|run| match run.visible_to {
            VisibleTo::All => run.timestep >= prepared,
            VisibleTo::Readout(_) => read.contains(&run.visible_to),
            VisibleTo::Nobody => is_read(run),
        });

        give_rows(&mut runs);
        let head: Vec<_> = runs.iter().filter(|run| is_read(run)).cloned().collect();
        runs.sort_by_key(|run| run.row);
        if head.is_empty() || (common_keys[window - 1] == 0 && read.contains(&VisibleTo::Nobody)) {
            return Err(nothing_to_read(c));
        }
        Ok(Self { runs, head, common_keys })
    }

    pub fn rows(&self) -> usize {
        self.runs.last().map_or(0, |last| last.row + last.tokens.len())
    }

    pub fn head_rows(&self) -> Vec<u32> {
        self.head.iter().flat_map(Run::rows).collect()
    }

    /// For every row, and for the head's rows.
    pub fn plans(&self) -> (Plan, Plan) {
        (self.plan(&self.runs), self.plan(&self.head))
    }

    fn plan(&self, queries: &[Run]) -> Plan {
        let (mut spans, mut readouts, mut row) = (Vec::<Span>::new(), Vec::new(), 0);
        for run in queries {
            let (rows, mut keys) = (run.tokens.len(), self.common_keys[run.timestep]);
            if let VisibleTo::Readout(_) = run.visible_to {
                let is_seen = |other: &&Run| other.visible_to == run.visible_to && other.timestep <= run.timestep;
                let own_kind = self.runs.iter().filter(is_seen).flat_map(Run::rows).collect();
                let queries = Run { row, ..run.clone() }.rows().collect();
                readouts.push((run.timestep, MaskRow { queries, cached: keys, keys: own_kind }));
                keys = 1;
            }
            match spans.last_mut() {
                Some(last) if last.keys == keys => last.rows += rows,
                _ => spans.push(span(rows, 0, keys)),
            }
            row += rows;
        }
        readouts.sort_by_key(|&(timestep, _)| std::cmp::Reverse(timestep));
        Plan { spans, readouts: readouts.into_iter().map(|(_, row)| row).collect() }
    }
}

fn all_runs(c: &Config, window: usize, is_real: impl IsReal) -> Vec<Run> {
    let mut runs = Vec::new();
    for timestep in 0..window {
        for group in c.groups() {
            let Some(is_real) = is_real(group, timestep) else { continue };
            let mut add =
                |tokens: Range<usize>, visible_to| runs.push(Run { group, timestep, tokens, row: 0, visible_to });
            match group {
                Group::Readout(index) if c.correct_attention => add(0..c.tokens(group), VisibleTo::Readout(index)),
                Group::Readout(index) => {
                    add(0..1, index.checked_sub(1).map_or(VisibleTo::All, VisibleTo::Readout));
                    add(1..c.tokens(group), VisibleTo::Readout(index));
                }
                _ => add(0..c.tokens(group), if is_real { VisibleTo::All } else { VisibleTo::Nobody }),
            }
        }
    }
    runs.retain(|run| !run.tokens.is_empty());
    runs
}

/// Numbers the rows in the order of who sees them, and leaves the runs in their order.
fn give_rows(runs: &mut [Run]) {
    let mut order: Vec<_> = runs.iter_mut().collect();
    order.sort_by_key(|run| run.visible_to);
    order.into_iter().fold(0, |row, run| {
        run.row = row;
        row + run.tokens.len()
    });
}

fn common_keys(runs: &[Run], window: usize, task_keys: usize) -> Vec<usize> {
    let seen_from = |last| runs.iter().filter(move |run| run.visible_to == VisibleTo::All && run.timestep <= last);
    (0..window).map(|last| task_keys + seen_from(last).map(|run| run.tokens.len()).sum::<usize>()).collect()
}
