//! From the last frame's outputs to a chunk of actions.

use std::f32::consts::TAU;
use std::f64::consts::FRAC_PI_2;
use std::ops::Range;

use relume_compute::Epilogue::{AddTo, Apply, Store};
use relume_compute::{Activation, Backend, Linear, Result};
use relume_tensor::Tensor;

use super::bins::Binning;
use super::config::{self, Config, POOLING_HEADS};
use super::transformer::{KvCache, Mlp, SelfAttention, span};
use crate::contract::Weights;
use crate::contract::policy::Key;
use crate::layers::stack::Scratch;

/// Makes the head's input of the tokens that it reads.
pub enum Pool<B: Backend> {
    /// A learnt query for each of so many vectors.
    Attention {
        probes: B::Table,
        count: usize,
        attention: SelfAttention<B>,
        mlp: Mlp<B>,
    },
    Mean,
    /// A discrete head takes its tokens as they are.
    None,
}

impl<B: Backend> Pool<B> {
    pub fn bind(c: &Config, w: &mut Weights<B>) -> Self {
        if !c.attention_pooling {
            return if c.discrete.is_some() { Self::None } else { Self::Mean };
        }
        Self::Attention {
            probes: w.table("pool.probe"),
            count: c.head_tokens(),
            attention: SelfAttention::bind(w, "pool.attention.", c.width, POOLING_HEADS),
            mlp: Mlp::bind(w, "pool.mlp.", Activation::GeluTanh),
        }
    }

    pub fn kv_cache(b: &B, c: &Config) -> KvCache<B> {
        KvCache::new(b, POOLING_HEADS, c.width / POOLING_HEADS, false)
    }

    /// Of the `rows` in `s.normed`.
    pub fn forward(&self, b: &B, rows: usize, kv: &mut KvCache<B>, s: &mut Scratch<B>) -> Result<B::Buffer> {
        let mut pooled = B::Buffer::default();
        match self {
            Self::Attention { probes, count, attention, mlp } => {
                let all = Vec::from_iter(0..*count as u32);
                kv.reserve(b, rows)?;
                b.linear(&attention.key_value, &s.normed, Store(&mut kv.rows));
                b.append_kv(&kv.rows, &[span(rows, 0, rows)], &mut kv.cache, 0);
                b.gather(probes, &all, &mut s.normed);
                b.linear(&attention.query, &s.normed, Store(&mut s.qkv));
                attention.attend(b, &s.qkv, &[span(*count, 0, rows)], &kv.cache, &mut s.attended);
                b.linear(&attention.out, &s.attended, Store(&mut s.stream));
                mlp.forward(b, s);
                b.select(&s.stream, &all, &mut pooled);
            }
            Self::Mean => {
                b.select(&s.normed, &[0], &mut pooled);
                for row in 1..rows as u32 {
                    b.select(&s.normed, &[row], &mut s.hidden);
                    b.add(1.0, &s.hidden, &mut pooled);
                }
                b.scale((rows as f32).recip(), &mut pooled);
            }
            Self::None => b.select(&s.normed, &Vec::from_iter(0..rows as u32), &mut pooled),
        }
        Ok(pooled)
    }
}

pub enum Head<B: Backend> {
    Regression(Linear<B>),
    Discrete(Linear<B>, Binning),
    Diffusion(Box<Diffusion<B>>),
}

impl<B: Backend> Head<B> {
    pub fn bind(c: &Config, w: &mut Weights<B>) -> Result<Self> {
        Ok(match (c.diffusion, c.discrete) {
            (Some(diffusion), _) => Self::Diffusion(Box::new(Diffusion::bind(diffusion, w)?)),
            (_, Some(discrete)) => Self::Discrete(w.linear("", &["logits"]), Binning::new(discrete.bins)),
            _ => Self::Regression(w.linear("", &["regression"])),
        })
    }

