use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use relume::{Channels, ForwardInputs, ForwardOptions, TokenizerUse};

use crate::arguments::Runtime;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: Runtime,
    /// Safetensors with input_ids [T], and for T5 also decoder_input_ids; for Octo, observation/… and task/….
    /// An ncnn graph takes its input blobs by name, or a PNG or JPEG image, or several of either
    #[arg(long, value_name = "[NAME=]FILE", required = true)]
    inputs: Vec<PathBuf>,
    /// Receives logits [T, V], and for T5 also encoder_output; or Octo's readout and actions; or a graph's output blobs.
    /// Safetensors, unless its name ends in .npz, .npy, .pth or, for a graph's picture, .png
    #[arg(long, value_name = "FILE")]
    outputs: PathBuf,
    /// For a policy: whose statistics give the units, where the checkpoint has several
    #[arg(long, value_name = "NAME")]
    dataset: Option<String>,
    /// Replace an existing file
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    images: Images,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Images, for an ncnn graph")]
struct Images {
    /// Stretch each to this size
    #[arg(long, value_name = "WIDTHxHEIGHT", value_parser = size)]
    resize: Option<[usize; 2]>,
    /// The channels that the graph was trained on
    #[arg(long, default_value = "rgb")]
    channels: Order,
    /// Subtract this from pixels of 0 to 255: one value, or one for each channel
    #[arg(long, value_name = "X,…", value_delimiter = ',', value_parser = fraction, allow_hyphen_values = true)]
    mean: Vec<f32>,
    /// Then multiply them by this, which may be a fraction such as 1/255
    #[arg(long, value_name = "X,…", value_delimiter = ',', value_parser = fraction, allow_hyphen_values = true)]
    norm: Vec<f32>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Order {
    Rgb,
    Bgr,
    #[value(alias = "gray")]
    Grey,
}

fn size(text: &str) -> Result<[usize; 2], &'static str> {
    let (width, height) = text.split_once(['x', 'X', ',']).unwrap_or((text, text));
    let side = |text: &str| text.parse().ok().filter(|&side| side > 0).ok_or("it must be like 320x240, or one side");
    Ok([side(width)?, side(height)?])
}

fn fraction(text: &str) -> Result<f32, &'static str> {
    let (above, below) = text.split_once('/').unwrap_or((text, "1"));
    let quotient = above.trim().parse::<f32>().and_then(|above| Ok(above / below.trim().parse::<f32>()?));
    quotient.ok().filter(|value| value.is_finite()).ok_or("it must be a number or a fraction")
}

/// A file whose own name has a `=` in it wins.
fn named(argument: &Path) -> (Option<String>, PathBuf) {
    match argument.to_str().and_then(|text| text.split_once('=')).filter(|_| !argument.exists()) {
        Some((name, file)) => (Some(name.into()), file.into()),
        None => (None, argument.into()),
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut options = ForwardOptions::default();
        (options.load, options.dataset, options.force) =
            (self.runtime.options(TokenizerUse::Never)?, self.dataset, self.force);
        let checkpoint = self.runtime.source.open()?;
        let mut inputs = ForwardInputs::default();
        inputs.files = self.inputs.iter().map(|argument| named(argument)).collect();
        (inputs.resize, inputs.mean, inputs.norm) = (self.images.resize, self.images.mean, self.images.norm);
        inputs.channels = match self.images.channels {
            Order::Rgb => Channels::Rgb,
            Order::Bgr => Channels::Bgr,
            Order::Grey => Channels::Grey,
        };
        checkpoint.forward(&inputs, &self.outputs, &options)?;
        terminal::wrote(&self.outputs, "the outputs");
        Ok(())
    }
}
