//! The backend that a model is bound to for training. It computes nothing, and records each operation.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use relume_compute::learn::QueryKeyRanges;
use relume_compute::{
    Activation, Attention, Backend, CacheShape, Capacity, Convolution, Epilogue, Error, LerpWeights, Linear, Norm,
    Result, Site, Span, Weights, Wkv6, Wkv7, Wkv7Inputs,
};
use relume_models::ParameterStore;
use relume_models::export::Role;
use relume_models::training::Frozen;
use relume_tensor::Tensor;

use super::graph::{self, Operation, Value, Version};
use super::record::Recording;
use super::store::{Factors, Home, Matrix, Vector, Weight};
use crate::parameters::Layout;

#[derive(Default)]
pub struct Tape {
    /// By the family's own names.
    matrices: HashMap<String, Weight>,
    /// The place of each small parameter, and whether it is trained.
    vectors: HashMap<String, (Range<usize>, bool)>,
    recording: Mutex<Recording>,
}

/// Nothing is copied: a layer is the value that holds its keys and values, with the rows of each slot.
pub struct Cache {
    shape: CacheShape,
    layers: Vec<(Value, Vec<Range<usize>>)>,
}

impl Tape {
    pub fn new(layout: &Layout, frozen: &[Frozen]) -> Self {
        let mut tape = Self::default();
        // Each kind of frozen parameter is numbered by itself.
        let (mut values, mut tables, mut matrices) = (0, 0.., 0..);
        for Frozen { name, shape, role, .. } in frozen {
            let counter = match role {
                Role::Values => {
                    let start = values;
                    values += shape.iter().product::<usize>();
                    tape.vectors.insert(name.clone(), (start..values, false));
                    continue;
                }
                Role::Embedding => &mut tables,
                _ => &mut matrices,
            };
            let base = Matrix { outputs: shape[0], inputs: shape[1], home: Home::Frozen(counter.next().unwrap_or(0)) };
            tape.matrices.insert(name.clone(), Weight { base, factors: None });
        }
        let mut last_a = None;
        for (master, range) in &layout.masters {
            if master.role == Role::Values {
                tape.vectors.insert(master.name.clone(), (range.clone(), true));
                continue;
            }
            let home = Home::Trained { start: range.start, is_transposed: master.transposed };
            let base = Matrix { outputs: master.shape[0], inputs: master.shape[1], home };
            match &master.factor {
                Some(factor) if factor.is_a => last_a = Some(base),
                Some(factor) => {
                    let adapted = tape.matrices.get_mut(&factor.of).expect("factors belong to a frozen matrix");
                    adapted.factors = last_a.take().map(|a| Factors { a, b: base, scale: factor.scale });
                }
                None => {
                    let names = master.tied.iter().chain([&master.name]);
                    tape.matrices.extend(names.map(|name| (name.clone(), Weight { base, factors: None })));
                }
            }
        }
        tape
    }

    pub fn lock(&self) -> MutexGuard<'_, Recording> {
        self.recording.lock().expect("no operation has panicked")
    }

    /// The place of a small parameter, and whether that is among the weights and not the frozen values.
    pub fn values(&self, name: &str) -> Option<(Range<usize>, bool)> {
        self.vectors.get(name).cloned()
    }

    fn lack(&self, operation: &'static str) {
        self.lock().lacking.get_or_insert(operation);
    }
}

impl ParameterStore for Tape {
    fn lend_vector(&self, names: &[&str], places: Option<&[usize]>, offset: f32) -> Vector {
        let all: Vec<_> = names.iter().flat_map(|&name| self.vectors[name].0.clone()).collect();
        let picked = places.map(|places| places.iter().map(|&place| all[place]).collect());
        Vector { places: picked.unwrap_or_else(|| all.into()), is_trained: self.vectors[names[0]].1, offset }
    }

    fn lend_table(&self, name: &str) -> Matrix {
        self.matrices[name].base
    }

    fn lend_matrix(&self, name: &str) -> Weight {
        self.matrices[name]
    }
}

