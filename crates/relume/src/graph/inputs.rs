//! Files of tensors and of images, as the input blobs of a graph.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};
use relume_formats::AtomicFile;
use relume_formats::ncnn::Graph;
use relume_tensor::Tensor;

use crate::tensor::Outputs;
use crate::{Error, Message, OpenOptions, Picture, Result, message, setting};

/// The most pixels that an image is resized to.
const MOST_PIXELS: usize = 1 << 27;

/// The channels that an image becomes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Channels {
    /// Red, green, blue.
    #[default]
    Rgb,
    /// Blue, green, red, as OpenCV and Caffe have them.
    Bgr,
    /// One of brightness.
    Grey,
}

/// The files that one pass is given. Only an ncnn graph takes several, or images.
///
/// An image becomes `(pixel - mean) · norm` of `[channels, height, width]`, with pixels from 0 to 255. A graph
/// does not record which values it was trained with.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ForwardInputs {
    /// Safetensors files, whose tensors are named after the inputs, and PNG or JPEG images, each with the input that
    /// it is for. An image needs no name if only one input is left for it.
    pub files: Vec<(Option<String>, PathBuf)>,
    /// The width and the height that images are stretched to, bilinearly.
    pub resize: Option<[usize; 2]>,
    /// Their channels.
    pub channels: Channels,
    /// What is subtracted from the pixels: nothing, one value for all channels, or one for each.
    pub mean: Vec<f32>,
    /// What they are then multiplied by: nothing, one value for all channels, or one for each.
    pub norm: Vec<f32>,
}

impl ForwardInputs {
    /// Whether anything but the files is set.
    pub(crate) fn prepares_images(&self) -> bool {
        self.resize.is_some() || self.channels != Channels::Rgb || !self.mean.is_empty() || !self.norm.is_empty()
    }

    /// The tensors, each with its name if it has one.
    pub(crate) fn read(&self, options: &OpenOptions) -> Result<Vec<(Option<String>, Tensor)>> {
        let (mut tensors, mut has_image) = (Vec::new(), false);
        for (name, path) in &self.files {
            if name.is_some() || is_image(path) {
                let picture = Picture::open(path)?;
                if let Some(warning) = picture.warning() {
                    options.warn(Error::at(path, warning.to_string()));
                }
                tensors.push((name.clone(), self.planes(&picture)?));
                has_image = true;
            } else {
                let named = relume_formats::read_safetensors(path).map_err(Error::file)?;
                tensors.extend(named.into_iter().map(|(name, tensor)| (Some(name), tensor)));
            }
        }
        match self.prepares_images() && !has_image {
            true => Err(Error::input(message!(
                "{} apply to images, and none is given",
                Message::join(["mean", "norm", "resize", "channels"].map(setting), ", ")
            ))),
            false => Ok(tensors),
        }
    }

    /// The mean and the norm of each of so many channels.
    fn scaling(&self, channels: usize) -> Result<(Vec<f32>, Vec<f32>)> {
        let each = |name, given: &[f32], default: f32| match given {
            _ if !given.iter().all(|value| value.is_finite()) => {
                Err(Error::of_setting(setting(name), "must be finite"))
            }
            [] | [_] => Ok(vec![given.first().copied().unwrap_or(default); channels]),
            _ if given.len() == channels => Ok(given.to_vec()),
            _ => Err(Error::of_setting(setting(name), format!("has {} values for {channels} channels", given.len()))),
        };
        Ok((each("mean", &self.mean, 0.0)?, each("norm", &self.norm, 1.0)?))
    }

    /// Writes a graph's one output as a PNG, by undoing what is done to an image on its way in.
    pub(crate) fn write_picture(
        &self,
        results: &Outputs,
        path: &Path,
        force: bool,
        options: &OpenOptions,
    ) -> Result<()> {
        let shapes: Vec<_> = results.iter().map(|(_, tensor)| tensor.shape()).collect();
        let (channels, height, width) = match shapes[..] {
            [&[channels @ (1 | 3), height, width]] => (channels, height, width),
            [&[height, width]] => (1, height, width),
            _ => {
                let cause = format!("a picture is one output of 1 or 3 channels, and the graph gives {shapes:?}");
                return Err(Error::input(Error::at(path, cause)).remedy("end its name in .npz or .safetensors"));
            }
        };
        let ((means, norms), values) = (self.scaling(channels)?, results[0].1.to_f32());
        let level = |index: usize| {
            let (pixel, colour) = (index / channels, index % channels);
            let plane = if self.channels == Channels::Bgr { channels - 1 - colour } else { colour };
            (values[plane * height * width + pixel] / norms[plane] + means[plane]).round() as u8
        };
        let pixels: Vec<_> = (0..values.len()).map(level).collect();
        if pixels.iter().all(|&level| level <= 1) {
            options.warn(message!(
                "the picture is black; if the graph's values end at 1, pass {}",
                setting("norm").to("1/255")
            ));
        }
        let (mut file, colours) = (AtomicFile::create(path, force)?, [ExtendedColorType::L8, ExtendedColorType::Rgb8]);
        let encoded =
            PngEncoder::new(&mut file).write_image(&pixels, width as u32, height as u32, colours[channels / 3]);
        encoded.map_err(|cause| Error::at(path, cause.to_string()))?;
        file.commit()
    }

