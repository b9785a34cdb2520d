//! The likeliest of given labels.

use relume_generate::log_sum_exp;
use relume_models::{Feed, Output};
use serde::Serialize;

use crate::{Continuation, Error, Framing, Model, Result, setting};

/// Each takes a copy of its prompt's cache.
const LABELS_AT_ONCE: usize = 16;

/// The ids of a prompt, and of each label that may follow it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Candidates {
    pub(crate) prompt: Vec<u32>,
    pub(crate) labels: Vec<Vec<u32>>,
}

/// How likely each label is, given that the answer is one of them.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Classification {
    /// The place of the likeliest among the labels.
    pub best: usize,
    /// In the order of the labels. They sum to 1.
    pub probabilities: Vec<f64>,
}

impl Model {
    /// The ids that [`classify`](Self::classify) takes. A decoder's label follows the text after a space. In a
    /// chat, it starts the assistant's answer.
    pub fn candidates(&self, text: &str, chat: Option<&Framing>, labels: &[String]) -> Result<Candidates> {
        check_labels(labels)?;
        if let Some(Framing { prefill, .. }) = chat {
            if prefill.is_some() && self.has_encoder() {
                return Err(Error::of_setting(setting("prefill"), "cannot stand before T5's labels"));
            }
            return self.chat_candidates(self.encode_framed(text, chat)?, labels);
        }
        let space = if self.has_encoder() || text.ends_with(char::is_whitespace) { "" } else { " " };
        let each = labels.iter().map(|label| self.continuation(text, Some(&format!("{space}{label}"))));
        let each = each.collect::<Result<Vec<_>>>()?;
        // A label's first token may reach back into the text, and all must be scored from the same place.
        let shared = each.iter().map(|it| it.prompt.len()).min().unwrap_or(0);
        let label = |Continuation { prompt, target }: &Continuation| [&prompt[shared..], target].concat();
        Ok(Candidates { prompt: each[0].prompt[..shared].to_vec(), labels: each.iter().map(label).collect() })
    }

    fn chat_candidates(&self, prompt: Vec<u32>, labels: &[String]) -> Result<Candidates> {
        let tokenizer = self.tokenizer()?;
        let follows_colon = prompt.last().is_some_and(|&id| tokenizer.bytes(id).ends_with(b":"));
        let encode = |label: &String| {
            let target = match self.has_encoder() {
                true => self.continuation(label, Some(label))?.target,
                false if follows_colon => self.continuation(":", Some(&format!(" {label}")))?.target,
                false => self.encode_bare(label)?,
            };
            self.check_spelled(label, &target)?;
            let continuation = Continuation { prompt: prompt.clone(), target };
            self.decoder_input(&continuation).map(|_| continuation.target)
        };
        let labels = labels.iter().map(encode).collect::<Result<_>>()?;
        Ok(Candidates { prompt, labels })
    }