/// The rows of each span, which must be a whole sequence.
fn rows(spans: &[Span]) -> Vec<Range<usize>> {
    assert!(spans.iter().enumerate().all(|(slot, span)| (span.slot, span.position) == (slot, 0)));
    spans.iter().scan(0, |next, span| Some(std::mem::replace(next, *next + span.rows)..*next)).collect()
}

impl Backend for Tape {
    type Buffer = Value;
    type Vector = Vector;
    type Table = Matrix;
    type Matrix = Weight;
    type Cache = Cache;

    fn cache(&self, shape: CacheShape) -> Cache {
        Cache { shape, layers: vec![Default::default(); shape.layers] }
    }

    fn reserve(&self, _: &mut Cache, _slot: usize, _: Capacity) -> Result<()> {
        Ok(())
    }

    fn write(&self, values: &[f32], width: usize, out: &mut Value) {
        *out = self.lock().constant(values.to_vec(), width);
    }

    fn gather(&self, table: &Matrix, ids: &[u32], out: &mut Value) {
        *out = self.lock().embed(*table, ids);
    }

    fn select(&self, x: &Value, rows: &[u32], out: &mut Value) {
        *out = self.lock().select(*x, rows);
    }

    fn add(&self, factor: f32, x: &Value, out: &mut Value) {
        *out = self.lock().mix(factor, None, *x, Some(*out));
    }

    fn activate(&self, activation: Activation, x: &mut Value) {
        *x = self.lock().activate(&[activation], None, *x);
    }

    fn scale(&self, factor: f32, x: &mut Value) {
        *x = self.lock().mix(factor, None, *x, None);
    }

    fn dropout(&self, site: Site, x: &mut Value) {
        *x = self.lock().mix(1.0, Some(site), *x, None);
    }

    fn norm(&self, norm: &Norm<Self>, x: &Value, out: &mut Value) {
        *out = self.lock().norm(norm, 0..norm.scale.places.len(), *x);
    }

    fn norm_heads(&self, norm: &Norm<Self>, columns: Range<usize>, x: &mut Value) {
        *x = self.lock().norm(norm, columns, *x);
    }

    fn linear(&self, linear: &Linear<Self>, x: &Value, epilogue: Epilogue<'_, Self>) {
        let tape = &mut *self.lock();
        let (y, site) = (tape.product(linear, *x, false), linear.dropout);
        match epilogue {
            Epilogue::Store(out) => *out = tape.mix(1.0, site, y, None),
            Epilogue::AddTo(out) => *out = tape.mix(1.0, site, y, Some(*out)),
            Epilogue::Apply(activations, out) => *out = tape.activate(activations, site, y),
            Epilogue::AddGated { gate, out } => {
                let gated = tape.map(Operation::Gate, vec![y, *gate]);
                *out = tape.mix(1.0, site, gated, Some(*out));
            }
        }
    }

    fn linear_apart(&self, linear: &Linear<Self>, activations: &[Activation], x: &Value, out: &mut Value) {
        let tape = &mut *self.lock();
        *out = tape.product(linear, *x, true);
        if activations.iter().any(|&activation| activation != Activation::Identity) {
            let runs = activations.iter().copied().zip(linear.parts.iter().map(|part| part.matrix.base.outputs));
            *out = tape.map(Operation::ActivateApart(runs.collect()), vec![*out]);
        }
    }

    fn rope(&self, angles: &Value, heads: usize, head_size: usize, x: &mut Value) {
        *x = self.lock().map(Operation::Rope([heads, head_size]), vec![*x, *angles]);
    }

    fn append_kv(&self, x: &Value, spans: &[Span], cache: &mut Cache, layer: usize) {
        cache.layers[layer] = (*x, rows(spans));
    }

