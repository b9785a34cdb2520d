//! Whether a graph is RWKV-6: it is only if it equals the lowering of the sizes read from it, but for inner names.

use std::collections::HashMap;

use relume_formats::ncnn::{Graph, Layer};

use super::config::{Config, MIXES};
use super::lowering::lower;

pub struct Lifted {
    pub config: Config,
    /// The tensors of each layer, by the first blob that it makes in the lowering.
    tensors: HashMap<String, Vec<String>>,
}

impl Lifted {
    pub fn of(graph: &Graph) -> Option<Self> {
        let config = read_config(graph).filter(|config| config.check().is_ok())?;
        let lowered = Graph::parse(&lower(&config)).ok()?;
        let is_same = lowered.layers.len() == graph.layers.len()
            && lowered.layers.iter().zip(&graph.layers).all(|(a, b)| a.kind == b.kind && a.parameters == b.parameters)
            && wiring(&lowered) == wiring(graph)
            && lowered.inputs().map(|input| &input.tops).eq(graph.inputs().map(|input| &input.tops))
            && lowered.outputs() == graph.outputs();
        let tensors =
            lowered.layers.iter().zip(&graph.layers).map(|(ours, its)| (ours.tops[0].clone(), its.tensors.clone()));
        is_same.then(|| Self { config, tensors: tensors.collect() })
    }

    pub fn tensor(&self, blob: &str, array: usize) -> Option<&str> {
        Some(self.tensors.get(blob)?.get(array)?)
    }
}

/// For each layer, the blobs that it reads and makes, numbered in the order they are made.
fn wiring(graph: &Graph) -> Vec<[Vec<Option<usize>>; 2]> {
    let numbers: HashMap<_, _> = graph.layers.iter().flat_map(|layer| &layer.tops).zip(0..).collect();
    let numbered = |blobs: &Vec<String>| blobs.iter().map(|blob| numbers.get(blob).copied()).collect();
    graph.layers.iter().map(|layer| [&layer.bottoms, &layer.tops].map(numbered)).collect()
}

fn read_config(graph: &Graph) -> Option<Config> {
    let nth = |kind: &str, index: usize| graph.layers.iter().filter(|layer| layer.kind == kind).nth(index);
    let size = |layer: Option<&Layer>, id: u8| layer?.parameters.count(id, 0).ok();
    Some(Config {
        vocabulary: size(nth("Embed", 0), 1)?,
        width: size(nth("Embed", 0), 0)?,
        layers: graph.inputs().count() / 3,
        head_size: size(nth("Input", 2), 0)?,
        hidden: size(nth("Gemm", 8), 8)?,
        mix_rank: size(nth("Gemm", 0), 8)? / MIXES.len(),
        decay_rank: size(nth("Gemm", 1), 8)?,
        key_clamp: nth("Clip", 0).is_some(),
        embedding_norm: false,
        // The converter halves the keys and quarters the values, so a head's output is an eighth of the trainer's.
        head_epsilon: 1e-5,
        ..Config::usual()
    })
}
