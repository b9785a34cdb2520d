//! Beam search, by the rules of transformers' `generate`. Its beams are rows of the scheduler's batch.

use std::collections::HashSet;

use relume_compute::Result;
use relume_diagnostic::Diagnostic;
use relume_models::{Sequence, Session};

use crate::Logprob;
use crate::constraint::{Guide, Step};
use crate::cursor::Cursor;
use crate::log_sum_exp;
use crate::options::EarlyStopping;
use crate::processors::{History, Processors};
use crate::rules::Rules;

/// transformers gives this score to a beam that does not exist, so nothing below it ever wins.
const IMPOSSIBLE: f32 = -1e9;

/// An answer, finished or not.
#[derive(Clone)]
pub struct Path {
    /// The decoder's opening, then the answer.
    pub seen: Vec<u32>,
    pub logprobs: Vec<Logprob>,
    /// Its log-likelihood; once finished, after the length penalty.
    pub score: f32,
    guide: Option<Guide>,
}

struct Beam {
    path: Path,
    /// A copy of its parent's until `is_own`.
    cursor: Cursor,
    is_own: bool,
}

/// A beam and one more token.
struct Candidate {
    score: f32,
    beam: usize,
    id: u32,
    logprob: Option<Logprob>,
}

pub struct BeamSearch {
    /// The empty answer.
    root: Path,
    /// Empty while the prompt is being read.
    beams: Vec<Beam>,
    /// Those of the current step, best first.
    candidates: Vec<Candidate>,
    /// Best first.
    finished: Vec<Path>,
    /// Why a beam could not go on within its constraint.
    dead_end: Option<Diagnostic>,
}

impl BeamSearch {
    pub fn new(opening: &[u32], guide: Option<Guide>) -> Self {
        let root = Path { seen: opening.to_vec(), logprobs: Vec::new(), score: 0.0, guide };
        Self { root, beams: Vec::new(), candidates: Vec::new(), finished: Vec::new(), dead_end: None }
    }

    pub fn has_begun(&self) -> bool {
        !self.beams.is_empty()
    }

    /// Gives every beam a sequence of its own, and returns each with the ids that it must have been fed.
    pub fn prepare(&mut self, session: &mut dyn Session) -> Result<impl Iterator<Item = (&mut Cursor, &[u32])>> {
        for Beam { cursor, is_own, .. } in self.beams.iter_mut().filter(|beam| !beam.is_own) {
            cursor.sequence = session.fork(cursor.sequence, cursor.fed)?;
            *is_own = true;
        }
        Ok(self.beams.iter_mut().map(|beam| (&mut beam.cursor, &beam.path.seen[..])))
    }

    /// Takes the logits that follow a beam, or at first, those that follow the opening.
    pub fn take_logits(
        &mut self,
        beam: usize,
        logits: &[f32],
        prompt: &[u32],
        rules: &Rules<'_>,
        processors: &mut Processors,
    ) {
        let Path { seen, score: so_far, guide, .. } =
            self.beams.get_mut(beam).map_or(&mut self.root, |beam| &mut beam.path);
        let mask = match guide.as_mut().map(Guide::mask).transpose() {
            Ok(mask) => mask,
            Err(error) => return self.dead_end = Some(error),
        };
        let scores = processors.apply(rules, History { prompt, seen }, logits, log_sum_exp(logits), mask.as_ref());

        // Enough to fill the beams even if each takes every end token.
        let (best, wanted) = (&mut self.candidates, rules.options.beams * (1 + rules.end_tokens.len().max(1)));
        for (score, id) in scores.iter().map(|step| *so_far + step).zip(0..) {
            if best.get(wanted - 1).is_none_or(|worst| score > worst.score) {
                best.truncate(wanted - 1);
                let rank = best.partition_point(|other| other.score >= score);
                best.insert(rank, Candidate { score, beam, id, logprob: None });
            }
        }
        for candidate in best.iter_mut().filter(|candidate| candidate.beam == beam) {
            candidate.logprob = rules.options.logprobs.map(|top| Logprob::new(candidate.id, logits, top));
        }
    }

