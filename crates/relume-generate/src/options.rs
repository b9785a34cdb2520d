use std::str::FromStr;

use relume_diagnostic::{Diagnostic, Message, Result, message, setting};

use crate::config::GenerationConfig;
use crate::{Constraint, Tools};

/// How to choose tokens, and when to stop. The default is greedy.
///
/// The rules in the checkpoint's `generation_config.json` that need no sampling apply too, as in transformers. A field
/// that is set overrules the checkpoint's.
///
/// The filters apply in transformers' order: the penalties and the bias, temperature, top-k, top-p, min-p.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens in an answer. The end of the context also stops it.
    pub max_tokens: usize,
    /// Says that `max_tokens` is only a default, to which a lower `max_new_tokens` or `max_length` of the checkpoint is
    /// preferred.
    pub max_tokens_is_default: bool,
    /// No end token comes before so many others. By default the checkpoint's `min_new_tokens` or `min_length`.
    pub min_tokens: Option<usize>,
    /// Divides the logits. Zero is greedy; the default is that, or 1 if a filter below is set.
    pub temperature: Option<f32>,
    /// Samples among so many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Samples among the fewest likeliest tokens that have this much probability together.
    pub top_p: Option<f32>,
    /// Samples among the tokens that have at least this share of the likeliest one's probability.
    pub min_p: Option<f32>,
    /// Divides the positive logits, and multiplies the negative ones, of tokens that the decoder has seen. By default
    /// [`Self::UNSET`]: the checkpoint's, or 1.
    pub repetition_penalty: f32,
    /// No run of so many tokens that the decoder has seen comes again. Zero allows all. By default the checkpoint's.
    pub no_repeat_ngram_size: Option<usize>,
    /// Is subtracted from the logit of each token that the answer has already.
    pub presence_penalty: f32,
    /// Is subtracted from the logit of a token for each time that the answer has it.
    pub frequency_penalty: f32,
    /// Ids, and what is added to their logits.
    pub logit_bias: Vec<(u32, f32)>,
    /// Makes sampling repeatable. In a batch, prompt `i` draws as it would alone with `seed + i`.
    pub seed: Option<u64>,
    /// Above 1, searches with so many beams, as transformers does. By default 0: the checkpoint's `num_beams` unless
    /// the answer is sampled, or 1.
    pub beams: usize,
    /// How many of the search's answers are given, in [`Completion::beams`](crate::Completion::beams). Unless `beams` is
    /// set, there are at least as many beams.
    pub n_best: usize,
    /// A finished beam's log-likelihood is divided by its length to this power. By default [`Self::UNSET`]: the
    /// checkpoint's, or 1.
    pub length_penalty: f32,
    /// When beam search ends. By default as the checkpoint says, or else by the heuristic.
    pub early_stopping: Option<EarlyStopping>,
    /// Texts that end an answer, and are left out of it. They may spell special tokens. By default the checkpoint's.
    pub stop: Vec<String>,
    /// Goes on past the end token.
    pub ignore_eos: bool,
    /// Applies none of the checkpoint's rules. Its end tokens still count.
    pub ignore_generation_config: bool,
    /// The prompt is from `Model::encode_chat`, so the answer is a text of its own, which
    /// ends with the assistant's turn.
    pub chat: bool,
    /// That prompt ends within the assistant's message, as its conversation had `continue_final_message`.
    pub continue_final_message: bool,
    /// What the answer must satisfy. It overrules any rule that would leave it no token.
    pub constraint: Option<Constraint>,
    /// The functions that the answer to a chat may call.
    pub tools: Option<Tools>,
    /// Gives each token of the answer a [`Logprob`](crate::Logprob), with so many of the likeliest tokens at its place.
    pub logprobs: Option<usize>,
    /// Gives the prompt logprobs too, from its second token. Not for T5, whose decoder never sees the prompt.
    pub prompt_logprobs: bool,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_tokens: 512,
            max_tokens_is_default: false,
            min_tokens: None,
            temperature: None,
            top_k: None,
            top_p: None,
            min_p: None,
            repetition_penalty: Self::UNSET,
            no_repeat_ngram_size: None,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: None,
            beams: 0,
            n_best: 1,
            length_penalty: Self::UNSET,
            early_stopping: None,
            stop: Vec::new(),
            ignore_eos: false,
            ignore_generation_config: false,
            chat: false,
            continue_final_message: false,
            constraint: None,
            tools: None,
            logprobs: None,
            prompt_logprobs: false,
        }
    }
}

/// When beam search ends. It is parsed from transformers' `true`, `false` and `never`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EarlyStopping {
    /// `true`: as soon as there are as many finished answers as beams.
    WhenFull,
    /// `false`: when no beam, at its present length, beats any of those.
    Heuristic,
    /// `never`: when no beam could, at any length.
    Never,
}

impl FromStr for EarlyStopping {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "true" => Ok(Self::WhenFull),
            "false" => Ok(Self::Heuristic),
            "never" => Ok(Self::Never),
            _ => Err(Diagnostic::of_setting(setting("early_stopping"), "must be true, false or never")),
        }
    }
}

pub const MAX_BEAMS: usize = 256;

