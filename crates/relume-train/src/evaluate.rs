//! Exact match: whether an example's greedy answer has its target's text.
//!
//! The same text can be spelled with other tokens, and different texts can have the same tokens, since every character
//! that the vocabulary lacks is `<unk>`. So tokens are not compared.

use relume_diagnostic::Result;
use relume_text::Tokenizer;

use crate::data::{Batch, Example};
use crate::state::TrainState;
use crate::tape::Metrics;

/// An answer that may still come out right.
struct Candidate {
    /// Its targets are a guess at the greedy answer.
    guess: Example,
    wanted: String,
}

/// Scores a batch. Without a tokenizer, or in a chat of several answers, an example is right only if its tokens are.
pub fn evaluate(state: &mut TrainState, batch: Batch, tokenizer: Option<&Tokenizer>) -> Result<Metrics> {
    let (mut metrics, predictions) = state.predict(&batch)?;
    let Some(tokenizer) = tokenizer else { return Ok(metrics) };
    let candidate = |guess: Example| Candidate { wanted: tokenizer.decode(&guess.targets).trim().into(), guess };
    let (plain, masked): (Vec<_>, Vec<_>) =
        batch.examples.into_iter().zip(predictions).partition(|(example, _)| example.labels.is_none());
    metrics.exact_examples = masked.into_iter().filter(|(example, own)| example.learned().eq(own.clone())).count();
    let (mut open, mut predictions): (Vec<_>, Vec<_>) =
        plain.into_iter().map(|(guess, own)| (candidate(guess), own)).unzip();

    // Teacher forcing confirms a guess up to its first wrong token, and gives the greedy token in that place.
    while !open.is_empty() {
        let mut next = Vec::new();
        for (Candidate { guess: Example { inputs, targets, .. }, wanted }, predicted) in
            open.into_iter().zip(predictions)
        {
            let confirmed = targets.iter().zip(&predicted).take_while(|(guess, greedy)| guess == greedy).count();
            let answer = &predicted[..predicted.len().min(confirmed + 1)];
            let text = tokenizer.decode(answer);
            let text = text.trim_end_matches(char::REPLACEMENT_CHARACTER).trim();
            // Every token but a lone space or a part of a character adds text. This ends an answer of padding.
            let is_growing = answer.len() <= text.len() + 4;
            if tokenizer.has_unknown(&targets) {
                continue;
            } else if confirmed == targets.len() || tokenizer.end_tokens().contains(&answer[answer.len() - 1]) {
                metrics.exact_examples += usize::from(text == wanted);
            } else if wanted.starts_with(text) && is_growing {
                let mut guesses = (confirmed..targets.len()).take(8).map(|at| [answer, &targets[at..]].concat());
                let rejoined = guesses.find(|guess| tokenizer.decode(guess).trim() == wanted);
                // Until the answer rejoins the target's tokens, those stay behind it for a later guess.
                let targets =
                    rejoined.unwrap_or_else(|| [answer, &targets[(confirmed + 1).min(targets.len() - 1)..]].concat());
                next.push(Candidate { guess: Example::new(inputs, targets), wanted });
            }
        }
        let examples = next.iter().map(|candidate| candidate.guess.clone()).collect();
        (open, predictions) = (next, state.predict(&Batch { examples, padded_targets: 1 })?.1);
    }
    Ok(metrics)
}
