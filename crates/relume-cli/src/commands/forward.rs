use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use relume::{Channels, Class, Finding, ForwardInputs, ForwardOptions, Pass, TokenizerUse};
use serde_json::json;

use crate::arguments::Runtime;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    runtime: Runtime,
    /// Safetensors with input_ids [T], and for T5 also decoder_input_ids; for Octo, observation/… and task/….
    /// An ncnn graph takes its input blobs by name, or a PNG or JPEG image, or a folder of images
    #[arg(long, value_name = "[NAME=]FILE", required = true)]
    inputs: Vec<PathBuf>,
    /// Receives logits [T, V], and for T5 also encoder_output; or Octo's readout and actions; or a graph's output blobs.
    /// Safetensors, unless its name ends in .npz, .npy, .pth or, for a graph's picture, .png or .jpg.
    /// For a folder of images, a folder or a name like out/{}.png [default for a graph: print the classes or boxes]
    #[arg(long, value_name = "FILE")]
    outputs: Option<PathBuf>,
    /// Ask a graph for these blobs, which may be inner ones, and run only the layers that they need
    #[arg(long, value_name = "NAME", num_args = 1..)]
    blob: Vec<String>,
    /// For a policy: whose statistics give the units, where the checkpoint has several
    #[arg(long, value_name = "NAME")]
    dataset: Option<String>,
    /// Replace an existing file
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    images: Images,
    #[command(flatten)]
    printing: Printing,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Classes and boxes, for an ncnn graph")]
struct Printing {
    /// How many of the best classes to print [default: 5]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// The classes' names, one to a line
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// Print a line of JSON for each image
    #[arg(long)]
    json: bool,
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
        options.blobs = self.blob;
        let Printing { top, labels, json } = self.printing;
        let prints = self.outputs.is_none() || top.is_some() || labels.is_some() || json;
        if let Some(outputs) =
            self.outputs.as_ref().filter(|_| options.dataset.is_some() || !(prints || checkpoint.is_plain_graph()))
        {
            checkpoint.forward(&inputs, outputs, &options)?;
            terminal::wrote(outputs, "the outputs");
            return Ok(());
        }
        let labels = labels.map(|file| relume::read_text(&file)).transpose()?.unwrap_or_default();
        let labels: Vec<_> = labels.lines().map(|line| line.trim().to_owned()).collect();
        let passes = checkpoint.passes(&inputs, self.outputs.as_deref(), &options)?;
        let bar = terminal::progress(passes.len(), "images");
        let mut written = Vec::new();
        for pass in passes {
            let pass = pass?;
            if prints {
                bar.suspend(|| print(&pass, &pass.findings(top.unwrap_or(5), &labels), json))?;
            }
            written.extend(pass.written);
            bar.inc(1);
        }
        drop(bar);
        match (&written[..], &self.outputs) {
            ([only], _) => terminal::wrote(only, "the outputs"),
            (all, Some(name)) => terminal::wrote_all(name, &format!("the outputs of {} pictures", all.len()), all),
            (_, None) => {}
        }
        Ok(())
    }
}

fn print(pass: &Pass, findings: &[Finding], as_json: bool) -> std::io::Result<()> {
    let image = pass.picture.as_ref().map(|path| path.to_string_lossy());
    if as_json {
        return terminal::json_line(&json!({"image": image, "outputs": findings}));
    }
    let name = |class: &Class| {
        class.label.as_ref().map_or(format!("class {}", class.id), |label| format!("{label} ({})", class.id))
    };
    let mut lines = Vec::new();
    for Finding { blob, shape, classes, boxes, .. } in findings {
        let title = image.as_ref().map_or(blob.clone(), |image| format!("{image}: {blob}"));
        lines.push(match (classes, boxes) {
            (None, None) => format!("{title} {shape:?}, which --outputs writes to a file"),
            (_, Some(boxes)) if boxes.is_empty() => format!("{title}: nothing found"),
            _ => title,
        });
        lines.extend(classes.iter().flatten().map(|class| format!("  {:7.4}  {}", class.score, name(class))));
        lines.extend(boxes.iter().flatten().map(|found| {
            let digits = if image.is_some() { 0 } else { 3 };
            let [left, top, right, bottom] = found.corners.map(|at| format!("{at:.digits$}"));
            format!("  {:7.4}  {} from {left},{top} to {right},{bottom}", found.class.score, name(&found.class))
        }));
    }
    lines.iter().try_for_each(|line| terminal::line(&terminal::printable(line)))
}
