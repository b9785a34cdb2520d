//! Changes of shape and of layout. They copy only where strides cannot say the same.

use std::collections::HashMap;
use std::ops::Range;

use super::{Kernel, Plan, Step, Value, check_size};
use crate::Checked;

impl Value {
    pub fn shape(&self) -> &[usize] {
        self.view.shape()
    }

    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The size of the last axis.
    pub fn width(&self) -> usize {
        self.shape()[self.rank() - 1]
    }

    pub fn elements(&self) -> usize {
        self.view.elements()
    }

    pub fn permuted(self, order: &[usize]) -> Self {
        Self { view: self.view.permuted(order), ..self }
    }

    pub fn swapped(self, a: usize, b: usize) -> Self {
        let mut order: Vec<_> = (0..self.rank()).collect();
        order.swap(a, b);
        self.permuted(&order)
    }

    /// With its last two axes exchanged.
    pub fn transposed(self) -> Self {
        self.swapped(self.rank() - 2, self.rank() - 1)
    }

    pub fn sliced(self, axis: usize, range: Range<usize>) -> Self {
        Self { view: self.view.sliced(axis, range), ..self }
    }

    /// One of `parts` equal pieces of an axis.
    pub fn part(self, axis: usize, index: usize, parts: usize) -> Self {
        let size = self.shape()[axis] / parts;
        self.sliced(axis, index * size..(index + 1) * size)
    }

    /// With axes of size 1 repeated to fill `shape`.
    pub fn stretched(self, shape: &[usize]) -> Self {
        Self { view: self.view.stretched(shape), ..self }
    }

    /// Under a shape that only adds or drops axes of size 1, cuts axes up, or joins dense ones.
    pub fn viewed(self, shape: &[usize]) -> Self {
        Self { view: self.view.reshaped(shape).expect("strides can say that"), ..self }
    }

    /// With axes of size 1 before its own, up to `rank`.
    pub fn raised(self, rank: usize) -> Self {
        self.viewed(&[&vec![1; rank - self.rank()], self.shape()].concat())
    }

    /// With axes of size 1 after its own, up to `rank`.
    pub fn extended(self, rank: usize) -> Self {
        self.viewed(&[self.shape(), &vec![1; rank - self.rank()]].concat())
    }

    /// Its shape, with another size on one axis.
    pub fn shape_with(&self, axis: usize, size: usize) -> Vec<usize> {
        [&self.shape()[..axis], &[size], &self.shape()[axis + 1..]].concat()
    }

    /// Whether it is stretched along some axis.
    pub(super) fn repeats(&self) -> bool {
        self.shape().iter().zip(self.view.strides()).any(|(&size, &stride)| size > 1 && stride == 0)
    }

    /// The order of its axes in memory, or C order if it repeats elements and so has none.
    pub(super) fn order(&self) -> Vec<usize> {
        if self.repeats() { (0..self.rank()).collect() } else { self.view.order().collect() }
    }
}

impl Plan {
    /// The same elements in the same C order.
    pub(crate) fn reshape(&mut self, x: Value, shape: &[usize]) -> Checked<Value> {
        match x.view.reshaped(shape) {
            Some(view) => Ok(Value { view, ..x }),
            None => Ok(self.dense(x)?.viewed(shape)),
        }
    }

    pub(crate) fn flatten(&mut self, x: Value) -> Checked<Value> {
        self.reshape(x, &[x.elements()])
    }

    /// In C order, without gaps.
    pub(crate) fn dense(&mut self, x: Value) -> Checked<Value> {
        if x.view.is_dense() { Ok(x) } else { self.compute(Kernel::Copy, vec![x], x.shape()) }
    }

    /// With the elements of its last axis side by side.
    pub(crate) fn adjacent(&mut self, x: Value) -> Checked<Value> {
        if x.view.is_adjacent(x.rank() - 1) { Ok(x) } else { self.dense(x) }
    }

    /// Each run of `length` elements along an axis, so many times over.
    pub(crate) fn repeat(&mut self, x: Value, axis: usize, length: usize, times: usize) -> Checked<Value> {
        let (before, size, after) = (&x.shape()[..axis], x.shape()[axis], &x.shape()[axis + 1..]);
        let split = |times| [before, &[size / length, times, length], after].concat();
        check_size(&split(times))?;
        self.reshape(x.viewed(&split(1)).stretched(&split(times)), &x.shape_with(axis, size * times))
    }

    /// Joins pieces that agree on every other axis, and uses them up.
    pub(crate) fn concatenate(&mut self, pieces: &[Value], axis: usize) -> Checked<Value> {
        let largest =
            *pieces.iter().max_by_key(|piece| (!self.is_constant(**piece), piece.elements())).expect("pieces");
        if pieces.len() == 1 {
            return Ok(largest);
        }
        let shape = largest.shape_with(axis, pieces.iter().map(|piece| piece.shape()[axis]).sum());
        let (whole, mut start) = (self.fresh(&shape, largest.order().into_iter())?, 0);
        let mut uses = HashMap::<usize, usize>::new();
        pieces.iter().for_each(|piece| *uses.entry(piece.buffer).or_default() += 1);
        for &piece in pieces {
            let place = whole.sliced(axis, start..start + piece.shape()[axis]);
            if uses[&piece.buffer] == 1 {
                self.place(piece, place)
            } else {
                self.copy(piece, place)
            }
            start += piece.shape()[axis];
        }
        Ok(whole)
    }

    /// Writes `x` to a part of a fresh buffer, and uses it up.
    pub(crate) fn place(&mut self, x: Value, result: Value) {
        if !self.fuse_copy(x, result) {
            self.copy(x, result);
        }
    }

    fn copy(&mut self, x: Value, result: Value) {
        self.push(Step { kernel: Kernel::Copy, operands: vec![x], result, functions: Vec::new() });
    }
}
