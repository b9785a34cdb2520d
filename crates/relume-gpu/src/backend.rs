//! [`Backend`] for a GPU: each output gets its shape here, and `operations` queues the kernels.

use std::ops::Range;

use relume_compute::{
    Activation, Attention, Backend, CacheShape, Capacity, Convolution, Epilogue, LerpWeights, Linear, Norm, Result,
    Span, Weights, Wkv6, Wkv7, Wkv7Inputs,
};
use relume_tensor::Tensor;

use crate::Gpu;
use crate::buffer::Buffer;
use crate::cache::Cache;
use crate::kernel::Operation;
use crate::memory::Memory;
use crate::weights::Matrix;

/// A small f32 parameter.
pub struct Vector {
    pub(crate) memory: Memory,
    pub(crate) len: usize,
}

impl Backend for Gpu {
    type Buffer = Buffer;
    type Vector = Vector;
    type Table = Matrix;
    type Matrix = Matrix;
    type Cache = Cache;

    fn vector(&self, values: Vec<f32>) -> Vector {
        Vector { memory: self.store(bytemuck::cast_slice(&values)), len: values.len() }
    }

    fn table(&self, rows: Tensor) -> Matrix {
        self.pack(&rows, None, true)
    }

    fn matrix(&self, weights: &Weights<'_>) -> Result<Matrix> {
        let upright = if weights.transposed { &weights.tensor.turned() } else { weights.tensor };
        let matrix = self.pack(upright, weights.quantization(), self.exact);
        self.device.check()?;
        matrix.pieces.iter().find_map(|piece| piece.memory.refused()).map_or(Ok(matrix), |bytes| Err(self.full(bytes)))
    }

    fn check_head_size(&self, size: usize) -> Result<()> {
        crate::cache::check_head_size(size)
    }

    fn cache(&self, shape: CacheShape) -> Cache {
        Cache::new(CacheShape { compact: shape.compact && !self.exact, ..shape })
    }

    fn reserve(&self, cache: &mut Cache, slot: usize, room: Capacity) -> Result<()> {
        self.make_room(cache, slot, room)
    }

    fn release(&self, cache: &mut Cache, slot: usize) {
        cache.release(slot);
    }

    fn fork_slot(&self, cache: &mut Cache, from: usize, to: usize, room: Capacity) -> Result<()> {
        cache.share(from, to, room.held);
        self.make_room(cache, to, room).inspect_err(|_| cache.release(to))
    }

    fn position_bytes(&self, cache: &Cache) -> usize {
        cache.position_bytes()
    }

    fn cached_positions(&self, cache: &Cache) -> usize {
        cache.positions()
    }

    fn write(&self, values: &[f32], width: usize, out: &mut Buffer) {
        self.upload(values, width, out);
    }

    fn gather(&self, table: &Matrix, ids: &[u32], out: &mut Buffer) {
        self.look_up(table, ids, out);
    }

    fn select(&self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        self.pick(x, rows, out);
    }

    fn copy_row(&self, from: usize, to: usize, x: &mut Buffer) {
        self.repeat_row(from, to, x);
    }

    fn place(&self, x: &Buffer, first: usize, rows: usize, out: &mut Buffer) {
        self.insert(x, first, rows, out);
    }

    fn add(&self, factor: f32, x: &Buffer, out: &mut Buffer) {
        self.apply(Operation::AddScaled, factor.to_bits(), &[x], out);
    }

    fn clamp(&self, low: &Buffer, high: &Buffer, x: &mut Buffer) {
        self.apply(Operation::Clamp, 0, &[low, high], x);
    }

    fn activate(&self, activation: Activation, x: &mut Buffer) {
        self.apply(Operation::Activate, activation as u32, &[], x);
    }

    fn scale(&self, factor: f32, x: &mut Buffer) {
        self.apply(Operation::Scale, factor.to_bits(), &[], x);
    }

    fn norm(&self, norm: &Norm<Self>, x: &Buffer, out: &mut Buffer) {
        self.reshape(out, x.shape());
        self.norm_rows(norm, 0..x.width, Some(x), out);
    }

    fn norm_heads(&self, norm: &Norm<Self>, columns: Range<usize>, x: &mut Buffer) {
        self.norm_rows(norm, columns, None, x);
    }

    fn norm_groups(&self, norm: &Norm<Self>, groups: usize, activation: Activation, x: &mut Buffer) {
        self.norm_image(norm, groups, activation, x);
    }

    fn linear(&self, linear: &Linear<Self>, x: &Buffer, epilogue: Epilogue<'_, Self>) {
        self.multiply(linear, x, epilogue);
    }

    fn convolve(&self, convolution: &Convolution, linear: &Linear<Self>, x: &Buffer, epilogue: Epilogue<'_, Self>) {
        self.slide(convolution, linear, x, epilogue);
    }

    fn linear_apart(&self, linear: &Linear<Self>, activations: &[Activation], x: &Buffer, out: &mut Buffer) {
        self.multiply_apart(linear, activations, x, out);
    }

    fn rope(&self, angles: &Buffer, heads: usize, head_size: usize, x: &mut Buffer) {
        self.turn(angles, heads, head_size, x);
    }

    fn append_kv(&self, x: &Buffer, spans: &[Span], cache: &mut Cache, layer: usize) {
        self.store_keys(x, spans, cache, layer);
    }

    fn attend(
        &self,
        with: &Attention<'_, Self>,
        x: &Buffer,
        spans: &[Span],
        cache: &Cache,
        layer: usize,
        out: &mut Buffer,
    ) {
        self.reshape(out, [x.rows, with.heads * cache.shape.head_size]);
        self.attend_over(with, x, spans, cache, layer, out);
    }

    fn shift(&self, x: &Buffer, spans: &[Span], carried: &mut Buffer, out: &mut Buffer) {
        self.reshape(out, x.shape());
        if self.can_carry(&[x], spans, carried, out) {
            self.shift_rows(x, spans, carried, out);
        }
    }

    fn lerp(&self, from: &Buffer, to: &Buffer, weights: LerpWeights<'_, Self>, out: &mut Buffer) {
        let width = match weights {
            LerpWeights::Fixed(weights) => weights.len,
            LerpWeights::Rows(weights) => weights.width,
        };
        self.reshape(out, [from.rows, width]);
        self.mix([from, to], weights, out);
    }

    fn wkv6(
        &self,
        with: &Wkv6<Self>,
        x: &Buffer,
        decay: &Buffer,
        spans: &[Span],
        state: &mut Buffer,
        out: &mut Buffer,
    ) {
        self.reshape(out, decay.shape());
        if self.can_carry(&[x, decay], spans, state, out) {
            self.run_wkv6(with, [x, decay], spans, state, out);
        }
    }

    fn wkv7(&self, with: &Wkv7<Self>, x: Wkv7Inputs<'_, Self>, spans: &[Span], state: &mut Buffer, out: &mut Buffer) {
        self.reshape(out, x.v.shape());
        if self.can_carry(&[x.rk, x.v, x.wag], spans, state, out) {
            self.run_wkv7(with, x, spans, state, out);
        }
    }

    fn flush(&self) -> Result<()> {
        self.queue().flush()
    }

    fn read(&self, x: &Buffer, out: &mut Vec<f32>) -> Result<()> {
        self.read_values(x, out)
    }

    fn argmax(&self, head: &Linear<Self>, x: &Buffer, out: &mut Vec<u32>) -> Result<()> {
        let mut scores = Buffer::default();
        self.multiply(head, x, Epilogue::Store(&mut scores));
        self.read_argmax(&scores, out)
    }
}
