//! Convolution with a packed matrix of any type. A task gathers the patches of a few pixels, and multiplies them
//! while they are in its cache.

use super::epilogue::{Output, Piece};
use super::memory::Buffer;
use super::patch::Image;
use super::simd::{Simd, kernel};
use super::{Cpu, Local, Workers};
use crate::{Convolution, Epilogue, Linear};

/// The pixels of a task: eight rows of tiles for each reading of the weights.
const BLOCK: usize = 48;

pub fn convolve<S: Simd>(
    s: S,
    workers: &mut Workers,
    (convolution, linear): (&Convolution, &Linear<Cpu>),
    x: &Buffer,
    epilogue: Epilogue<'_, Cpu>,
) {
    let &Convolution { size, slides } = convolution;
    let (depth, [height, width]) = (slides[0].kernel * slides[1].kernel * x.width, convolution.output_size());
    assert!(x.rows.is_multiple_of(size[0] * size[1]) && linear.parts.iter().all(|part| part.matrix.inputs == depth));
    let pixels = x.rows / (size[0] * size[1]) * height * width;
    let widths = linear.parts.iter().map(|part| part.matrix.outputs);
    let (channels, out) = (widths.clone().sum::<usize>(), Output::new(epilogue, pixels, widths));

    workers.run(pixels.div_ceil(BLOCK), pixels * depth * channels, |task, local| {
        let Local { sums, patches, rounded, widened, .. } = local;
        let (first, count) = (task * BLOCK, BLOCK.min(pixels - task * BLOCK));
        let floats = gather(s, convolution, x, first, depth, patches.take(count * depth));
        let mut first_column = 0;
        for (index, part) in linear.parts.iter().enumerate() {
            part.matrix.multiply_whole(s, floats, [sums, rounded, widened], |columns, sums| {
                let (rows, bias) = (first..first + count, part.bias.as_deref());
                // SAFETY: no other task has these pixels.
                unsafe { out.write(s, Piece { sums, rows, part: index, first_column, columns, bias }) };
            });
            first_column += if out.is_product { 0 } else { part.matrix.outputs };
        }
    });
}

/// Fills `out` with the patches of the pixels from `first` on.
pub fn gather<'a, S: Simd>(
    s: S,
    convolution: &Convolution,
    x: &Buffer,
    first: usize,
    depth: usize,
    out: &'a mut [f32],
) -> &'a [f32] {
    let (&Convolution { size, slides }, [height, width]) = (convolution, convolution.output_size());
    let strides = [size[1] * x.width, x.width];
    kernel!(s, {
        for (pixel, out) in (first..).zip(out.chunks_exact_mut(depth)) {
            let values = &x.values()[pixel / (height * width) * size[0] * strides[0]..];
            let image = Image { values, size, strides, channels: x.width, fill: 0.0 };
            image.patch(s, &slides, [pixel / width % height, pixel % width], out);
        }
        out
    })
}
