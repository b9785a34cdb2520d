//! From a picture to features: a stem of convolutions, plain patches, or a ResNet.

use relume_compute::Epilogue::Store;
use relume_compute::{Activation, Backend, Convolution, Linear, Norm, Part, Result, Slide};
use relume_tensor::Tensor;

use super::inputs::Arrays;
use super::tokenizer::{EPSILON, Input, Tokenizer, depth};
use super::vision::{self, Layer, NORM_GROUPS};
use crate::contract::Weights;
use crate::layers::stack::Scratch;

/// Is added to the deviation by which a kernel is standardised.
pub const KERNEL_EPSILON: f64 = 1e-5;
const IMAGENET_MEANS: [f32; 3] = [0.485, 0.456, 0.406];
const IMAGENET_DEVIATIONS: [f32; 3] = [0.229, 0.224, 0.225];

/// Each encoder is some of these steps, in this order.
pub struct ImageEncoder<B: Backend> {
    /// The first reads the picture.
    layers: Vec<Conv<B>>,
    pool: Option<MaxPool>,
    units: Vec<Unit<B>>,
    embedding: Option<(Convolution, Linear<B>)>,
}

/// A convolution, and the group norm that follows a standardised one.
struct Conv<B: Backend> {
    convolution: Convolution,
    linear: Linear<B>,
    /// A first layer's kernel is cut in two, because what the goal's channels add to its output outlives a frame.
    from_goal: Option<Linear<B>>,
    norm: Option<Norm<B>>,
}

struct Unit<B: Backend> {
    layers: [Conv<B>; 3],
    projection: Option<Conv<B>>,
}

/// For each tap of the window, the pixel that it reads for each output.
struct MaxPool(Vec<Vec<u32>>);

impl<B: Backend> ImageEncoder<B> {
    pub fn stem(c: &Tokenizer, stem: &vision::Stem, scope: &str, w: &mut Weights<B>) -> Result<Self> {
        let ((layers, last), of_goal) = (stem.layers(c.image_shape()), depth(&c.goals));
        let (layers, embedding) = if layers.is_empty() {
            (vec![Conv::bind(&last, &format!("{scope}patches"), of_goal, w)?], None)
        } else {
            let bind =
                |(index, layer)| Conv::bind(layer, &format!("{scope}{index}"), if index == 0 { of_goal } else { 0 }, w);
            let layers = layers.iter().enumerate().map(bind).collect::<Result<_>>()?;
            (layers, Some((last.convolution, w.linear(scope, &["embedding"]))))
        };
        Ok(Self { layers, pool: None, units: Vec::new(), embedding })
    }

    pub fn resnet(c: &Tokenizer, resnet: &vision::Resnet, scope: &str, w: &mut Weights<B>) -> Result<Self> {
        let vision::ResnetLayers { root, pool, units } = resnet.layers(c.image_shape());
        let layers = vec![Conv::bind(&root, &format!("{scope}root"), depth(&c.goals), w)?];
        let unit = |unit: &vision::Unit| {
            let mut bind = |layer, part: &str| Conv::bind(layer, &format!("{scope}{}.{part}", unit.name()), 0, w);
            let [first, second, third] = &unit.layers;
            Ok(Unit {
                layers: [bind(first, "1")?, bind(second, "2")?, bind(third, "3")?],
                projection: unit.projection.as_ref().map(|layer| bind(layer, "projection")).transpose()?,
            })
        };
        let units = units.iter().map(unit).collect::<Result<_>>()?;
        Ok(Self { layers, pool: Some(MaxPool::new(&pool)), units, embedding: None })
    }

    /// What the goals add to the first layer, if it reads any.
    pub fn goal_features(&self, b: &B, c: &Tokenizer, goals: &Arrays, s: &mut Scratch<B>) -> Option<B::Buffer> {
        let (first, mut features) = (&self.layers[0], B::Buffer::default());
        let from_goal = first.from_goal.as_ref()?;
        b.write(&pixels(c, &c.goals, depth(&c.inputs), goals), depth(&c.goals), &mut s.normed);
        b.convolve(&first.convolution, from_goal, &s.normed, Store(&mut features));
        Some(features)
    }

