//! How close answers are to their targets: BLEU and chrF as sacreBLEU's defaults, and ROUGE as rouge-score's.

use std::collections::HashMap;
use std::hash::Hash;

use serde::Serialize;

const BLEU_ORDERS: usize = 4;
const CHRF_ORDERS: usize = 6;
/// chrF counts recall this many times as much as precision.
const CHRF_BETA: f64 = 2.0;

/// Scores of answers against one target each, from 0 to 100.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TextMetrics {
    /// The percentage of the answers that equal their target, but for white space at the ends.
    pub exact_match: f64,
    /// Of the corpus, with the tokenizer 13a and exponential smoothing.
    pub bleu: f64,
    /// Of the corpus, over up to six characters.
    pub chrf: f64,
    /// The mean F1 of words, without stemming. ROUGE sees only ASCII's letters and digits.
    pub rouge_1: f64,
    /// The same for pairs of words.
    pub rouge_2: f64,
    /// The same for the longest common subsequence.
    pub rouge_l: f64,
}

impl TextMetrics {
    /// Of pairs of an answer and its target. Without any, all are 0.
    pub fn of<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let (mut words, mut characters) = ([Overlap::default(); BLEU_ORDERS], [Overlap::default(); CHRF_ORDERS]);
        let (mut rows, mut sums) = (0.0_f64, [0.0; 4]);
        for (answer, target) in pairs {
            let spaced = [answer, target].map(tokenize_13a);
            let tokens = spaced.each_ref().map(|text| Vec::from_iter(text.split(is_space).filter(|it| !it.is_empty())));
            words.iter_mut().zip(1..).for_each(|(sum, order)| sum.add(Overlap::of(&tokens, order)));

            let letters = [answer, target].map(|text| Vec::from_iter(text.chars().filter(|&c| !is_space(c))));
            // An order that the target is too short for does not count against the answer.
            let orders = characters.iter_mut().zip(1..=letters[1].len());
            orders.for_each(|(sum, order)| sum.add(Overlap::of(&letters, order)));

            let lower = [answer, target].map(str::to_lowercase);
            let plain = lower.each_ref().map(|text| {
                Vec::from_iter(text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()))
            });
            let [one, two] = [1, 2].map(|order| Overlap::of(&plain, order));
            let longest = Overlap { shared: longest_common_subsequence(&plain), ..one };
            let own = [f64::from(answer.trim() == target.trim()), one.f1(), two.f1(), longest.f1()];
            sums.iter_mut().zip(own).for_each(|(sum, own)| *sum += own);
            rows += 1.0;
        }
        let [exact_match, rouge_1, rouge_2, rouge_l] = sums.map(|sum| 100.0 * sum / rows.max(1.0));
        Self { exact_match, bleu: 100.0 * bleu(&words), chrf: 100.0 * chrf(&characters), rouge_1, rouge_2, rouge_l }
    }
}

/// Counts of n-grams: the answer's, the target's, and those that both have.
#[derive(Clone, Copy, Default)]
struct Overlap {
    answer: usize,
    target: usize,
    shared: usize,
}

impl Overlap {
    fn of<T: Eq + Hash>([answer, target]: &[Vec<T>; 2], order: usize) -> Self {
        let mut left: HashMap<_, isize> = HashMap::with_capacity(target.len());
        target.windows(order).for_each(|gram| *left.entry(gram).or_default() += 1);
        let mut shared = 0;
        for gram in answer.windows(order) {
            if let Some(count @ 1..) = left.get_mut(gram) {
                *count -= 1;
                shared += 1;
            }
        }
        Self { answer: answer.windows(order).len(), target: target.windows(order).len(), shared }
    }

    fn add(&mut self, more: Self) {
        self.answer += more.answer;
        self.target += more.target;
        self.shared += more.shared;
    }

    fn f1(self) -> f64 {
        2.0 * self.shared as f64 / (self.answer + self.target).max(1) as f64
    }
}

fn bleu(orders: &[Overlap; BLEU_ORDERS]) -> f64 {
    if orders[0].shared == 0 || orders[BLEU_ORDERS - 1].answer == 0 {
        return 0.0;
    }
    // The first order without a match counts as half of one, the next as a quarter, and so on.
    let (mut smoothed, mut log_precisions) = (1.0, 0.0);
    for &Overlap { answer, shared, .. } in orders {
        if shared == 0 {
            smoothed /= 2.0;
        }
        log_precisions += (if shared == 0 { smoothed } else { shared as f64 } / answer as f64).ln();
    }
    let log_brevity_penalty = (1.0 - orders[0].target as f64 / orders[0].answer as f64).min(0.0);
    (log_brevity_penalty + log_precisions / BLEU_ORDERS as f64).exp()
}

fn chrf(orders: &[Overlap; CHRF_ORDERS]) -> f64 {
    if orders[0].shared == 0 {
        return 0.0;
    }
    let present = || orders.iter().filter(|order| order.answer > 0 && order.target > 0);
    let mean = |all: fn(&Overlap) -> usize| {
        present().map(|order| order.shared as f64 / all(order) as f64).sum::<f64>() / present().count() as f64
    };
    let (precision, recall, weight) = (mean(|order| order.answer), mean(|order| order.target), CHRF_BETA.powi(2));
    (1.0 + weight) * precision * recall / (weight * precision + recall)
}

fn longest_common_subsequence([a, b]: &[Vec<&str>; 2]) -> usize {
    let mut lengths = vec![0; b.len() + 1];
    for word in a {
        let mut diagonal = 0;
        for (at, other) in b.iter().enumerate() {
            let length = if word == other { diagonal + 1 } else { lengths[at].max(lengths[at + 1]) };
            diagonal = std::mem::replace(&mut lengths[at + 1], length);
        }
    }
    lengths[b.len()]
}

/// As Python has it, with ASCII's four separators.
fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

/// Puts spaces around punctuation as WMT's script mteval-v13a does.
fn tokenize_13a(text: &str) -> String {
    const REPLACED: [(&str, &str); 6] =
        [("<skipped>", ""), ("-\n", ""), ("&quot;", "\""), ("&amp;", "&"), ("&lt;", "<"), ("&gt;", ">")];
    let text =
        REPLACED.iter().fold(text.trim_end_matches(is_space).to_owned(), |text, (from, to)| text.replace(from, to));
    let mut spaced = vec![' '];
    for c in text.chars().chain([' ']) {
        if c.is_ascii_punctuation() && !"',-.".contains(c) { spaced.extend([' ', c, ' ']) } else { spaced.push(c) }
    }
    // A point or a comma stays only between digits, and a dash is split from a digit before it.
    let is_point = |c: char| c == '.' || c == ',';
    let spaced = replace_pairs(&spaced, |a, b| (!a.is_ascii_digit() && is_point(b)).then_some([a, ' ', b, ' ']));
    let spaced = replace_pairs(&spaced, |a, b| (is_point(a) && !b.is_ascii_digit()).then_some([' ', a, ' ', b]));
    replace_pairs(&spaced, |a, b| (a.is_ascii_digit() && b == '-').then_some([a, ' ', b, ' '])).into_iter().collect()
}

/// From left to right, and without overlaps, as a regular expression would.
fn replace_pairs(mut rest: &[char], replace: impl Fn(char, char) -> Option<[char; 4]>) -> Vec<char> {
    let mut out = Vec::with_capacity(rest.len());
    while let &[a, b, ..] = rest {
        let replaced = replace(a, b);
        out.extend(replaced.as_ref().map_or(&rest[..1], |four| four));
        rest = &rest[1 + usize::from(replaced.is_some())..];
    }
    out.extend(rest);
    out
}
