//! RWKV's two operations that carry a state from row to row.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use relume_compute::{Span, Wkv6};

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
