//! Octo's config, and what follows from it.

use relume_compute::{Convolution, Slide};
use serde::{Deserialize, Serialize};

use crate::draft::{Result, check, check_sizes};
use crate::naming::MOST_LAYERS;
use crate::policy::{self, Facts, Input, Normalization};
use crate::t5;

/// Of every layer norm and group norm.
pub const EPSILON: f32 = 1e-6;
pub const NORM_GROUPS: usize = 32;
pub const POOLING_HEADS: usize = 8;
/// The readout that `forward` reports.
pub const REPORTED_READOUT: &str = "action";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub width: usize,
    pub layers: usize,
    pub heads: usize,
    /// The width of the MLP.
    pub hidden: usize,
    /// The frames that it was trained to see at once, and the most that it has positions for.
    pub window: usize,
    pub max_window: usize,
    pub repeat_task_tokens: bool,
    /// False in Octo 1.0, where a group's first token attends and is attended to as one of the group before.
    pub correct_attention: bool,
    pub observations: Vec<Tokenizer>,
    pub language: Option<Language>,
    pub readouts: Vec<Readout>,
    /// The group of tokens that the head reads, or `obs` for all that are observed.
    pub readout_key: String,
    pub attention_pooling: bool,
    /// Without it, the head regresses the actions.
    pub diffusion: Option<Diffusion>,
    pub horizon: usize,
    pub action_dim: usize,
    pub max_action: f32,
    pub normalization: Normalization,
    pub threefry_partitionable: bool,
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Language {
    pub name: String,
    pub tokens: usize,
    pub tokenizer: Option<String>,
    pub encoder: t5::EncoderSizes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Readout {
    pub name: String,
    pub tokens: usize,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Diffusion {
    pub steps: usize,
    pub time_dim: usize,
    pub hidden: usize,
    pub blocks: usize,
    pub layer_norm: bool,
}

/// A group of the tokens that each frame has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    Observed(usize),
    TaskCopy,
    Readout(usize),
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

    fn check(&self) -> Result<()> {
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

impl Config {
    pub(super) fn check(&self) -> Result<()> {
        let Self { width, layers, heads, hidden, window, max_window, horizon, action_dim, .. } = *self;
        check_sizes(&[("width", width), ("heads", heads), ("hidden", hidden), ("max_window", max_window)])?;
        check_sizes(&[("horizon", horizon), ("action_dim", action_dim)])?;
        check((1..=MOST_LAYERS).contains(&layers), format!("there must be 1 to {MOST_LAYERS} layers"))?;
        check((1..=max_window).contains(&window), format!("the window must be from 1 to {max_window}"))?;
        check(width.is_multiple_of(heads), "the heads do not divide the width")?;
        check(!self.attention_pooling || width.is_multiple_of(POOLING_HEADS), "8 heads do not divide the width")?;
        check(self.max_action > 0.0 && self.max_action.is_finite(), "max_action must be positive")?;
        check(!self.observations.is_empty(), "it observes nothing")?;
        self.observations.iter().try_for_each(Tokenizer::check)?;
        self.readouts.iter().try_for_each(|readout| check_sizes(&[("readouts", readout.tokens)]))?;
        if let Some(language) = &self.language {
            check((1..=4096).contains(&language.tokens), "an instruction must have 1 to 4096 tokens")?;
            language.encoder.config().check()?;
        }
        if let Some(Diffusion { steps, time_dim, hidden, blocks, .. }) = self.diffusion {
            check_sizes(&[("time_dim", time_dim / 2), ("hidden_dim", hidden)])?;
            check(time_dim.is_multiple_of(2), "time_dim must be even")?;
            check(
                (1..=10_000).contains(&steps) && blocks <= MOST_LAYERS,
                "the diffusion head is too deep, or has no steps",
            )?;
        }
        let mut names: Vec<_> = self.groups().map(|group| self.name(group)).collect();
        names.sort();
        check(names.is_sorted_by(|a, b| a < b), "two groups of tokens have one name")?;
        let key = &self.readout_key;
        check(self.groups().any(|group| self.head_reads(group)), format!("the head reads {key}, which no tokens are"))
    }

    /// In their order within a frame.
    pub fn groups(&self) -> impl Iterator<Item = Group> {
        let copy = (self.repeat_task_tokens && self.language.is_some()).then_some(Group::TaskCopy);
        (0..self.observations.len())
            .map(Group::Observed)
            .chain(copy)
            .chain((0..self.readouts.len()).map(Group::Readout))
    }

    pub fn name(&self, group: Group) -> String {
        match group {
            Group::Observed(index) => format!("obs_{}", self.observations[index].name),
            Group::TaskCopy => format!("obs_task_{}", self.language.as_ref().map_or("", |language| &language.name)),
            Group::Readout(index) => format!("readout_{}", self.readouts[index].name),
        }
    }

    pub fn tokens(&self, group: Group) -> usize {
        match group {
            Group::Observed(index) => self.observations[index].output()[0],
            Group::TaskCopy => self.language.as_ref().map_or(0, |language| language.tokens),
            Group::Readout(index) => self.readouts[index].tokens,
        }
    }

    pub fn head_reads(&self, group: Group) -> bool {
        self.readout_key == self.name(group) || (self.readout_key == "obs" && !matches!(group, Group::Readout(_)))
    }

    pub fn facts(&self) -> Facts {
        let distinct = |of: fn(&Tokenizer) -> &Vec<Input>| {
            let all: Vec<_> = self.observations.iter().flat_map(of).collect();
            (0..all.len()).filter(|&i| !all[..i].contains(&all[i])).map(|i| all[i].clone()).collect()
        };
        let language = |own: &Language| policy::Language { tokens: own.tokens, tokenizer: own.tokenizer.clone() };
        let readout = self.readouts.iter().find(|readout| readout.name == REPORTED_READOUT);
        Facts {
            observations: distinct(|tokenizer| &tokenizer.inputs),
            goals: distinct(|tokenizer| &tokenizer.goals),
            language: self.language.as_ref().map(language),
            window: self.window,
            horizon: self.horizon,
            action_dim: self.action_dim,
            readout: readout.map(|readout| [readout.tokens, self.width]),
            normalization: self.normalization,
            partitionable: self.threefry_partitionable,
        }
    }
}
