//! From some examples to the tokens that the head reads. Their sequences run end to end, without padding.

use std::ops::Range;
use std::sync::Arc;

use relume_compute::Activation;
use relume_compute::learn::QueryKeyRanges;
use relume_diagnostic::Result;

use super::example::Inputs;
use super::pictures;
use super::sequence::Sequence;
use super::settings::Settings;
use crate::contract::graph::{AttentionMask, Graph, Value};
use crate::families::octo::bins::Binning;
use crate::families::octo::config::{Config, Group};
use crate::families::octo::inputs::{Arrays, Instruction};
use crate::families::octo::tokenizer::{EPSILON, Encoder, Tokenizer};
use crate::families::octo::tokens::number_tokens;

/// Gives the language encoder's output, and the same allocation for the same instruction.
pub type Encode<'a> = dyn FnMut(&Instruction) -> Result<Arc<[f32]>> + 'a;

/// The transformer's outputs that the head reads.
pub struct Readouts {
    /// By example, and then by frame.
    pub tokens: Value,
    /// For each example, how many each frame has. One that is padding has none.
    pub counts: Vec<Vec<usize>>,
}

/// The dropout of some rows, each by its own key.
pub struct Dropout {
    pub rate: f32,
    pub keys: Vec<u64>,
}

impl Dropout {
    /// The key of a row, by the key of its example and its place there.
    pub fn key(example: u64, row: usize) -> u64 {
        (example << 32) | row as u64
    }

    pub fn apply(&self, g: &mut dyn Graph, x: Value) -> Value {
        g.dropout(self.rate, &self.keys, x)
    }
}

pub fn forward(
    g: &mut dyn Graph,
    c: &Config,
    settings: &Settings,
    examples: &[(u64, &Inputs)],
    encode: &mut Encode<'_>,
) -> Result<Readouts> {
    let sequences = examples.iter().map(|(_, inputs)| Sequence::new(c, inputs)).collect::<Result<Vec<_>>>()?;
    let mut x = embed(g, c, examples, &sequences, encode)?;
    let all = Queries::new(settings, examples, &sequences, |it| (0..it.visible.len()).collect());
    let read = Queries::new(settings, examples, &sequences, |it| it.read.concat());
    for index in 0..c.layers {
        // Of the last block, only the keys and values are needed for every token.
        let Queries { rows, mask, dropout } = if index + 1 < c.layers { &all } else { &read };
        let name = |part: &str| format!("blocks.{index}.attention.{part}");
        let normed = g.layer_norm(&name("norm"), EPSILON, x);
        let memory = g.linear(&[&name("key"), &name("value")], normed);
        let [residual, normed] = [x, normed].map(|value| g.select(value, rows.clone()));
        let queries = g.linear(&[&name("query")], normed);
        let attended = g.attend(c.heads, queries, memory, mask.clone());
        let out = g.linear(&[&name("out")], attended);
        let out = dropout.apply(g, out);
        let sum = g.add(out, residual);
        x = add_mlp(g, &format!("blocks.{index}.mlp"), dropout, sum);
    }
    let counts = sequences.iter().map(|it| it.read.iter().map(Vec::len).collect()).collect();
    Ok(Readouts { tokens: g.layer_norm("norm", EPSILON, x), counts })
}

/// `x + MLP(norm(x))`.
pub fn add_mlp(g: &mut dyn Graph, scope: &str, dropout: &Dropout, x: Value) -> Value {
    let y = g.layer_norm(&format!("{scope}.norm"), EPSILON, x);
    let y = g.linear(&[&format!("{scope}.up")], y);
    let y = g.activate(Activation::GeluTanh, y);
    let y = dropout.apply(g, y);
    let y = g.linear(&[&format!("{scope}.down")], y);
    let y = dropout.apply(g, y);
    g.add(y, x)
}

/// The rows of the stream whose outputs a block computes.
struct Queries {
    rows: Vec<u32>,
    mask: AttentionMask,
    dropout: Dropout,
}

