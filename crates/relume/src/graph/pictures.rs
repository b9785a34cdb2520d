//! Pictures as a graph's blobs, and back.

use std::path::Path;

use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};
use relume_formats::{AtomicFile, extension};

use super::{Channels, ForwardInputs};
use crate::tensor::Outputs;
use crate::{Error, OpenOptions, Picture, Result, Tensor, message, setting};

/// The most pixels that an image is resized to.
const MOST_PIXELS: usize = 1 << 27;
const JPEG_QUALITY: u8 = 95;

/// Whether an output of this name is written as a picture.
pub(super) fn is_picture_name(path: &Path) -> bool {
    matches!(extension::of(path), Some("png" | "jpg" | "jpeg"))
}

impl ForwardInputs {
    /// A picture as a graph takes it: resized, and as `(pixel - mean) · norm` of `[channels, height, width]`.
    pub fn prepare(&self, picture: &Picture) -> Result<Tensor> {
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
        Tensor::from_f32(&[mixes.len(), height, width], values)
    }

    /// Undoes [`Self::prepare`], but for the size: a blob of 1 or 3 channels as bytes, `[height, width, grey or RGB]`.
    pub fn restore(&self, blob: &Tensor) -> Result<Tensor> {
        let (channels, height, width) = match *blob.shape() {
            [channels @ (1 | 3), height, width] => (channels, height, width),
            [height, width] => (1, height, width),
            _ => return Err(Error::input(format!("a picture has 1 or 3 channels, and this is {:?}", blob.shape()))),
        };
        let ((means, norms), values) = (self.scaling(channels)?, blob.to_f32());
        let level = |index: usize| {
            let (pixel, colour) = (index / channels, index % channels);
            let plane = if self.channels == Channels::Bgr { channels - 1 - colour } else { colour };
            (values[plane * height * width + pixel] / norms[plane] + means[plane]).round() as u8
        };
        Tensor::from_bytes("u8", &[height, width, channels], (0..values.len()).map(level).collect())
    }

    /// Writes a graph's one output as a PNG or a JPEG.
    pub(super) fn write_picture(
        &self,
        results: &Outputs,
        path: &Path,
        force: bool,
        options: &OpenOptions,
    ) -> Result<()> {
        let shapes: Vec<_> = results.iter().map(|(_, tensor)| tensor.shape()).collect();
        if !matches!(shapes[..], [[1 | 3, _, _] | [(1..), _]]) {
            let cause = format!("a picture is one output of 1 or 3 channels, and the graph gives {shapes:?}");
            let remedy = message!("end its name in .npz or .safetensors, or choose a blob with {}", setting("blobs"));
            return Err(Error::input(Error::at(path, cause)).remedy(remedy));
        }
        let picture = self.restore(&results[0].1)?;
        let (pixels, [height, width]) = (picture.bytes(), [0, 1].map(|axis| picture.shape()[axis] as u32));
        if pixels.iter().all(|&level| level <= 1) {
            options.warn(message!(
                "the picture is black; if the graph's values end at 1, pass {}",
                setting("norm").to("1/255")
            ));
        }
        let colours = if picture.shape()[2] == 1 { ExtendedColorType::L8 } else { ExtendedColorType::Rgb8 };
        let mut file = AtomicFile::create(path, force)?;
        let encoded = match extension::of(path) {
            Some("png") => PngEncoder::new(&mut file).write_image(pixels, width, height, colours),
            _ => JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY).write_image(pixels, width, height, colours),
        };
        encoded.map_err(|cause| Error::at(path, cause.to_string()))?;
        file.commit()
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
}

fn between(a: f32, b: f32, share: f32) -> f32 {
    a + (b - a) * share
}

/// For each new pixel, the old ones on either side of its centre, and how far it is from the first.
fn neighbours(from: usize, to: usize) -> Vec<(usize, usize, f32)> {
    let centres = (0..to).map(|index| ((index as f64 + 0.5) * from as f64 / to as f64 - 0.5).max(0.0));
    centres.map(|centre| (centre as usize, (centre as usize + 1).min(from - 1), centre.fract() as f32)).collect()
}
