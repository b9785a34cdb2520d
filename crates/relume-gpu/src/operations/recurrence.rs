//! RWKV's operations that carry a state from row to row.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use relume_compute::{Span, Wkv6, Wkv7, Wkv7Inputs};

use super::spans_within;
use crate::Gpu;
use crate::buffer::{Buffer, runs};
use crate::gpu::{Launch, striding};
use crate::kernel::{Kernel, THREADS};
use crate::memory::Memory;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Shift {
    x: [u32; 2],
    out: [u32; 2],
    spans: u32,
    width: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Wkv6Parameters {
    x: [u32; 2],
    decay: [u32; 2],
    out: [u32; 2],
    spans: u32,
    width: u32,
    clamps_keys: u32,
    has_bias: u32,
    is_centred: u32,
    epsilon: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Wkv7Parameters {
    rk: [u32; 2],
    v: [u32; 2],
    wag: [u32; 2],
    out: [u32; 2],
    count: u32,
    width: u32,
    max_decay_rate: f32,
    key_epsilon: f32,
    has_bias: u32,
    is_centred: u32,
    epsilon: f32,
    padding: u32,
}

impl Gpu {
    /// `out` has its shape.
    pub(crate) fn shift_rows(&self, x: &Buffer, spans: &[Span], carried: &Buffer, out: &Buffer) {
        assert_eq!(x.width, carried.width);
        for rows in runs([x, out]) {
            let (width, x, out) = (x.width, x.view(rows.start), out.view(rows.start));
            for (carried, listed) in by_piece(spans, rows, carried) {
                let longest = listed.iter().map(|&[_, rows, ..]| rows as usize).max().unwrap_or(0);
                let launch = Launch {
                    kernel: Kernel::Shift,
                    reads: &[&self.lists, x.memory],
                    writes: &[carried, out.memory],
                    grid: [striding(longest * width), listed.len()],
                };
                self.run_with(listed.as_flattened(), launch, |spans| Shift {
                    x: x.at,
                    out: out.at,
                    spans,
                    width: width as u32,
                });
            }
        }
    }

    /// `out` has its shape.
    pub(crate) fn run_wkv6(
        &self,
        with: &Wkv6<Self>,
        [x, decay]: [&Buffer; 2],
        spans: &[Span],
        state: &Buffer,
        out: &Buffer,
    ) {
        let (&Wkv6 { head_size, clamps_keys, ref bonus, ref norm }, width) = (with, decay.width);
        if head_size > THREADS {
            return self.device.fail(format!("takes RWKV heads up to {THREADS} wide, not {head_size}"));
        }
        assert_eq!(state.width, width * head_size);
        for rows in runs([x, decay, out]) {
            let keys = x.view(rows.start).skip(x.width - 4 * width);
            let (decay, out) = (decay.view(rows.start), out.view(rows.start));
            for (state, listed) in by_piece(spans, rows, state) {
                let launch = Launch {
                    kernel: Kernel::Wkv6 { head_size },
                    reads: &[
                        &self.lists,
                        keys.memory,
                        decay.memory,
                        &bonus.memory,
                        &norm.scale.memory,
                        self.or_blank(&norm.bias),
                    ],
                    writes: &[state, out.memory],
                    grid: [width / head_size, listed.len()],
                };
                self.run_with(listed.as_flattened(), launch, |spans| Wkv6Parameters {
                    x: keys.at,
                    decay: decay.at,
                    out: out.at,
                    spans,
                    width: width as u32,
                    clamps_keys: clamps_keys.into(),
                    has_bias: norm.bias.is_some().into(),
                    is_centred: norm.centred.into(),
                    epsilon: norm.epsilon,
                });
            }
        }
    }

    /// `out` has its shape. One kernel could not bind all the operands, so a second finishes the output.
    pub(crate) fn run_wkv7(
        &self,
        with: &Wkv7<Self>,
        x: Wkv7Inputs<'_, Self>,
        spans: &[Span],
        state: &Buffer,
        out: &Buffer,
    ) {
        let (&Wkv7 { head_size, key_epsilon, ref norm, .. }, width) = (with, x.v.width);
        if head_size > THREADS {
            return self.device.fail(format!("takes RWKV heads up to {THREADS} wide, not {head_size}"));
        }
        assert_eq!(state.width, width * head_size);
        for rows in runs([x.rk, x.v, x.wag, out]) {
            let rk = x.rk.view(rows.start).skip(x.rk.width - 2 * width);
            let [v, wag, out] = [x.v, x.wag, out].map(|buffer| buffer.view(rows.start));
            let parameters = |count: u32| Wkv7Parameters {
                rk: rk.at,
                v: v.at,
                wag: wag.at,
                out: out.at,
                count,
                width: width as u32,
                max_decay_rate: Wkv7::<Self>::MAX_DECAY_RATE,
                key_epsilon,
                has_bias: norm.bias.is_some().into(),
                is_centred: norm.centred.into(),
                epsilon: norm.epsilon,
                padding: 0,
            };
            for (state, listed) in by_piece(spans, rows.clone(), state) {
                let launch = Launch {
                    kernel: Kernel::Wkv7 { head_size },
                    reads: &[rk.memory, v.memory, wag.memory, &with.k_a.memory, &with.k_k.memory, &self.lists],
                    writes: &[state, out.memory],
                    grid: [width / head_size, listed.len()],
                };
                self.run_with(listed.as_flattened(), launch, parameters);
            }
            let launch = Launch {
                kernel: Kernel::Wkv7Output { head_size },
                reads: &[
                    rk.memory,
                    v.memory,
                    wag.memory,
                    &with.k_a.memory,
                    &with.r_k.memory,
                    &norm.scale.memory,
                    self.or_blank(&norm.bias),
                ],
                writes: &[out.memory],
                grid: [width / head_size, striding(rows.len() * THREADS)],
            };
            self.run(launch, parameters(rows.len() as u32));
        }
    }
}

/// Each piece of `state` that the spans within `rows` use, with those spans as the kernels list them.
fn by_piece<'a>(
    spans: &[Span],
    rows: Range<usize>,
    state: &'a Buffer,
) -> impl Iterator<Item = (&'a Memory, Vec<[u32; 4]>)> {
    assert!(spans.iter().all(|span| span.slot < state.rows), "each slot has a state");
    state.pieces().filter_map(move |slots| {
        let own = spans_within(spans, rows.clone()).filter(|(_, span)| slots.contains(&span.slot));
        // The kernels only ask whether the position is zero.
        let words = |(row, span): (usize, Span)| [row, span.rows, span.position.min(1), span.slot - slots.start];
        let listed = Vec::from_iter(own.map(|span| words(span).map(|word| word as u32)));
        (!listed.is_empty()).then(|| (state.view(slots.start).memory, listed))
    })
}
