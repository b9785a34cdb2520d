//! Hands each operation of a model to its kernel.

use std::ops::Range;

use relume_tensor::Tensor;

use super::cache::Cache;
use super::isa::dispatch;
use super::matrix::Matrix;
use super::memory::Buffer;
use super::profile::Work;
use super::simd::{Simd, inlined, kernel, math};
use super::{Cpu, Engine, argmax, attention, convolution, feed_forward, groups, linear, pack, rows, wkv};
use crate::{
    Activation, Attention, Backend, CacheShape, Capacity, Convolution, Epilogue, Error, FeedForward, LerpWeights,
    Linear, Norm, Part, Result, Span, Weights, Wkv6, Wkv7, Wkv7Inputs,
};

fn operand(part: &Part<Cpu>) -> linear::Part<'_> {
    (&part.matrix, part.bias.as_deref(), part.low_rank.as_ref())
}

impl Backend for Cpu {
    type Buffer = Buffer;
    type Vector = Vec<f32>;
    /// Left as it is stored, so that only the rows in use are ever read.
    type Table = Tensor;
    type Matrix = Matrix;
    type Cache = Cache;

    fn vector(&self, values: Vec<f32>) -> Vec<f32> {
        values
    }

    fn table(&self, rows: Tensor) -> Tensor {
        rows
    }

    fn matrix(&self, weights: &Weights<'_>) -> Result<Matrix> {
        dispatch!(self.kernels, s => pack::pack(s, weights, &self.options, &self.arena))
    }

    fn cache(&self, shape: CacheShape) -> Cache {
        Cache::new(CacheShape { compact: (shape.compact || self.options.bf16) && !self.options.exact, ..shape })
    }

    fn reserve(&self, cache: &mut Cache, slot: usize, room: Capacity) -> Result<()> {
        cache.reserve(slot, room)
    }

    fn release(&self, cache: &mut Cache, slot: usize) {
        cache.release(slot);
    }

    fn fork_slot(&self, cache: &mut Cache, from: usize, to: usize, room: Capacity) -> Result<()> {
        cache.fork(from, to, room)
    }

    fn position_bytes(&self, cache: &Cache) -> usize {
        cache.position_bytes()
    }

    fn cached_positions(&self, cache: &Cache) -> usize {
        cache.positions()
    }

    fn write(&self, values: &[f32], width: usize, out: &mut Buffer) {
        out.reshape(values.len() / width, width).copy_from_slice(values);
    }

    fn gather(&self, table: &Tensor, ids: &[u32], out: &mut Buffer) {
        let _timer = self.time(|| Work::rows("gather", ids.len()));
        out.reshape(ids.len(), table.shape()[1]);
        self.each_row(out, 4, |index, row| {
            dispatch!(self.kernels, s => kernel!(s, { table.dtype().decode(table.row(ids[index] as usize), row) }));
        });
    }

    fn select(&self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        let _timer = self.time(|| Work::rows("select", rows.len()));
        out.reshape(rows.len(), x.width);
        self.each_row(out, 1, |index, row| row.copy_from_slice(x.row(rows[index] as usize)));
    }

    fn copy_row(&self, from: usize, to: usize, x: &mut Buffer) {
        let width = x.width;
        x.values_mut().copy_within(from * width..(from + 1) * width, to * width);
    }

    fn place(&self, x: &Buffer, first: usize, rows: usize, out: &mut Buffer) {
        out.reshape(rows, x.width)[first * x.width..][..x.values().len()].copy_from_slice(x.values());
    }

    fn add(&self, factor: f32, x: &Buffer, out: &mut Buffer) {
        let _timer = self.time(|| Work::rows("add", x.rows));
        assert_eq!((x.rows, x.width), (out.rows, out.width));
        self.each_row(out, 2, |index, row| row.iter_mut().zip(x.row(index)).for_each(|(out, x)| *out += factor * x));
    }