impl Queries {
    fn new(
        settings: &Settings,
        examples: &[(u64, &Inputs)],
        sequences: &[Sequence],
        choose: fn(&Sequence) -> Vec<usize>,
    ) -> Self {
        let (mut rows, mut ranges, mut visible, mut keys, mut first) = (vec![], vec![], vec![], vec![], 0);
        for (&(key, _), sequence) in examples.iter().zip(sequences) {
            let (own, end) = (choose(sequence), first + sequence.visible.len());
            ranges.push(QueryKeyRanges { queries: rows.len()..rows.len() + own.len(), keys: first..end });
            rows.extend(own.iter().map(|row| (first + row) as u32));
            visible.extend(own.iter().map(|&row| sequence.visible[row].clone()));
            keys.extend(own.iter().map(|&row| Dropout::key(key, row)));
            first = end;
        }
        let mask = AttentionMask { sequences: ranges, visible: Some(visible) };
        Self { rows, mask, dropout: Dropout { rate: settings.dropout, keys } }
    }
}

/// Each group's tokens are made for all examples at once, and then put in their places.
fn embed(
    g: &mut dyn Graph,
    c: &Config,
    examples: &[(u64, &Inputs)],
    sequences: &[Sequence],
    encode: &mut Encode<'_>,
) -> Result<Value> {
    let runs =
        examples.iter().zip(sequences).flat_map(|(&(_, inputs), it)| it.runs.iter().map(move |run| (inputs, run)));
    let runs: Vec<_> = runs.collect();
    let (mut parts, mut places, mut first) = (Vec::new(), vec![0..0; runs.len()], 0);
    for group in c.groups().filter(|&group| group != Group::TaskCopy).chain([Group::TaskCopy]) {
        let (tokens, mut positions, mut frames) = (c.tokens(group), Vec::new(), Vec::new());
        let mut instructions = Vec::<Arc<[f32]>>::new();
        for (&(inputs, run), place) in runs.iter().zip(&mut places).filter(|((_, run), _)| run.group == group) {
            let (mut start, timestep) = (positions.len(), run.timestep.unwrap_or(0));
            if let (Group::TaskCopy, Some(instruction)) = (group, &inputs.task.instruction) {
                let encoded = encode(instruction)?;
                match instructions.iter().position(|known| Arc::ptr_eq(known, &encoded)) {
                    Some(known) => start = known * tokens,
                    None => {
                        instructions.push(encoded);
                        positions.extend(0..tokens as u32);
                    }
                }
            } else {
                frames.push([&inputs.frames[timestep].inputs, &inputs.task.goals]);
                positions.extend(run.tokens.clone().map(|token| (timestep * tokens + token) as u32));
            }
            *place = (first + start) as u32..(first + start + run.tokens.len()) as u32;
        }
        if positions.is_empty() {
            continue;
        }
        first += positions.len();
        let (name, features) = match (group, &c.language) {
            (Group::TaskCopy, Some(language)) => {
                (format!("task_{}", language.name), Some(g.constant(instructions.concat(), language.encoder.width)))
            }
            (Group::Observed(index), _) => (c.name(group), Some(features(g, &c.observations[index], &frames))),
            _ => (c.name(group), None),
        };
        let projected = features.map(|features| g.linear(&[&format!("{name}.projection")], features));
        let positions = g.look_up(&format!("{name}.positions"), positions);
        parts.push(projected.map_or(positions, |projected| g.add(projected, positions)));
    }
    let joined = g.concatenate(&parts);
    Ok(g.select(joined, places.into_iter().flat_map(Range::into_iter).collect()))
}

/// A tokenizer's tokens before their projection. Each frame comes with its goals.
fn features(g: &mut dyn Graph, c: &Tokenizer, frames: &[[&Arrays; 2]]) -> Value {
    let scope = &format!("obs_{}.stem", c.name);
    match &c.encoder {
        Encoder::Stem(stem) => {
            let pixels = pictures::stacked(g, c, frames);
            pictures::stem(g, c, stem, scope, pixels)
        }
        Encoder::Resnet(resnet) => {
            let pixels = pictures::stacked(g, c, frames);
            pictures::resnet(g, c, resnet, scope, pixels)
        }
        Encoder::Numbers { bins } => {
            let bins = bins.map(Binning::new);
            g.constant(
                frames.iter().flat_map(|[frame, _]| number_tokens(c, bins.as_ref(), frame)).collect(),
                c.output()[1],
            )
        }
    }
}
