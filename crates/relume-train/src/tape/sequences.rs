//! A language model's passes: a batch is cut into microbatches, each is teacher-forced, and their metrics are summed.

use std::ops::AddAssign;

use relume_compute::learn::{Loss, Scored};
use relume_diagnostic::Result;
use relume_models::training::Forced;
use relume_models::{Facts, Kind, LanguageModel};

use super::dropout::Dropout;
use super::graph::{Node, Rows};
use super::plan::Plan;
use super::record::Recording;
use super::trainer::{Trainer, WORKING_BYTES};
use crate::random::{Purpose, Random};

/// The label of a position that has no loss.
pub const IGNORED: u32 = u32::MAX;

/// An example, as the model is fed it. Its ids must be within the vocabulary.
#[derive(Clone, Debug)]
pub struct Sequence {
    /// What the encoder reads. Empty if, and only if, there is none.
    pub source: Vec<u32>,
    /// What the decoder reads. Not empty.
    pub fed: Vec<u32>,
    /// What each position of `fed` is to predict, or [`IGNORED`].
    pub labels: Vec<u32>,
    /// What its summed loss is divided by.
    pub divisor: f64,
    /// Its index in the whole batch, which decides its dropout.
    pub key: u64,
}

/// The settings of one step's gradients.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pass {
    /// What is added to plain cross-entropy.
    pub loss: Loss,
    /// At the sites that the model marks.
    pub dropout: f32,
    /// On the input of each of LoRA's first factors.
    pub lora_dropout: f32,
    /// With `step`, it decides all dropout.
    pub seed: u64,
    /// The updates so far.
    pub step: u64,
}

/// Sums over some examples.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Metrics {
    /// The sum over labelled tokens, each over its example's divisor.
    pub loss: f64,
    /// The sum over labelled tokens.
    pub summed_loss: f64,
    /// Labelled tokens.
    pub tokens: usize,
    /// Labelled tokens that were the likeliest.
    pub correct_tokens: usize,
    /// Examples.
    pub examples: usize,
    /// Examples whose greedy answer is the target.
    pub exact_examples: usize,
}

impl AddAssign for Metrics {
    fn add_assign(&mut self, other: Self) {
        self.loss += other.loss;
        self.summed_loss += other.summed_loss;
        self.tokens += other.tokens;
        self.correct_tokens += other.correct_tokens;
        self.examples += other.examples;
        self.exact_examples += other.exact_examples;
    }
}

/// The bytes that a trainer takes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The base under an adapter.
    pub frozen: usize,
    /// What is trained.
    pub weights: usize,
    /// One for each weight.
    pub gradients: usize,
    /// The largest pass.
    pub activations: usize,
    /// The same pass without gradients.
    pub forward: usize,
}

impl Trainer {
    /// Fails if a language model, as it was bound or in a pass, uses an operation that has no gradient.
    pub(super) fn check_differentiable(&self) -> Result<()> {
        if self.language_model.is_none() {
            return Ok(());
        }
        let when_bound = self.tape.lock().lacking;
        self.record(&[self.blank()], &Pass::default())?;
        match when_bound.or(self.tape.lock().lacking) {
            Some(operation) => {
                Err(format!("the model has {operation}, whose gradient relume does not implement").into())
            }
            None => Ok(()),
        }
    }

    /// Those of the model, which must be a language model.
    pub fn facts(&self) -> &Facts {
        self.language_model().facts()
    }

    fn language_model(&self) -> &dyn LanguageModel {
        self.language_model.as_deref().expect("only a language model is given sequences")
    }

    /// For batches of up to so many `examples`, whose sources and fed tokens are at most of these `lengths`.
    pub fn memory(&self, lengths: [usize; 2], examples: usize) -> Result<Memory> {
        // The graph of one token has the nodes of any pass, so only their rows are set to the largest.
        let mut nodes = self.record(&[self.blank()], &Pass { dropout: 0.5, lora_dropout: 0.5, ..Pass::default() })?;
        let longest = (lengths[0] + lengths[1]).max(1);
        let tokens = longest.saturating_mul(examples).min(self.microbatch_tokens).max(longest);
        let [source, fed] = lengths.map(|length| (length as f64 * tokens as f64 / longest as f64).ceil() as usize);
        for node in &mut nodes {
            node.shape[0] = match node.rows {
                Rows::Vector => 1,
                Rows::Tokens(0) if self.facts().kind != Kind::Decoder => source,
                Rows::Tokens(_) | Rows::Constant => fed,
                Rows::Pixels(_) | Rows::Kernel(_) => node.shape[0],
                Rows::Labelled => fed.min(self.rows_of_logits()),
            };
        }
        let working = WORKING_BYTES + nodes.iter().map(Node::working_bytes).max().unwrap_or(0);
        let activations = Plan::training(&nodes, self.activation_bytes).bytes().saturating_add(working);
        let forward = Plan::forward(&nodes).bytes().saturating_add(working);
        let weights = self.layout.len * size_of::<f32>();
        Ok(Memory { frozen: self.frozen_bytes, weights, gradients: weights, activations, forward })
    }