    /// `[samples, horizon, action_dim]`, from the `pooled` outputs of the last frame.
    pub fn sample(
        &self,
        b: &B,
        c: &Config,
        pooled: &B::Buffer,
        noise: Noise,
        embedding: TimeEmbedding,
        s: &mut Scratch<B>,
    ) -> Result<Vec<f32>> {
        let mut values = Vec::new();
        Ok(match self {
            Self::Regression(linear) => {
                b.linear(linear, pooled, Store(&mut s.hidden));
                b.read(&s.hidden, &mut values)?;
                values.iter_mut().for_each(|action| *action = c.max_action * (*action / c.max_action).tanh());
                values.repeat(noise.samples.len())
            }
            Self::Discrete(linear, bins) => {
                b.linear(linear, pooled, Store(&mut s.hidden));
                b.read(&s.hidden, &mut values)?;
                noise.categorical(&values, bins.count(), c.temperature).map(|bin| bins.decode(bin)).collect()
            }
            Self::Diffusion(diffusion) => {
                b.read(&diffusion.sample(b, c, pooled, noise, embedding, s), &mut values)?;
                values
            }
        })
    }
}

/// The random numbers of some samples. JAX draws them as one array for all of a batch, or all of a `sample_shape`.
pub struct Noise {
    /// What `sample_actions` is given as `rng`.
    pub key: Key,
    /// Which of that array's `rows` are wanted.
    pub samples: Range<usize>,
    pub rows: usize,
    pub window: usize,
    /// The dimensions of an action that are denoised. The others are kept noise, as in training.
    pub live: usize,
}

impl Noise {
    /// `[samples, count]`. A row has normals for every frame of the window, and those of the last are used.
    fn next(&mut self, count: usize) -> Vec<f32> {
        let (key, per_row) = (self.key.split(), self.window * count);
        let indices = self.samples.clone().flat_map(|row| (row + 1) * per_row - count..(row + 1) * per_row);
        indices.map(|index| key.normal(index, self.rows * per_row)).collect()
    }

    /// For each sample, a bin for each row of `logits`, by the Gumbel-max trick.
    fn categorical(&self, logits: &[f32], bins: usize, temperature: f32) -> impl Iterator<Item = usize> {
        let choose = move |first: usize, own: &[f32]| {
            let score = |bin: usize| own[bin] + temperature * self.key.gumbel(first + bin, self.rows * logits.len());
            let better = |best: (usize, f32), next: (usize, f32)| if next.1 > best.1 { next } else { best };
            (0..bins).map(|bin| (bin, score(bin))).fold((0, f32::NEG_INFINITY), better).0
        };
        self.samples.clone().flat_map(move |row| {
            logits
                .chunks_exact(bins)
                .enumerate()
                .map(move |(number, own)| choose(row * logits.len() + number * bins, own))
        })
    }
}

/// Where a diffusion step gets the embedding of its time.
#[derive(Clone, Copy)]
pub enum TimeEmbedding {
    Computed,
    /// In a table that was made at load.
    LookedUp,
}

/// Fourier features, an MLP, and the time's part of the first layer of the noise estimator, with its bias.
struct TimeEncoder<B: Backend> {
    frequencies: Vec<f32>,
    up: Linear<B>,
    down: Linear<B>,
    projection: Linear<B>,
}

impl<B: Backend> TimeEncoder<B> {
    /// A row of `s.stream` for each time.
    fn forward(&self, b: &B, times: impl Iterator<Item = usize>, s: &mut Scratch<B>) {
        let features = |time: usize| {
            let angles = self.frequencies.iter().map(move |frequency| TAU * time as f32 * frequency);
            angles.clone().map(f32::cos).chain(angles.map(f32::sin))
        };
        b.write(&Vec::from_iter(times.flat_map(features)), 2 * self.frequencies.len(), &mut s.normed);
        b.linear(&self.up, &s.normed, Apply(&[Activation::Silu], &mut s.hidden));
        b.linear(&self.down, &s.hidden, Store(&mut s.normed));
        b.linear(&self.projection, &s.normed, Store(&mut s.stream));
    }
}

