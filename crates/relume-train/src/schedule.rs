//! T5X's `create_learning_rate_scheduler`.

use std::f64::consts::PI;

use relume_diagnostic::{Diagnostic, Result, message, setting};

use crate::recipe::Bindings;

const CLASS: &str = "create_learning_rate_scheduler";

type Factor = fn(&Schedule, f64) -> f64;

const FACTORS: [(&str, Factor); 7] = [
    ("constant", |s, _| s.base),
    ("linear_warmup", |s, t| if t < s.warmup { t / s.warmup } else { 1.0 }),
    ("rsqrt_decay", |s, t| t.max(s.warmup).sqrt().recip()),
    ("rsqrt_normalized_decay", |s, t| (s.warmup / t.max(s.warmup)).sqrt()),
    ("linear_decay", |s, t| s.base * (t / s.warmup).min(1.0 + s.decay_factor * (s.warmup - t))),
    ("decay_every", |s, t| s.decay_factor.powf((t / s.steps_per_decay).floor())),
    ("cosine_decay", |s, t| (1.0 + (PI * ((t - s.warmup).max(0.0) / s.steps_per_cycle).fract()).cos()) / 2.0),
];

/// A product of factors that depend on the step.
#[derive(Clone, Debug)]
pub struct Schedule {
    factors: Vec<(&'static str, Factor)>,
    base: f64,
    warmup: f64,
    decay_factor: f64,
    steps_per_decay: f64,
    steps_per_cycle: f64,
    step_offset: f64,
    min: f64,
}

impl Schedule {
    /// Whether the file says anything about the rate.
    pub fn is_bound(gin: &Bindings<'_>) -> bool {
        gin.get("Trainer.learning_rate_fn").is_some() || gin.options_of(CLASS).next().is_some()
    }

    pub fn read(gin: &Bindings<'_>) -> Result<Self> {
        gin.require("Trainer.learning_rate_fn", &[CLASS])
            .map_err(|fault| message!("{fault}, or pass {}", setting("learning_rate")))?;
        let mut known = vec!["factors"];
        let mut number = |option: &'static str, default: f64, min: f64| {
            known.push(option);
            Ok::<_, Diagnostic>(gin.number(&format!("{CLASS}.{option}"), min..f64::INFINITY)?.unwrap_or(default))
        };
        let names = gin.text(&format!("{CLASS}.factors"))?.unwrap_or("constant * linear_warmup * rsqrt_decay");
        let factor = |name: &str| {
            let unknown = || {
                Diagnostic::file(format!("the rate's factor {:?} is not one of T5X's", name.trim()))
                    .remedy(message!("pass {}", setting("learning_rate")))
            };
            FACTORS.into_iter().find(|(known, _)| *known == name.trim()).ok_or_else(unknown)
        };
        let schedule = Self {
            factors: names.split('*').map(factor).collect::<Result<_>>()?,
            base: number("base_learning_rate", 0.5, 0.0)?,
            warmup: number("warmup_steps", 1000.0, 0.0)?,
            decay_factor: number("decay_factor", 0.5, 0.0)?,
            steps_per_decay: number("steps_per_decay", 20_000.0, 1.0)?,
            steps_per_cycle: number("steps_per_cycle", 100_000.0, 1.0)?,
            step_offset: number("step_offset", 0.0, f64::MIN)?,
            min: number("min_learning_rate", 1e-8, 0.0)?,
        };
        gin.refuse_others(CLASS, &known)?;
        Ok(schedule)
    }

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