    /// Adds to the gradients. Parts of a batch give its gradient between them, dropout included.
    pub fn gradients(&mut self, sequences: &[Sequence], pass: &Pass) -> Result<Metrics> {
        Ok(self.run(sequences, pass, true)?.0)
    }

    /// The loss without dropout, and the likeliest token at each labelled position.
    pub fn predict(&mut self, sequences: &[Sequence], loss: Loss) -> Result<(Metrics, Vec<Vec<u32>>)> {
        self.run(sequences, &Pass { loss, ..Pass::default() }, false)
    }

    fn run(&mut self, mut sequences: &[Sequence], pass: &Pass, learns: bool) -> Result<(Metrics, Vec<Vec<u32>>)> {
        let (mut metrics, mut predictions) = (Metrics::default(), Vec::new());
        while !sequences.is_empty() {
            let (microbatch, rest) = sequences.split_at(self.first_microbatch(sequences));
            let mut scores = self.run_microbatch(microbatch, pass, learns)?.into_iter();
            for sequence in microbatch {
                let own: Vec<_> = sequence.labelled().zip(scores.by_ref()).collect();
                let summed_loss = own.iter().map(|(_, score)| f64::from(score.loss)).sum();
                let correct_tokens = own.iter().filter(|(label, score)| score.best == *label).count();
                metrics += Metrics {
                    loss: summed_loss / sequence.divisor,
                    summed_loss,
                    tokens: own.len(),
                    correct_tokens,
                    examples: 1,
                    exact_examples: usize::from(correct_tokens == own.len()),
                };
                predictions.push(own.iter().map(|(_, score)| score.best).collect());
            }
            sequences = rest;
        }
        Ok((metrics, predictions))
    }

    /// How many of the sequences go first. Microbatches of equal size are faster than full ones and a remainder.
    fn first_microbatch(&self, sequences: &[Sequence]) -> usize {
        let left: usize = sequences.iter().map(Sequence::tokens).sum();
        let even = left.div_ceil(left.div_ceil(self.microbatch_tokens));
        let (mut count, mut tokens) = (1, sequences[0].tokens());
        while tokens < even && tokens + sequences[count].tokens() <= self.microbatch_tokens {
            tokens += sequences[count].tokens();
            count += 1;
        }
        count
    }

    fn run_microbatch(&mut self, sequences: &[Sequence], pass: &Pass, learns: bool) -> Result<Vec<Scored>> {
        let (nodes, mut scores) = (self.record(sequences, pass)?, Vec::new());
        let labelled = sequences.iter().flat_map(|it| it.labelled().map(|label| (label, it.divisor.recip() as f32)));
        let (ids, weights): (Vec<_>, Vec<_>) = labelled.unzip();
        self.execute(&nodes, learns, &mut |learner, logits| {
            scores.extend(learner.score(pass.loss, &ids[scores.len()..], &weights[scores.len()..], logits));
        });
        Ok(scores)
    }

    fn record(&self, sequences: &[Sequence], pass: &Pass) -> Result<Vec<Node>> {
        let sources: Vec<_> = sequences.iter().map(|it| &it.source[..]).filter(|ids| !ids.is_empty()).collect();
        let fed: Vec<_> = sequences.iter().map(|it| &it.fed[..]).collect();
        let sides = [&sources, &fed].into_iter().filter(|side| !side.is_empty());
        let sides = sides.map(|side| side.iter().map(|ids| ids.len()).collect()).collect();
        let of_step = Random::new(Purpose::Dropout, pass.seed).fork(pass.step);
        let dropout = Dropout::new(pass.dropout, sequences.iter().map(|it| of_step.fork(it.key)).collect());
        *self.tape.lock() = Recording::new(dropout, pass.lora_dropout, sides);

        let labels = sequences.iter().flat_map(|it| &it.labels);
        let rows: Vec<_> = (0..).zip(labels).filter(|(_, label)| **label != IGNORED).map(|(row, _)| row).collect();
        let groups = rows.len().div_ceil(self.rows_of_logits());
        let wanted: Vec<_> = rows.chunks(rows.len().div_ceil(groups.max(1)).max(1)).collect();
        self.language_model().teacher_force(Forced { sources: &sources, fed: &fed, wanted: &wanted })?;
        Ok(std::mem::take(&mut self.tape.lock().nodes))
    }

    fn rows_of_logits(&self) -> usize {
        (self.most_logits / self.facts().vocabulary).max(1)
    }

    /// The shortest sequence that suits the model.
    fn blank(&self) -> Sequence {
        let source = if self.facts().kind == Kind::Decoder { Vec::new() } else { vec![0] };
        Sequence { source, fed: vec![0], labels: vec![0], divisor: 1.0, key: 0 }
    }
}

impl Sequence {
    fn tokens(&self) -> usize {
        self.source.len() + self.fed.len()
    }

    fn labelled(&self) -> impl Iterator<Item = u32> {
        self.labels.iter().copied().filter(|&label| label != IGNORED)
    }
}
