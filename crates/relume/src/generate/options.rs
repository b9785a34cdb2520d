use crate::{Error, Result};

/// How to choose tokens, and when to stop. The default is greedy.
///
/// The filters apply in transformers' order: the penalties and the bias, temperature, top-k, top-p, min-p.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens in an answer. The end of the context also stops it.
    pub max_tokens: usize,
    /// Divides the logits. Zero is greedy; the default is that, or 1 if a filter below is set.
    pub temperature: Option<f32>,
    /// Samples among so many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Samples among the fewest likeliest tokens that have this much probability together.
    pub top_p: Option<f32>,
    /// Samples among the tokens that have at least this share of the likeliest one's probability.
    pub min_p: Option<f32>,
    /// Divides the positive logits, and multiplies the negative ones, of tokens that the decoder has seen.
    pub repetition_penalty: f32,
    /// Is subtracted from the logit of each token that the answer has already.
    pub presence_penalty: f32,
    /// The same, for each time that it has it.
    pub frequency_penalty: f32,
    /// Ids, and what is added to their logits.
    pub logit_bias: Vec<(u32, f32)>,
    /// Makes sampling repeatable. In a batch, prompt `i` draws as it would alone with `seed + i`.
    pub seed: Option<u64>,
    /// Above 1, searches with so many beams, as transformers does.
    pub beams: usize,
    /// A finished beam's log-likelihood is divided by its length to this power.
    pub length_penalty: f32,
    /// Texts that end an answer, and are left out of it.
    pub stop: Vec<String>,
    /// Goes on past the end token.
    pub ignore_eos: bool,
    /// The prompt is from [`Model::encode_chat`](crate::Model::encode_chat), so the answer is a text of its own, which
    /// ends with the assistant's turn.
    pub chat: bool,
    /// Gives each token of the answer a [`Logprob`](crate::Logprob), with so many of the likeliest tokens at its place.
    pub logprobs: Option<usize>,
    /// Does so for the prompt too, from its second token. Not for T5, whose decoder never sees the prompt.
    pub prompt_logprobs: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_tokens: 512,
            temperature: None,
            top_k: None,
            top_p: None,
            min_p: None,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: None,
            beams: 1,
            length_penalty: 1.0,
            stop: Vec::new(),
            ignore_eos: false,
            chat: false,
            logprobs: None,
            prompt_logprobs: false,
        }
    }
}

const MOST_BEAMS: usize = 256;

impl GenerateOptions {
    /// Whether the values are in range, and can be used together. Generating checks this too.
    pub fn check(&self) -> Result<()> {
        let rules = [
            (self.max_tokens > 0, "--max-tokens must be at least 1"),
            (self.temperature.is_none_or(|t| t >= 0.0 && t.is_finite()), "--temperature must be 0 or more"),
            (self.top_k != Some(0), "--top-k must be at least 1"),
            (self.top_p.is_none_or(|p| p > 0.0 && p <= 1.0), "--top-p must be above 0, and at most 1"),
            (self.min_p.is_none_or(|p| (0.0..=1.0).contains(&p)), "--min-p must be from 0 to 1"),
            (
                self.repetition_penalty > 0.0 && self.repetition_penalty.is_finite(),
                "--repetition-penalty must be above 0",
            ),
            ((1..=MOST_BEAMS).contains(&self.beams), "--beams must be from 1 to 256"),
            (self.length_penalty.is_finite(), "--length-penalty must be a number"),
            (self.beams > 1 || self.length_penalty == 1.0, "--length-penalty needs --beams"),
            (
                self.beams == 1 || self.sampling_temperature().is_none(),
                "beam search does not sample; drop --beams or the sampling options",
            ),
            (self.stop.iter().all(|stop| !stop.is_empty()), "--stop must not be empty"),
            (
                self.presence_penalty.is_finite() && self.frequency_penalty.is_finite(),
                "presence_penalty and frequency_penalty must be numbers",
            ),
            (self.logit_bias.iter().all(|(_, bias)| bias.is_finite()), "each logit_bias must be a number"),
            (
                self.beams == 1 || !(self.shifts_logits() || self.logprobs.is_some()),
                "beam search has no logprobs, logit_bias, presence_penalty or frequency_penalty",
            ),
            (!self.prompt_logprobs || self.logprobs.is_some(), "prompt_logprobs needs logprobs"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(Error::input(rule)))
    }

    /// `None` if the likeliest token is always taken.
    pub(crate) fn sampling_temperature(&self) -> Option<f32> {
        let has_filter = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        self.temperature.or(has_filter.then_some(1.0)).filter(|&temperature| temperature > 0.0)
    }

    /// Whether the backend can choose, so that logits need not be read.
    pub(crate) fn is_plain_greedy(&self) -> bool {
        self.sampling_temperature().is_none()
            && self.repetition_penalty == 1.0
            && !self.shifts_logits()
            && self.logprobs.is_none()
    }

    fn shifts_logits(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0 || !self.logit_bias.is_empty()
    }
}
