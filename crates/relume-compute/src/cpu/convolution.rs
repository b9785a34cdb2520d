//! Convolution with a packed matrix of any type. A task gathers the patches of a few pixels, and multiplies them
//! while they are in its cache.

use relume_tensor::GROUP;

use super::matrix::Input;
use super::memory::Buffer;
use super::patch::Image;
use super::pool::Disjoint;
use super::simd::{LANES, Simd, inlined, kernel, math};
use super::tiles::Sums;
use super::{Cpu, Local, Workers, integer};
use crate::{Activation, Convolution, Epilogue, Linear};

/// The pixels of a task: eight rows of tiles for each reading of the weights.
const BLOCK: usize = 48;
/// The widest tile.
const GROUP_PANELS: usize = 4;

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
    let (out, activations, adds) = match epilogue {
        Epilogue::Store(out) => (out, &[][..], false),
        Epilogue::AddTo(out) => (out, &[][..], true),
        Epilogue::Apply(activations, out) => (out, activations, false),
    };
    let side_by_side = linear.parts.iter().take(if activations.is_empty() { usize::MAX } else { 1 });
    let channels = side_by_side.map(|part| part.matrix.outputs).sum();
    assert!(!adds || (out.rows, out.width) == (pixels, channels));
    let out = Disjoint::new(out.reshape(pixels, channels));

    workers.run(pixels.div_ceil(BLOCK), pixels * depth * channels, |task, local| {
        let Local { sums, patches, rounded, widened, .. } = local;
        let (first, count) = (task * BLOCK, BLOCK.min(pixels - task * BLOCK));
        let floats = gather(s, convolution, x, first, depth, patches.take(count * depth));
        // SAFETY: no other task has these pixels.
        let out = unsafe { out.slice(first * channels..(first + count) * channels) };
        let mut first_column = 0;
        for (index, part) in linear.parts.iter().enumerate() {
            let matrix = &part.matrix;
            let quantized = rounded.take(matrix.layout().map_or(0, |_| floats.len() / GROUP));
            matrix.layout().inspect(|&layout| integer::quantize(s, layout, floats, quantized));
            let activation = activations.get(index).copied().unwrap_or(Activation::Identity);
            let is_gate = index > 0 && !activations.is_empty();
            for panel in (0..matrix.panels()).step_by(GROUP_PANELS) {
                let panels = panel..matrix.panels().min(panel + GROUP_PANELS);
                let columns = panel * LANES..matrix.outputs.min(panels.end * LANES);
                let sums: &mut [Sums] = sums.take(count * panels.len());
                matrix.multiply(s, Input { floats, quantized }, panels.clone(), 0..count, sums, widened);

                let bias = part.bias.as_ref().map(|bias| &bias[columns.clone()]);
                let rows = out.chunks_exact_mut(channels).zip(sums.chunks_exact_mut(panels.len()));
                kernel!(s, {
                    for (out, y) in rows {
                        let y = &mut y.as_flattened_mut()[..columns.len()];
                        if let Some(bias) = bias {
                            s.update(y, [bias], inlined!(|y, [bias]: [S::F; 1]| s.add(y, bias)));
                        }
                        let merge = inlined!(|out, [y]: [S::F; 1]| match math::activate(s, activation, y) {
                            y if is_gate => s.mul(out, y),
                            y if adds => s.add(out, y),
                            y => y,
                        });
                        s.update(&mut out[first_column..][columns.clone()], [y], merge);
                    }
                });
            }
            first_column += if activations.is_empty() { matrix.outputs } else { 0 };
        }
    });
}

/// Fills `out` with the patches of the pixels from `first` on.
fn gather<'a, S: Simd>(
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