    fn planes(&self, picture: &Picture) -> Result<Tensor> {
        let mixes: &[[f32; 3]] = match self.channels {
            Channels::Rgb => &[[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]],
            Channels::Bgr => &[[0.0, 0.0, 1.0], [0.0, 1.0, 0.0], [1.0, 0.0, 0.0]],
            Channels::Grey => &[[0.299, 0.587, 0.114]],
        };
        let (means, norms) = self.scaling(mixes.len())?;
        let [width, height] = self.resize.unwrap_or([picture.width(), picture.height()]);
        if !(1..=MOST_PIXELS).contains(&width.saturating_mul(height)) {
            return Err(Error::input(message!(
                "{width} × {height} is not 1 to {MOST_PIXELS} pixels; use {}",
                setting("resize")
            )));
        }

        let (rows, columns) = (neighbours(picture.height(), height), neighbours(picture.width(), width));
        let mut values = Vec::with_capacity(mixes.len() * height * width);
        for ((mix, mean), norm) in mixes.iter().zip(means).zip(norms) {
            let pixel = |y: usize, x: usize| {
                let colours = picture.rgb()[3 * (y * picture.width() + x)..].iter().zip(mix);
                colours.map(|(&colour, share)| f32::from(colour) * share).sum::<f32>()
            };
            for &(top, bottom, down) in &rows {
                values.extend(columns.iter().map(|&(left, right, across)| {
                    let [upper, lower] = [top, bottom].map(|y| between(pixel(y, left), pixel(y, right), across));
                    (between(upper, lower, down) - mean) * norm
                }));
            }
        }
        Ok(Tensor::from_f32(vec![mixes.len(), height, width], values))
    }
}

/// Whether a file starts as an image does, in a supported format or not.
fn is_image(path: &Path) -> bool {
    let mut start = Vec::new();
    let is_read = path.is_file() && File::open(path).and_then(|file| file.take(16).read_to_end(&mut start)).is_ok();
    // Some formats are known by two letters, which the length of a safetensors header may spell.
    is_read && start.get(4..9) != Some(b"\0\0\0\0{") && image::guess_format(&start).is_ok()
}

fn between(a: f32, b: f32, share: f32) -> f32 {
    a + (b - a) * share
}

/// For each new pixel, the old ones on either side of its centre, and how far it is from the first.
fn neighbours(from: usize, to: usize) -> Vec<(usize, usize, f32)> {
    let centres = (0..to).map(|index| ((index as f64 + 0.5) * from as f64 / to as f64 - 0.5).max(0.0));
    centres.map(|centre| (centre as usize, (centre as usize + 1).min(from - 1), centre.fract() as f32)).collect()
}

/// Puts what was given in the order of the graph's inputs. One thing without a name takes the one place that is left.
pub(super) fn in_order<T>(
    graph: &Graph,
    given: Vec<(Option<String>, T)>,
) -> std::result::Result<Vec<Option<T>>, String> {
    let names: Vec<_> = graph.inputs().map(|layer| &layer.tops[0]).collect();
    let mut places: Vec<_> = names.iter().map(|_| None).collect();
    let (named, nameless): (Vec<_>, Vec<_>) = given.into_iter().partition(|(name, _)| name.is_some());
    for (name, thing) in named.into_iter().chain(nameless) {
        let is_wanted = |&place: &usize| name.as_ref().map_or(places[place].is_none(), |name| name == names[place]);
        let found: Vec<_> = (0..names.len()).filter(is_wanted).collect();
        let cause = match (&found[..], &name) {
            (&[place], _) if places[place].is_none() => {
                places[place] = Some(thing);
                continue;
            }
            ([_], Some(name)) => format!("the input {name:?} is given twice"),
            (_, Some(name)) => format!("the graph has no input {name:?}"),
            (_, None) => format!("{} inputs are left for one without a name, so write NAME= before it", found.len()),
        };
        let listed = graph.inputs().take(8).map(|layer| format!("{:?} (layer {:?})", layer.tops[0], layer.name));
        let rest = if names.len() > 8 { ", and more that `relume inspect` lists" } else { "" };
        return Err(format!("{cause}; it takes {}{rest}", listed.collect::<Vec<_>>().join(", ")));
    }
    Ok(places)
}
