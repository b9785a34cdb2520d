//! From the last frame's outputs to a chunk of actions.

use std::f32::consts::TAU;
use std::f64::consts::FRAC_PI_2;

use relume_compute::Epilogue::{AddTo, Apply, Store};
use relume_compute::{Activation, Backend, Linear, Result};
use relume_tensor::Tensor;

use super::blocks::{Keys, Mlp, SelfAttention};
use super::config::{self, Config, POOLING_HEADS};
use super::sequence::{Plan, span};
use crate::contract::Weights;
use crate::contract::policy::Noise;
use crate::layers::stack::Scratch;

/// Makes one vector of several tokens: by a learnt query, or else by their mean.
pub struct Pool<B: Backend>(Option<(B::Table, SelfAttention<B>, Mlp<B>)>);

impl<B: Backend> Pool<B> {
    pub fn bind(c: &Config, w: &mut Weights<B>) -> Self {
        Self(c.attention_pooling.then(|| {
            let attention = SelfAttention::bind(w, "pool.attention.", c.width, POOLING_HEADS);
            (w.table("pool.probe"), attention, Mlp::bind(w, "pool.mlp.", Activation::GeluTanh))
        }))
    }

    /// From the first `rows` of `s.normed` to `out`.
    pub fn forward(
        &self,
        b: &B,
        rows: usize,
        keys: &mut Keys<B>,
        s: &mut Scratch<B>,
        out: &mut B::Buffer,
    ) -> Result<()> {
        let Some((probe, attention, mlp)) = &self.0 else {
            b.select(&s.normed, &[0], out);
            for row in 1..rows as u32 {
                b.select(&s.normed, &[row], &mut s.hidden);
                b.add(1.0, &s.hidden, out);
            }
            b.scale((rows as f32).recip(), out);
            return Ok(());
        };
        keys.reserve(b, rows)?;
        b.select(&s.normed, &Vec::from_iter(0..rows as u32), &mut s.hidden);
        b.linear(&attention.key_value, &s.hidden, Store(&mut keys.rows));
        b.append_kv(&keys.rows, &[span(rows, 0, rows)], &mut keys.cache, 0);
        b.gather(probe, &[0], &mut s.normed);
        attention.attend(b, &Plan { spans: vec![span(1, 0, rows)], asides: Vec::new() }, keys, s);
        b.linear(&attention.out, &s.attended, Store(&mut s.stream));
        mlp.forward(b, s);
        b.select(&s.stream, &[0], out);
        Ok(())
    }
}

pub enum Head<B: Backend> {
    Regression(Linear<B>),
    Diffusion(Diffusion<B>),
}

impl<B: Backend> Head<B> {
    pub fn bind(c: &Config, w: &mut Weights<B>) -> Result<Self> {
        Ok(match c.diffusion {
            Some(diffusion) => Self::Diffusion(Diffusion::bind(diffusion, w)?),
            None => Self::Regression(w.linear("", &["regression"])),
        })
    }

    /// `[horizon, action_dim]`, from the `pooled` outputs of the last of `window` frames.
    pub fn sample(&self, b: &B, c: &Config, pooled: &B::Buffer, draw: Draw, s: &mut Scratch<B>) -> Result<Vec<f32>> {
        let mut actions = Vec::new();
        match self {
            Self::Regression(linear) => {
                b.linear(linear, pooled, Store(&mut s.hidden));
                b.read(&s.hidden, &mut actions)?;
                actions.iter_mut().for_each(|action| *action = c.max_action * (*action / c.max_action).tanh());
            }
            Self::Diffusion(diffusion) => b.read(&diffusion.sample(b, c, pooled, draw, s), &mut actions)?,
        }
        Ok(actions)
    }
}

/// What a sample depends on, beside the model's outputs.
#[derive(Clone, Copy)]
pub struct Draw {
    pub noise: Noise,
    pub window: usize,
    /// The dimensions of an action that are denoised. The others are kept noise, as in training.
    pub live: usize,
}

impl Draw {
    /// Noise is drawn for every row and frame, though only the last frame's is used.
    fn next(&mut self, count: usize) -> Vec<f32> {
        let Noise { key, row, rows } = &mut self.noise;
        let (key, first) = (key.split(), ((*row + 1) * self.window - 1) * count);
        (first..first + count).map(|index| key.normal(index, *rows * self.window * count)).collect()
    }
}