/// The number, unless it is [`GenerateOptions::UNSET`].
fn given(number: f32) -> Option<f32> {
    (number.to_bits() != GenerateOptions::UNSET.to_bits()).then_some(number)
}

impl GenerateOptions {
    /// The value of a penalty that is left to the checkpoint. It is a NaN that no arithmetic or parser produces.
    pub const UNSET: f32 = f32::from_bits(0x7fc0_5e7f);

    /// Whether the values are in range, and can be used together. Generating checks this too.
    pub fn check(&self) -> Result<()> {
        let ranges = [
            ("max_tokens", self.max_tokens > 0, "must be at least 1"),
            ("temperature", self.temperature.is_none_or(|t| t >= 0.0 && t.is_finite()), "must be 0 or more"),
            ("top_k", self.top_k != Some(0), "must be at least 1"),
            ("top_p", self.top_p.is_none_or(|p| p > 0.0 && p <= 1.0), "must be above 0, and at most 1"),
            ("min_p", self.min_p.is_none_or(|p| (0.0..=1.0).contains(&p)), "must be from 0 to 1"),
            (
                "repetition_penalty",
                given(self.repetition_penalty).is_none_or(|x| x > 0.0 && x.is_finite()),
                "must be above 0",
            ),
            ("presence_penalty", self.presence_penalty.is_finite(), "must be a number"),
            ("frequency_penalty", self.frequency_penalty.is_finite(), "must be a number"),
            ("logit_bias", self.logit_bias.iter().all(|(_, bias)| bias.is_finite()), "must hold numbers"),
            ("beams", self.beams <= MAX_BEAMS, "must be from 1 to 256"),
            (
                "beams",
                self.beams <= 1 || self.sampling_temperature().is_none(),
                "does not sample; drop it or the sampling options",
            ),
            ("n_best", (1..=MAX_BEAMS).contains(&self.n_best), "must be from 1 to 256"),
            ("n_best", self.beams == 0 || self.n_best <= self.beams, "may be at most the number of beams"),
            (
                "n_best",
                self.n_best == 1 || self.sampling_temperature().is_none(),
                "is for beams, which do not sample; drop it or the sampling options",
            ),
            ("length_penalty", given(self.length_penalty).is_none_or(f32::is_finite), "must be a number"),
            ("stop", self.stop.iter().all(|stop| !stop.is_empty()), "must not be empty"),
            (
                "json_schema",
                !self.continue_final_message || !self.constraint.as_ref().is_some_and(Constraint::is_json),
                "holds for a whole answer, and cannot go on from a started one; leave one of the two out",
            ),
        ];
        let needs = [
            ("length_penalty", self.beams != 1 || given(self.length_penalty).is_none_or(|x| x == 1.0), "beams"),
            (
                "early_stopping",
                self.beams != 1 || self.early_stopping.is_none_or(|it| it == EarlyStopping::Heuristic),
                "beams",
            ),
            ("prompt_logprobs", !self.prompt_logprobs || self.logprobs.is_some(), "logprobs"),
        ];
        let fault = |name, cause: Message| Err(Diagnostic::of_setting(setting(name), cause));
        if let Some((name, _, cause)) = ranges.into_iter().find(|(_, holds, _)| !holds) {
            return fault(name, cause.into());
        }
        if let Some((name, _, other)) = needs.into_iter().find(|(_, holds, _)| !holds) {
            return fault(name, message!("needs {}", setting(other)));
        }
        if let Some(name) = self.constraint.as_ref().map(Constraint::setting).filter(|_| !self.stop.is_empty()) {
            return fault("stop", message!("could cut an answer that {} has not finished; drop one", setting(name)));
        }
        if self.ignore_eos && (self.constraint.is_some() || self.tools.is_some()) {
            return fault("ignore_eos", "cannot apply with a constraint or with tools, which end the answer".into());
        }
        if self.min_tokens > Some(self.max_tokens) {
            return fault("min_tokens", message!("is more than {}", setting("max_tokens").to(self.max_tokens)));
        }
        Ok(())
    }

    /// The checked options, with the checkpoint's values where the caller gave none.
    pub(super) fn resolve(&self, config: &GenerationConfig) -> Result<Self> {
        let mut options = self.clone();
        if self.beams == 0 {
            options.beams = config.num_beams.filter(|_| self.sampling_temperature().is_none()).unwrap_or(1);
            options.beams = options.beams.max(self.n_best.min(MAX_BEAMS));
        }
        options.check()?;
        options.repetition_penalty = given(self.repetition_penalty).or(config.repetition_penalty).unwrap_or(1.0);
        options.length_penalty = given(self.length_penalty).or(config.length_penalty).unwrap_or(1.0);
        options.early_stopping = self.early_stopping.or(config.early_stopping);
        options.no_repeat_ngram_size = self.no_repeat_ngram_size.or(config.no_repeat_ngram_size);
        options.min_tokens = self.min_tokens.or(config.min_new_tokens);
        if self.stop.is_empty() && self.constraint.is_none() {
            options.stop.clone_from(&config.stop_strings);
        }
        Ok(options)
    }

    /// `None` if the likeliest token is always taken.
    pub(crate) fn sampling_temperature(&self) -> Option<f32> {
        let has_filter = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        self.temperature.or(has_filter.then_some(1.0)).filter(|&temperature| temperature > 0.0)
    }
}
