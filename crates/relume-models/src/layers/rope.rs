//! Rotary positions, and the ways in which long-context models stretch them.

use std::f64::consts::TAU;

use relume_compute::{Backend, Span};
use relume_diagnostic::{Diagnostic, Result};
use relume_formats::Checkpoint;
use serde::{Deserialize, Serialize};

use crate::contract::{SettingsFile, check, decimal};

/// GGUF's tensors that are really settings.
pub const FACTOR_TENSORS: [&str; 3] = ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

/// As large as any size of a config may be. A larger one is refused later, and must not be allocated for.
const MOST_TURNED: usize = 1 << 24;

/// What each frequency is divided by.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Scaling {
    Linear { factor: f64 },
    Llama3 { factor: f64, low_freq_factor: f64, high_freq_factor: f64, original_context: usize },
    Factors { factors: Vec<f32> },
    Longrope { short: Vec<f32>, long: Vec<f32>, original_context: usize, magnitude: f64 },
}

impl Scaling {
    /// `rope` is `rope_scaling`, or the `rope_parameters` of transformers 5.
    pub fn from_json(json: SettingsFile<'_>, rope: SettingsFile<'_>, context: usize) -> Result<Option<Self>> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let original_context = || Ok::<_, Diagnostic>(json.get(ORIGINAL)?.or(rope.get(ORIGINAL)?).unwrap_or(context));
        Ok(Some(match rope.any::<String>(&["rope_type", "type"])?.as_deref() {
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
            Some(other) => return Err(refusal(json.name, other)),
        }))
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
            factors => factors,
        })
    }

    /// `size` is how much of a head is turned.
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
        let factor = match header.get::<String>("rope.scaling.type")?.as_deref() {
            None | Some("linear") => factor,
            Some("none" | "longrope") => None,
            Some(other) => return Err(refusal(header.name, other)),
        };
        let magnitude = header.get("rope.scaling.attn_factor")?.unwrap_or(1.0);
        match (factor, factors?, short?, long?) {
            // llama.cpp multiplies by it under any scaling, which longrope with equal factors can state.
            (factor, factors, None, None) if magnitude != 1.0 && size <= MOST_TURNED => {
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
        "{file} asks for the rope scaling {kind:?}, which relume does not implement (it has linear, llama3 and longrope)"
    ).into()
}

pub struct Rotary {
    /// For a short sequence, and for a long one.
    frequencies: [Vec<f32>; 2],
    magnitude: f32,
    pub long_after: Option<usize>,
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
        let uniform =
            |frequencies: Vec<f32>| Self { frequencies: [frequencies, Vec::new()], magnitude: 1.0, long_after: None };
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
            },
        };
        let is_finite = rotary.frequencies.iter().flatten().chain([&rotary.magnitude]).all(|value| value.is_finite());
        check(is_finite, "rope_theta and the rope scaling give frequencies that are not finite").map(|()| rotary)
    }

    /// The cosines and sines of each row, once for all layers.
    pub fn write_angles<B: Backend>(
        &self,
        b: &B,
        spans: &[Span],
        is_long: &[bool],
        (out, values): &mut (B::Buffer, Vec<f32>),
    ) {
        values.clear();
        for (span, &is_long) in spans.iter().zip(is_long) {
            for position in span.position..span.position + span.rows {
                // The angle is rounded to f32, as it was when the model was trained.
                let angles = self.frequencies[usize::from(is_long)].iter().map(|frequency| position as f32 * frequency);
                values.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|v| v * self.magnitude));
            }
        }
        b.write(values, 2 * self.frequencies[0].len(), out);
    }
}
