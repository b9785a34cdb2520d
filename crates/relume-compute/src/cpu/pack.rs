//! From a stored tensor to panels, sixteen outputs at a time, so that nothing is held twice.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use half::{bf16, f16};
use relume_tensor::{BlockType, Bytes, DType, GROUP, Group, Tensor};

use super::CpuOptions;
use super::argmax::Screen;
use super::float::Element;
use super::layout::Packer;
use super::matrix::{Matrix, Packed};
use super::memory::{Arena, LINE, Pages, Scratch};
use super::pairs::{self, Pairs};
use super::simd::{LANES, Simd, kernel, prefetch};
use crate::{Result, Weights};

/// If the options are `exact`, blocks are kept as they are, to be multiplied with f32 activations.
pub fn pack<S: Simd>(s: S, weights: &Weights<'_>, options: &CpuOptions, arena: &Arena) -> Result<Matrix> {
    let ([outputs, inputs], exact) = (weights.shape(), options.exact);
    // A head is read faster through its screen, and decides the tokens.
    let in_pairs = options.bf16 && !weights.is_head;
    let packed = match (weights.tensor.dtype(), weights.quantization()) {
        (DType::F32, None) if in_pairs => Packed::Pairs(paired::<S, f32>(s, weights, arena)?),
        (DType::F16, None) if in_pairs => Packed::Pairs(paired::<S, f16>(s, weights, arena)?),
        (DType::BF16, None) if in_pairs => Packed::Pairs(paired::<S, bf16>(s, weights, arena)?),
        (DType::F32, None) => Packed::F32(floats::<S, f32>(s, weights, arena)?),
        (DType::F16, None) => Packed::F16(floats::<S, f16>(s, weights, arena)?),
        (DType::BF16, None) => Packed::BF16(floats::<S, bf16>(s, weights, arena)?),
        (DType::Blocks(stored), None) if !weights.transposed => blocks(s, weights, stored, exact, arena)?,
        (_, Some(quantization)) if !weights.transposed || is_float(weights.tensor) => {
            blocks(s, weights, quantization.blocks(), exact, arena)?
        }
        _ => {
            let tensor = &Tensor::from_f32(weights.tensor.shape().to_vec(), weights.tensor.to_f32());
            return pack(s, &Weights { tensor, ..*weights }, options, arena);
        }
    };
    let screen = match &packed {
        Packed::F32(pages) if weights.is_head => Screen::new::<S, f32>(s, pages.get(), weights.shape(), arena)?,
        Packed::F16(pages) if weights.is_head => Screen::new::<S, f16>(s, pages.get(), weights.shape(), arena)?,
        Packed::BF16(pages) if weights.is_head => Screen::new::<S, bf16>(s, pages.get(), weights.shape(), arena)?,
        _ => None,
    };
    Ok(Matrix { outputs, inputs, packed, screen })
}

fn is_float(tensor: &Tensor) -> bool {
    matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16)
}

fn floats<S: Simd, E: Element>(s: S, weights: &Weights<'_>, arena: &Arena) -> Result<Pages> {
    let [outputs, inputs] = weights.shape();
    let mut pages = arena.allocate(outputs.next_multiple_of(LANES) * inputs * size_of::<E>())?;
    let source = StoredMatrix::of(weights.tensor);
    for (panel, out) in pages.get_mut().chunks_exact_mut(inputs).enumerate() {
        float_panel::<S, E>(s, source, weights.transposed, panel, out);
    }
    Ok(pages)
}

fn paired<S: Simd, E: Element>(s: S, weights: &Weights<'_>, arena: &Arena) -> Result<Pages> {
    let [outputs, inputs] = weights.shape();
    let mut pages = arena.allocate(outputs.div_ceil(LANES) * inputs.div_ceil(2) * size_of::<Pairs>())?;
    let (source, mut floats) = (StoredMatrix::of(weights.tensor), vec![[E::zeroed(); LANES]; inputs]);
    for (panel, out) in pages.get_mut().chunks_exact_mut(inputs.div_ceil(2)).enumerate() {
        float_panel(s, source, weights.transposed, panel, &mut floats);
        pairs::pack(s, &floats, out);
    }
    Ok(pages)
}