    fn clamp(&self, low: &Buffer, high: &Buffer, x: &mut Buffer) {
        let bounds = low.values().iter().zip(high.values());
        x.values_mut().iter_mut().zip(bounds).for_each(|(x, (&low, &high))| *x = x.clamp(low, high));
    }

    fn activate(&self, activation: Activation, x: &mut Buffer) {
        let _timer = self.time(|| Work::rows("activate", x.rows));
        self.each_row(x, 8, |_, row| {
            dispatch!(self.kernels, s => kernel!(s, { s.update(row, [], inlined!(|v, _| math::activate(s, activation, v))) }));
        });
    }

    fn scale(&self, factor: f32, x: &mut Buffer) {
        self.each_row(x, 1, |_, row| row.iter_mut().for_each(|value| *value *= factor));
    }

    fn norm(&self, norm: &Norm<Self>, x: &Buffer, out: &mut Buffer) {
        let _timer = self.time(|| Work::rows("norm", x.rows));
        out.reshape(x.rows, x.width);
        self.each_row(out, 4, |index, row| {
            row.copy_from_slice(x.row(index));
            dispatch!(self.kernels, s => rows::normalise(s, norm, 0, row));
        });
    }

    fn norm_heads(&self, norm: &Norm<Self>, columns: Range<usize>, x: &mut Buffer) {
        let _timer = self.time(|| Work::rows("norm", x.rows));
        self.each_row(x, 2, |_, row| {
            for head in row[columns.clone()].chunks_exact_mut(norm.scale.len()) {
                dispatch!(self.kernels, s => rows::normalise(s, norm, 0, head));
            }
        });
    }

    fn norm_groups(&self, norm: &Norm<Self>, groups: usize, activation: Activation, x: &mut Buffer) {
        let _timer = self.time(|| Work::rows("group norm", x.rows));
        dispatch!(self.kernels, s => groups::normalise(s, &mut self.engine().workers, norm, groups, activation, x));
    }

    fn linear(&self, linear: &Linear<Self>, x: &Buffer, epilogue: Epilogue<'_, Self>) {
        let _timer = self.time(|| Work::product("linear", x.rows, &linear.parts));
        let Engine { workers, rounded, .. } = &mut *self.engine();
        dispatch!(self.kernels, s => linear::linear(s, workers, rounded, linear.parts.iter().map(operand), x, epilogue));
    }

    fn feed_forward(&self, mlp: &FeedForward<Self>, x: &mut Buffer, scratch: [&mut Buffer; 2]) {
        if x.rows < feed_forward::BLOCK * self.threads() {
            return mlp.in_steps(self, x, scratch);
        }
        let _timer = self.time(|| Work::product("mlp", x.rows, mlp.up.parts.iter().chain(&mlp.down.parts)));
        dispatch!(self.kernels, s => feed_forward::feed_forward(s, &mut self.engine().workers, mlp, x));
    }

    fn convolve(&self, convolution: &Convolution, linear: &Linear<Self>, x: &Buffer, epilogue: Epilogue<'_, Self>) {
        let _timer = self.time(|| Work::convolution(convolution, x.rows, linear));
        let workers = &mut self.engine().workers;
        dispatch!(self.kernels, s => convolution::convolve(s, workers, (convolution, linear), x, epilogue));
    }

    fn linear_apart(&self, linear: &Linear<Self>, activations: &[Activation], x: &Buffer, out: &mut Buffer) {
        let _timer = self.time(|| Work::product("linear", x.rows, &linear.parts));
        let (Engine { workers, rounded, .. }, parts) = (&mut *self.engine(), linear.parts.iter().map(operand));
        dispatch!(self.kernels, s => linear::apart(s, workers, rounded, parts, activations, x, out));
    }

    fn rope(&self, angles: &Buffer, heads: usize, head_size: usize, x: &mut Buffer) {
        let _timer = self.time(|| Work::rows("rope", x.rows));
        self.each_row(x, 1, |index, row| {
            dispatch!(self.kernels, s => rows::rope(s, angles.row(index), head_size, &mut row[..heads * head_size]));
        });
    }

