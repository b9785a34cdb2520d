//! The statistics of actions or of proprioception, as Octo computes them, and the normalisation that they give.

use std::str::FromStr;

use relume_diagnostic::{Diagnostic, Result};
use serde::{Deserialize, Serialize};

/// How numbers are brought to a model's scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Normalization {
    /// To a mean of 0 and a standard deviation of 1.
    #[default]
    Normal,
    /// From the 1st and 99th percentiles to −1 and 1, and clipped there.
    Bounds,
}

impl FromStr for Normalization {
    type Err = Diagnostic;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "normal" => Ok(Self::Normal),
            "bounds" => Ok(Self::Bounds),
            _ => Err(Diagnostic::input(format!("the normalisations are normal and bounds, and not {name:?}"))),
        }
    }
}

/// Each list has an entry for each number.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct ArrayStatistics {
    pub mean: Vec<f32>,
    /// Biased.
    pub std: Vec<f32>,
    pub max: Vec<f32>,
    pub min: Vec<f32>,
    pub p99: Vec<f32>,
    pub p01: Vec<f32>,
    /// False for a number that is not normalised.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask: Option<Vec<bool>>,
}

impl ArrayStatistics {
    /// Of at least one row of `width` finite numbers.
    pub(super) fn of(rows: &[f32], width: usize) -> Self {
        let mut all = Self::default();
        for number in 0..width {
            let mut values: Vec<f64> = rows.chunks(width).map(|row| row[number].into()).collect();
            values.sort_unstable_by(f64::total_cmp);
            let count = values.len() as f64;
            let mean = values.iter().sum::<f64>() / count;
            let quantile = |level: f64| {
                let place = level * (count - 1.0);
                let (below, above) = (values[place as usize], values[place.ceil() as usize]);
                (below + (above - below) * place.fract()) as f32
            };
            all.mean.push(mean as f32);
            all.std.push((values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count).sqrt() as f32);
            all.max.push(quantile(1.0));
            all.min.push(quantile(0.0));
            all.p99.push(quantile(0.99));
            all.p01.push(quantile(0.01));
        }
        all
    }

    /// The numbers that never move, but for rounding.
    pub(super) fn constants(&self) -> Vec<usize> {
        let is_constant = |&at: &usize| self.max[at] - self.min[at] <= 1e-8 + 4.0 * f32::EPSILON * self.mean[at].abs();
        (0..self.mean.len()).filter(is_constant).collect()
    }

    /// Gives an input that never moves a spread of 1. With none, the least change at run time would be magnified 10⁸ times.
    pub(super) fn widen(&mut self, number: usize) {
        self.std[number] = 1.0;
        (self.p01[number], self.p99[number]) = (self.mean[number] - 1.0, self.mean[number] + 1.0);
    }

    /// What makes errors of different numbers comparable: the standard deviation, or 1 for a number that is not
    /// normalised or never moves.
    pub fn units(&self) -> Vec<f32> {
        let constants = self.constants();
        let unit = |at| if self.is_normalised(at) && !constants.contains(&at) { self.std[at] } else { 1.0 };
        (0..self.std.len()).map(unit).collect()
    }

    fn is_normalised(&self, number: usize) -> bool {
        self.mask.as_ref().is_none_or(|mask| mask[number])
    }

    /// One step's numbers on the model's scale.
    pub fn normalise<'a>(&'a self, values: &'a [f32], scheme: Normalization) -> impl Iterator<Item = f32> + 'a {
        values.iter().enumerate().map(move |(at, &value)| match scheme {
            _ if !self.is_normalised(at) => value,
            Normalization::Normal => (value - self.mean[at]) / (self.std[at] + 1e-8),
            Normalization::Bounds => {
                (2.0 * (value - self.p01[at]) / (self.p99[at] - self.p01[at] + 1e-8) - 1.0).clamp(-1.0, 1.0)
            }
        })
    }
}