/// The bytes of a matrix, which need not be aligned.
#[derive(Clone, Copy)]
struct StoredMatrix<'a> {
    bytes: &'a [u8],
    rows: usize,
    columns: usize,
}

impl<'a> StoredMatrix<'a> {
    fn of(tensor: &'a Tensor) -> Self {
        Self { bytes: tensor.bytes(), rows: tensor.shape()[0], columns: tensor.shape()[1] }
    }

    /// Sixteen elements of a row, with zeros beyond the matrix.
    #[inline(always)]
    fn vector<E: Element>(self, row: usize, column: usize) -> [E; LANES] {
        let mut padded = [E::zeroed(); LANES];
        if row < self.rows {
            let from = &self.bytes[(row * self.columns + column) * size_of::<E>()..];
            if column + LANES <= self.columns {
                return pod_read_unaligned(&from[..LANES * size_of::<E>()]);
            }
            let rest: &mut [u8] = cast_slice_mut(&mut padded[..self.columns - column]);
            rest.copy_from_slice(&from[..rest.len()]);
        }
        padded
    }
}

fn float_panel<S: Simd, E: Element>(
    s: S,
    source: StoredMatrix<'_>,
    transposed: bool,
    panel: usize,
    out: &mut [[E; LANES]],
) {
    kernel!(s, {
        if transposed {
            return out.iter_mut().enumerate().for_each(|(input, out)| *out = source.vector(input, panel * LANES));
        }
        let mut square = [s.splat(0.0); LANES];
        // Sixteen short rows at a time defeat the processor's own prefetcher, so the next panel is fetched in order.
        let next = source.bytes.as_ptr().addr() + (panel + 1) * source.columns * size_of::<[E; LANES]>();
        for (index, out) in out.chunks_mut(LANES).enumerate() {
            for line in 0..size_of::<[[E; LANES]; LANES]>() / LINE {
                prefetch(next + index * size_of::<[[E; LANES]; LANES]>() + line * LINE);
            }
            for lane in 0..LANES {
                square[lane] = E::load_raw(s, &source.vector(panel * LANES + lane, index * LANES));
            }
            s.transpose(&mut square);
            for (column, out) in square.iter().zip(out) {
                E::store_raw(s, *column, out);
            }
        }
    });
}

/// The f32 panels of a range of an `[outputs, inputs]` matrix of any type.
pub fn widen_panels<'a, S: Simd>(
    s: S,
    tensor: &Tensor,
    panels: Range<usize>,
    scratch: &'a mut Scratch,
) -> &'a [[f32; LANES]] {
    let weights = Weights { tensor, transposed: false, quantize: None, is_head: false };
    let [_, inputs] = weights.shape();
    let (rows, out) = scratch.take::<[f32; LANES]>((1 + panels.len()) * inputs).split_at_mut(inputs);
    for (panel, out) in panels.zip(out.chunks_exact_mut(inputs)) {
        let rows = read_rows(s, &weights, panel, rows.as_flattened_mut());
        let source = StoredMatrix { bytes: cast_slice(rows), rows: rows.len() / inputs, columns: inputs };
        float_panel(s, source, false, 0, out);
    }
    out
}

/// The outputs of a panel that exist.
fn rows_of(weights: &Weights<'_>, panel: usize) -> Range<usize> {
    panel * LANES..weights.shape()[0].min((panel + 1) * LANES)
}

fn stored_rows<'a>(weights: &Weights<'a>, panel: usize) -> &'a [u8] {
    let (rows, size) = (rows_of(weights, panel), weights.tensor.row_bytes());
    &weights.tensor.bytes()[rows.start * size..rows.end * size]
}

