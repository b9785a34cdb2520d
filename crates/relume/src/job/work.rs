//! What a job does with each row.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use relume_data::{Cell, ColumnKind, ResultColumn};
use serde::Serialize;

use crate::{
    Candidates, Completion, Continuation, Error, ErrorKind, Framing, GenerateOptions, Model, Pooling, Result, Score,
    setting,
};

/// What is done with each row.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Work {
    /// Answers it.
    Generate(Box<GenerateOptions>),
    /// Gives the likelihood of a target.
    Score {
        /// By default the row's own, or else the prompt itself.
        target: Option<String>,
    },
    /// Gives its vector.
    Embed {
        /// How its tokens' vectors become one.
        pooling: Pooling,
        /// Scales that to length 1.
        normalize: bool,
    },
    /// Gives the likeliest label.
    Classify {
        /// At least two.
        labels: Vec<String>,
    },
}

/// What a row's [`Work`] gives.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Answer {
    Completion(Completion),
    Score(Score),
    Embedding { embedding: Vec<f32> },
    Label { label: String, probability: f64 },
}

impl Work {
    /// Tells generation what it must know of a chat.
    pub(super) fn within(mut self, chat: Option<&Framing>) -> Result<Self> {
        match &mut self {
            Self::Generate(options) => {
                chat.iter().for_each(|framing| framing.apply(options));
                options.check()?;
            }
            Self::Classify { labels } => crate::classify::check_labels(labels)?,
            _ if chat.is_some() => return Err(Error::of_setting(setting("chat"), "is for answers and labels")),
            _ => {}
        }
        Ok(self)
    }

    /// Those of [`Answer::cells`].
    pub(super) fn columns(&self) -> Vec<ResultColumn> {
        use ColumnKind::*;
        let columns: &[_] = match self {
            Self::Generate(_) => &[("response", Text), ("reasoning", RareText), ("finish_reason", Text)],
            Self::Score { .. } => &[("log_likelihood", Float), ("tokens", Integer), ("perplexity", Float)],
            Self::Embed { .. } => &[("embedding", Vector)],
            Self::Classify { .. } => &[("prediction", Text), ("probability", Float)],
        };
        columns.iter().map(|&(name, kind)| ResultColumn { name: name.into(), kind }).collect()
    }

    /// A row's ids. Only scoring and classifying have any after the prompt.
    pub(super) fn encode(
        &self,
        model: &Model,
        chat: Option<&Framing>,
        text: &str,
        own: Option<&str>,
    ) -> Result<Candidates> {
        let prompt = match self {
            Self::Generate(_) => model.encode_framed(text, chat)?,
            Self::Embed { .. } => model.encode_for_embedding(text)?,
            Self::Score { target } => {
                let Continuation { prompt, target } = model.continuation(text, target.as_deref().or(own))?;
                return Ok(Candidates { prompt, labels: vec![target] });
            }
            Self::Classify { labels } => return model.candidates(text, chat, labels),
        };
        Ok(Candidates { prompt, labels: Vec::new() })
    }

    /// The most tokens in a prompt that is cut. A decoder's answer needs room after it.
    pub(super) fn longest_prompt(&self, model: &Model) -> usize {
        match self {
            Self::Generate(options) if !model.has_encoder() => {
                model.context() - options.max_tokens.min(model.context() / 2)
            }
            _ => model.context(),
        }
    }

    /// Hands on the answers of the rows from `first`, which are those that a run from the start gives.
    pub(super) fn run(
        &self,
        model: &Model,
        mut rows: Vec<Candidates>,
        first: usize,
        batch: NonZeroUsize,
        take: &mut dyn FnMut(Answer) -> Result<()>,
    ) -> Result<()> {
        let Self::Generate(options) = self else {
            for (start, rows) in (0..).step_by(batch.get()).zip(rows.chunks(batch.get())).skip(first / batch) {
                self.run_batch(model, rows)?.into_iter().skip(first.saturating_sub(start)).try_for_each(&mut *take)?;
            }
            return Ok(());
        };
        let (prompts, mut options) = (Vec::from_iter(rows.drain(first..).map(|row| row.prompt)), options.clone());
        options.seed = options.seed.map(|seed| seed.wrapping_add(first as u64));
        let mut taken = Ok(());
        model.generate_all(&prompts, &options, batch, |completion| {
            taken = take(Answer::Completion(completion));
            if taken.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        taken
    }

    fn run_batch(&self, model: &Model, rows: &[Candidates]) -> Result<Vec<Answer>> {
        Ok(match self {
            &Self::Embed { pooling, normalize } => {
                let mut vectors = model.embed(&Vec::from_iter(rows.iter().map(|row| &row.prompt[..])), pooling)?;
                if vectors.iter().flatten().any(|value| !value.is_finite()) {
                    return Err(Error::new(ErrorKind::Compute, "the model's hidden states are not finite"));
                }
                vectors.iter_mut().filter(|_| normalize).for_each(|vector| crate::normalize(vector));
                vectors.into_iter().map(|embedding| Answer::Embedding { embedding }).collect()
            }
            Self::Classify { labels } => {
                let found = model.classify(rows)?.into_iter();
                found
                    .map(|it| Answer::Label { label: labels[it.best].clone(), probability: it.probabilities[it.best] })
                    .collect()
            }
            _ => {
                let each =
                    rows.iter().map(|row| Continuation { prompt: row.prompt.clone(), target: row.labels.concat() });
                model.score(&Vec::from_iter(each))?.into_iter().map(Answer::Score).collect()
            }
        })
    }
}

impl Answer {
    pub(super) fn cells(&self) -> Vec<Cell> {
        match self {
            Self::Completion(it) => vec![Cell::of(&it.text), Cell::of(&it.reasoning), Cell::of(&it.finish_reason)],
            Self::Score(it) => vec![Cell::of(&it.log_likelihood), Cell::of(&it.tokens), Cell::of(&it.perplexity)],
            Self::Embedding { embedding } => vec![Cell::of(embedding)],
            Self::Label { label, probability } => vec![Cell::of(label), Cell::of(probability)],
        }
    }
}