    /// Ends a step in which every beam was considered. `source` holds the opening. Returns the answers, best first, once
    /// they are known.
    pub fn advance(
        &mut self,
        session: &mut dyn Session,
        source: Sequence,
        prompt: &[u32],
        rules: &Rules<'_>,
    ) -> Option<relume_diagnostic::Result<Vec<Path>>> {
        let (options, opening, limit) = (&rules.options, self.root.seen.len(), rules.limit(prompt));
        let per_token = |score: f32, length: usize| score / (length as f32).powf(options.length_penalty);

        let mut survivors = Vec::new();
        let candidates = self.candidates.drain(..).enumerate();
        for (rank, Candidate { score, beam, id, logprob }) in
            candidates.filter(|(rank, it)| *rank == 0 || it.score > IMPOSSIBLE)
        {
            let mut child = Path { score, ..self.beams.get(beam).map_or(&self.root, |beam| &beam.path).clone() };
            let step = match child.guide.as_mut().map_or(Ok(Step::Continues), |guide| guide.advance(id)) {
                Ok(step) => step,
                Err(error) => {
                    self.dead_end = Some(error);
                    continue;
                }
            };
            child.seen.push(id);
            child.logprobs.extend(logprob);
            let answer = &child.seen[opening..];
            match answer.len() == limit || step != Step::Continues || rules.stops(prompt, answer) {
                // An end counts only among the best `beams`; the other candidates stand in for those that end.
                true if rank < options.beams || child.guide.is_some() => {
                    self.finished.push(Path { score: per_token(score, answer.len()), ..child })
                }
                false if survivors.len() < options.beams => survivors.push((beam, child)),
                _ => {}
            }
        }
        self.finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        // A constraint leaves few texts, and beams would spell the same one in several ways.
        let mut texts = HashSet::new();
        self.finished.retain(|path| path.guide.as_ref().is_none_or(|guide| texts.insert(guide.text().to_vec())));
        self.finished.truncate(options.beams);

        let can_improve = |best: &Path| {
            let Some(worst) = self.finished.get(options.beams - 1) else { return true };
            match options.early_stopping {
                Some(EarlyStopping::WhenFull) => false,
                Some(EarlyStopping::Never) if options.length_penalty > 0.0 => {
                    per_token(best.score, limit) > worst.score
                }
                _ => per_token(best.score, best.seen.len() - opening) > worst.score,
            }
        };
        if survivors.first().is_some_and(|(_, best)| can_improve(best)) {
            self.branch(session, source, survivors);
            return None;
        }
        self.end(session);
        let failure = self.dead_end.take().filter(|_| self.finished.is_empty());
        Some(failure.map_or_else(|| Ok(std::mem::take(&mut self.finished)), Err))
    }

    /// A beam's first child takes over its sequence, and further children will copy it. The prompt's own sequence
    /// stays as it is, for the prefix cache.
    fn branch(&mut self, session: &mut dyn Session, source: Sequence, survivors: Vec<(usize, Path)>) {
        let mut parents = std::mem::take(&mut self.beams);
        for (parent, path) in survivors {
            let (sequence, is_own) = (parents.get_mut(parent))
                .map_or((source, false), |parent| (parent.cursor.sequence, std::mem::take(&mut parent.is_own)));
            self.beams.push(Beam { cursor: Cursor::new(sequence, path.seen.len() - 1), path, is_own });
        }
        parents.iter().filter(|parent| parent.is_own).for_each(|childless| session.end(childless.cursor.sequence));
    }

    /// Takes back a step that failed.
    pub fn rewind(&mut self, session: &mut dyn Session) {
        self.candidates.clear();
        for Beam { cursor, path, .. } in self.beams.iter_mut().filter(|beam| beam.is_own) {
            cursor.rewind(session, path.seen.len() - 1);
        }
    }

    /// Frees the beams' sequences.
    pub fn end(&mut self, session: &mut dyn Session) {
        self.beams.drain(..).filter(|beam| beam.is_own).for_each(|beam| session.release(beam.cursor.sequence));
    }
}
