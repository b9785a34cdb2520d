//! Beam search, by the rules of transformers' `generate` with `early_stopping=False`.

use relume_models::{Feed, Output, Sequence, Session};

use super::rules::Rules;
use super::sampler::penalise;
use super::{Completion, FinishReason};
use crate::Result;
use crate::score::log_sum_exp;

struct Beam {
    sequence: Sequence,
    /// The decoder's opening, then the answer so far.
    seen: Vec<u32>,
    score: f32,
}

/// A beam and one more token.
#[derive(Clone, Copy)]
struct Candidate {
    score: f32,
    beam: usize,
    id: u32,
}

struct Finished {
    /// After the length penalty.
    score: f32,
    completion: Completion,
}

pub fn search(session: &mut dyn Session, prompt: &[u32], rules: &Rules<'_>) -> Result<Completion> {
    let (width, limit, opening) = (rules.options.beams, rules.limit(prompt), rules.opening(prompt));
    let sequence = session.begin(&[prompt], limit)?[0];
    let mut beams = vec![Beam { sequence, seen: opening.to_vec(), score: 0.0 }];
    let mut finished = Vec::<Finished>::new();

    for length in 1..=limit {
        let per_token = |score: f32| score / (length as f32).powf(rules.options.length_penalty);
        let mut survivors = Vec::new();
        for (rank, candidate) in candidates(session, &beams, length == 1, rules)?.into_iter().enumerate() {
            let tokens = [&beams[candidate.beam].seen[opening.len()..], &[candidate.id]].concat();
            match conclude(prompt, tokens, length == limit, rules) {
                // An end counts only among the best `width`; the other candidates stand in for those that end.
                Some(completion) if rank < width => {
                    finished.push(Finished { score: per_token(candidate.score), completion })
                }
                None if survivors.len() < width => survivors.push(candidate),
                _ => {}
            }
        }
        finished.sort_by(|a, b| b.score.total_cmp(&a.score));
        finished.truncate(width);
        let can_improve =
            |best: &Candidate| finished.get(width - 1).is_none_or(|worst| per_token(best.score) > worst.score);
        if !survivors.first().is_some_and(can_improve) {
            break;
        }
        beams = branch(session, &beams, &survivors)?;
    }
    beams.iter().for_each(|beam| session.end(beam.sequence));
    Ok(finished.swap_remove(0).completion)
}

/// The best continuations of all beams, best first: enough to fill the beams even if each takes every end token.
fn candidates(session: &mut dyn Session, beams: &[Beam], is_first: bool, rules: &Rules<'_>) -> Result<Vec<Candidate>> {
    let wanted = rules.options.beams * (1 + rules.end_tokens.len().max(1));
    let unfed = |beam: &Beam| if is_first { beam.seen.len() } else { 1 };
    let feeds: Vec<_> =
        beams.iter().map(|beam| Feed { sequence: beam.sequence, tokens: unfed(beam), outputs: 1 }).collect();
    let ids: Vec<_> = beams.iter().flat_map(|beam| &beam.seen[beam.seen.len() - unfed(beam)..]).copied().collect();

    let (mut best, mut scores, mut beams) = (Vec::<Candidate>::new(), Vec::new(), beams.iter().enumerate());
    let mut consider = |logits: &[f32]| {
        let (beam, Beam { seen, score, .. }) = beams.next().expect("there is a row for each feed");
        let total = log_sum_exp(logits);
        let log_probability = |id: usize| (f64::from(logits[id]) - total) as f32;
        scores.clear();
        scores.extend((0..logits.len()).map(log_probability));
        penalise(&mut scores, log_probability, seen, rules.options.repetition_penalty);
        for (score, id) in scores.iter().map(|step| score + step).zip(0..) {
            if best.get(wanted - 1).is_none_or(|worst| score > worst.score) {
                best.truncate(wanted - 1);
                best.insert(best.partition_point(|other| other.score >= score), Candidate { score, beam, id });
            }
        }
    };
    session.step(&feeds, &ids, Output::Logits(&mut consider))?;
    Ok(best)
}

/// The completion, if the answer ends with these tokens.
fn conclude(prompt: &[u32], tokens: Vec<u32>, is_last: bool, rules: &Rules<'_>) -> Option<Completion> {
    let has_ended = tokens.last().is_some_and(|id| rules.end_tokens.contains(id));
    if !has_ended && !is_last && rules.options.stop.is_empty() {
        return None;
    }
    let mut text = rules.text(prompt);
    let spoken = &tokens[..tokens.len() - usize::from(has_ended)];
    let has_stopped = text.as_mut().is_some_and(|text| spoken.iter().any(|&id| text.push(id))) || has_ended;
    (has_stopped || is_last).then(|| Completion {
        prompt_tokens: prompt.to_vec(),
        tokens,
        text: text.map(|text| text.into_string()),
        finish_reason: if has_stopped { FinishReason::Stop } else { FinishReason::Length },
        logprobs: Vec::new(),
        prompt_logprobs: Vec::new(),
    })
}

/// A beam's first child takes over its cache; only further children copy it.
fn branch(session: &mut dyn Session, beams: &[Beam], survivors: &[Candidate]) -> relume_compute::Result<Vec<Beam>> {
    for (index, beam) in beams.iter().enumerate() {
        if survivors.iter().all(|survivor| survivor.beam != index) {
            session.end(beam.sequence);
        }
    }
    let child = |(rank, &Candidate { score, beam, id }): (usize, &Candidate)| {
        let (parent, is_first) = (&beams[beam], survivors[..rank].iter().all(|earlier| earlier.beam != beam));
        let sequence = if is_first { parent.sequence } else { session.fork(parent.sequence, usize::MAX)? };
        Ok(Beam { sequence, seen: [&parent.seen[..], &[id]].concat(), score })
    };
    survivors.iter().enumerate().map(child).collect()
}