    fn append_kv(&self, x: &Buffer, spans: &[Span], cache: &mut Cache, layer: usize) {
        let _timer = self.time(|| Work::rows("append_kv", x.rows));
        dispatch!(self.kernels, s => attention::append_kv(s, &mut self.engine().workers, x, spans, cache, layer));
    }

    fn attend(
        &self,
        attention: &Attention<'_, Self>,
        x: &Buffer,
        spans: &[Span],
        cache: &Cache,
        layer: usize,
        out: &mut Buffer,
    ) {
        let _timer = self.time(|| Work::attention(attention, spans, cache.shape));
        let (engine, layer) = (&mut *self.engine(), attention::Layer { attention, cache, layer });
        match cache.shape.compact {
            true => dispatch!(self.kernels, s => layer.attend::<_, true>(s, engine, x, spans, out)),
            false => dispatch!(self.kernels, s => layer.attend::<_, false>(s, engine, x, spans, out)),
        }
    }

    fn shift(&self, x: &Buffer, spans: &[Span], carried: &mut Buffer, out: &mut Buffer) {
        let _timer = self.time(|| Work::rows("shift", x.rows));
        let (width, mut x, mut out) = (x.width, x.values(), out.reshape(x.rows, x.width));
        for span in spans {
            let (Some(x), Some(out)) = (x.split_off(..span.rows * width), out.split_off_mut(..span.rows * width))
            else {
                panic!("the spans are within the batch")
            };
            let (carried, (earlier, last)) =
                (&mut carried.values_mut()[span.slot * width..][..width], x.split_at(x.len() - width));
            if span.position == 0 {
                carried.fill(0.0);
            }
            out[..width].copy_from_slice(carried);
            out[width..].copy_from_slice(earlier);
            carried.copy_from_slice(last);
        }
    }

    fn lerp(&self, from: &Buffer, to: &Buffer, weights: LerpWeights<'_, Self>, out: &mut Buffer) {
        let _timer = self.time(|| Work::rows("lerp", from.rows));
        let (weights, width, stride) = match weights {
            LerpWeights::Fixed(weights) => (&weights[..], weights.len(), 0),
            LerpWeights::Rows(weights) => (weights.values(), weights.width, weights.width),
        };
        out.reshape(from.rows, width);
        self.each_row(out, 2, |index, row| {
            dispatch!(self.kernels, s => rows::lerp(s, from.row(index), to.row(index), &weights[index * stride..], row));
        });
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
        let _timer = self.time(|| Work::wkv(3, spans, state.width));
        let workers = &mut self.engine().workers;
        dispatch!(self.kernels, s => wkv::wkv6(s, workers, with, (x, decay), spans, (state, out)));
    }

    fn wkv7(&self, with: &Wkv7<Self>, x: Wkv7Inputs<'_, Self>, spans: &[Span], state: &mut Buffer, out: &mut Buffer) {
        let _timer = self.time(|| Work::wkv(5, spans, state.width));
        let workers = &mut self.engine().workers;
        dispatch!(self.kernels, s => wkv::wkv7(s, workers, with, x, spans, (state, out)));
    }

    fn read(&self, x: &Buffer, out: &mut Vec<f32>) -> Result<()> {
        let _timer = self.time(|| Work::rows("read", x.rows));
        out.try_reserve(x.values().len()).map_err(|_| Error::OutOfMemory(size_of_val(x.values())))?;
        out.extend_from_slice(x.values());
        if dispatch!(self.kernels, s => rows::is_finite(s, x.values())) { Ok(()) } else { Err(Error::NotFinite) }
    }

    fn argmax(&self, head: &Linear<Self>, x: &Buffer, out: &mut Vec<u32>) -> Result<()> {
        let _timer = self.time(|| Work::choice(x.rows, head));
        let [part] = &head.parts[..] else { panic!("a head has one part") };
        dispatch!(self.kernels, s => argmax::argmax(s, &mut self.engine(), operand(part), x, out))
    }
}
