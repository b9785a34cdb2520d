//! The config of what turns a frame into tokens.

use relume_compute::{Convolution, Slide};
use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};

use crate::contract::{check, check_sizes};

/// Of every layer norm and group norm.
pub const EPSILON: f32 = 1e-6;
pub const NORM_GROUPS: usize = 32;

/// One array of a frame or of a goal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    /// Such as `image_primary` or `proprio`.
    pub name: String,
    /// `[height, width, channels]`, or `[numbers]`.
    pub shape: Vec<usize>,
}

/// Makes one group of tokens from a frame.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tokenizer {
    pub name: String,
    /// Joined along their last axis, before the goals.
    pub inputs: Vec<Input>,
    pub goals: Vec<Input>,
    #[serde(flatten)]
    pub encoder: Encoder,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Encoder {
    Stem(Stem),
    /// Each number is a token: itself, or the bin that it falls in.
    Numbers {
        bins: Option<Bins>,
    },
}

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

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Bins {
    pub count: usize,
    /// What even bins cover. Without it, they are quantiles of the standard normal.
    pub range: Option<[f32; 2]>,
}

/// The length of the last axis of `inputs`, once they are joined.
pub fn depth(inputs: &[Input]) -> usize {
    inputs.iter().filter_map(|input| input.shape.last()).sum()
}

impl Stem {
    /// One for each layer, and last the plain one.
    pub fn convolutions(&self, image: &Input) -> Vec<Convolution> {
        let slides = self.layers.iter().map(|layer| Slide::new(layer.kernel, layer.stride, layer.padding));
        let mut size = [image.shape[0], image.shape[1]];
        let mut next = |slide| {
            let convolution = Convolution { size, slides: [slide; 2] };
            size = convolution.output_size();
            convolution
        };
        slides.chain([Slide::new(self.patch, self.patch, 0)]).map(&mut next).collect()
    }

    fn check(&self, name: &str, images: &[&Input]) -> Result<()> {
        let is_sound = |image: &&Input| {
            matches!(image.shape[..], [1..=4096, 1..=4096, 1..=16]) && image.shape[..2] == images[0].shape[..2]
        };
        check(
            images.iter().all(is_sound),
            format!("the images of {name} must be of one size, and at most 4096 a side"),
        )?;
        check((1..=16).contains(&self.layers.len()), format!("the stem of {name} must have 1 to 16 layers"))?;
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
        check((1..=32).contains(&self.patch), "a stem's patch_size must be from 16 to 512")?;
        let fits = self.convolutions(images[0]).iter().all(|convolution| !convolution.output_size().contains(&0));
        check(fits, format!("the images of {name} are too small for its stem"))
    }
}

impl Tokenizer {
    /// How many tokens it makes, and how wide they are before their projection.
    pub fn output(&self) -> [usize; 2] {
        match &self.encoder {
            Encoder::Stem(stem) => {
                let last = stem.convolutions(&self.inputs[0]).pop().expect("there is the plain one");
                [last.output_size().iter().product(), stem.features]
            }
            Encoder::Numbers { bins } => [depth(&self.inputs), bins.map_or(1, |bins| bins.count)],
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let (name, all): (_, Vec<_>) = (&self.name, self.inputs.iter().chain(&self.goals).collect());
        check(
            !self.inputs.is_empty(),
            format!("nothing says what the tokenizer {name} reads; restore example_batch.msgpack"),
        )?;
        match &self.encoder {
            Encoder::Stem(stem) => stem.check(name, &all)?,
            Encoder::Numbers { bins } => {
                let are_lists = self.goals.is_empty() && all.iter().all(|input| matches!(input.shape[..], [1..=4096]));
                check(are_lists, format!("the inputs of {name} must be lists of at most 4096 numbers"))?;
                let range = bins.and_then(|bins| bins.range);
                check(range.is_none_or(|[low, high]| high - low > 4.0 * EPSILON), "low must be below high")?;
            }
        }
        check_sizes(&[("tokens", self.output()[0]), ("num_features or n_bins", self.output()[1])])
    }
}
