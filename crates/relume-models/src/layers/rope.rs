//! Rotary positions, and the ways in which long-context models stretch them.

use std::f64::consts::TAU;

use relume_compute::{Backend, Span};
use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Checkpoint;
use serde::{Deserialize, Serialize};

use super::stack::Length;
use crate::contract::{LARGEST_SIZE, SettingsFile, check, decimal};

/// GGUF's tensors that are really settings.
pub const FACTOR_TENSORS: [&str; 3] = ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

/// GGUF's keys for yarn's two betas and its attention factor.
pub const YARN_KEYS: [&str; 3] =
    ["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow", "rope.scaling.yarn_attn_factor"];

/// Dynamic NTK adapts to any length, whatever its factor, so its context is at least so many times the trained one.
const DYNAMIC_STRETCH: f64 = 8.0;

/// What each frequency is divided by.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Scaling {
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_context: usize,
    },
    Factors {
        factors: Vec<f32>,
    },
    Longrope {
        short: Vec<f32>,
        long: Vec<f32>,
        original_context: usize,
        magnitude: f64,
    },
    Yarn(Yarn),
    /// Dynamic NTK: past the trained length, theta grows with the sequence.
    Dynamic {
        factor: f64,
        original_context: usize,
    },
}

/// Slow frequencies are divided by `factor`, fast ones are kept, and a ramp joins the two.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Yarn {
    pub factor: f64,
    pub original_context: usize,
    /// The turns within the original context at which the ramp starts and ends.
    pub beta_fast: f64,
    pub beta_slow: f64,
    /// Whether the ramp's ends are rounded outwards.
    pub truncate: bool,
    /// What the cosines and sines are multiplied by, if not by what the paper gives.
    pub attention_factor: Option<f64>,
}

impl Yarn {
    pub const BETAS: [f64; 2] = [32.0, 1.0];

    fn read(keys: SettingsFile<'_>, factor: f64, original_context: usize, names: [&str; 3]) -> Result<Self> {
        let beta = |end: usize| {
            keys.get::<f64>(names[end]).map(|beta| beta.filter(|&beta| beta != 0.0).unwrap_or(Self::BETAS[end]))
        };
        let (truncate, attention_factor) = (keys.get("truncate")?.unwrap_or(true), keys.get(names[2])?);
        Ok(Self { factor, original_context, beta_fast: beta(0)?, beta_slow: beta(1)?, truncate, attention_factor })
    }

    fn mscale(&self, weight: f64) -> f64 {
        1.0 + 0.1 * weight * self.factor.max(1.0).ln()
    }

    fn magnitude(&self) -> f64 {
        self.attention_factor.unwrap_or(self.mscale(1.0))
    }

    fn divisor(&self, index: usize, size: usize, theta: f64) -> f64 {
        let index_of =
            |turns: f64| size as f64 * (self.original_context as f64 / (turns * TAU)).ln() / (2.0 * theta.ln());
        let (low, high) = (index_of(self.beta_fast), index_of(self.beta_slow));
        let (low, high) = if self.truncate { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(size as f64 - 1.0));
        let ramp = ((index as f64 - low) / if low == high { 0.001 } else { high - low }).clamp(0.0, 1.0);
        (1.0 - ramp + ramp / self.factor).recip()
    }
}

