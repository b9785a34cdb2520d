//! Dropout's masks. Each example has its own stream, so they do not depend on how a batch is divided.

use std::iter::repeat_n;
use std::sync::Arc;

use relume_compute::Site;
use relume_compute::learn::{Masks, QueryKeyRanges};

use crate::random::Random;

/// The dropout of one pass. By default, none.
#[derive(Default)]
pub struct Dropout {
    pub rate: f32,
    /// One for each example.
    streams: Vec<Random>,
    /// The rows of each example, on the side of the model that is running.
    pub lengths: Vec<usize>,
}

pub struct OwnedMasks {
    factors: Vec<f32>,
    choice: Vec<u32>,
}

impl OwnedMasks {
    /// The same `factors` for each of so many `rows`.
    pub fn of_columns(factors: Vec<f32>, rows: usize) -> Self {
        Self { factors, choice: vec![0; rows] }
    }

    pub fn view(&self) -> Masks<'_> {
        Masks { factors: &self.factors, choice: &self.choice }
    }
}

impl Dropout {
    pub fn new(rate: f32, streams: Vec<Random>) -> Self {
        Self { rate, streams, lengths: Vec::new() }
    }

    /// A stream for each row of the `side` that is running.
    pub(super) fn of_rows(&self, side: usize) -> Arc<[Random]> {
        let examples = self.streams.iter().map(|stream| stream.fork(side as u64)).zip(&self.lengths);
        examples.flat_map(|(stream, &length)| (0..length).map(move |position| stream.fork(position as u64))).collect()
    }

    /// As in T5X, all positions of an example share a mask, except after a side's last norm.
    pub(super) fn masks(&mut self, site: Option<Site>, width: usize) -> Option<OwnedMasks> {
        let is_shared = site.filter(|_| self.rate > 0.0)? != Site::Output;
        let mut masks = OwnedMasks { factors: Vec::new(), choice: Vec::new() };
        for (stream, &length) in self.streams.iter_mut().zip(&self.lengths) {
            let (first, count) = (masks.factors.len() / width, if is_shared { 1 } else { length });
            masks.factors.extend(repeat_n(self.rate, count * width).map(|rate| draw(stream, rate)));
            masks.choice.extend((0..length).map(|row| (first + row % count) as u32));
        }
        Some(masks)
    }

    /// The mask of attention weights, `[heads, keys]`, with the examples' keys end to end.
    pub(super) fn of_keys(
        &mut self,
        site: Option<Site>,
        heads: usize,
        sequences: &[QueryKeyRanges],
    ) -> Option<Vec<f32>> {
        site.filter(|_| self.rate > 0.0)?;
        let mut factors = Vec::new();
        for _ in 0..heads {
            for (stream, ranges) in self.streams.iter_mut().zip(sequences) {
                factors.extend(ranges.keys.clone().map(|_| draw(stream, self.rate)));
            }
        }
        Some(factors)
    }
}

fn draw(stream: &mut Random, rate: f32) -> f32 {
    let is_kept = (stream.bits() >> 40) as i32 >= (rate * (1 << 24) as f32) as i32;
    f32::from(is_kept) / (1.0 - rate)
}
