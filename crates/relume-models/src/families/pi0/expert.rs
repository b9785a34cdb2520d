//! The action expert: from noisy actions at a time to their velocity. What depends only on the time is worked out as
//! it loads.

use std::f64::consts::TAU;

use relume_compute::Epilogue::{AddTo, Apply, Store};
use relume_compute::{Activation, Backend, Linear, Part, Span};
use relume_diagnostic::Result;
use relume_tensor::Tensor;

use super::config::Pi0;
use super::stack::{Caches, Norms, Stack};
use crate::contract::Weights;
use crate::layers::stack::Scratch;

/// The shortest and the longest period of the time's embedding.
const PERIODS: [f64; 2] = [0.004, 4.0];

pub struct Expert<B: Backend> {
    stack: Stack<B>,
    action_in: Linear<B>,
    action_out: Linear<B>,
    conditioning: Conditioning<B>,
}

/// How the expert learns the time and the state.
enum Conditioning<B: Backend> {
    /// pi0 mixes the time into each action's token, and has a token for the state.
    Tokens {
        /// `[steps, width]`: the time's term in the mixing layer.
        times: B::Table,
        mix_out: Linear<B>,
        state: Linear<B>,
        norms: Norms<B>,
    },
    /// pi0.5 has other norms in each step.
    Norms(Vec<Norms<B>>),
}

impl<B: Backend> Expert<B> {
    pub fn bind(c: &Pi0, w: &mut Weights<B>) -> Result<Self> {
        let (b, gemma, own) = (w.backend.clone(), c.gemma(c.expert_width, c.expert_hidden), &mut w.within("expert."));
        let (action_in, conditioning) = if c.is_pi05() {
            let [mut condition, mut hidden] = <[B::Buffer; 2]>::default();
            b.write(&time_embeddings(c), c.expert_width, &mut condition);
            let layers = [w.linear("", &["time_mlp_in"]), w.linear("", &["time_mlp_out"])];
            b.linear(&layers[0], &condition, Apply(&[Activation::Silu], &mut hidden));
            b.linear(&layers[1], &hidden, Apply(&[Activation::Silu], &mut condition));
            let norms = Norms::adaptive(&gemma, own, &condition, c.steps)?;
            (w.linear("", &["action_in_proj"]), Conditioning::Norms(norms))
        } else {
            let (action_in, times) = fold_mixing_layer(c, w)?;
            let (mix_out, state) = (w.linear("", &["action_time_mlp_out"]), w.linear("", &["state_proj"]));
            (action_in, Conditioning::Tokens { times, mix_out, state, norms: Norms::plain(&gemma, own) })
        };
        let action_out = w.linear("", &["action_out_proj"]);
        Ok(Self { stack: Stack::bind(&gemma, own)?, action_in, action_out, conditioning })
    }

    /// Appends pi0's token for the `state` to the `cached` ones, and gives their new count. It sees no action, so it
    /// runs once for all steps.
    pub fn read_state(&self, b: &B, state: &[f32], cached: usize, caches: &mut Caches<B>, s: &mut Scratch<B>) -> usize {
        let Conditioning::Tokens { state: projection, norms, .. } = &self.conditioning else { return cached };
        b.write(state, state.len(), &mut s.hidden);
        b.linear(projection, &s.hidden, Store(&mut s.stream));
        self.stack.fill_cache(b, norms, Span { rows: 1, position: cached, slot: 0, keys: cached + 1 }, caches, s);
        cached + 1
    }

    /// From `x`, `[horizon, action_dim]`, at the time of a step, to its velocity in `s.hidden`.
    pub fn velocity(&self, b: &B, x: &B::Buffer, step: usize, span: Span, caches: &mut Caches<B>, s: &mut Scratch<B>) {
        let norms = match &self.conditioning {
            Conditioning::Tokens { times, mix_out, norms, .. } => {
                b.gather(times, &vec![step as u32; span.rows], &mut s.hidden);
                b.linear(&self.action_in, x, AddTo(&mut s.hidden));
                b.activate(Activation::Silu, &mut s.hidden);
                b.linear(mix_out, &s.hidden, Store(&mut s.stream));
                norms
            }
            Conditioning::Norms(of_steps) => {
                b.linear(&self.action_in, x, Store(&mut s.stream));
                &of_steps[step]
            }
        };
        self.stack.forward(b, norms, span, caches, s);
        b.linear(&self.action_out, &s.normed, Store(&mut s.hidden));
    }
}

/// `[steps, width]`: sines and then cosines, for times from 1 downwards.
fn time_embeddings(c: &Pi0) -> Vec<f32> {
    let (half, [shortest, longest]) = (c.expert_width / 2, PERIODS);
    // The time is summed in f32 as openpi sums it, since the shortest period magnifies its rounding 1,500 times.
    let times = std::iter::successors(Some(1f32), |time| Some(time - (c.steps as f32).recip())).take(c.steps);
    let embed = |time: f32| {
        let period = move |i: usize| shortest * (longest / shortest).powf(i as f64 / (half - 1) as f64);
        let angles = (0..half).map(move |i| TAU * f64::from(time) / period(i));
        angles.clone().map(f64::sin).chain(angles.map(f64::cos))
    };
    times.flat_map(embed).map(|value| value as f32).collect()
}

/// `action_time_mlp_in([action_in_proj(x), time])` is linear, so it is one thin matrix for `x`, and a bias for each step.
fn fold_mixing_layer<B: Backend>(c: &Pi0, w: &mut Weights<B>) -> Result<(Linear<B>, B::Table)> {
    let (width, numbers) = (c.expert_width, c.action_dim);
    let [action, action_bias, mix, mix_bias] =
        ["action_in_proj", "action_in_proj.bias", "action_time_mlp_in", "action_time_mlp_in.bias"]
            .map(|name| w.values(name));
    let dot = |row: &[f32], column: &[f32], stride: usize| {
        row.iter().zip(column.iter().step_by(stride)).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
    };
    let (mut folded, mut biases) = (Vec::new(), Vec::new());
    for row in mix.chunks_exact(2 * width) {
        folded.extend((0..numbers).map(|number| dot(&row[..width], &action[number..], numbers)));
    }
    for time in time_embeddings(c).chunks_exact(width) {
        let input = [&action_bias, time].concat();
        biases.extend(mix.chunks_exact(2 * width).zip(&mix_bias).map(|(row, bias)| dot(row, &input, 1) + bias));
    }
    let tensor = &Tensor::from_f32(vec![width, numbers], folded);
    let matrix =
        w.backend.matrix(&relume_compute::Weights { tensor, transposed: false, quantize: None, is_head: false })?;
    let part = Part { name: "action_in_proj".into(), matrix, bias: None, low_rank: None };
    Ok((Linear { parts: vec![part], dropout: None }, w.backend.table(Tensor::from_f32(vec![c.steps, width], biases))))
}
