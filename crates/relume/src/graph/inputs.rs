//! Files of tensors and of images, as the input blobs of a graph.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use image::ImageFormat;
use relume_formats::extension;
use relume_formats::ncnn::Graph;
use relume_graph::Input;

use super::pictures::is_picture_name;
use super::plain::Given;
use crate::{Error, Message, OpenOptions, Picture, Result, message, setting};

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
    /// it is for. An image needs no name if only one input is left for it. One may be a folder of images, each of
    /// which makes a pass.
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

    /// Which of the files is a folder, and the images in it by name.
    pub(super) fn folder(&self, options: &OpenOptions) -> Result<Option<(usize, Vec<PathBuf>)>> {
        let mut folders = self.files.iter().map(|(_, path)| path).enumerate().filter(|(_, path)| path.is_dir());
        let Some((place, folder)) = folders.next() else { return Ok(None) };
        if let Some((_, second)) = folders.next() {
            return Err(Error::input(Error::at(second, "only one of the inputs may be a folder")));
        }
        let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut files: Vec<PathBuf> = entries.map_err(|error| Error::io(folder, error))?;
        files.sort();
        files.retain(|file| match (image_format(file), extension::of(file)) {
            _ if file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")) => false,
            // A damaged one is reported when its turn comes.
            (Some(ImageFormat::Png | ImageFormat::Jpeg), _) | (_, Some("png" | "jpg" | "jpeg")) => file.is_file(),
            (other, _) => {
                other.iter().for_each(|_| options.warn(Error::at(file, "it is not a PNG or a JPEG, and is left out")));
                false
            }
        });
        match files.is_empty() {
            true => Err(Error::input(Error::at(folder, "it has no PNG or JPEG files"))),
            false => Ok(Some((place, files))),
        }
    }

    /// The tensors, and the first image's file with its width and height.
    pub(super) fn read(&self, options: &OpenOptions) -> Result<(Vec<Given>, Option<Origin>)> {
        let (mut tensors, mut first) = (Vec::new(), None);
        for (name, path) in &self.files {
            if name.is_some() || image_format(path).is_some() || is_picture_name(path) {
                let picture = Picture::open(path)?;
                if let Some(warning) = picture.warning() {
                    options.warn(Error::at(path, warning.to_string()));
                }
                tensors.push((name.clone(), self.prepare(&picture)?.0));
                first.get_or_insert((path.clone(), [picture.width(), picture.height()]));
            } else {
                let named = relume_formats::read_safetensors(path).map_err(Error::file)?;
                tensors.extend(named.into_iter().map(|(name, tensor)| (Some(name), tensor)));
            }
        }
        match self.prepares_images() && first.is_none() {
            true => Err(Error::input(message!(
                "{} apply to images, and none is given",
                Message::join(["mean", "norm", "resize", "channels"].map(setting), ", ")
            ))),
            false => Ok((tensors, first)),
        }
    }
}

/// An image's file, with its width and height.
type Origin = (PathBuf, [usize; 2]);

/// What a file starts as, if that is an image, in a supported format or not.
fn image_format(path: &Path) -> Option<ImageFormat> {
    let mut start = Vec::new();
    let is_read = path.is_file() && File::open(path).and_then(|file| file.take(16).read_to_end(&mut start)).is_ok();
    // Some formats are known by two letters, which the length of a safetensors header may spell.
    image::guess_format(&start).ok().filter(|_| is_read && start.get(4..9) != Some(b"\0\0\0\0{"))
}

/// For each input, which of the given names it has. One thing without a name takes the one place that is left, and a
/// blob that no wanted one needs is passed over.
pub(super) fn in_order(
    graph: &Graph,
    inputs: &[Input<'_>],
    names: &[Option<&str>],
) -> std::result::Result<Vec<Option<usize>>, String> {
    let mut places = vec![None; inputs.len()];
    let (named, nameless): (Vec<_>, Vec<_>) = names.iter().copied().enumerate().partition(|(_, name)| name.is_some());
    for (index, name) in named.into_iter().chain(nameless) {
        let is_free = |place: usize| places[place].is_none() && !inputs[place].is_cache;
        let is_wanted = |&place: &usize| name.map_or(is_free(place), |name| name == inputs[place].blob);
        let found: Vec<_> = (0..inputs.len()).filter(is_wanted).collect();
        let cause = match (&found[..], name) {
            (&[place], _) if places[place].is_none() => {
                places[place] = Some(index);
                continue;
            }
            ([_], Some(name)) => format!("the input {name:?} is given twice"),
            (_, Some(name)) if graph.blobs().any(|blob| blob == name) => continue,
            (_, Some(name)) => format!("the graph has no input {name:?}"),
            (_, None) => format!("{} inputs are left for one without a name, so write NAME= before it", found.len()),
        };
        let listed = inputs.iter().take(8).map(|input| format!("{:?} (layer {:?})", input.blob, input.layer.name));
        let rest = if inputs.len() > 8 { ", and more that `relume inspect` lists" } else { "" };
        return Err(format!("{cause}; it takes {}{rest}", listed.collect::<Vec<_>>().join(", ")));
    }
    Ok(places)
}
