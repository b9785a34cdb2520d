//! The backend that a model is bound to for training. It computes nothing, and notes each operation.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use relume_compute::learn::QueryKeyRanges;
use relume_compute::{
    Activation, Attention, Backend, CacheShape, Capacity, Convolution, Epilogue, Error, LerpWeights, Linear, Norm,
    Result, Site, Span, Weights, Wkv6, Wkv7, Wkv7Inputs,
};
use relume_models::ParameterStore;
use relume_models::export::Role;
use relume_models::training::Frozen;
use relume_tensor::Tensor;

use super::dropout::{Dropout, OwnedMasks};
use super::graph::{self, Node, Operation, Rows, Term, Value, Version};
use super::store::{Factors, Home, Matrix, Vector, Weight};
use crate::parameters::Layout;
use crate::random::Random;

#[derive(Default)]
pub struct Tape {
    /// By the family's own names, as the next is.
    matrices: HashMap<String, Weight>,
    /// With whether each is trained.
    vectors: HashMap<String, (Range<usize>, bool)>,
    recording: Mutex<Recording>,
}

/// The pass that is being noted.
#[derive(Default)]
pub struct Recording {
    pub nodes: Vec<Node>,
    pub dropout: Dropout,
    pub lora_dropout: f32,
    /// The rows of each example: for the encoder if there is one, and then for the decoder.
    pub sides: Vec<Vec<usize>>,
    /// An operation that has no gradient here, if the model has used one.
    pub lacking: Option<&'static str>,
    /// For each node, a stream for each of its rows, if they are tokens.
    streams: Vec<Arc<[Random]>>,
    sides_begun: usize,
}

/// Nothing is copied: a layer is the value that holds its keys and values, with the rows of each slot.
pub struct Cache {
    shape: CacheShape,
    layers: Vec<(Value, Vec<Range<usize>>)>,
}