/// The rows of a panel in f32. `out` has room for sixteen. Transposed weights must be floats, in whole vectors.
fn read_rows<'a, S: Simd>(s: S, weights: &Weights<'_>, panel: usize, out: &'a mut [f32]) -> &'a [f32] {
    let count = rows_of(weights, panel).len() * weights.shape()[1];
    match (weights.tensor.dtype(), weights.transposed) {
        (DType::F32, true) => read_columns::<S, f32>(s, StoredMatrix::of(weights.tensor), panel, out),
        (DType::F16, true) => read_columns::<S, f16>(s, StoredMatrix::of(weights.tensor), panel, out),
        (_, true) => read_columns::<S, bf16>(s, StoredMatrix::of(weights.tensor), panel, out),
        (dtype, false) => {
            let out = &mut out[..count];
            kernel!(s, { dtype.decode(stored_rows(weights, panel), out) });
        }
    }
    &out[..count]
}

fn read_columns<S: Simd, E: Element>(s: S, source: StoredMatrix<'_>, panel: usize, out: &mut [f32]) {
    kernel!(s, {
        let (out, per_row) = (out.as_chunks_mut().0, source.rows / LANES);
        let mut square = [s.splat(0.0); LANES];
        for index in 0..per_row {
            for lane in 0..LANES {
                square[lane] = E::widen(s, &source.vector(index * LANES + lane, panel * LANES));
            }
            s.transpose(&mut square);
            for row in 0..LANES {
                s.store(square[row], &mut out[row * per_row + index]);
            }
        }
    });
}

/// Hands `take` the rows of each panel as blocks: the stored ones, or new ones if the weights are to be quantised.
fn each_panel<S: Simd>(s: S, weights: &Weights<'_>, mut take: impl FnMut(usize, &[u8])) {
    let [outputs, inputs] = weights.shape();
    let (mut floats, mut bytes) = (Scratch::default(), Scratch::default());
    for panel in 0..outputs.div_ceil(LANES) {
        let Some(quantization) = weights.quantization() else {
            take(panel, stored_rows(weights, panel));
            continue;
        };
        let rows = read_rows(s, weights, panel, floats.take(LANES * inputs));
        let blocks = bytes.take(rows.len() / GROUP * quantization.blocks().bytes());
        take(
            panel,
            kernel!(s, {
                quantization.encode(rows, blocks);
                blocks
            }),
        );
    }
}

fn blocks<S: Simd>(s: S, weights: &Weights<'_>, blocks: BlockType, exact: bool, arena: &Arena) -> Result<Packed> {
    let [outputs, inputs] = weights.shape();
    let Some(packer) = Packer::new::<S>(blocks).filter(|_| !exact) else {
        if weights.quantization().is_none() {
            let owned = weights.tensor.owned().map_err(|_| crate::Error::OutOfMemory(weights.tensor.bytes().len()));
            return owned.map(Packed::Stored);
        }
        let mut bytes = Vec::new();
        each_panel(s, weights, |_, rows| bytes.extend_from_slice(rows));
        let tensor = Tensor::new(DType::Blocks(blocks), vec![outputs, inputs], Bytes::new(bytes));
        return Ok(Packed::Stored(tensor.expect("every row was quantised")));
    };

    let panel_bytes = inputs / GROUP * packer.layout.block_bytes();
    let mut pages = arena.allocate(outputs.div_ceil(LANES) * panel_bytes)?;
    let mut groups = vec![Group::default(); LANES * inputs / GROUP];
    each_panel(s, weights, |panel, rows| {
        let (groups, out) = (&mut groups[..], &mut pages.get_mut()[panel * panel_bytes..][..panel_bytes]);
        kernel!(s, {
            let (present, padding) = groups.split_at_mut(rows_of(weights, panel).len() * inputs / GROUP);
            blocks.unpack(rows, present);
            padding.fill(Group::default());
            packer.panel(s, groups, out);
        });
    });
    Ok(Packed::Integers(packer, pages))
}
