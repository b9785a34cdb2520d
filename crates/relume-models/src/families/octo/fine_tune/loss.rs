//! Each head's loss. It is taken at every frame of a window, and not only at the last.

use std::ops::Range;

use relume_compute::Activation;
use relume_compute::learn::QueryKeyRanges;

use super::example::{Draws, Labels};
use super::settings::Settings;
use super::trunk::{Dropout, Readouts, add_mlp};
use crate::contract::graph::{AttentionMask, Graph, Loss, Targets, Value};
use crate::contract::random::Key;
use crate::families::octo::bins::Binning;
use crate::families::octo::config::{Config, Diffusion, POOLING_HEADS};
use crate::families::octo::head::cosine_schedule;
use crate::families::octo::tokenizer::EPSILON;

/// A frame that is not padding.
struct Slot<'a> {
    key: u64,
    timestep: usize,
    window: usize,
    /// Its rows of the readouts.
    rows: Range<usize>,
    actions: &'a [f32],
    mask: &'a [bool],
    draws: &'a Draws,
}

pub fn of_head(
    g: &mut dyn Graph,
    c: &Config,
    settings: &Settings,
    readouts: &Readouts,
    examples: &[(u64, &Labels)],
    labelled: usize,
) -> Loss {
    let (numbers, mut slots, mut first) = (c.horizon * c.action_dim, Vec::new(), 0);
    for (&(key, Labels { actions, mask, draws }), counts) in examples.iter().zip(&readouts.counts) {
        for (timestep, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            let (own, rows) = (timestep * numbers..(timestep + 1) * numbers, first..first + count);
            let (actions, mask) = (&actions[own.clone()], &mask[own]);
            slots.push(Slot { key, timestep, window: counts.len(), rows, actions, mask, draws });
            first += count;
        }
    }
    let pooled = pool(g, c, settings, readouts.tokens, &slots);
    let actions = slots.iter().flat_map(|slot| slot.actions).copied();
    let by_distance = if settings.squares { Targets::Squared } else { Targets::Absolute };
    let (output, targets, gain, samples) = match (c.diffusion, c.discrete) {
        (Some(diffusion), _) => {
            let (estimate, noise) = estimate_noise(g, c, diffusion, settings, pooled, &slots);
            (estimate, by_distance(noise), c.action_dim, settings.samples)
        }
        (_, Some(discrete)) => {
            let bins = Binning::new(discrete.bins);
            let classes = actions.map(|action| bins.encode(action) as u32).collect();
            (g.linear(&["logits"], pooled), Targets::Classes(classes), 1, 1)
        }
        _ => {
            let y = g.linear(&["regression"], pooled);
            let y = g.scale(c.max_action.recip(), y);
            let y = g.activate(Activation::Tanh, y);
            (g.scale(c.max_action, y), by_distance(actions.collect()), c.action_dim, 1)
        }
    };
    let weight = (gain as f64 / (samples * labelled.max(1)) as f64) as f32;
    let masks = slots.iter().flat_map(|slot| std::iter::repeat_n(slot.mask, samples)).flatten();
    Loss { output, targets, weights: masks.map(|&counts| if counts { weight } else { 0.0 }).collect() }
}

