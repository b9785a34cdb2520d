//! The graph of a pass, as it is recorded.

use std::ops::Range;
use std::sync::Arc;

use relume_compute::{Activation, Linear, Norm, Site};

use super::backend::Tape;
use super::dropout::{Dropout, OwnedMasks};
use super::graph::{self, Node, Operation, Rows, Term, Value};
use super::store::{Factors, Home, Matrix, Vector};
use crate::random::Random;

#[derive(Default)]
pub struct Recording {
    pub nodes: Vec<Node>,
    pub dropout: Dropout,
    lora_dropout: f32,
    /// The rows of each example: for the encoder if there is one, and then for the decoder.
    sides: Vec<Vec<usize>>,
    /// An operation that has no gradient here, if the model has used one.
    pub lacking: Option<&'static str>,
    /// For each node, a stream for each of its rows, if they are tokens.
    streams: Vec<Arc<[Random]>>,
    sides_begun: usize,
}

impl Recording {
    pub fn new(dropout: Dropout, lora_dropout: f32, sides: Vec<Vec<usize>>) -> Self {
        Self { dropout, lora_dropout, sides, ..Self::default() }
    }

    pub fn width(&self, x: Value) -> usize {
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

    pub fn constant(&mut self, values: Vec<f32>, width: usize) -> Value {
        let shape = [values.len() / width, width];
        self.source(Operation::Constant(values), Vec::new(), shape, Rows::Constant)
    }

    pub fn vector(&mut self, vector: &Vector) -> Value {
        self.source(Operation::Vector(vector.clone()), Vec::new(), [1, vector.places.len()], Rows::Vector)
    }

    /// The `inputs`, and after them the values of some `vectors`.
    pub fn with<'a>(&mut self, inputs: &[Value], vectors: impl IntoIterator<Item = &'a Vector>) -> Vec<Value> {
        inputs.iter().copied().chain(vectors.into_iter().map(|vector| self.vector(vector))).collect()
    }

    /// Looks up the ids of the encoder or the decoder, which begins that side of the model.
    pub fn embed(&mut self, table: Matrix, ids: &[u32]) -> Value {
        let side = self.sides_begun;
        self.sides_begun += 1;
        let operation = Operation::Gather { table, ids: ids.to_vec() };
        let embedded = self.source(operation, Vec::new(), [ids.len(), table.inputs], Rows::Tokens(side));
        self.dropout.lengths = self.sides[side].clone();
        self.streams[embedded] = self.dropout.of_rows(side);
        embedded
    }

    /// Picks the rows that have a label.
    pub fn select(&mut self, x: Value, rows: &[u32]) -> Value {
        let shape = [rows.len(), self.width(x)];
        let selected = self.source(Operation::Select(rows.to_vec()), vec![x], shape, Rows::Labelled);
        self.streams[selected] = rows.iter().filter_map(|&row| self.streams[x].get(row as usize).copied()).collect();
        selected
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

    /// The parts' results side by side. With `is_apart`, so are their inputs.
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
            inputs.push(self.down_project(&adapted, x));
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
    fn down_project(&mut self, adapted: &[(Term, Factors)], x: Value) -> Value {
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
        let projected = self.derive(Operation::Product { terms, biases: Vec::new() }, inputs, scales.len());
        let masks = Some(OwnedMasks::of_columns(scales, self.nodes[x].shape[0]));
        self.map(Operation::Mix { factor: 1.0, masks }, vec![projected])
    }

    pub fn wkv(&mut self, inputs: &[Value], own: &[&Vector], norm: &Norm<Tape>, with: graph::Wkv) -> Value {
        assert!(norm.centred && norm.bias.is_some(), "the heads of a WKV have a layer norm");
        let inputs = self.with(inputs, own.iter().copied().chain([&norm.scale]).chain(&norm.bias));
        self.derive(Operation::Wkv(with), inputs, norm.scale.places.len())
    }
}