    fn attend(
        &self,
        with: &Attention<'_, Self>,
        x: &Value,
        spans: &[Span],
        cache: &Cache,
        layer: usize,
        out: &mut Value,
    ) {
        let &Attention { heads, scale, soft_cap, mask, bias, dropout } = with;
        let CacheShape { heads: key_value_heads, head_size, .. } = cache.shape;
        let (memory, keys) = &cache.layers[layer];
        let tape = &mut *self.lock();
        let sequences =
            rows(spans).into_iter().zip(keys.clone()).map(|(queries, keys)| QueryKeyRanges { queries, keys });
        let sequences: Vec<_> = sequences.collect();
        let dropout = tape.dropout.of_keys(dropout, heads, &sequences);
        let attention = graph::Attention {
            sequences,
            heads,
            key_value_heads,
            head_size,
            scale,
            soft_cap,
            mask,
            visible: None,
            dropout,
        };
        let inputs = tape.with(&[*x, *memory], bias.map(|bias| &bias.table));
        *out = tape.derive(Operation::Attend(attention), inputs, heads * head_size);
    }

    fn shift(&self, x: &Value, spans: &[Span], _carried: &mut Value, out: &mut Value) {
        *out = self.lock().map(Operation::Shift(rows(spans)), vec![*x]);
    }

    fn lerp(&self, from: &Value, to: &Value, weights: LerpWeights<'_, Self>, out: &mut Value) {
        let tape = &mut *self.lock();
        let weights = match weights {
            LerpWeights::Fixed(vector) => tape.vector(vector),
            LerpWeights::Rows(rows) => *rows,
        };
        *out = tape.derive(Operation::Lerp, vec![*from, *to, weights], tape.width(weights));
    }

    fn wkv6(&self, with: &Wkv6<Self>, x: &Value, decay: &Value, spans: &[Span], _state: &mut Value, out: &mut Value) {
        let version = Version::Six { clamps_keys: with.clamps_keys };
        let wkv = graph::Wkv { sequences: rows(spans), head_size: with.head_size, epsilon: with.norm.epsilon, version };
        *out = self.lock().wkv(&[*x, *decay], &[&with.bonus], &with.norm, wkv);
    }

    fn wkv7(&self, with: &Wkv7<Self>, x: Wkv7Inputs<'_, Self>, spans: &[Span], _state: &mut Value, out: &mut Value) {
        let version = Version::Seven { key_epsilon: with.key_epsilon };
        let wkv = graph::Wkv { sequences: rows(spans), head_size: with.head_size, epsilon: with.norm.epsilon, version };
        *out = self.lock().wkv(&[*x.rk, *x.v, *x.wag], &[&with.k_k, &with.k_a, &with.r_k], &with.norm, wkv);
    }

    /// What a model hands out is its logits, so this is where the loss goes.
    fn read(&self, x: &Value, _: &mut Vec<f32>) -> Result<()> {
        self.lock().derive(Operation::Loss, vec![*x], 0);
        Ok(())
    }

    fn vector(&self, values: Vec<f32>) -> Vector {
        self.lack("a parameter that is worked out as it loads");
        Vector { places: vec![0; values.len()].into(), ..Vector::default() }
    }

    fn table(&self, rows: Tensor) -> Matrix {
        self.lack("a table that is worked out as it loads");
        Matrix { outputs: rows.shape()[0], inputs: rows.shape()[1], home: Home::Frozen(0) }
    }

    fn matrix(&self, _: &Weights<'_>) -> Result<Weight> {
        Err(Error::Unavailable("a matrix that is worked out as it loads cannot be trained".into()))
    }

    fn argmax(&self, _: &Linear<Self>, _: &Value, _: &mut Vec<u32>) -> Result<()> {
        self.lack("an argmax");
        Ok(())
    }

    fn fork_slot(&self, _: &mut Cache, _: usize, _: usize, _: Capacity) -> Result<()> {
        self.lack("a copy of a KV cache");
        Ok(())
    }

    fn copy_row(&self, _: usize, _: usize, _: &mut Value) {
        self.lack("a copy of a row");
    }

    fn place(&self, _: &Value, _: usize, _: usize, _: &mut Value) {
        self.lack("a concatenation");
    }

    fn clamp(&self, _: &Value, _: &Value, _: &mut Value) {
        self.lack("a clamp");
    }

    fn norm_groups(&self, _: &Norm<Self>, _: usize, _: Activation, _: &mut Value) {
        self.lack("a group norm");
    }

    fn convolve(&self, _: &Convolution, _: &Linear<Self>, _: &Value, _: Epilogue<'_, Self>) {
        self.lack("a convolution");
    }
}