impl Scaling {
    /// `rope` is `rope_scaling`, or the `rope_parameters` of transformers 5.
    pub fn from_json(json: SettingsFile<'_>, rope: SettingsFile<'_>, context: usize) -> Result<Option<Self>> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let original_context = || Ok::<_, Diagnostic>(json.get(ORIGINAL)?.or(rope.get(ORIGINAL)?).unwrap_or(context));
        // Phi-3's first configs called longrope so.
        let kind = rope.any::<String>(&["rope_type", "type"])?;
        let kind =
            kind.as_deref().map(|kind| if kind == "yarn" && rope.raw("long_factor").is_some() { "su" } else { kind });
        Ok(Some(match kind {
            None | Some("default") => return Ok(None),
            Some("linear") => Self::Linear { factor: rope.need("factor")? },
            Some("llama3") => Self::Llama3 {
                factor: rope.need("factor")?,
                low_freq_factor: rope.need("low_freq_factor")?,
                high_freq_factor: rope.need("high_freq_factor")?,
                original_context: original_context()?,
            },
            Some("longrope" | "su") => {
                let original_context: usize = original_context()?;
                let stretch: f64 = rope.get("factor")?.unwrap_or(context as f64 / original_context as f64);
                let magnitude = rope.get("attention_factor")?.unwrap_or(implied_magnitude(stretch, original_context));
                Self::Longrope {
                    short: rope.need("short_factor")?,
                    long: rope.need("long_factor")?,
                    original_context,
                    magnitude,
                }
            }
            Some("yarn") => {
                let original_context: usize = original_context()?;
                let factor = rope.get("factor")?.unwrap_or(context as f64 / original_context as f64);
                let yarn = Yarn::read(rope, factor, original_context, ["beta_fast", "beta_slow", "attention_factor"])?;
                let weights = rope.get::<f64>("mscale")?.zip(rope.get::<f64>("mscale_all_dim")?);
                let ratio =
                    weights.filter(|(own, all)| own * all != 0.0).map(|(own, all)| yarn.mscale(own) / yarn.mscale(all));
                Self::Yarn(Yarn { attention_factor: yarn.attention_factor.or(ratio), ..yarn })
            }
            Some("dynamic") => Self::Dynamic { factor: rope.need("factor")?, original_context: context },
            Some(other) => return Err(refusal(json.name, other)),
        }))
    }

    /// The longest sequence of a model whose config states the length that it was trained on.
    pub fn context(&self, stated: usize) -> usize {
        let stretched =
            |original: usize, factor: f64| ((original as f64 * factor) as usize).min(LARGEST_SIZE).max(stated);
        match *self {
            Self::Yarn(Yarn { factor, original_context, .. }) => stretched(original_context, factor),
            Self::Dynamic { factor, original_context } => stretched(original_context, factor.max(DYNAMIC_STRETCH)),
            _ => stated,
        }
    }

    /// As GGUF records it: in f32, and with Llama 3's formula worked out. `None` if it changes nothing.
    pub fn canonical(&self, size: usize, theta: f64) -> Option<Self> {
        Some(match self.clone() {
            Self::Linear { factor } if factor as f32 == 1.0 => return None,
            Self::Linear { factor } => Self::Linear { factor: narrowed(factor) },
            Self::Llama3 { factor, low_freq_factor: low, high_freq_factor: high, original_context } => {
                let divisor = |frequency| llama3_divisor(frequency, factor, low, high, original_context) as f32;
                Self::Factors { factors: frequencies(size, theta).map(divisor).collect() }
            }
            Self::Longrope { short, long, magnitude: 1.0, .. } if short == long => Self::Factors { factors: short },
            Self::Longrope { short, long, original_context, magnitude } => {
                Self::Longrope { short, long, original_context, magnitude: narrowed(magnitude) }
            }
            Self::Yarn(own) => {
                let [factor, beta_fast, beta_slow] = [own.factor, own.beta_fast, own.beta_slow].map(narrowed);
                Self::Yarn(Yarn {
                    factor,
                    beta_fast,
                    beta_slow,
                    attention_factor: own.attention_factor.map(narrowed),
                    ..own
                })
            }
            other => other,
        })
    }

    /// `size` is how much of a head is rotated.
    pub fn from_gguf(
        header: SettingsFile<'_>,
        checkpoint: &Checkpoint,
        size: usize,
        context: usize,
    ) -> Result<Option<Self>> {
        let [factors, short, long] = FACTOR_TENSORS.map(|name| {
            let tensor = checkpoint.get(name).map(|tensor| tensor.read());
            tensor.transpose().map(|tensor| tensor.map(|tensor| tensor.to_f32()))
        });
        let factor =
            header.any::<f64>(&["rope.scaling.factor", "rope.scale_linear"])?.filter(|&f| f != 0.0 && f != 1.0);
        let magnitude: f64 = header.get("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let factor = match header.get::<String>("rope.scaling.type")?.as_deref() {
            Some("yarn") => {
                let is_alone = FACTOR_TENSORS.iter().all(|name| checkpoint.get(name).is_none());
                let is_plain =
                    header.get::<f64>("rope.scaling.yarn_ext_factor")?.is_none_or(|own| own == 1.0 || own < 0.0)
                        && header.get::<f64>("rope.scaling.yarn_log_multiplier")?.is_none_or(|own| own == 0.0);
                check(is_alone && is_plain, "it adds factors to yarn, which relume does not implement")?;
                let original_context = header.get("rope.scaling.original_context_length")?.unwrap_or(context);
                let yarn = Yarn::read(header, factor.unwrap_or(1.0), original_context, YARN_KEYS)?;
                let attention_factor =
                    (magnitude != 1.0).then(|| magnitude * yarn.magnitude()).or(yarn.attention_factor);
                return Ok(Some(Self::Yarn(Yarn { attention_factor, ..yarn })));
            }
            None | Some("linear") => factor,
            Some("none" | "longrope") => None,
            Some(other) => return Err(refusal(header.name, other)),
        };
        match (factor, factors?, short?, long?) {
            // llama.cpp multiplies by `magnitude` under any scaling, which longrope with equal factors can state.
            // An oversized head is refused later, and must not be allocated for.
            (factor, factors, None, None) if magnitude != 1.0 && size <= LARGEST_SIZE => {
                let mut short = factors.unwrap_or_else(|| vec![1.0; size / 2]);
                short.iter_mut().for_each(|divisor| *divisor *= factor.unwrap_or(1.0) as f32);
                Ok(Some(Self::Longrope { long: short.clone(), short, original_context: context, magnitude }))
            }
            (None, None, None, None) => Ok(None),
            (Some(factor), None, None, None) => Ok(Some(Self::Linear { factor })),
            (None, Some(factors), None, None) => Ok(Some(Self::Factors { factors })),
            (None, None, Some(short), Some(long)) => Ok(Some(Self::Longrope {
                short,
                long,
                original_context: header.need("rope.scaling.original_context_length")?,
                magnitude,
            })),
            _ => Err("the file's rope factors are incomplete, or combine kinds of scaling".into()),
        }
    }
}