    /// The features of a frame, a row for each token, into `s.attended`.
    pub fn forward(
        &self,
        b: &B,
        c: &Tokenizer,
        frame: &Arrays,
        mut goal_features: Option<&B::Buffer>,
        s: &mut Scratch<B>,
    ) {
        let Scratch { normed: x, hidden: y, attended: z, .. } = s;
        b.write(&pixels(c, &c.inputs, 0, frame), depth(&c.inputs), x);
        for layer in &self.layers {
            layer.forward(b, x, goal_features.take(), Activation::Relu, y);
            std::mem::swap(x, y);
        }
        if let Some(pool) = &self.pool {
            pool.forward(b, x, z, y);
            std::mem::swap(x, y);
        }
        self.units.iter().for_each(|unit| unit.forward(b, x, y, z));
        match &self.embedding {
            Some((convolution, linear)) => b.convolve(convolution, linear, x, Store(z)),
            None => std::mem::swap(x, z),
        }
    }
}

impl<B: Backend> Conv<B> {
    /// The last `of_goal` of its input channels are a goal's.
    fn bind(layer: &Layer, name: &str, of_goal: usize, w: &mut Weights<B>) -> Result<Self> {
        let (norm, bias) = (format!("{name}.norm"), format!("{name}.bias"));
        let norm = w.has(&norm).then(|| w.layer_norm(&norm, EPSILON));
        let bias = w.has(&bias).then(|| w.vector(&bias));
        let name = format!("{name}.kernel");
        let kernel = if norm.is_some() { standardised(w.values(&name), layer.outputs) } else { w.values(&name) };
        let pack = |first: usize, channels: usize, bias| -> Result<Linear<B>> {
            let taps = kernel.chunks_exact(layer.inputs * layer.outputs);
            let rows =
                Vec::from_iter(taps.flat_map(|tap| &tap[first * layer.outputs..][..channels * layer.outputs]).copied());
            let tensor = &Tensor::from_f32(vec![rows.len() / layer.outputs, layer.outputs], rows);
            let weights = relume_compute::Weights { tensor, transposed: true, quantize: w.quantize, is_head: false };
            let part = Part { name: name.clone(), low_rank: None, matrix: w.backend.matrix(&weights)?, bias };
            Ok(Linear { parts: vec![part], dropout: None })
        };
        let observed = layer.inputs - of_goal;
        let from_goal = (of_goal > 0).then(|| pack(observed, of_goal, None)).transpose()?;
        Ok(Self { convolution: layer.convolution, linear: pack(0, observed, bias)?, from_goal, norm })
    }

    /// `activation` is part of the norm, so a plain convolution has none.
    fn forward(&self, b: &B, x: &B::Buffer, added: Option<&B::Buffer>, activation: Activation, out: &mut B::Buffer) {
        b.convolve(&self.convolution, &self.linear, x, Store(out));
        if let Some(added) = added {
            b.add(1.0, added, out);
        }
        if let Some(norm) = &self.norm {
            b.norm_groups(norm, NORM_GROUPS, activation, out);
        }
    }
}

impl<B: Backend> Unit<B> {
    /// Updates `x`. The other two are scratch.
    fn forward(&self, b: &B, x: &mut B::Buffer, y: &mut B::Buffer, z: &mut B::Buffer) {
        let [narrow, spatial, wide] = &self.layers;
        narrow.forward(b, x, None, Activation::Relu, y);
        spatial.forward(b, y, None, Activation::Relu, z);
        wide.forward(b, z, None, Activation::Identity, y);
        if let Some(projection) = &self.projection {
            projection.forward(b, x, None, Activation::Identity, z);
            std::mem::swap(x, z);
        }
        b.add(1.0, y, x);
        b.activate(Activation::Relu, x);
    }
}

