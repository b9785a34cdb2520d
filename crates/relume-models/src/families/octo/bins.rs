//! Octo's `BinTokenizer`: between a number and the bin that it falls in.

use serde::{Deserialize, Serialize};

use crate::contract::random::normal_quantile;

/// How far numbers and levels are kept from the ends of their range.
pub const MARGIN: f32 = 1e-6;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Bins {
    pub count: usize,
    /// What even bins cover. Without it, they are quantiles of the standard normal.
    pub range: Option<[f32; 2]>,
}

pub struct Binning {
    range: Option<[f32; 2]>,
    /// One more than there are bins.
    edges: Vec<f32>,
}

impl Binning {
    pub fn new(Bins { count, range }: Bins) -> Self {
        let [low, high] = range.unwrap_or([MARGIN, 1.0 - MARGIN]).map(f64::from);
        let even = (0..=count).map(|edge| (low + (high - low) * edge as f64 / count as f64) as f32);
        Self { range, edges: even.map(|edge| if range.is_some() { edge } else { normal_quantile(edge) }).collect() }
    }

    pub fn count(&self) -> usize {
        self.edges.len() - 1
    }

    /// A number outside every bin counts as in the first.
    pub fn encode(&self, number: f32) -> usize {
        let number = self.range.map_or(number, |[low, high]| number.max(low + MARGIN).min(high - MARGIN));
        self.edges.windows(2).position(|bin| (bin[0]..bin[1]).contains(&number)).unwrap_or(0)
    }

    /// The middle of a bin.
    pub fn decode(&self, bin: usize) -> f32 {
        self.edges[bin].midpoint(self.edges[bin + 1])
    }
}