/// For so many rows of each slot.
fn dropout(rate: f32, slots: &[Slot<'_>], each: usize) -> Dropout {
    let keys = slots.iter().flat_map(|slot| (0..each).map(|row| Dropout::key(slot.key, slot.timestep * each + row)));
    Dropout { rate, keys: keys.collect() }
}

fn pool(g: &mut dyn Graph, c: &Config, settings: &Settings, tokens: Value, slots: &[Slot<'_>]) -> Value {
    let (runs, count): (Vec<_>, _) = (slots.iter().map(|slot| slot.rows.clone()).collect(), c.head_tokens());
    if !c.attention_pooling {
        return if c.discrete.is_some() { tokens } else { g.mean(tokens, &runs) };
    }
    let memory = g.linear(&["pool.attention.key", "pool.attention.value"], tokens);
    let probes = g.look_up("pool.probe", (0..count as u32).collect());
    let queries = g.linear(&["pool.attention.query"], probes);
    let queries = g.select(queries, (0..slots.len() * count).map(|row| (row % count) as u32).collect());
    let ranges = |(at, keys): (usize, Range<usize>)| QueryKeyRanges { queries: at * count..(at + 1) * count, keys };
    let mask = AttentionMask { sequences: runs.into_iter().enumerate().map(ranges).collect(), visible: None };
    let attended = g.attend(POOLING_HEADS, queries, memory, mask);
    let out = g.linear(&["pool.attention.out"], attended);
    add_mlp(g, "pool.mlp", &dropout(settings.pooling_dropout, slots, count), out)
}

/// Adds noise to the actions. Gives the head's estimate of that noise, and the noise, for each sample of each slot.
fn estimate_noise(
    g: &mut dyn Graph,
    c: &Config,
    diffusion: Diffusion,
    settings: &Settings,
    pooled: Value,
    slots: &[Slot<'_>],
) -> (Value, Vec<f32>) {
    let (schedule, samples) = (cosine_schedule(diffusion.steps), settings.samples);
    let (mut times, mut noise, mut noisy) = (Vec::new(), Vec::new(), Vec::new());
    for (slot, sample) in slots.iter().flat_map(|slot| (0..samples).map(move |sample| (slot, sample))) {
        let (time, own) = slot.draw(sample, diffusion.steps);
        let alpha_bar = schedule[time].alpha_bar;
        let [signal, spread] = [alpha_bar, 1.0 - alpha_bar].map(|variance| variance.sqrt() as f32);
        let clipped = slot.actions.iter().map(|action| action.clamp(-c.max_action, c.max_action));
        noisy.extend(clipped.zip(&own).map(|(action, z)| signal * action + spread * z));
        noise.extend(own);
        times.push(time);
    }

    let mut distinct = times.clone();
    distinct.sort_unstable();
    distinct.dedup();
    let of_time = g.fourier_features("diffusion.frequencies", distinct.iter().map(|&time| time as f32).collect());
    let of_time = swish_mlp(g, "diffusion.time", of_time);
    let of_time = g.linear(&["diffusion.from_time"], of_time);
    let of_time = g.select(of_time, times.iter().map(|time| distinct.partition_point(|it| it < time) as u32).collect());
    let of_readout = g.linear(&["diffusion.from_readout"], pooled);
    let of_readout = g.select(of_readout, (0..times.len()).map(|row| (row / samples) as u32).collect());
    let noisy = g.constant(noisy, c.horizon * c.action_dim);
    let of_actions = g.linear(&["diffusion.from_actions"], noisy);
    let condition = g.add(of_time, of_readout);
    let mut x = g.add(of_actions, condition);

    let dropout = dropout(settings.diffusion_dropout, slots, samples);
    for index in 0..diffusion.blocks {
        let scope = format!("diffusion.blocks.{index}");
        let y = dropout.apply(g, x);
        let y = if diffusion.layer_norm { g.layer_norm(&format!("{scope}.norm"), EPSILON, y) } else { y };
        let y = swish_mlp(g, &scope, y);
        x = g.add(y, x);
    }
    let x = g.activate(Activation::Silu, x);
    (g.linear(&["diffusion.out"], x), noise)
}

fn swish_mlp(g: &mut dyn Graph, scope: &str, x: Value) -> Value {
    let y = g.linear(&[&format!("{scope}.up")], x);
    let y = g.activate(Activation::Silu, y);
    g.linear(&[&format!("{scope}.down")], y)
}

impl Slot<'_> {
    /// The time and the noise of one sample.
    fn draw(&self, sample: usize, steps: usize) -> (usize, Vec<f32>) {
        let (index, numbers) = (sample * self.window + self.timestep, self.actions.len());
        match self.draws {
            Draws::Given { times, noise } => (times[index], noise[index * numbers..][..numbers].to_vec()),
            &Draws::Seeded(seed) => {
                // A partitionable key's numbers do not depend on how many are drawn.
                let (key, first) = (Key::new(seed, true), index * (numbers + 1));
                let time = (key.uniform(first, 0) * steps as f32) as usize;
                (time.min(steps - 1), (1..=numbers).map(|at| key.normal(first + at, 0)).collect())
            }
        }
    }
}
