//! From a batch of pictures to features: the encoders of `encoders`, for a trainer.

use relume_compute::Activation;
use relume_tensor::DType;

use crate::contract::graph::{Graph, NormedConvolution, Value};
use crate::families::octo::encoders::{KERNEL_EPSILON, scaled_pixel};
use crate::families::octo::inputs::Arrays;
use crate::families::octo::tokenizer::{EPSILON, Tokenizer};
use crate::families::octo::vision::{Layer, NORM_GROUPS, Resnet, Stem};

/// Each frame's pictures and its goals side by side in each pixel, scaled. A goal that is absent is black.
pub fn stacked(g: &mut dyn Graph, c: &Tokenizer, frames: &[[&Arrays; 2]]) -> Value {
    let [height, width, depth] = c.image_shape();
    let of_byte = |channel| std::array::from_fn(|byte| scaled_pixel(c, channel, byte as f32));
    let tables: Vec<[f32; 256]> = (0..depth).map(of_byte).collect();
    let mut values = vec![0.0; frames.len() * height * width * depth];
    for (out, [observed, goals]) in values.chunks_exact_mut(height * width * depth).zip(frames) {
        let mut first = 0;
        for (input, given) in c.inputs.iter().map(|it| (it, observed)).chain(c.goals.iter().map(|it| (it, goals))) {
            let channels = input.shape[2];
            let pixels = out.chunks_exact_mut(depth).map(|pixel| &mut pixel[first..first + channels]);
            match given.get(&input.name) {
                Some(image) if image.dtype() == DType::U8 && channels == 3 => {
                    let (red, green, blue) = (&tables[first], &tables[first + 1], &tables[first + 2]);
                    for (pixel, &[r, g, b]) in pixels.zip(image.bytes().as_chunks::<3>().0) {
                        pixel.copy_from_slice(&[red[r as usize], green[g as usize], blue[b as usize]]);
                    }
                }
                Some(image) => {
                    let places = pixels.flat_map(|pixel| pixel.iter_mut().zip(first..));
                    places.zip(image.to_f32()).for_each(|((out, at), value)| *out = scaled_pixel(c, at, value));
                }
                None => pixels.for_each(|pixel| {
                    pixel.iter_mut().zip(&tables[first..]).for_each(|(out, table)| *out = table[0]);
                }),
            }
            first += channels;
        }
    }
    g.constant(values, depth)
}

pub fn stem(g: &mut dyn Graph, c: &Tokenizer, stem: &Stem, scope: &str, mut x: Value) -> Value {
    let (layers, last) = stem.layers(c.image_shape());
    for (index, layer) in layers.iter().enumerate() {
        x = convolve(g, layer, &format!("{scope}.{index}"), true, x);
    }
    let patches = g.patches(last.convolution, x);
    g.linear(&[&format!("{scope}.{}", if layers.is_empty() { "patches" } else { "embedding" })], patches)
}

pub fn resnet(g: &mut dyn Graph, c: &Tokenizer, resnet: &Resnet, scope: &str, x: Value) -> Value {
    let layers = resnet.layers(c.image_shape());
    let root = convolve(g, &layers.root, &format!("{scope}.root"), true, x);
    let mut x = g.max_pool(layers.pool, root);
    for unit in &layers.units {
        let (scope, mut y) = (format!("{scope}.{}", unit.name()), x);
        for (layer, number) in unit.layers.iter().zip(1..) {
            y = convolve(g, layer, &format!("{scope}.{number}"), number < 3, y);
        }
        if let Some(projection) = &unit.projection {
            x = convolve(g, projection, &format!("{scope}.projection"), false, x);
        }
        let sum = g.add(y, x);
        x = g.activate(Activation::Relu, sum);
    }
    x
}

fn convolve(g: &mut dyn Graph, layer: &Layer, scope: &str, rectifies: bool, x: Value) -> Value {
    let (window, kernel_epsilon) = (layer.convolution, KERNEL_EPSILON as f32);
    let layer = NormedConvolution { scope, window, kernel_epsilon, groups: NORM_GROUPS, epsilon: EPSILON, rectifies };
    g.normed_convolution(&layer, x)
}
