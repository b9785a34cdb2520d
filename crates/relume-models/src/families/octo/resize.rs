//! Brings a picture to a camera's size as Octo's `ResizeImageWrapper` does: stretched, never letterboxed.

use std::f32::consts::PI;

use serde::{Deserialize, Serialize};

use crate::contract::policy::{DepthImage, Image};

/// The middle of a picture, which is enlarged to the whole.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Crop {
    /// Its fraction of the area.
    pub scale: f32,
    /// Its fraction of the width over its fraction of the height.
    pub ratio: f32,
}

impl Crop {
    /// The average in Octo's own training.
    pub const USUAL: Self = Self { scale: 0.9, ratio: 1.0 };

    /// Its fractions of the height and of the width.
    fn sides(self) -> [f32; 2] {
        [self.scale / self.ratio, self.scale * self.ratio].map(|area| area.sqrt().min(1.0))
    }
}

/// For each output along one axis, the first input that it reads and the weights from there on.
type Taps = Vec<(usize, Vec<f32>)>;

/// Stretches a picture to `[height, width]` with Lanczos-3, as a policy's training data is.
pub fn resize_picture(picture: Image<'_>, size: [usize; 2]) -> Vec<u8> {
    resize(picture, size, None)
}

/// `[height, width, 3]`. With `crop`, it is then zoomed to the middle.
pub fn resize(picture: Image<'_>, [height, width]: [usize; 2], crop: Option<Crop>) -> Vec<u8> {
    let cropping = crop.map(Crop::sides).map(|[down, across]| [zoom(height, down), zoom(width, across)]);
    let values = if [picture.height, picture.width] != [height, width] {
        let taps = [lanczos(picture.height, height), lanczos(picture.width, width)];
        let resized = filter::<3, _>(picture.rgb, picture.width, &taps);
        if let Some(taps) = &cropping { filter::<3, _>(&resized, width, taps) } else { resized }
    } else if let Some(taps) = &cropping {
        filter::<3, _>(picture.rgb, width, taps)
    } else {
        return picture.rgb.to_vec();
    };
    // Adding this rounds half to even, and leaves the result in the low bits.
    values.into_iter().map(|value| (value.clamp(0.0, 255.0) + 12_582_912.0).to_bits() as u8).collect()
}

/// `[height, width]`, as Octo's loader resizes depth: bilinear, and never cropped.
pub fn resize_depth(picture: DepthImage<'_>, [height, width]: [usize; 2]) -> Vec<f32> {
    let triangle = |inputs, outputs| antialiased(inputs, outputs, 1.0, |x| (1.0 - x.abs()).max(0.0));
    filter::<1, _>(picture.values, picture.width, &[triangle(picture.height, height), triangle(picture.width, width)])
}

fn lanczos(inputs: usize, outputs: usize) -> Taps {
    let sinc = |x: f32| if x.abs() < 1e-3 { 1.0 } else { (PI * x).sin() / (PI * x) };
    antialiased(inputs, outputs, 3.0, |x| sinc(x) * sinc(x / 3.0))
}

/// A `kernel` that reaches to `radius`, widened when shrinking so that it also removes what would alias.
fn antialiased(inputs: usize, outputs: usize, radius: f32, kernel: impl Fn(f32) -> f32) -> Taps {
    let step = inputs as f32 / outputs as f32;
    let widening = step.max(1.0);
    let taps = |output: usize| {
        let centre = (output as f32 + 0.5) * step - 0.5;
        let last = ((centre + radius * widening) as usize).min(inputs - 1);
        let first = ((centre - radius * widening).ceil() as usize).min(last);
        let weights: Vec<f32> = (first..=last).map(|input| kernel((input as f32 - centre) / widening)).collect();
        let total: f32 = weights.iter().sum();
        (first, weights.iter().map(|weight| weight / total).collect())
    };
    (0..outputs).map(taps).collect()
}

/// Linear interpolation over the middle `side` of an axis.
fn zoom(size: usize, side: f32) -> Taps {
    let taps = |output: usize| {
        let place = (1.0 - side) / 2.0 * (size - 1) as f32 + side * output as f32;
        (place as usize, if size > 1 { vec![1.0 - place.fract(), place.fract()] } else { vec![1.0] })
    };
    (0..size).map(taps).collect()
}

/// Over pixels of `C` channels.
fn filter<const C: usize, T: Copy + Into<f32>>(pixels: &[T], width: usize, [down, across]: &[Taps; 2]) -> Vec<f32> {
    let (mut row, mut out) = (vec![0.0; C * width], Vec::with_capacity(C * down.len() * across.len()));
    for (first, weights) in down {
        row.fill(0.0);
        for (source, weight) in pixels[C * width * first..].chunks_exact(C * width).zip(weights) {
            row.iter_mut().zip(source).for_each(|(sum, &value)| *sum += weight * value.into());
        }
        for (first, weights) in across {
            let sources = row.as_chunks::<C>().0[*first..].iter().zip(weights);
            out.extend(
                sources.fold([0.0; C], |sum, (pixel, weight)| std::array::from_fn(|c| sum[c] + weight * pixel[c])),
            );
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No interface shows the resized bytes, and actions blur a difference in them.
    #[test]
    fn bytes_are_tensorflows_but_for_a_few_roundings() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/octo-resize.safetensors");
        let images =
            std::collections::HashMap::<_, _>::from_iter(relume_formats::read_safetensors(path.as_ref()).unwrap());
        let frame = Image { width: 120, height: 90, rgb: images["frame"].bytes() };
        for (name, crop) in [("plain", false), ("cropped", true), ("plain_enlarged", false)] {
            let (shape, expected) = (images[name].shape(), images[name].bytes());
            let got = resize(frame, [shape[0], shape[1]], crop.then_some(Crop::USUAL));
            let errors: Vec<_> = got.iter().zip(&**expected).map(|(a, &b)| a.abs_diff(b)).filter(|&e| e > 0).collect();
            assert!(
                got.len() == expected.len() && errors.len() <= 8 && errors.iter().all(|&e| e == 1),
                "{name}: {errors:?}"
            );
        }
    }
}