/// What longrope multiplies by, unless the config says.
pub fn implied_magnitude(stretch: f64, original_context: usize) -> f64 {
    (1.0 + stretch.max(1.0).ln() / (original_context as f64).ln()).sqrt()
}

/// Rounded as a GGUF header rounds it.
pub fn narrowed(value: f64) -> f64 {
    decimal(value as f32)
}

fn frequencies(size: usize, theta: f64) -> impl Iterator<Item = f64> {
    (0..size / 2).map(move |i| theta.powf(-2.0 * i as f64 / size as f64))
}

fn llama3_divisor(frequency: f64, factor: f64, low: f64, high: f64, original_context: usize) -> f64 {
    let kept = ((original_context as f64 * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
    (kept + (1.0 - kept) / factor).recip()
}

fn refusal(file: &str, kind: &str) -> Diagnostic {
    format!(
        "{file} asks for the rope scaling {kind:?}, which relume does not implement (it has linear, dynamic, yarn, llama3 and longrope)"
    ).into()
}

pub struct Rotary {
    /// For a short sequence, and for a long one.
    frequencies: [Vec<f32>; 2],
    magnitude: f32,
    pub long_after: Option<usize>,
    /// Dynamic NTK's factor and trained length.
    dynamic: Option<(f64, usize)>,
}

impl Rotary {
    pub fn new(size: usize, theta: f64, scaling: Option<&Scaling>) -> Result<Self> {
        let scaled = |divisor: &dyn Fn(usize, f64) -> f64| -> Vec<f32> {
            frequencies(size, theta)
                .enumerate()
                .map(|(i, frequency)| (frequency / divisor(i, frequency)) as f32)
                .collect()
        };
        let divided = |factors: &[f32]| {
            let message = format!("the rope scaling has {} factors for {} frequencies", factors.len(), size / 2);
            check(factors.len() == size / 2, message).map(|()| scaled(&|i, _| factors[i].into()))
        };
        let uniform = |frequencies: Vec<f32>| Self {
            frequencies: [frequencies, Vec::new()],
            magnitude: 1.0,
            long_after: None,
            dynamic: None,
        };
        let rotary = match scaling {
            None => uniform(scaled(&|_, _| 1.0)),
            Some(&Scaling::Linear { factor }) => uniform(scaled(&|_, _| factor)),
            Some(&Scaling::Llama3 { factor, low_freq_factor: low, high_freq_factor: high, original_context }) => {
                uniform(scaled(&|_, frequency| llama3_divisor(frequency, factor, low, high, original_context)))
            }
            Some(Scaling::Factors { factors }) => uniform(divided(factors)?),
            Some(Scaling::Longrope { short, long, original_context, magnitude }) => Self {
                frequencies: [divided(short)?, divided(long)?],
                magnitude: *magnitude as f32,
                long_after: Some(*original_context),
                dynamic: None,
            },
            Some(Scaling::Yarn(yarn)) => {
                Self { magnitude: yarn.magnitude() as f32, ..uniform(scaled(&|i, _| yarn.divisor(i, size, theta))) }
            }
            Some(&Scaling::Dynamic { factor, original_context }) => {
                check(
                    factor > 0.0 && original_context > 0 && size > 2,
                    "the dynamic rope scaling has a size or a factor that is too small",
                )?;
                Self { dynamic: Some((factor, original_context)), ..uniform(scaled(&|_, _| 1.0)) }
            }
        };
        let is_finite = rotary.frequencies.iter().flatten().chain([&rotary.magnitude]).all(|value| value.is_finite());
        check(is_finite, "rope_theta and the rope scaling give frequencies that are not finite").map(|()| rotary)
    }

    /// Whether two prompts of these lengths rotate the positions that they share alike, if neither passes `long_after`.
    pub fn rotates_alike(&self, a: usize, b: usize) -> bool {
        self.dynamic.is_none_or(|(_, trained)| a.max(trained) == b.max(trained))
    }

    /// The cosines and sines of each row, once for all layers.
    pub fn write_angles<B: Backend>(
        &self,
        b: &B,
        spans: &[Span],
        lengths: &[Length],
        (out, values): &mut (B::Buffer, Vec<f32>),
    ) {
        let pairs = self.frequencies[0].len();
        values.clear();
        for (span, length) in spans.iter().zip(lengths) {
            for position in span.position..span.position + span.rows {
                let (start, step) = (values.len(), self.dynamic_step(length.prompt.max(position + 1)));
                values.resize(start + 2 * pairs, 0.0);
                let mut scale = 1.0;
                for (i, &frequency) in self.frequencies[usize::from(length.is_long)].iter().enumerate() {
                    // The angle is rounded to f32, as it was when the model was trained.
                    let angle = position as f32 * (f64::from(frequency) * scale) as f32;
                    values[start + i] = angle.cos() * self.magnitude;
                    values[start + pairs + i] = angle.sin() * self.magnitude;
                    scale *= step;
                }
            }
        }
        b.write(values, 2 * pairs, out);
    }

    /// How much more each frequency is scaled than the one before. As in transformers, a prompt is rotated for its whole
    /// length, each later token for the length that it makes, and cached keys stay as they were.
    fn dynamic_step(&self, length: usize) -> f64 {
        self.dynamic.filter(|&(_, trained)| length > trained).map_or(1.0, |(factor, trained)| {
            let stretch = factor * length as f64 / trained as f64 - (factor - 1.0);
            stretch.powf(-1.0 / (self.frequencies[0].len() - 1) as f64)
        })
    }
}