impl MaxPool {
    /// A tap in the padding reads the nearest pixel, which its window holds anyway.
    fn new(window: &Convolution) -> Self {
        let (Convolution { size, slides: [down, across] }, [height, width]) = (*window, window.output_size());
        let source = |slide: Slide, size: usize, output: usize, tap: usize| {
            (output * slide.stride + tap).saturating_sub(slide.padding[0]).min(size - 1)
        };
        let pixels = |tap: usize| {
            let row = |pixel: usize| source(down, size[0], pixel / width, tap / across.kernel);
            let column = |pixel: usize| source(across, size[1], pixel % width, tap % across.kernel);
            (0..height * width).map(|pixel| (row(pixel) * size[1] + column(pixel)) as u32).collect()
        };
        Self((0..down.kernel * across.kernel).map(pixels).collect())
    }

    /// By max(a, b) = a + relu(b − a), which every backend can do. It is a small part of a ResNet's work.
    fn forward<B: Backend>(&self, b: &B, x: &B::Buffer, scratch: &mut B::Buffer, out: &mut B::Buffer) {
        b.select(x, &self.0[0], out);
        for pixels in &self.0[1..] {
            b.select(x, pixels, scratch);
            b.add(-1.0, out, scratch);
            b.activate(Activation::Relu, scratch);
            b.add(1.0, scratch, out);
        }
    }
}

/// Each output's weights, the last axis of `kernel`, get a mean of 0 and a deviation of 1.
fn standardised(mut kernel: Vec<f32>, outputs: usize) -> Vec<f32> {
    let count = (kernel.len() / outputs) as f64;
    let (mut sums, mut squares) = (vec![0.0; outputs], vec![0.0; outputs]);
    for row in kernel.chunks_exact(outputs) {
        for (output, &weight) in row.iter().enumerate() {
            sums[output] += f64::from(weight);
            squares[output] += f64::from(weight).powi(2);
        }
    }
    let means: Vec<f64> = sums.iter().map(|sum| sum / count).collect();
    let spread = |(squares, mean): (&f64, &f64)| (squares / count - mean * mean).max(0.0).sqrt() + KERNEL_EPSILON;
    let spreads: Vec<f64> = squares.iter().zip(&means).map(spread).collect();
    for row in kernel.chunks_exact_mut(outputs) {
        for (output, weight) in row.iter_mut().enumerate() {
            *weight = ((f64::from(*weight) - means[output]) / spreads[output]) as f32;
        }
    }
    kernel
}

/// The images side by side in each pixel, scaled. They start at the channel `first` of the tokenizer's whole stack.
/// One that is absent is black.
fn pixels(c: &Tokenizer, inputs: &[Input], first: usize, given: &Arrays) -> Vec<f32> {
    let image =
        |input: &Input| given.get(&input.name).map_or_else(|| vec![0.0; input.shape.iter().product()], Tensor::to_f32);
    let mut images: Vec<_> = inputs.iter().map(image).collect();
    let mut stacked = if let [only] = &mut images[..] {
        std::mem::take(only)
    } else {
        let channels = |pixel| {
            inputs
                .iter()
                .zip(&images)
                .flat_map(move |(input, image)| &image[pixel * input.shape[2]..][..input.shape[2]])
        };
        (0..inputs[0].shape[0] * inputs[0].shape[1]).flat_map(|pixel: usize| channels(pixel)).copied().collect()
    };
    if c.imagenet {
        for pixel in stacked.chunks_exact_mut(depth(inputs)) {
            pixel.iter_mut().zip(first..).for_each(|(value, channel)| *value = scaled_pixel(c, channel, *value));
        }
    } else {
        stacked.iter_mut().for_each(|value| *value = scaled_pixel(c, 0, *value));
    }
    stacked
}

/// A value from 0 to 255, in a `channel` of the tokenizer's whole stack, as its encoder reads it.
#[inline]
pub fn scaled_pixel(c: &Tokenizer, channel: usize, value: f32) -> f32 {
    match c.imagenet {
        true => (value / 255.0 - IMAGENET_MEANS[channel % 3]) / IMAGENET_DEVIATIONS[channel % 3],
        false => value / 127.5 - 1.0,
    }
}