impl Tape {
    pub fn new(layout: &Layout, frozen: &[Frozen]) -> Self {
        let (mut tape, mut values, mut tables, mut matrices) = (Self::default(), 0, 0.., 0..);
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

impl Recording {
    pub fn new(dropout: Dropout, lora_dropout: f32, sides: Vec<Vec<usize>>) -> Self {
        Self { dropout, lora_dropout, sides, ..Self::default() }
    }

    fn width(&self, x: Value) -> usize {
        self.nodes[x].shape[1]
    }

    /// A value with rows of its own.
    pub fn source(&mut self, operation: Operation, inputs: Vec<Value>, shape: [usize; 2], rows: Rows) -> Value {
        let is_trained = match &operation {
            Operation::Vector(vector) => vector.is_trained,
            &Operation::Parameter { is_trained, .. } => is_trained,
            Operation::Gather { table, .. } => table.is_trained(),
            Operation::Product { terms, .. } => terms.iter().any(|term| term.matrix.is_trained()),
            _ => false,
        };
        let needs_gradient = is_trained || inputs.iter().any(|&input| self.nodes[input].needs_gradient);
        self.streams.push(inputs.first().map(|&first| self.streams[first].clone()).unwrap_or_default());
        self.nodes.push(Node { operation, inputs, shape, rows, needs_gradient });
        self.nodes.len() - 1
    }

    /// A value with the rows of its first input.
    pub fn derive(&mut self, operation: Operation, inputs: Vec<Value>, width: usize) -> Value {
        let Node { shape: [count, _], rows, .. } = self.nodes[inputs[0]];
        self.source(operation, inputs, [count, width], rows)
    }

    /// A value with the shape of its first input.
    pub fn map(&mut self, operation: Operation, inputs: Vec<Value>) -> Value {
        let width = self.width(inputs[0]);
        self.derive(operation, inputs, width)
    }

    fn vector(&mut self, vector: &Vector) -> Value {
        self.source(Operation::Vector(vector.clone()), Vec::new(), [1, vector.places.len()], Rows::Vector)
    }

    /// The `inputs`, and after them the values of some `vectors`.
    pub fn with<'a>(&mut self, inputs: &[Value], vectors: impl IntoIterator<Item = &'a Vector>) -> Vec<Value> {
        inputs.iter().copied().chain(vectors.into_iter().map(|vector| self.vector(vector))).collect()
    }

    pub fn norm(&mut self, norm: &Norm<Tape>, columns: Range<usize>, x: Value) -> Value {
        let inputs = self.with(&[x], [&norm.scale].into_iter().chain(&norm.bias));
        self.map(Operation::Norm { columns, centred: norm.centred, epsilon: norm.epsilon }, inputs)
    }

    pub fn mix(&mut self, factor: f32, site: Option<Site>, x: Value, addend: Option<Value>) -> Value {
        if site == Some(Site::Branch) {
            // The sites of adapters count up from zero.
            let (rate, streams, site) = (self.dropout.rate, self.streams[x].clone(), !(x as u64));
            let dropped = if rate > 0.0 { self.map(Operation::Drop { rate, streams, site }, vec![x]) } else { x };
            return self.mix(factor, None, dropped, addend);
        }
        let masks = self.dropout.masks(site, self.width(x));
        if factor == 1.0 && masks.is_none() && addend.is_none() {
            return x;
        }
        self.map(Operation::Mix { factor, masks }, [x].into_iter().chain(addend).collect())
    }

    pub fn activate(&mut self, activations: &[Activation], site: Option<Site>, x: Value) -> Value {
        let width = self.width(x) / activations.len();
        let masks = self.dropout.masks(site, width);
        self.derive(Operation::Activate { activations: activations.to_vec(), masks }, vec![x], width)
    }

    /// The parts' results side by side. If they are `apart`, so are their inputs.
    pub fn product(&mut self, linear: &Linear<Tape>, x: Value, is_apart: bool) -> Value {
        let (mut terms, mut biases, mut adapted) = (Vec::new(), Vec::new(), Vec::new());
        let (mut first_input, mut first_output) = (0, 0);
        for part in &linear.parts {
            let term = Term { matrix: part.matrix.base, input: 0, first_input, first_output };
            terms.push(term);
            biases.extend(part.bias.as_ref().map(|bias| (first_output, bias)));
            adapted.extend(part.matrix.factors.map(|factors| (term, factors)));
            (first_input, first_output) = (if is_apart { term.inputs().end } else { 0 }, term.outputs().end);
        }
        let mut inputs = vec![x];
        if !adapted.is_empty() {
            inputs.push(self.reduce(&adapted, x));
            let mut first_input = 0;
            for (base, Factors { b, .. }) in adapted {
                terms.push(Term { matrix: b, input: 1, first_input, ..base });
                first_input += b.inputs;
            }
        }
        let (biases, vectors): (_, Vec<_>) = biases.into_iter().unzip();
        let inputs = self.with(&inputs, vectors);
        self.derive(Operation::Product { terms, biases }, inputs, first_output)
    }

    /// LoRA's `scale · a · dropout(x)` of each adapted term, side by side.
    fn reduce(&mut self, adapted: &[(Term, Factors)], x: Value) -> Value {
        let (mut inputs, mut terms, mut scales) = (Vec::new(), Vec::new(), Vec::new());
        for &(base, Factors { a, scale, .. }) in adapted {
            if let (Home::Frozen(site), true) = (base.matrix.home, self.lora_dropout > 0.0) {
                let (rate, streams) = (self.lora_dropout, self.streams[x].clone());
                inputs.push(self.map(Operation::Drop { rate, streams, site: site as u64 }, vec![x]));
            } else {
                inputs = vec![x];
            }
            terms.push(Term { matrix: a, input: inputs.len() - 1, first_output: scales.len(), ..base });
            scales.resize(scales.len() + a.outputs, scale);
        }
        let reduced = self.derive(Operation::Product { terms, biases: Vec::new() }, inputs, scales.len());
        let masks = Some(OwnedMasks::of_columns(scales, self.nodes[x].shape[0]));
        self.map(Operation::Mix { factor: 1.0, masks }, vec![reduced])
    }

    fn wkv(&mut self, inputs: &[Value], own: &[&Vector], norm: &Norm<Tape>, with: graph::Wkv) -> Value {
        assert!(norm.centred && norm.bias.is_some(), "the heads of a WKV have a layer norm");
        let inputs = self.with(inputs, own.iter().copied().chain([&norm.scale]).chain(&norm.bias));
        self.derive(Operation::Wkv(with), inputs, norm.scale.places.len())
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
        let shape = [values.len() / width, width];
        *out = self.lock().source(Operation::Constant(values.to_vec()), Vec::new(), shape, Rows::Constant);
    }

    /// It begins a side of the model.
    fn gather(&self, table: &Matrix, ids: &[u32], out: &mut Value) {
        let tape = &mut *self.lock();
        let (operation, side) = (Operation::Gather { table: *table, ids: ids.to_vec() }, tape.sides_begun);
        *out = tape.source(operation, Vec::new(), [ids.len(), table.inputs], Rows::Tokens(side));
        (tape.dropout.lengths, tape.sides_begun) = (tape.sides[side].clone(), side + 1);
        tape.streams[*out] = tape.dropout.of_rows(side);
    }

    fn select(&self, x: &Value, rows: &[u32], out: &mut Value) {
        let tape = &mut *self.lock();
        let shape = [rows.len(), tape.width(*x)];
        *out = tape.source(Operation::Select(rows.to_vec()), vec![*x], shape, Rows::Labelled);
        tape.streams[*out] = rows.iter().filter_map(|&row| tape.streams[*x].get(row as usize).copied()).collect();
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
        let (&Attention { heads, scale, soft_cap, mask, bias, dropout }, (memory, keys)) = (with, &cache.layers[layer]);
        let (CacheShape { heads: key_value_heads, head_size, .. }, tape) = (cache.shape, &mut *self.lock());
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
