//! The learning rate of each step.

use std::f64::consts::PI;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::options::Decay;

type Factor = fn(&Factored, f64) -> f64;

pub const FACTORS: [(&str, Factor); 7] = [
    ("constant", |s, _| s.base),
    ("linear_warmup", |s, t| if t < s.warmup { t / s.warmup } else { 1.0 }),
    ("rsqrt_decay", |s, t| t.max(s.warmup).sqrt().recip()),
    ("rsqrt_normalized_decay", |s, t| (s.warmup / t.max(s.warmup)).sqrt()),
    ("linear_decay", |s, t| s.base * (t / s.warmup).min(1.0 + s.decay_factor * (s.warmup - t))),
    ("decay_every", |s, t| s.decay_factor.powf((t / s.steps_per_decay).floor())),
    ("cosine_decay", |s, t| (1.0 + (PI * ((t - s.warmup).max(0.0) / s.steps_per_cycle).fract()).cos()) / 2.0),
];

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Schedule {
    Curve(Curve),
    /// It is kept in the run's gin file.
    #[serde(skip)]
    T5x(Factored),
}

/// A linear warm-up to a peak, then a decay that ends with the run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Curve {
    pub peak: f64,
    pub warmup_steps: u64,
    pub decay: Decay,
    /// Whether the first update counts as 0, as in optax, so that a warm-up starts with a rate of zero.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub counts_from_zero: bool,
}

/// T5X's `create_learning_rate_scheduler`: a product of factors that depend on the step.
#[derive(Clone, Debug)]
pub struct Factored {
    pub factors: Vec<(&'static str, Factor)>,
    pub base: f64,
    pub warmup: f64,
    pub decay_factor: f64,
    pub steps_per_decay: f64,
    pub steps_per_cycle: f64,
    pub step_offset: f64,
    pub min: f64,
}

/// The factors that a [`Curve`] is made of.
const OF_CURVE: [&str; 3] = ["constant", "linear_warmup", "cosine_decay"];

impl Schedule {
    /// For a run whose updates start at these steps.
    pub fn factored(&self, steps: Range<u64>) -> Factored {
        let &Curve { peak, warmup_steps, decay, counts_from_zero } = match self {
            Self::Curve(curve) => curve,
            Self::T5x(factored) => return factored.clone(),
        };
        let wanted = OF_CURVE.into_iter().zip([true, warmup_steps > 0, decay == Decay::Cosine]);
        // Otherwise the first update counts as 1. The cosine ends one after the last, which so has a rate.
        let first = u64::from(!counts_from_zero);
        Factored {
            factors: FACTORS.into_iter().filter(|(name, _)| wanted.clone().any(|own| own == (name, true))).collect(),
            base: peak,
            warmup: warmup_steps as f64,
            decay_factor: 1.0,
            steps_per_decay: 1.0,
            steps_per_cycle: (steps.end.saturating_sub(steps.start).saturating_sub(warmup_steps) + first).max(1) as f64,
            step_offset: steps.start as f64 - first as f64,
            min: 0.0,
        }
    }

    /// `None` if it has other factors than a curve has, and so no peak.
    pub fn curve(&self) -> Option<Curve> {
        let own = match self {
            Self::Curve(curve) => return Some(*curve),
            Self::T5x(factored) => factored,
        };
        let [is_scaled, warms_up, decays] = OF_CURVE.map(|name| own.factors.iter().any(|(own, _)| *own == name));
        (is_scaled && own.factors.iter().all(|(name, _)| OF_CURVE.contains(name))).then_some(Curve {
            peak: own.base,
            warmup_steps: if warms_up { own.warmup as u64 } else { 0 },
            decay: if decays { Decay::Cosine } else { Decay::Constant },
            counts_from_zero: false,
        })
    }
}

impl Curve {
    pub fn constant(peak: f64) -> Self {
        Self { peak, warmup_steps: 0, decay: Decay::Constant, counts_from_zero: false }
    }
}

impl Factored {
    /// The rate of the update that starts at `step`.
    pub fn rate(&self, step: u64) -> f64 {
        let t = (step as f64 - self.step_offset).max(0.0);
        let rate: f64 = self.factors.iter().map(|(_, factor)| factor(self, t)).product();
        if rate < self.min { self.min } else { rate }
    }

    pub fn describe(&self) -> String {
        self.factors.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(" * ")
    }
}
