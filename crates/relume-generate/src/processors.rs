//! transformers' logits processors: the penalties, bans and forced tokens that come before a token is chosen.

use llguidance::toktrie::SimpleVob;

use crate::log_sum_exp;
use crate::rules::Rules;

const BANNED: f32 = f32::NEG_INFINITY;

/// The tokens that come before the one being chosen.
#[derive(Clone, Copy)]
pub struct History<'a> {
    pub prompt: &'a [u32],
    /// All of the decoder's inputs: its opening, then the answer so far.
    pub seen: &'a [u32],
}

/// Working memory, which every row of a batch shares.
#[derive(Default)]
pub struct Processors {
    scores: Vec<f32>,
    /// The scores before a penalty, so that a token which occurs twice is penalised once.
    before: Vec<f32>,
}

impl Processors {
    /// Returns the scores to choose from: `logits - offset` after every rule, in transformers' order, and last
    /// the `mask` of a constraint.
    pub fn apply(
        &mut self,
        rules: &Rules<'_>,
        History { prompt, seen }: History<'_>,
        logits: &[f32],
        offset: f64,
        mask: Option<&SimpleVob>,
    ) -> &[f32] {
        let (options, config, opening) = (&rules.options, rules.config, rules.opening(prompt).len());
        let answer = &seen[opening..];
        self.scores.clear();
        self.scores.extend(logits.iter().map(|&logit| (f64::from(logit) - offset) as f32));

        for (words, bias) in &config.sequence_bias {
            last_if_next(words, seen).into_iter().for_each(|id| self.scores[id as usize] += bias);
        }
        if let Some(penalty) = config.encoder_repetition_penalty {
            self.change_once(prompt, |score| penalised(score, penalty.recip()));
        }
        if options.repetition_penalty != 1.0 {
            self.change_once(seen, |score| penalised(score, options.repetition_penalty));
        }
        if options.presence_penalty != 0.0 {
            self.change_once(answer, |score| score - options.presence_penalty);
        }
        answer.iter().for_each(|&id| self.scores[id as usize] -= options.frequency_penalty);
        options.logit_bias.iter().for_each(|&(id, bias)| self.scores[id as usize] += bias);

        self.ban(repeating(seen, seen, options.no_repeat_ngram_size.unwrap_or(0)));
        self.ban(repeating(prompt, seen, config.encoder_no_repeat_ngram_size));
        let is_end_token = |words: &[u32]| matches!(words, [id] if rules.end_tokens.contains(id));
        self.ban(
            config
                .bad_words_ids
                .iter()
                .filter(|words| !is_end_token(words))
                .filter_map(|words| last_if_next(words, seen)),
        );
        if seen.len() < rules.min_length(prompt) {
            self.ban(rules.end_tokens.iter().copied());
        }

        if seen.len() == 1 {
            self.force(config.forced_bos_token_id.as_slice());
        }
        if answer.len() + 1 == rules.limit(prompt) {
            self.force(&config.forced_eos_token_id);
        }
        if config.remove_invalid_values {
            self.scores.iter_mut().for_each(|x| *x = if x.is_nan() { 0.0 } else { x.clamp(f32::MIN, f32::MAX) });
        }
        if let Some((start, factor)) =
            config.exponential_decay_length_penalty.filter(|&(start, _)| answer.len() > start)
        {
            let gain = factor.powf((answer.len() - start) as f32) - 1.0;
            for &id in &rules.end_tokens {
                let score = self.scores.get_mut(id as usize).filter(|score| score.is_finite());
                score.into_iter().for_each(|score| *score = (*score + score.abs() * gain).min(f32::MAX));
            }
        }
        self.ban(config.suppress_tokens.iter().copied());
        let forced_bos = usize::from(opening == 1 && config.forced_bos_token_id.is_some());
        let forced_ids = config.forced_decoder_ids.keys().next_back().copied().unwrap_or(0);
        if answer.len() == forced_ids.saturating_add(forced_bos) {
            self.ban(config.begin_suppress_tokens.iter().copied());
        }
        self.force(config.forced_decoder_ids.get(&seen.len()).map_or(&[], Option::as_slice));

        if let Some(mask) = mask
            && !self.keep_only(mask)
        {
            self.scores.iter_mut().zip(logits).for_each(|(score, &logit)| *score = (f64::from(logit) - offset) as f32);
            self.keep_only(mask);
        }

        if config.renormalize_logits {
            let total = log_sum_exp(&self.scores) as f32;
            self.scores.iter_mut().filter(|score| score.is_finite()).for_each(|score| *score -= total);
        }
        &self.scores
    }

    /// Bans what is not in the mask, and returns whether any token is left.
    fn keep_only(&mut self, mask: &SimpleVob) -> bool {
        for (scores, &bits) in self.scores.chunks_mut(u32::BITS as usize).zip(mask.as_slice()) {
            for (bit, score) in scores.iter_mut().enumerate() {
                *score = if bits >> bit & 1 == 1 { *score } else { BANNED };
            }
        }
        self.scores.iter().any(|&score| score > f32::MIN)
    }

    fn change_once(&mut self, ids: &[u32], change: impl Fn(f32) -> f32) {
        self.before.clone_from(&self.scores);
        ids.iter().for_each(|&id| self.scores[id as usize] = change(self.before[id as usize]));
    }

    /// A tokenizer's end token may lie outside the model's vocabulary, and then needs no ban.
    fn ban(&mut self, ids: impl Iterator<Item = u32>) {
        ids.for_each(|id| self.scores.get_mut(id as usize).into_iter().for_each(|score| *score = BANNED));
    }

    /// Leaves only `ids`, if there are any.
    fn force(&mut self, ids: &[u32]) {
        if !ids.is_empty() {
            self.scores.fill(BANNED);
            ids.iter().for_each(|&id| self.scores[id as usize] = 0.0);
        }
    }
}

fn penalised(score: f32, penalty: f32) -> f32 {
    if score < 0.0 { score * penalty } else { score / penalty }
}

/// The last of `words`, if `seen` ends with all the others.
fn last_if_next(words: &[u32], seen: &[u32]) -> Option<u32> {
    words.split_last().filter(|(_, start)| seen.ends_with(start)).map(|(&last, _)| last)
}

/// The tokens with which `seen` would repeat an n-gram of `source`. A size of zero gives none.
fn repeating<'a>(source: &'a [u32], seen: &'a [u32], size: usize) -> impl Iterator<Item = u32> + 'a {
    let ngrams = (size > 0).then(|| source.windows(size));
    ngrams.into_iter().flatten().filter_map(|ngram| last_if_next(ngram, seen))
}
