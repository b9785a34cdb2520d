//! The config of what turns a frame into tokens.

use relume_diagnostic::Result;
use serde::{Deserialize, Serialize};

use super::bins::{Bins, MARGIN};
use super::vision::{Resnet, Stem};
use crate::contract::{check, check_sizes};

/// Of every layer norm and group norm.
pub const EPSILON: f32 = 1e-6;
/// Starts the name of a colour camera's array.
pub const IMAGE: &str = "image_";

/// One array of a frame or of a goal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Input {
    /// Such as `image_primary`, `depth_primary` or `proprio`.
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
    /// Whether pixels are scaled by ImageNet's statistics, or else to the range from -1 to 1.
    pub imagenet: bool,
    #[serde(flatten)]
    pub encoder: Encoder,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Encoder {
    Stem(Stem),
    Resnet(Resnet),
    /// Each number is a token: itself, or the bin that it falls in.
    Numbers {
        bins: Option<Bins>,
    },
}

/// The length of the last axis of `inputs`, once they are joined.
pub fn depth(inputs: &[Input]) -> usize {
    inputs.iter().filter_map(|input| input.shape.last()).sum()
}

impl Input {
    /// The name of its camera and its height and width, if it is a picture in colour or of depth.
    pub fn camera(&self) -> Option<(&str, [usize; 2])> {
        match self.shape[..] {
            [height, width, 3] => Some((self.name.strip_prefix(IMAGE).unwrap_or(&self.name), [height, width])),
            [height, width, 1] => Some((&self.name, [height, width])),
            _ => None,
        }
    }

    pub fn is_colour(&self) -> bool {
        matches!(self.shape[..], [_, _, 3])
    }
}

impl Tokenizer {
    pub fn reads_images(&self) -> bool {
        !matches!(self.encoder, Encoder::Numbers { .. })
    }

    /// `[height, width, channels]` of its images and goals, stacked.
    pub fn image_shape(&self) -> [usize; 3] {
        [self.inputs[0].shape[0], self.inputs[0].shape[1], depth(&self.inputs) + depth(&self.goals)]
    }

    /// How many tokens it makes, and how wide they are before their projection.
    pub fn output(&self) -> [usize; 2] {
        let [height, width, channels] = match &self.encoder {
            Encoder::Stem(stem) => stem.layers(self.image_shape()).1.output(),
            Encoder::Resnet(resnet) => resnet.layers(self.image_shape()).output(),
            Encoder::Numbers { bins } => return [depth(&self.inputs), bins.map_or(1, |bins| bins.count)],
        };
        [height * width, channels]
    }

    pub(super) fn check(&self) -> Result<()> {
        let (name, all): (_, Vec<_>) = (&self.name, self.inputs.iter().chain(&self.goals).collect());
        check(
            !self.inputs.is_empty(),
            format!("nothing says what the tokenizer {name} reads; restore example_batch.msgpack"),
        )?;
        if self.reads_images() {
            let is_sound = |image: &&Input| {
                matches!(image.shape[..], [1..=4096, 1..=4096, 1..=16]) && image.shape[..2] == all[0].shape[..2]
            };
            check(
                all.iter().all(is_sound),
                format!("the images of {name} must be of one size, and at most 4096 a side"),
            )?;
            check(
                !self.imagenet || self.image_shape()[2].is_multiple_of(3),
                format!("the images of {name} must be RGB to be scaled by ImageNet's statistics"),
            )?;
        }
        match &self.encoder {
            Encoder::Stem(stem) => stem.check(name, self.image_shape())?,
            Encoder::Resnet(resnet) => resnet.check()?,
            Encoder::Numbers { bins } => {
                let are_lists = self.goals.is_empty() && all.iter().all(|input| matches!(input.shape[..], [1..=4096]));
                check(are_lists, format!("the inputs of {name} must be lists of at most 4096 numbers"))?;
                let range = bins.and_then(|bins| bins.range);
                check(range.is_none_or(|[low, high]| high - low > 4.0 * MARGIN), "low must be below high")?;
            }
        }
        check_sizes(&[("tokens", self.output()[0]), ("num_features or n_bins", self.output()[1])])
    }
}
