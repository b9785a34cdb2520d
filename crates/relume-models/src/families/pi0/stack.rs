//! Gemma's layers, with no causal mask and with their norms kept apart, as pi0.5's change from step to step.

use relume_compute::Epilogue::{AddGated, AddTo, Store};
use relume_compute::{Backend, Linear, Mask, Norm, Span};
use relume_diagnostic::Result;
use relume_tensor::Tensor;

use super::config::EPSILON;
use crate::contract::Weights;
use crate::families::gemma;
use crate::layers::causal::{Config, GatedMlp, SelfAttention};
use crate::layers::rope::Rotary;
use crate::layers::stack::{Length, Pass, Scratch};

pub struct Stack<B: Backend> {
    layers: Vec<(SelfAttention<B>, GatedMlp<B>)>,
    rotary: Rotary,
}

/// Two for each layer, and then the final one.
pub struct Norms<B: Backend> {
    norms: Vec<Norm<B>>,
    /// A row for each norm, which multiplies the branch that it feeds.
    gates: Option<B::Table>,
}

/// The keys and values of the prefix, and after them those of the suffix.
pub struct Caches<B: Backend> {
    pub own: B::Cache,
    /// Empty, as there is no cross-attention.
    pub sources: B::Cache,
}

fn norm_names(c: &Config) -> impl Iterator<Item = String> {
    (0..c.layers).flat_map(|index| [format!("{index}.norm"), format!("{index}.mlp_norm")]).chain(["norm".into()])
}

impl<B: Backend> Norms<B> {
    pub fn plain(c: &Config, w: &mut Weights<B>) -> Self {
        Self { norms: norm_names(c).map(|name| gemma::norm(c, w, &name)).collect(), gates: None }
    }

    /// Adaptive norms, worked out for each row of `conditions`. Their matrices are then not needed again.
    pub fn adaptive(c: &Config, w: &mut Weights<B>, conditions: &B::Buffer, steps: usize) -> Result<Vec<Self>> {
        let (b, mut product) = (w.backend.clone(), B::Buffer::default());
        let mut all = Vec::from_iter((0..steps).map(|_| (Vec::new(), Vec::new())));
        for name in norm_names(c) {
            let (dense, mut values) = (w.linear("", &[&name]), Vec::new());
            b.linear(&dense, conditions, Store(&mut product));
            b.read(&product, &mut values)?;
            for ((norms, gates), row) in all.iter_mut().zip(values.chunks_exact(3 * c.width)) {
                let [scale, shift, gate] = std::array::from_fn(|third| &row[third * c.width..][..c.width]);
                let scale = b.vector(scale.iter().map(|scale| 1.0 + scale).collect());
                norms.push(Norm { scale, bias: Some(b.vector(shift.to_vec())), centred: false, epsilon: EPSILON });
                gates.extend_from_slice(gate);
            }
        }
        let table = |gates: Vec<f32>| Tensor::from_f32(vec![gates.len() / c.width, c.width], gates);
        Ok(all.into_iter().map(|(norms, gates)| Self { norms, gates: Some(b.table(table(gates))) }).collect())
    }

    /// `stream += gate · linear(x)`, for the branch that norm `index` fed. `spare` is overwritten.
    fn add(
        &self,
        b: &B,
        index: usize,
        rows: usize,
        linear: &Linear<B>,
        x: &B::Buffer,
        [spare, stream]: [&mut B::Buffer; 2],
    ) {
        let Some(gates) = &self.gates else { return b.linear(linear, x, AddTo(stream)) };
        b.gather(gates, &vec![index as u32; rows], spare);
        b.linear(linear, x, AddGated { gate: spare, out: stream });
    }
}

impl<B: Backend> Stack<B> {
    pub fn bind(c: &Config, w: &mut Weights<B>) -> Result<Self> {
        let mut layer = |index| {
            let mut attention = SelfAttention::bind(c, w, index, gemma::norm);
            attention.mask = Mask::None;
            (attention, GatedMlp::bind(c, w, index))
        };
        Ok(Self { layers: (0..c.layers).map(&mut layer).collect(), rotary: c.rotary()? })
    }

    /// Runs the rows of `s.stream`, which see each other and the cache before them, and leaves their keys and values.
    pub fn fill_cache(&self, b: &B, norms: &Norms<B>, span: Span, caches: &mut Caches<B>, s: &mut Scratch<B>) {
        self.run(b, norms, span, caches, s, false);
    }

    /// The same, and gives their outputs in `s.normed`.
    pub fn forward(&self, b: &B, norms: &Norms<B>, span: Span, caches: &mut Caches<B>, s: &mut Scratch<B>) {
        self.run(b, norms, span, caches, s, true);
    }

    fn run(&self, b: &B, norms: &Norms<B>, span: Span, caches: &mut Caches<B>, s: &mut Scratch<B>, is_whole: bool) {
        let (spans, Caches { own: cache, sources }) = (&[span], caches);
        let lengths = &[Length { prompt: span.keys, is_long: false }];
        let pass = &mut Pass { spans, lengths, cache, source_spans: &[], sources, wanted: None };
        self.rotary.write_angles(b, spans, lengths, &mut s.angles[0]);
        for (index, (attention, mlp)) in self.layers.iter().enumerate() {
            b.norm(&norms.norms[2 * index], &s.stream, &mut s.normed);
            attention.attend(b, pass, s);
            if !is_whole && index + 1 == self.layers.len() {
                return;
            }
            norms.add(b, 2 * index, span.rows, &attention.out, &s.attended, [&mut s.qkv, &mut s.stream]);

            b.norm(&norms.norms[2 * index + 1], &s.stream, &mut s.normed);
            mlp.expand(b, s);
            norms.add(b, 2 * index + 1, span.rows, &mlp.down, &s.hidden, [&mut s.qkv, &mut s.stream]);
        }
        b.norm(&norms.norms[2 * self.layers.len()], &s.stream, &mut s.normed);
    }
}
