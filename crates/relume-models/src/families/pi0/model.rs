//! The whole model. The prefix of pictures and prompt runs once, and each step of the sampler attends to it.

use std::sync::Arc;

use relume_compute::{Backend, CacheShape, Capacity, Span};
use relume_diagnostic::{Diagnostic, Result};

use super::config::Pi0;
use super::expert::Expert;
use super::siglip::Siglip;
use super::stack::{Caches, Norms, Stack};
use crate::contract::Weights;
use crate::contract::policy::Key;
use crate::layers::stack::Scratch;

pub struct Model<B: Backend> {
    backend: Arc<B>,
    pub config: Pi0,
    vision: Siglip<B>,
    embedding: B::Table,
    backbone: Stack<B>,
    backbone_norms: Norms<B>,
    expert: Expert<B>,
    cache: CacheShape,
}

/// What the model sees. Masked cameras and padding take no position, and so are simply left out.
pub struct Inputs<'a> {
    /// Each `[image_size, image_size, 3]`, in the order of the cameras.
    pub pictures: &'a [&'a [u8]],
    pub prompt: &'a [u32],
    /// Normalised, and padded to `action_dim`.
    pub state: &'a [f32],
}

/// The memory that one robot's chunks are worked out in.
pub struct Workspace<B: Backend> {
    scratch: Scratch<B>,
    vision: B::Cache,
    caches: Caches<B>,
    /// The tokens before the actions, once they are in the cache.
    cached: Option<usize>,
    /// `[horizon, action_dim]`.
    actions: B::Buffer,
}

impl<B: Backend> Model<B> {
    pub fn bind(c: &Pi0, mut w: Weights<B>) -> Result<Self> {
        w.backend.check_head_size(c.head_size)?;
        let (gemma, backbone) = (c.gemma(c.width, c.hidden), &mut w.within("backbone."));
        Ok(Self {
            vision: Siglip::bind(c, w.within("vision."))?,
            embedding: w.table("embedding"),
            backbone: Stack::bind(&gemma, backbone)?,
            backbone_norms: Norms::plain(&gemma, backbone),
            expert: Expert::bind(c, &mut w)?,
            cache: CacheShape {
                layers: c.layers,
                heads: c.key_value_heads,
                head_size: c.head_size,
                compact: w.quantized_matrices > 0,
            },
            config: c.clone(),
            backend: w.backend,
        })
    }

    pub fn workspace(&self) -> Workspace<B> {
        let (b, shape) = (&*self.backend, self.cache);
        Workspace {
            scratch: Scratch::default(),
            vision: b.cache(self.vision.cache),
            caches: Caches { own: b.cache(shape), sources: b.cache(shape) },
            cached: None,
            actions: B::Buffer::default(),
        }
    }

    /// Runs all that no action affects.
    pub fn observe(&self, Inputs { pictures, prompt, state }: Inputs<'_>, work: &mut Workspace<B>) -> Result<()> {
        let (b, c, s) = (&*self.backend, &self.config, &mut work.scratch);
        if let Some(id) = prompt.iter().find(|&&id| id as usize >= c.vocabulary) {
            let cause = format!("the prompt has the id {id}, and the model's vocabulary has {} ids", c.vocabulary);
            return Err(Diagnostic::input(cause).remedy("use the tokenizer that it was trained with"));
        }
        let image_rows = pictures.len() * c.image_tokens();
        let rows = image_rows + prompt.len();
        let room = rows + 1 + c.horizon;
        work.cached = None;
        // With room for any prompt, so that the cache is made once.
        let capacity = Capacity { held: 0, certain: room, possible: room.max(room - prompt.len() + c.prompt_tokens) };
        b.reserve(&mut work.caches.own, 0, capacity)?;

        match pictures {
            [] => s.stream = B::Buffer::default(),
            _ => self.vision.forward(b, c, pictures, &mut work.vision, s)?,
        }
        if !prompt.is_empty() {
            b.gather(&self.embedding, prompt, &mut s.normed);
            b.scale((c.width as f32).sqrt(), &mut s.normed);
            b.place(&s.normed, image_rows, rows, &mut s.stream);
        }
        if rows > 0 {
            let span = Span { rows, position: 0, slot: 0, keys: rows };
            self.backbone.fill_cache(b, &self.backbone_norms, span, &mut work.caches, s);
        }
        work.cached = Some(self.expert.read_state(b, state, rows, &mut work.caches, s));
        Ok(())
    }

    /// Euler's steps from noise to normalised actions, `[horizon, action_dim]`, for what was last observed. The noise
    /// is that of row `row` of so many `rows`.
    pub fn sample(&self, key: Key, row: usize, rows: usize, work: &mut Workspace<B>) -> Result<Vec<f32>> {
        let (b, c, x) = (&*self.backend, &self.config, &mut work.actions);
        let cached =
            work.cached.ok_or_else(|| Diagnostic::input("the last observation failed").remedy("step again"))?;
        let span = Span { rows: c.horizon, position: cached, slot: 0, keys: cached + c.horizon };
        let count = c.horizon * c.action_dim;
        b.write(
            &Vec::from_iter((0..count).map(|index| key.normal(row * count + index, rows * count))),
            c.action_dim,
            x,
        );
        for step in 0..c.steps {
            self.expert.velocity(b, x, step, span, &mut work.caches, &mut work.scratch);
            b.add(-(c.steps as f32).recip(), &work.scratch.hidden, x);
        }
        let mut actions = Vec::new();
        b.read(x, &mut actions)?;
        Ok(actions)
    }
}
