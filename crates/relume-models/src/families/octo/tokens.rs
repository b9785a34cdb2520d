//! From the task and the frames to tokens of the transformer's width.

use std::f32::consts::SQRT_2;

use relume_compute::Epilogue::{AddTo, Store};
use relume_compute::{Activation, Backend, Convolution, Linear, Norm, Part, Result};
use relume_tensor::Tensor;

use super::config::Language;
use super::inputs::{Arrays, Instruction};
use super::tokenizer::{self, Bins, EPSILON, Input, NORM_GROUPS, Tokenizer, depth};
use super::transformer::{KvCache, span};
use crate::contract::Weights;
use crate::contract::random::inverse_erf;
use crate::families::t5;
use crate::layers::stack::{Encoder as _, Scratch};

pub struct LanguageTokenizer<B: Backend> {
    sizes: t5::EncoderSizes,
    embedding: B::Table,
    encoder: t5::EncoderStack<B>,
    projection: Linear<B>,
    positions: B::Table,
}

impl<B: Backend> LanguageTokenizer<B> {
    pub fn bind(c: &Language, w: &mut Weights<B>) -> Self {
        let scope = format!("task_{}.", c.name);
        Self {
            sizes: c.encoder,
            embedding: w.table("embedding"),
            encoder: t5::EncoderStack::bind(&c.encoder.config(), w),
            projection: w.linear(&scope, &["projection"]),
            positions: w.table(&format!("{scope}positions")),
        }
    }

    /// With their positions. Padding is hidden from T5, but its outputs are tokens like the others.
    pub fn forward(&self, b: &B, instruction: &Instruction, s: &mut Scratch<B>) -> Result<B::Buffer> {
        let (count, mut tokens) = (instruction.ids.len(), B::Buffer::default());
        let mut kv = KvCache::new(b, self.sizes.heads, self.sizes.head_size);
        kv.reserve(b, count)?;
        b.gather(&self.embedding, &instruction.ids, &mut s.stream);
        self.encoder.forward(b, &[span(count, 0, instruction.length)], &mut kv.cache, s);
        b.gather(&self.positions, &Vec::from_iter(0..count as u32), &mut tokens);
        b.linear(&self.projection, &s.normed, AddTo(&mut tokens));
        Ok(tokens)
    }
}

pub struct ObservationTokenizer<B: Backend> {
    config: Tokenizer,
    encoder: Encoder<B>,
    projection: Linear<B>,
}

enum Encoder<B: Backend> {
    Stem(Stem<B>),
    /// With the edges of the bins, if there are any.
    Numbers(Option<(Bins, Vec<f32>)>),
}

/// The first layer's kernel is cut in two, because what the goal's channels add to its output outlives a frame.
struct Stem<B: Backend> {
    layers: Vec<(Convolution, Linear<B>, Norm<B>)>,
    from_goal: Option<Linear<B>>,
    embedding: (Convolution, Linear<B>),
}

impl<B: Backend> ObservationTokenizer<B> {
    pub fn bind(c: &Tokenizer, w: &mut Weights<B>) -> Result<Self> {
        let group = &format!("obs_{}", c.name);
        let encoder = match &c.encoder {
            tokenizer::Encoder::Stem(stem) => Encoder::Stem(Stem::bind(c, stem, &format!("{group}.stem."), w)?),
            tokenizer::Encoder::Numbers { bins } => Encoder::Numbers(bins.map(|bins| (bins, edges(bins)))),
        };
        Ok(Self { config: c.clone(), encoder, projection: w.linear(group, &[".projection"]) })
    }

    /// What the goals add to the first layer of the stem, if it reads any.
    pub fn goal_features(&self, b: &B, goals: &Arrays, s: &mut Scratch<B>) -> Option<B::Buffer> {
        let Encoder::Stem(Stem { layers, from_goal: Some(from_goal), .. }) = &self.encoder else { return None };
        let mut features = B::Buffer::default();
        b.write(&pixels(&self.config.goals, goals), depth(&self.config.goals), &mut s.normed);
        b.convolve(&layers[0].0, from_goal, &s.normed, Store(&mut features));
        Some(features)
    }

    /// Without their positions.
    pub fn forward(
        &self,
        b: &B,
        frame: &Arrays,
        goal_features: Option<&B::Buffer>,
        s: &mut Scratch<B>,
        out: &mut B::Buffer,
    ) {
        let inputs = &self.config.inputs;
        match &self.encoder {
            Encoder::Stem(stem) => {
                b.write(&pixels(inputs, frame), depth(inputs), &mut s.normed);
                stem.forward(b, goal_features, s);
            }
            Encoder::Numbers(bins) => {
                let numbers = inputs.iter().flat_map(|input| frame[&input.name].to_f32());
                let tokens: Vec<f32> = match bins {
                    Some((bins, edges)) => numbers.flat_map(|number| one_hot(number, *bins, edges)).collect(),
                    None => numbers.collect(),
                };
                b.write(&tokens, self.config.output()[1], &mut s.attended);
            }
        }
        b.linear(&self.projection, &s.attended, Store(out));
    }
}

