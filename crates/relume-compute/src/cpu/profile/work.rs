//! The arithmetic and the bytes that an operation cannot do without.

use std::ops::Add;

use crate::cpu::Cpu;
use crate::cpu::argmax::MOST_ROWS;
use crate::cpu::matrix::{Matrix, Packed};
use crate::{Attention, CacheShape, Convolution, Linear, Part, Span};

/// Calls that are counted together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Operation {
    /// Such as `linear` or `attention`.
    pub name: &'static str,
    /// The tokens or pixels of a call.
    pub rows: usize,
    /// The inputs and the outputs of a product.
    pub shape: Option<[usize; 2]>,
}

/// A multiplication and an addition count as two operations.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// In floats.
    pub float_operations: f64,
    /// In bytes.
    pub integer_operations: f64,
    /// Of weights, caches and state. Activations are taken to stay in the processor's cache.
    pub bytes: f64,
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            float_operations: self.float_operations + other.float_operations,
            integer_operations: self.integer_operations + other.integer_operations,
            bytes: self.bytes + other.bytes,
        }
    }
}

impl Cost {
    fn floats(products: usize, bytes: usize) -> Self {
        Self { float_operations: 2.0 * products as f64, integer_operations: 0.0, bytes: bytes as f64 }
    }

    fn of(rows: usize, matrix: &Matrix) -> Self {
        let floats = Self::floats(rows * matrix.inputs * matrix.outputs, matrix.bytes().len());
        match matrix.packed {
            Packed::Integers(..) => {
                Self { float_operations: 0.0, integer_operations: floats.float_operations, ..floats }
            }
            _ => floats,
        }
    }
}

pub struct Work {
    pub operation: Operation,
    pub cost: Cost,
}

impl Work {
    /// Work on activations alone, which has no limit but the cache's.
    pub fn rows(name: &'static str, rows: usize) -> Self {
        Self { operation: Operation { name, rows, shape: None }, cost: Cost::default() }
    }

    pub fn floats(name: &'static str, rows: usize, [inputs, outputs]: [usize; 2]) -> Self {
        let cost = Cost::floats(rows * inputs * outputs, 0);
        Self { operation: Operation { name, rows, shape: Some([inputs, outputs]) }, cost }
    }

    pub fn integers(name: &'static str, rows: usize, shape: [usize; 2]) -> Self {
        let Self { operation, cost } = Self::floats(name, rows, shape);
        Self { operation, cost: Cost { integer_operations: cost.float_operations, ..Cost::default() } }
    }

    pub fn product<'a>(name: &'static str, rows: usize, parts: impl IntoIterator<Item = &'a Part<Cpu>>) -> Self {
        let (mut shape, mut cost) = (None, Cost::default());
        for Part { matrix, .. } in parts {
            let [inputs, outputs] = shape.get_or_insert([matrix.inputs, 0]);
            *outputs += if matrix.inputs == *inputs { matrix.outputs } else { 0 };
            cost = cost + Cost::of(rows, matrix);
        }
        Self { operation: Operation { name, rows, shape }, cost }
    }

    pub fn convolution(convolution: &Convolution, rows: usize, linear: &Linear<Cpu>) -> Self {
        let [before, after] = [convolution.size, convolution.output_size()].map(|[height, width]| height * width);
        Self::product("convolution", rows / before * after, &linear.parts)
    }

    pub fn choice(rows: usize, head: &Linear<Cpu>) -> Self {
        let work = Self::product("best token", rows, &head.parts);
        let screen = head.parts[0].matrix.screen.as_ref().filter(|_| rows <= MOST_ROWS);
        Self { cost: screen.map_or(work.cost, |screen| Cost::of(2 * rows, &screen.matrix)), ..work }
    }

    pub fn attention(attention: &Attention<'_, Cpu>, spans: &[Span], cache: CacheShape) -> Self {
        let seen = |span: &Span| {
            let positions = span.position..span.position + span.rows;
            positions.map(|position| attention.mask.visible(position, span.keys).len()).sum::<usize>()
        };
        let products = 2 * attention.heads * cache.head_size * spans.iter().map(seen).sum::<usize>();
        let values = 2 * cache.heads * cache.head_size * spans.iter().map(|span| span.keys).sum::<usize>();
        let cost = match cache.compact {
            // A product of words takes as long as two of bytes.
            true => {
                Cost { float_operations: 0.0, integer_operations: 4.0 * products as f64, bytes: 2.0 * values as f64 }
            }
            false => Cost::floats(products, 4 * values),
        };
        Self { cost, ..Self::rows("attention", rows_of(spans)) }
    }

    /// Each token takes so many `products` for each element of a `state`.
    pub fn wkv(products: usize, spans: &[Span], state: usize) -> Self {
        let rows = rows_of(spans);
        Self { cost: Cost::floats(products * rows * state, 4 * spans.len() * state), ..Self::rows("wkv", rows) }
    }
}

fn rows_of(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.rows).sum()
}