pub struct Diffusion<B: Backend> {
    /// For each step, β and the product of 1 − β up to it.
    schedule: Vec<(f64, f64)>,
    /// For each step, the time's share of the first layer, with the bias.
    times: B::Table,
    from_readout: Linear<B>,
    from_actions: Linear<B>,
    blocks: Vec<Mlp<B>>,
    out: Linear<B>,
}

impl<B: Backend> Diffusion<B> {
    fn bind(c: config::Diffusion, w: &mut Weights<B>) -> Result<Self> {
        Ok(Self {
            schedule: cosine_schedule(c.steps),
            times: times(c, w)?,
            from_readout: w.linear("diffusion.", &["from_readout"]),
            from_actions: w.linear("diffusion.", &["from_actions"]),
            blocks: (0..c.blocks).map(|i| Mlp::bind(w, &format!("diffusion.blocks.{i}."), Activation::Silu)).collect(),
            out: w.linear("diffusion.", &["out"]),
        })
    }

    fn sample(&self, b: &B, c: &Config, pooled: &B::Buffer, mut draw: Draw, s: &mut Scratch<B>) -> B::Buffer {
        let [mut x, mut condition, mut low, mut high] = <[B::Buffer; 4]>::default();
        let (count, live) = (c.horizon * c.action_dim, draw.live);
        b.linear(&self.from_readout, pooled, Store(&mut condition));
        b.write(&draw.next(count), count, &mut x);
        for (time, &(beta, kept)) in self.schedule.iter().enumerate().rev() {
            b.gather(&self.times, &[time as u32], &mut s.stream);
            b.add(1.0, &condition, &mut s.stream);
            b.linear(&self.from_actions, &x, AddTo(&mut s.stream));
            self.blocks.iter().for_each(|block| block.forward(b, s));
            b.activate(Activation::Silu, &mut s.stream);
            b.linear(&self.out, &s.stream, Store(&mut s.hidden));

            let (z, spread) = (draw.next(count), (1.0 - kept).sqrt());
            b.add((-beta / spread) as f32, &s.hidden, &mut x);
            b.scale((1.0 - beta).sqrt().recip() as f32, &mut x);
            if time > 0 {
                b.write(&z, count, &mut s.hidden);
                b.add(beta.sqrt() as f32, &s.hidden, &mut x);
            }
            // A dimension that is not live has both bounds at its noise.
            for (limit, bounds) in [(-c.max_action, &mut low), (c.max_action, &mut high)] {
                let bound =
                    |(index, z): (usize, &f32)| if index % c.action_dim < live { limit } else { spread as f32 * z };
                b.write(&z.iter().enumerate().map(bound).collect::<Vec<_>>(), count, bounds);
            }
            b.clamp(&low, &high, &mut x);
        }
        x
    }
}

fn cosine_schedule(steps: usize) -> Vec<(f64, f64)> {
    let level = |step: usize| ((step as f64 / steps as f64 + 0.008) / 1.008 * FRAC_PI_2).cos().powi(2);
    let mut kept = 1.0;
    let mut next = |step| {
        let beta = (1.0 - level(step + 1) / level(step)).min(0.999);
        kept *= 1.0 - beta;
        (beta, kept)
    };
    (0..steps).map(&mut next).collect()
}

fn times<B: Backend>(c: config::Diffusion, w: &mut Weights<B>) -> Result<B::Table> {
    let (b, frequencies) = (w.backend.clone(), w.values("diffusion.frequencies"));
    let features = |time: usize| {
        let angles = frequencies.iter().map(move |frequency| TAU * time as f32 * frequency);
        angles.clone().map(f32::cos).chain(angles.map(f32::sin))
    };
    let ([mut x, mut y], mut shares) = (<[B::Buffer; 2]>::default(), Vec::new());
    b.write(&(0..c.steps).flat_map(features).collect::<Vec<_>>(), c.time_dim, &mut x);
    b.linear(&w.linear("diffusion.", &["time.up"]), &x, Apply(&[Activation::Silu], &mut y));
    b.linear(&w.linear("diffusion.", &["time.down"]), &y, Store(&mut x));
    b.linear(&w.linear("diffusion.", &["from_time"]), &x, Store(&mut y));
    b.read(&y, &mut shares)?;
    Ok(b.table(Tensor::from_f32(vec![c.steps, c.hidden], shares)))
}