impl<B: Backend> Stem<B> {
    fn bind(c: &Tokenizer, stem: &tokenizer::Stem, scope: &str, w: &mut Weights<B>) -> Result<Self> {
        let mut convolutions = stem.convolutions(&c.inputs[0]);
        let embedding = (convolutions.pop().expect("there is the plain one"), w.linear(scope, &["embedding"]));
        let (mut layers, mut from_goal) = (Vec::new(), None);
        let (mut observed, mut of_goal) = (depth(&c.inputs), depth(&c.goals));
        for (index, (layer, convolution)) in stem.layers.iter().zip(convolutions).enumerate() {
            let name = format!("{scope}{index}.kernel");
            let (kernel, bias) =
                (standardised(w.values(&name), layer.features), w.values(&format!("{scope}{index}.bias")));
            let pack = |first: usize, channels: usize, bias: Option<Vec<f32>>| -> Result<Linear<B>> {
                let taps = kernel.chunks_exact((observed + of_goal) * layer.features);
                let rows = taps.flat_map(|tap| &tap[first * layer.features..][..channels * layer.features]).copied();
                let tensor = &Tensor::from_f32(vec![layer.kernel.pow(2) * channels, layer.features], rows.collect());
                let matrix = w.backend.matrix(&relume_compute::Weights {
                    tensor,
                    transposed: true,
                    quantize: w.quantize,
                    is_head: false,
                })?;
                let part =
                    Part { name: name.clone(), low_rank: None, matrix, bias: bias.map(|bias| w.backend.vector(bias)) };
                Ok(Linear { parts: vec![part], dropout: None })
            };
            if of_goal > 0 {
                from_goal = Some(pack(observed, of_goal, None)?);
            }
            let linear = pack(0, observed, Some(bias))?;
            layers.push((convolution, linear, w.layer_norm(&format!("{scope}{index}.norm"), EPSILON)));
            (observed, of_goal) = (layer.features, 0);
        }
        Ok(Self { layers, from_goal, embedding })
    }

    /// From pixels in `s.normed` to features in `s.attended`.
    fn forward(&self, b: &B, mut goal_features: Option<&B::Buffer>, s: &mut Scratch<B>) {
        for (convolution, linear, norm) in &self.layers {
            b.convolve(convolution, linear, &s.normed, Store(&mut s.hidden));
            if let Some(features) = goal_features.take() {
                b.add(1.0, features, &mut s.hidden);
            }
            b.norm_groups(norm, NORM_GROUPS, Activation::Relu, &mut s.hidden);
            std::mem::swap(&mut s.normed, &mut s.hidden);
        }
        b.convolve(&self.embedding.0, &self.embedding.1, &s.normed, Store(&mut s.attended));
    }
}

/// Each output's weights, the last axis of `kernel`, get a mean of 0 and a deviation of 1.
fn standardised(mut kernel: Vec<f32>, outputs: usize) -> Vec<f32> {
    let count = (kernel.len() / outputs) as f64;
    let (mut sums, mut squares) = (vec![0.0; outputs], vec![0.0; outputs]);
    for row in kernel.chunks_exact(outputs) {
        for (output, &weight) in row.iter().enumerate() {
            sums[output] += f64::from(weight);
            squares[output] += f64::from(weight).powi(2);
        }
    }
    let means: Vec<f64> = sums.iter().map(|sum| sum / count).collect();
    let spread = |(squares, mean): (&f64, &f64)| (squares / count - mean * mean).max(0.0).sqrt() + 1e-5;
    let spreads: Vec<f64> = squares.iter().zip(&means).map(spread).collect();
    for row in kernel.chunks_exact_mut(outputs) {
        for (output, weight) in row.iter_mut().enumerate() {
            *weight = ((f64::from(*weight) - means[output]) / spreads[output]) as f32;
        }
    }
    kernel
}

/// The images side by side in each pixel, from -1 to 1. One that is absent is black.
fn pixels(inputs: &[Input], given: &Arrays) -> Vec<f32> {
    let image =
        |input: &Input| given.get(&input.name).map_or_else(|| vec![0.0; input.shape.iter().product()], Tensor::to_f32);
    let mut images: Vec<_> = inputs.iter().map(image).collect();
    let mut stacked = if let [only] = &mut images[..] {
        std::mem::take(only)
    } else {
        let channels = |pixel| {
            inputs
                .iter()
                .zip(&images)
                .flat_map(move |(input, image)| &image[pixel * input.shape[2]..][..input.shape[2]])
        };
        (0..inputs[0].shape[0] * inputs[0].shape[1]).flat_map(|pixel: usize| channels(pixel)).copied().collect()
    };
    stacked.iter_mut().for_each(|value| *value = *value / 127.5 - 1.0);
    stacked
}

fn edges(bins: Bins) -> Vec<f32> {
    let [low, high] = bins.range.unwrap_or([EPSILON, 1.0 - EPSILON]).map(f64::from);
    let even = (0..=bins.count).map(|edge| (low + (high - low) * edge as f64 / bins.count as f64) as f32);
    even.map(|edge| if bins.range.is_some() { edge } else { SQRT_2 * inverse_erf(2.0 * edge - 1.0) }).collect()
}

/// A number outside every bin counts as in the first.
fn one_hot(number: f32, bins: Bins, edges: &[f32]) -> impl Iterator<Item = f32> + use<> {
    let number = bins.range.map_or(number, |[low, high]| number.max(low + EPSILON).min(high - EPSILON));
    let hot = edges.windows(2).position(|bin| (bin[0]..bin[1]).contains(&number)).unwrap_or(0);
    (0..bins.count).map(move |bin| f32::from(bin == hot))
}
