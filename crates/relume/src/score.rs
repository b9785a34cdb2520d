//! How likely the model finds a text.

use relume_generate::log_sum_exp;
use relume_models::{Feed, Output};
use relume_text::list_characters;
use serde::Serialize;

use crate::{Error, Model, Result, message, setting};

/// Ids whose likelihood is asked for, and what they follow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Continuation {
    /// Taken as given.
    pub prompt: Vec<u32>,
    /// Scored.
    pub target: Vec<u32>,
}

/// The likelihood of a [`Continuation`]'s target.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Score {
    /// The sum of its tokens' natural logarithms.
    pub log_likelihood: f64,
    /// How many they are.
    pub tokens: usize,
    /// `exp(-log_likelihood / tokens)`.
    pub perplexity: f64,
}

impl Score {
    pub(crate) fn new(log_likelihood: f64, tokens: usize) -> Self {
        Self { log_likelihood, tokens, perplexity: (-log_likelihood / tokens as f64).exp() }
    }
}

impl std::iter::Sum for Score {
    /// The score of all the targets together.
    fn sum<I: Iterator<Item = Self>>(scores: I) -> Self {
        scores.fold(Self::new(0.0, 0), |a, b| Self::new(a.log_likelihood + b.log_likelihood, a.tokens + b.tokens))
    }
}

impl Model {
    /// The ids to score for a text. T5 needs a target, and scores its end token too. Other models score the target
    /// as it continues the text, or without one, all of the text after its first token.
    ///
    /// What is scored must be spelled in full: the likelihood of `<unk>` says nothing of the characters behind it.
    pub fn continuation(&self, text: &str, target: Option<&str>) -> Result<Continuation> {
        let (tokenizer, mut prompt) = (self.tokenizer()?, self.encode(text)?);
        let encode = |text: &str| self.encode_bare(text).map(|ids| tokenizer.with_special_tokens(&ids));
        let scored = target.unwrap_or(text);
        let target = match (self.generator().decoder_start()?, target) {
            (Some(_), Some(target)) => encode(target)?,
            (Some(_), None) => {
                let remedy = message!("give one with {}", setting("target"));
                return Err(Error::input("T5 scores an answer to a prompt").remedy(remedy));
            }
            (None, None) if prompt.len() == 1 => {
                let cause = "the text is a single token, and the first is never scored";
                return Err(Error::input(cause).remedy("give a longer one"));
            }
            (None, None) => prompt.split_off(1),
            (None, Some(target)) => {
                // A token may span the join, and then counts as the target's, unless that would leave no prompt.
                let mut whole = encode(&format!("{text}{target}"))?;
                match prompt.iter().zip(&whole).take_while(|(a, b)| a == b).count() {
                    0 => self.encode_bare(target)?,
                    shared => {
                        prompt.truncate(shared);
                        whole.split_off(shared)
                    }
                }
            }
        };
        self.check_spelled(scored, &[&prompt[..], &target].concat())?;
        let continuation = Continuation { prompt, target };
        self.decoder_input(&continuation).map(|_| continuation)
    }

    pub(crate) fn check_spelled(&self, scored: &str, ids: &[u32]) -> Result<()> {
        let lost = self.tokenizer()?.unspellable(scored, ids);
        if lost.is_empty() {
            return Ok(());
        }
        let cause = format!("what is to be scored has {}, which the vocabulary cannot spell", list_characters(&lost));
        Err(Error::input(cause).remedy("remove such characters, or use a model whose vocabulary has them"))
    }

    /// Scores a batch.
    ///
    /// ```
    /// # let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    /// # let mut opening = relume::OpenOptions::default();
    /// # opening.tokenizer = Some(fixtures.join("spiece.model").display().to_string());
    /// # let checkpoint = relume::Checkpoint::open(fixtures.join("t5-hf-v10-bin/model"), &opening)?;
    /// let model = checkpoint.load(&Default::default())?;
    /// let choices = [model.continuation("the", Some("on"))?, model.continuation("the", Some("ja in"))?];
    /// let scores = model.score(&choices)?;
    /// assert_eq!(scores[1].tokens, choices[1].target.len());
    /// let together: relume::Score = scores.into_iter().sum();
    /// assert!(together.perplexity > 1.0);
    /// # Ok::<(), relume::Error>(())
    /// ```
    pub fn score(&self, batch: &[Continuation]) -> Result<Vec<Score>> {
        let inputs = batch.iter().map(|item| self.decoder_input(item)).collect::<Result<Vec<_>>>()?;
        let prompts: Vec<&[u32]> = batch.iter().map(|item| &item.prompt[..]).collect();
        let longest = batch.iter().map(|item| item.target.len()).max().unwrap_or(0);
        let mut session = self.session();
        let sequences = session.begin(&prompts, longest)?;
        let feed = |i: usize| Feed { sequence: sequences[i], tokens: inputs[i].len(), outputs: batch[i].target.len() };
        let feeds: Vec<_> = (0..batch.len()).map(feed).collect();

        let mut expected = batch.iter().enumerate().flat_map(|(i, item)| item.target.iter().map(move |&id| (i, id)));
        let mut sums = vec![0.0; batch.len()];
        let mut add = |logits: &[f32]| {
            let (index, id) = expected.next().expect("there is a row for each id of a target");
            sums[index] += f64::from(logits[id as usize]) - log_sum_exp(logits);
        };
        session.step(&feeds, &inputs.concat(), Output::Logits(&mut add))?;
        Ok(sums.into_iter().zip(batch).map(|(sum, item)| Score::new(sum, item.target.len())).collect())
    }

    /// What the decoder is fed: everything before the target's last token.
    pub(crate) fn decoder_input(&self, Continuation { prompt, target }: &Continuation) -> Result<Vec<u32>> {
        self.check("the prompt", prompt)?;
        self.check("what is to be scored", target)?;
        let start = self.generator().decoder_start()?;
        let ids = [start.as_ref().map_or(&prompt[..], std::slice::from_ref), &target[..target.len() - 1]].concat();
        self.check("the prompt with its target", &ids).map(|()| ids)
    }
}
