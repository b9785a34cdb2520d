//! From the task and the frames to tokens of the transformer's width.

use relume_compute::Epilogue::{AddTo, Store};
use relume_compute::{Backend, Linear, Result};

use super::bins::Binning;
use super::config::Language;
use super::encoders::ImageEncoder;
use super::inputs::{Arrays, Instruction};
use super::tokenizer::{self, Tokenizer};
use super::transformer::{KvCache, span};
use crate::contract::Weights;
use crate::families::t5;
use crate::layers::stack::{Encoder as _, Scratch};

/// The T5 within the model.
pub struct TextEncoder<B: Backend> {
    sizes: t5::EncoderSizes,
    embedding: B::Table,
    stack: t5::EncoderStack<B>,
}

impl<B: Backend> TextEncoder<B> {
    pub fn bind(c: &Language, w: &mut Weights<B>) -> Self {
        Self {
            sizes: c.encoder,
            embedding: w.table("embedding"),
            stack: t5::EncoderStack::bind(&c.encoder.config(), w),
        }
    }

    /// Into `s.normed`. Padding is hidden from T5, but its outputs are tokens like the others.
    pub fn forward(&self, b: &B, instruction: &Instruction, s: &mut Scratch<B>) -> Result<()> {
        let (count, mut kv) = (instruction.ids.len(), KvCache::new(b, self.sizes.heads, self.sizes.head_size, false));
        kv.reserve(b, count)?;
        b.gather(&self.embedding, &instruction.ids, &mut s.stream);
        self.stack.forward(b, &[span(count, 0, instruction.length)], &mut kv.cache, s);
        Ok(())
    }
}

pub struct LanguageTokenizer<B: Backend> {
    encoder: TextEncoder<B>,
    projection: Linear<B>,
    positions: B::Table,
}

impl<B: Backend> LanguageTokenizer<B> {
    pub fn bind(c: &Language, w: &mut Weights<B>) -> Self {
        let scope = format!("task_{}.", c.name);
        Self {
            encoder: TextEncoder::bind(c, w),
            projection: w.linear(&scope, &["projection"]),
            positions: w.table(&format!("{scope}positions")),
        }
    }

    /// With their positions.
    pub fn forward(&self, b: &B, instruction: &Instruction, s: &mut Scratch<B>) -> Result<B::Buffer> {
        let mut tokens = B::Buffer::default();
        self.encoder.forward(b, instruction, s)?;
        b.gather(&self.positions, &Vec::from_iter(0..instruction.ids.len() as u32), &mut tokens);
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
    Image(ImageEncoder<B>),
    Numbers(Option<Binning>),
}

impl<B: Backend> ObservationTokenizer<B> {
    pub fn bind(c: &Tokenizer, w: &mut Weights<B>) -> Result<Self> {
        let group = &format!("obs_{}", c.name);
        let scope = &format!("{group}.stem.");
        let encoder = match &c.encoder {
            tokenizer::Encoder::Stem(stem) => Encoder::Image(ImageEncoder::stem(c, stem, scope, w)?),
            tokenizer::Encoder::Resnet(resnet) => Encoder::Image(ImageEncoder::resnet(c, resnet, scope, w)?),
            tokenizer::Encoder::Numbers { bins } => Encoder::Numbers(bins.map(Binning::new)),
        };
        Ok(Self { config: c.clone(), encoder, projection: w.linear(group, &[".projection"]) })
    }

    /// What the goals add to the first layer of the encoder, if it reads any.
    pub fn goal_features(&self, b: &B, goals: &Arrays, s: &mut Scratch<B>) -> Option<B::Buffer> {
        let Encoder::Image(encoder) = &self.encoder else { return None };
        encoder.goal_features(b, &self.config, goals, s)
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
        match &self.encoder {
            Encoder::Image(encoder) => encoder.forward(b, &self.config, frame, goal_features, s),
            Encoder::Numbers(bins) => {
                b.write(&number_tokens(&self.config, bins.as_ref(), frame), self.config.output()[1], &mut s.attended);
            }
        }
        b.linear(&self.projection, &s.attended, Store(out));
    }
}

/// A token for each number of a frame: itself, or the bin that it falls in.
pub fn number_tokens(c: &Tokenizer, bins: Option<&Binning>, frame: &Arrays) -> Vec<f32> {
    let numbers = c.inputs.iter().flat_map(|input| frame[&input.name].to_f32());
    match bins {
        Some(bins) => numbers.flat_map(|number| one_hot(bins.encode(number), bins.count())).collect(),
        None => numbers.collect(),
    }
}

fn one_hot(hot: usize, count: usize) -> impl Iterator<Item = f32> {
    (0..count).map(move |bin| f32::from(bin == hot))
}
