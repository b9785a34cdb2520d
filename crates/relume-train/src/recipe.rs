//! The settings that decide a run's numbers.

use std::num::NonZeroU64;

use relume_compute::learn::Loss;
use relume_diagnostic::{Diagnostic, Result, message, setting};
use serde::{Deserialize, Serialize};

use crate::optimizer::{Adafactor, AdamW, OptimizerSettings};
use crate::options::{MOST_ROWS, OptimizerKind, TrainOptions};
use crate::policy::PolicyRecipe;
use crate::schedule::{Curve, Schedule};

/// T5X counts steps in an i32.
pub const MOST_STEPS: usize = i32::MAX as usize;
/// Adam's first updates are large whatever the gradient.
const USUAL_WARMUP_STEPS: u64 = 10;

/// Where nothing says how long a run is, it makes three passes over its `rows`, and at least 100 steps.
pub fn usual_steps(rows: usize, batch_size: usize) -> u64 {
    (3 * rows).div_ceil(batch_size).clamp(100, MOST_STEPS) as u64
}

/// What a batch's summed loss is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Normaliser {
    Fixed(f64),
    RealTokens,
    PaddedTokens,
    /// Each example's tokens, and then the examples.
    PerSequence,
}

/// The settings that decide a run's numbers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub(crate) first_step: u64,
    /// Zero until something says where the run ends.
    pub(crate) last_step: u64,
    pub(crate) schedule: Schedule,
    pub(crate) optimizer: OptimizerSettings,
    /// Each step takes this, times the rate, off every matrix.
    pub(crate) weight_decay: f64,
    pub(crate) clip_norm: Option<f64>,
    pub(crate) z_loss: f64,
    pub(crate) label_smoothing: f64,
    pub(crate) normaliser: Normaliser,
    /// At T5's sites, or in a policy's transformer.
    pub(crate) dropout: f64,
    /// On the input of an adapter's factors.
    pub(crate) lora_dropout: f64,
    pub(crate) seed: u64,
    pub(crate) batch_size: usize,
    /// The most tokens of an input, and of a target.
    pub(crate) lengths: [usize; 2],
    pub(crate) packs: bool,
    pub(crate) shuffles: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) policy: Option<PolicyRecipe>,
}

impl Recipe {
    /// What is usual for fine-tuning, without dropout. `options` only choose among the defaults.
    pub(crate) fn usual(options: &TrainOptions, has_encoder: bool, is_adapter: bool) -> Self {
        let usual = if has_encoder && !is_adapter { OptimizerKind::Adafactor } else { OptimizerKind::AdamW };
        let kind = options.optimizer.unwrap_or(usual);
        let peak = match (kind, is_adapter, has_encoder) {
            (_, true, false) => 5e-4,
            (_, true, true) | (OptimizerKind::Adafactor, ..) => 1e-3,
            (OptimizerKind::AdamW, false, true) => 3e-4,
            (OptimizerKind::AdamW, false, false) => 5e-5,
        };
        let warms_up = kind == OptimizerKind::AdamW && options.learning_rate.is_none();
        let warmup_steps = if warms_up { USUAL_WARMUP_STEPS } else { 0 };
        Self {
            first_step: 0,
            last_step: 0,
            schedule: Schedule::Curve(Curve { warmup_steps, ..Curve::constant(peak) }),
            optimizer: match kind {
                OptimizerKind::AdamW => OptimizerSettings::AdamW(AdamW::default()),
                // A factor that starts at zero has no size for the rate to be relative to.
                OptimizerKind::Adafactor => OptimizerSettings::Adafactor(Adafactor {
                    multiply_by_parameter_scale: !is_adapter,
                    ..Default::default()
                }),
            },
            weight_decay: 0.0,
            clip_norm: (kind == OptimizerKind::AdamW).then_some(1.0),
            z_loss: 0.0,
            label_smoothing: 0.0,
            normaliser: if has_encoder { Normaliser::Fixed(1.0) } else { Normaliser::RealTokens },
            dropout: 0.0,
            lora_dropout: 0.0,
            seed: 0,
            batch_size: if has_encoder { 16 } else { 8 },
            lengths: [512, 512],
            packs: false,
            shuffles: true,
            policy: None,
        }
    }

    /// Takes what `options` give, but for the optimizer and the steps.
    pub(crate) fn overrule(&mut self, options: &TrainOptions, has_encoder: bool) -> Result<()> {
        if options.learning_rate.is_some() || options.warmup_steps.is_some() || options.schedule.is_some() {
            let own = self.schedule.curve().ok_or_else(|| {
                Diagnostic::input("the model's own schedule has no peak to warm up to or to decay from")
                    .remedy(message!("give one with {}", setting("learning_rate")))
            })?;
            self.schedule = Schedule::Curve(Curve {
                peak: options.learning_rate.unwrap_or(own.peak),
                warmup_steps: options.warmup_steps.unwrap_or(own.warmup_steps),
                decay: options.schedule.unwrap_or(own.decay),
                ..own
            });
        }
        match options.dropout {
            Some(0.0) => (self.dropout, self.lora_dropout) = (0.0, 0.0),
            Some(rate) if has_encoder => self.dropout = rate,
            Some(rate) => self.lora_dropout = rate,
            None => {}
        }
        self.weight_decay = options.weight_decay.unwrap_or(self.weight_decay);
        self.clip_norm = options.clip_norm.or(self.clip_norm).filter(|&norm| norm > 0.0);
        self.z_loss = options.z_loss.unwrap_or(self.z_loss);
        self.label_smoothing = options.label_smoothing.unwrap_or(self.label_smoothing);
        self.seed = options.seed.map_or(self.seed, u64::from);
        self.batch_size = options.batch_size.unwrap_or(self.batch_size);
        self.lengths =
            [options.input_length.unwrap_or(self.lengths[0]), options.target_length.unwrap_or(self.lengths[1])];
        self.packs = options.pack.unwrap_or(self.packs);
        self.shuffles = options.shuffle.unwrap_or(self.shuffles);
        Ok(())
    }

    /// Moves the end to so many steps past the first, if that is given.
    pub(crate) fn end_after(&mut self, steps: Option<NonZeroU64>) -> Result<()> {
        self.last_step = steps.map_or(self.last_step, |steps| self.first_step.saturating_add(steps.get()));
        if self.last_step > MOST_STEPS as u64 {
            let fault = format!("a run counts only {MOST_STEPS} steps");
            return Err(Diagnostic::input(fault).remedy(message!("ask for fewer with {}", setting("steps"))));
        }
        Ok(())
    }

    /// Whether one that was read from a file has numbers that a run can have.
    pub(crate) fn is_sound(&self) -> bool {
        let fractions = [self.label_smoothing, self.dropout, self.lora_dropout];
        (1..=MOST_ROWS).contains(&self.batch_size)
            && self.lengths.iter().all(|&length| length >= 2)
            && fractions.iter().all(|fraction| (0.0..1.0).contains(fraction))
    }

    /// The rate of the update that starts at `step`.
    pub fn learning_rate(&self, step: u64) -> f64 {
        self.schedule.factored(self.first_step..self.last_step).rate(step)
    }

    pub(crate) fn loss(&self) -> Loss {
        Loss { z_loss: self.z_loss as f32, label_smoothing: self.label_smoothing as f32 }
    }
}