    /// Classifies a batch, by each label's log-likelihood. A prompt is read once, however many labels it has.
    ///
    /// ```
    /// # let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    /// # let mut opening = relume::OpenOptions::default();
    /// # opening.tokenizer = Some(fixtures.join("spiece.model").display().to_string());
    /// # let model = relume::Checkpoint::open(fixtures.join("t5-hf-v10-bin/model"), &opening)?.load(&Default::default())?;
    /// let labels = ["on".to_owned(), "ja in".to_owned()];
    /// let found = model.classify(&[model.candidates("the", None, &labels)?])?.remove(0);
    /// assert!(found.probabilities[found.best] >= 0.5);
    /// # Ok::<(), relume::Error>(())
    /// ```
    pub fn classify(&self, batch: &[Candidates]) -> Result<Vec<Classification>> {
        for Candidates { prompt, labels } in batch {
            self.check("the prompt", prompt)?;
            labels.iter().try_for_each(|label| self.check("a label", label))?;
        }
        let (start, prompts) =
            (self.generator().decoder_start()?, Vec::from_iter(batch.iter().map(|it| &it.prompt[..])));
        let openings: Vec<_> =
            prompts.iter().map(|&prompt| start.as_ref().map_or(prompt, std::slice::from_ref)).collect();
        let longest = batch.iter().flat_map(|it| &it.labels).map(Vec::len).max().unwrap_or(0);
        let mut session = self.session();
        let sequences = session.begin(&prompts, longest)?;

        // The logits after a prompt give the first token of all its labels.
        let feeds =
            sequences.iter().zip(&openings).map(|(&sequence, ids)| Feed { sequence, tokens: ids.len(), outputs: 1 });
        let mut sums: Vec<Vec<f64>> = Vec::new();
        let mut add_first = |logits: &[f32]| {
            let (labels, total) = (&batch[sums.len()].labels, log_sum_exp(logits));
            sums.push(labels.iter().map(|label| f64::from(logits[label[0] as usize]) - total).collect());
        };
        session.step(&Vec::from_iter(feeds), &openings.concat(), Output::Logits(&mut add_first))?;

        let all = batch
            .iter()
            .enumerate()
            .flat_map(|(row, it)| it.labels.iter().zip(0..).map(move |(ids, at)| (row, at, ids)));
        let longer: Vec<(usize, usize, _)> = all.filter(|(.., ids)| ids.len() > 1).collect();
        for labels in longer.chunks(LABELS_AT_ONCE) {
            let (mut feeds, mut tokens) = (Vec::new(), Vec::new());
            for &(row, _, ids) in labels {
                let (sequence, count) = (session.fork(sequences[row], openings[row].len())?, ids.len() - 1);
                feeds.push(Feed { sequence, tokens: count, outputs: count });
                tokens.extend_from_slice(&ids[..count]);
            }
            let mut expected = labels.iter().flat_map(|&(row, at, ids)| ids[1..].iter().map(move |&id| (row, at, id)));
            let mut add = |logits: &[f32]| {
                let (row, at, id) = expected.next().expect("there are logits for each id of a label");
                sums[row][at] += f64::from(logits[id as usize]) - log_sum_exp(logits);
            };
            session.step(&feeds, &tokens, Output::Logits(&mut add))?;
            feeds.iter().for_each(|feed| session.end(feed.sequence));
        }
        batch.iter().zip(sums).map(|(it, sums)| Classification::of(&it.labels, &sums)).collect()
    }
}

impl Classification {
    fn of(labels: &[Vec<u32>], log_likelihoods: &[f64]) -> Result<Self> {
        let most = log_likelihoods.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let mut shares: Vec<_> = log_likelihoods.iter().map(|value| (value - most).exp()).collect();
        if shares.iter().any(|share| share.is_nan()) {
            return Err(Error::new(crate::ErrorKind::Compute, "the model's logits are not finite"));
        }
        // The likelihood of `spam` includes that of `spam call`, which could then never win.
        let mut longest_first: Vec<_> = (0..labels.len()).collect();
        longest_first.sort_by_key(|&at| std::cmp::Reverse(labels[at].len()));
        for at in longest_first {
            let extends =
                |&other: &usize| labels[other].len() > labels[at].len() && labels[other].starts_with(&labels[at]);
            let others: f64 = (0..labels.len()).filter(extends).map(|other| shares[other]).sum();
            shares[at] = (shares[at] - others).max(0.0);
        }
        let best = (0..shares.len()).fold(0, |best, at| if shares[at] > shares[best] { at } else { best });
        let total: f64 = shares.iter().sum();
        Ok(Self { best, probabilities: shares.into_iter().map(|share| share / total).collect() })
    }
}

pub(crate) fn check_labels(labels: &[String]) -> Result<()> {
    let fault = |cause: String| Err(Error::of_setting(setting("labels"), cause));
    match labels.iter().enumerate().find(|&(at, label)| label.trim().is_empty() || labels[..at].contains(label)) {
        Some((_, label)) if label.trim().is_empty() => fault("has an empty one".into()),
        Some((_, label)) => fault(format!("has {label:?} twice")),
        None if labels.len() < 2 => fault("must be at least two".into()),
        None => Ok(()),
    }
}
