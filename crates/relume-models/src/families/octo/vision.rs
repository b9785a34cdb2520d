//! The configs of the image encoders, and the layers that follow from them.

use relume_compute::{Convolution, Slide};
use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};

use crate::contract::{check, check_sizes};

pub const NORM_GROUPS: usize = 32;

/// `SmallStem`, or with no layers `PatchEncoder`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stem {
    /// The class's name, which its parameters are under.
    pub class: String,
    pub layers: Vec<StemLayer>,
    /// The side of the last, plain convolution, and its outputs.
    pub patch: usize,
    pub features: usize,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StemLayer {
    pub features: usize,
    pub kernel: usize,
    pub stride: usize,
    pub padding: usize,
}

/// `ViTResnet`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resnet {
    /// The class's name, which its parameters are under.
    pub class: String,
    /// The outputs of the root convolution.
    pub features: usize,
    /// The residual units of each stage.
    pub stages: Vec<usize>,
}

/// A convolution with its sizes.
#[derive(Clone, Copy)]
pub struct Layer {
    pub convolution: Convolution,
    pub inputs: usize,
    pub outputs: usize,
}

/// A ResNet's bottleneck. Each convolution is standardised, has no bias, and is followed by a group norm.
pub struct Unit {
    /// Its stage and its number there, both from 1.
    pub place: [usize; 2],
    pub layers: [Layer; 3],
    /// Of the residual, where the shape changes.
    pub projection: Option<Layer>,
}

/// A ResNet, in the order in which it runs.
pub struct ResnetLayers {
    pub root: Layer,
    pub pool: Convolution,
    pub units: Vec<Unit>,
}

impl Layer {
    /// Over a `[height, width, channels]`.
    fn new([height, width, inputs]: [usize; 3], slides: [Slide; 2], outputs: usize) -> Self {
        Self { convolution: Convolution { size: [height, width], slides }, inputs, outputs }
    }

    /// With XLA's SAME padding, whose odd cell is at the end.
    fn same(shape: [usize; 3], kernel: usize, stride: usize, outputs: usize) -> Self {
        let slide = |size: usize| {
            let padding = ((size.div_ceil(stride) - 1) * stride + kernel).saturating_sub(size);
            Slide { padding: [padding / 2, padding.div_ceil(2)], ..Slide::new(kernel, stride, 0) }
        };
        Self::new(shape, [slide(shape[0]), slide(shape[1])], outputs)
    }

    /// `[height, width, channels]`.
    pub fn output(&self) -> [usize; 3] {
        let [height, width] = self.convolution.output_size();
        [height, width, self.outputs]
    }

    /// As Flax stores it.
    pub fn kernel_shape(&self) -> [usize; 4] {
        let [down, across] = self.convolution.slides;
        [down.kernel, across.kernel, self.inputs, self.outputs]
    }
}

impl Stem {
    /// The standardised layers and the plain one, for an image of `[height, width, channels]`.
    pub fn layers(&self, mut shape: [usize; 3]) -> (Vec<Layer>, Layer) {
        let mut next = |slide, features| {
            let layer = Layer::new(shape, [slide; 2], features);
            shape = layer.output();
            layer
        };
        let layers = self.layers.iter().map(|it| next(Slide::new(it.kernel, it.stride, it.padding), it.features));
        (layers.collect(), next(Slide::new(self.patch, self.patch, 0), self.features))
    }

    pub fn check(&self, name: &str, shape: [usize; 3]) -> Result<()> {
        check(self.layers.len() <= 16, format!("the stem of {name} must have at most 16 layers"))?;
        for &StemLayer { features, kernel, stride, padding } in &self.layers {
            check_sizes(&[("features", features), ("strides", stride)])?;
            check(
                features.is_multiple_of(NORM_GROUPS),
                format!("a stem's features must be multiples of {NORM_GROUPS}"),
            )?;
            check(
                padding < kernel && kernel <= 32,
                "a stem's kernels must be wider than their padding, and at most 32",
            )?;
        }
        match self.layers.is_empty() {
            true => check((1..=512).contains(&self.patch), "patch_size must be from 1 to 512")?,
            false => check((1..=32).contains(&self.patch), "a stem's patch_size must be from 16 to 512")?,
        }
        let (layers, embedding) = self.layers(shape);
        let fits = layers.iter().chain([&embedding]).all(|layer| !layer.convolution.output_size().contains(&0));
        check(fits, format!("the images of {name} are too small for its encoder"))
    }
}

impl Resnet {
    /// For an image of `[height, width, channels]`.
    pub fn layers(&self, shape: [usize; 3]) -> ResnetLayers {
        let root = Layer::same(shape, 7, 2, self.features);
        let pool = Layer::same(root.output(), 3, 2, self.features);
        let (mut shape, mut units) = (pool.output(), Vec::new());
        for (stage, &count) in self.stages.iter().enumerate() {
            let features = self.features << stage;
            for unit in 0..count {
                let stride = if stage > 0 && unit == 0 { 2 } else { 1 };
                let narrow = Layer::same(shape, 1, 1, features);
                let spatial = Layer::same(narrow.output(), 3, stride, features);
                let wide = Layer::same(spatial.output(), 1, 1, 4 * features);
                let projection = (unit == 0).then(|| Layer::same(shape, 1, stride, 4 * features));
                units.push(Unit { place: [stage + 1, unit + 1], layers: [narrow, spatial, wide], projection });
                shape = wide.output();
            }
        }
        ResnetLayers { root, pool: pool.convolution, units }
    }

    pub fn check(&self) -> Result<()> {
        let is_sound = (1..=4096).contains(&self.features) && self.features.is_multiple_of(NORM_GROUPS);
        check(is_sound, "a ResNet's width must be a multiple of 0.5, up to 64")?;
        let is_sound = self.stages.len() <= 8 && self.stages.iter().all(|units| (1..=64).contains(units));
        check(is_sound, "a ResNet's num_layers must list at most 8 stages, each of 1 to 64 units")
    }
}

impl ResnetLayers {
    /// `[height, width, channels]`.
    pub fn output(&self) -> [usize; 3] {
        let [height, width] = self.pool.output_size();
        self.units.last().map_or([height, width, self.root.outputs], |unit| unit.layers[2].output())
    }
}

impl Unit {
    /// Its part of the family's own names.
    pub fn name(&self) -> String {
        format!("block{}.unit{}", self.place[0], self.place[1])
    }
}