pub struct Diffusion<B: Backend> {
    schedule: Vec<NoiseLevel>,
    time_encoder: TimeEncoder<B>,
    /// The time encoder's output for each step.
    time_table: B::Table,
    from_readout: Linear<B>,
    from_actions: Linear<B>,
    blocks: Vec<Mlp<B>>,
    out: Linear<B>,
}

impl<B: Backend> Diffusion<B> {
    fn bind(c: config::Diffusion, w: &mut Weights<B>) -> Result<Self> {
        let [up, down, projection, from_readout, from_actions, out] =
            ["time.up", "time.down", "from_time", "from_readout", "from_actions", "out"]
                .map(|name| w.linear("diffusion.", &[name]));
        let time_encoder = TimeEncoder { frequencies: w.values("diffusion.frequencies"), up, down, projection };
        let (mut s, mut table) = (Scratch::default(), Vec::new());
        time_encoder.forward(&w.backend, 0..c.steps, &mut s);
        w.backend.read(&s.stream, &mut table)?;
        Ok(Self {
            schedule: cosine_schedule(c.steps),
            time_encoder,
            time_table: w.backend.table(Tensor::from_f32(vec![c.steps, c.hidden], table)),
            from_readout,
            from_actions,
            blocks: (0..c.blocks).map(|i| Mlp::bind(w, &format!("diffusion.blocks.{i}."), Activation::Silu)).collect(),
            out,
        })
    }

    /// The noise in the actions `x`, into `s.hidden`. `s.stream` has the embedding of the time.
    fn estimate_noise(&self, b: &B, condition: &B::Buffer, x: &B::Buffer, s: &mut Scratch<B>) {
        b.add(1.0, condition, &mut s.stream);
        b.linear(&self.from_actions, x, AddTo(&mut s.stream));
        self.blocks.iter().for_each(|block| block.forward(b, s));
        b.activate(Activation::Silu, &mut s.stream);
        b.linear(&self.out, &s.stream, Store(&mut s.hidden));
    }

    /// DDPM's ancestral sampling.
    fn sample(
        &self,
        b: &B,
        c: &Config,
        pooled: &B::Buffer,
        mut noise: Noise,
        embedding: TimeEmbedding,
        s: &mut Scratch<B>,
    ) -> B::Buffer {
        let [mut x, mut condition, mut low, mut high] = <[B::Buffer; 4]>::default();
        let (count, samples, live) = (c.horizon * c.action_dim, noise.samples.len(), noise.live);
        b.linear(&self.from_readout, pooled, Store(&mut s.hidden));
        b.select(&s.hidden, &vec![0; samples], &mut condition);
        b.write(&noise.next(count), count, &mut x);
        for (time, &NoiseLevel { beta, alpha_bar }) in self.schedule.iter().enumerate().rev() {
            match embedding {
                TimeEmbedding::Computed => self.time_encoder.forward(b, std::iter::repeat_n(time, samples), s),
                TimeEmbedding::LookedUp => b.gather(&self.time_table, &vec![time as u32; samples], &mut s.stream),
            }
            self.estimate_noise(b, &condition, &x, s);

            let (z, spread) = (noise.next(count), (1.0 - alpha_bar).sqrt());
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

/// One step of DDPM's schedule.
pub struct NoiseLevel {
    pub beta: f64,
    /// The product of 1 − β up to this step.
    pub alpha_bar: f64,
}

pub fn cosine_schedule(steps: usize) -> Vec<NoiseLevel> {
    let level = |step: usize| ((step as f64 / steps as f64 + 0.008) / 1.008 * FRAC_PI_2).cos().powi(2);
    let mut alpha_bar = 1.0;
    let mut next = |step| {
        let beta = (1.0 - level(step + 1) / level(step)).min(0.999);
        alpha_bar *= 1.0 - beta;
        NoiseLevel { beta, alpha_bar }
    };
    (0..steps).map(&mut next).collect()
}
