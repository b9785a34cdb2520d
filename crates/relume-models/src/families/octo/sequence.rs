//! Which tokens of a window are computed, in which order, and which keys each of them sees.
//!
//! Task and observation tokens are seen by everything from their frame on. Sorted by frame, what a query sees of them
//! is a start of the cache, and needs no mask. A readout also sees its own kind, whose keys are put after that start.

use std::ops::Range;

use relume_compute::Span;

use super::config::{Config, Group};

/// Who may see a token, from its frame on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Audience {
    All,
    Readout(usize),
    /// It is not real.
    Nobody,
}

/// Consecutive tokens of one group and frame.
#[derive(Clone, Debug)]
pub struct Run {
    pub group: Group,
    pub slot: usize,
    pub tokens: Range<usize>,
    /// Its first row in the stream.
    pub row: usize,
    audience: Audience,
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
    /// The runs whose output is wanted: first the head's, then the reported ones.
    wanted: Vec<Run>,
    pub head_rows: usize,
    /// For each frame, how many keys all of its tokens see, the task's included.
    shared: Vec<usize>,
}

/// What some rows attend to.
pub struct Plan {
    /// Those of a readout are only there to be replaced by an aside.
    pub spans: Vec<Span>,
    /// From the last frame to the first, so that each overwrites only keys that are done with.
    pub asides: Vec<Aside>,
}

/// The attention of some readout tokens.
pub struct Aside {
    /// The rows of the stream that they see beyond the shared keys.
    pub keys: Vec<u32>,
    /// Where those go in the cache.
    pub position: usize,
    pub queries: Vec<u32>,
}

impl Sequence {
    /// The tokens of so many `frames` that all later ones see. None of them depends on a later frame.
    pub fn shared(c: &Config, frames: usize, task_keys: usize, is_real: impl IsReal) -> Self {
        let mut runs = Self::all_runs(c, frames, is_real);
        runs.retain(|run| run.audience == Audience::All);
        let shared = shared_keys(&runs, frames, task_keys);
        give_rows(&mut runs);
        Self { runs, wanted: Vec::new(), head_rows: 0, shared }
    }

    fn all_runs(c: &Config, window: usize, is_real: impl IsReal) -> Vec<Run> {
        let mut runs = Vec::new();
        for slot in 0..window {
            for group in c.groups() {
                let Some(is_real) = is_real(group, slot) else { continue };
                let mut add = |tokens: Range<usize>, audience| runs.push(Run { group, slot, tokens, row: 0, audience });
                match group {
                    Group::Readout(index) if c.correct_attention => add(0..c.tokens(group), Audience::Readout(index)),
                    Group::Readout(index) => {
                        add(0..1, index.checked_sub(1).map_or(Audience::All, Audience::Readout));
                        add(1..c.tokens(group), Audience::Readout(index));
                    }
                    _ => add(0..c.tokens(group), if is_real { Audience::All } else { Audience::Nobody }),
                }
            }
        }
        runs.retain(|run| !run.tokens.is_empty());
        runs
    }

    /// `task_keys` come before the stream's. So do the [shared](Self::shared) tokens of the first `known` frames.
    pub fn new(
        c: &Config,
        (window, known): (usize, usize),
        task_keys: usize,
        is_real: impl IsReal,
        reported: Option<Group>,
    ) -> Result<Self, String> {
        let mut runs = Self::all_runs(c, window, is_real);
        let shared = shared_keys(&runs, window, task_keys);
        // A plain mean counts tokens that are not real; pooling by attention does not.
        let is_read = |run: &Run| {
            run.slot + 1 == window
                && c.head_reads(run.group)
                && !(c.attention_pooling && run.audience == Audience::Nobody)
        };
        let is_reported = |run: &Run| Some(run.group) == reported;
        let heard: Vec<_> =
            runs.iter().filter(|run| is_read(run) || is_reported(run)).map(|run| run.audience).collect();
        runs.retain(|run| match run.audience {
            Audience::All => run.slot >= known,
            Audience::Readout(_) => heard.contains(&run.audience),
            Audience::Nobody => is_read(run),
        });

        give_rows(&mut runs);
        let mut wanted: Vec<_> = runs.iter().filter(|run| is_read(run)).cloned().collect();
        let head_rows = wanted.iter().map(|run| run.tokens.len()).sum();
        wanted.extend(runs.iter().filter(|run| is_reported(run)).cloned());
        runs.sort_by_key(|run| run.row);

        let is_blind = shared[window - 1] == 0 && runs.iter().any(|run| run.audience == Audience::Nobody);
        if head_rows == 0 || is_blind {
            return Err(format!("the head reads {}, and the last frame has no such token that is real", c.readout_key));
        }
        Ok(Self { runs, wanted, head_rows, shared })
    }

    pub fn rows(&self) -> usize {
        self.runs.last().map_or(0, |last| last.row + last.tokens.len())
    }

    pub fn wanted_rows(&self) -> Vec<u32> {
        self.wanted.iter().flat_map(Run::rows).collect()
    }

    /// For every row, and for the wanted rows.
    pub fn plans(&self) -> (Plan, Plan) {
        (self.plan(&self.runs), self.plan(&self.wanted))
    }

    fn plan(&self, queries: &[Run]) -> Plan {
        let (mut spans, mut asides, mut row) = (Vec::<Span>::new(), Vec::new(), 0);
        for run in queries {
            let (rows, mut keys) = (run.tokens.len(), self.shared[run.slot]);
            if let Audience::Readout(_) = run.audience {
                let seen = self.runs.iter().filter(|other| other.audience == run.audience && other.slot <= run.slot);
                let queries = Run { row, ..run.clone() }.rows().collect();
                asides.push((run.slot, Aside { keys: seen.flat_map(Run::rows).collect(), position: keys, queries }));
                keys = 1;
            }
            match spans.last_mut() {
                Some(last) if last.keys == keys => last.rows += rows,
                _ => spans.push(span(rows, 0, keys)),
            }
            row += rows;
        }
        asides.sort_by_key(|&(slot, _)| std::cmp::Reverse(slot));
        Plan { spans, asides: asides.into_iter().map(|(_, aside)| aside).collect() }
    }
}

/// Numbers the rows in the order of the audiences, and leaves the runs in theirs.
fn give_rows(runs: &mut [Run]) {
    let mut order: Vec<_> = runs.iter_mut().collect();
    order.sort_by_key(|run| run.audience);
    order.into_iter().fold(0, |row, run| {
        run.row = row;
        row + run.tokens.len()
    });
}

fn shared_keys(runs: &[Run], window: usize, task_keys: usize) -> Vec<usize> {
    let seen_from = |slot| runs.iter().filter(move |run| run.audience == Audience::All && run.slot <= slot);
    (0..window).map(|slot| task_keys + seen_from(slot).map(|run| run.tokens.len()).sum::<usize>()).collect()
}

/// The cache has one slot.
pub fn span(rows: usize, position: usize, keys: usize) -> Span {
    Span { rows, position, slot: 0, keys }
}
