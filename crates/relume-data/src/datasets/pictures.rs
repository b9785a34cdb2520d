//! The pictures of one key in one episode, however they are stored.

use std::path::PathBuf;

use bytes::Bytes;
use image::{DynamicImage, RgbImage};
use relume_diagnostic::{Diagnostic, Result, message};

use super::video::Clip;
use crate::picture::{decode_picture, picture_size};

/// The pictures of one key in one episode. They are decoded one at a time.
#[derive(Debug)]
pub struct Pictures {
    pub(super) stored: Stored,
    /// The file, the episode and the key, for errors.
    pub(super) path: PathBuf,
    pub(super) episode: usize,
    pub(super) key: String,
}

#[derive(Debug)]
pub(super) enum Stored {
    /// A PNG or a JPEG for each step. An empty one stands for no picture.
    Files(Vec<Bytes>),
    /// `[steps, height, width, 3]`.
    Raw { rgb: Vec<u8>, size: [usize; 2] },
    #[cfg_attr(not(feature = "parquet"), allow(dead_code))]
    Video(Clip),
}

impl Pictures {
    /// Finds what is wrong short of decoding, and gives the height and width of the first picture if there is one.
    pub fn check(&self) -> Result<Option<[usize; 2]>> {
        match &self.stored {
            Stored::Files(files) => {
                let mut present = files.iter().enumerate().filter(|(_, file)| !file.is_empty());
                present.try_fold(None, |first: Option<_>, (step, file)| {
                    Ok(first.or(Some(picture_size(file).map_err(|cause| self.at(step, cause))?)))
                })
            }
            Stored::Raw { size, .. } => Ok(Some(*size)),
            Stored::Video(clip) => clip.check(&self.path, self.episode).map(|()| Some(clip.size)),
        }
    }

    /// Hands each step's picture to `take`, in order.
    pub fn decode(&self, take: &mut dyn FnMut(Option<DynamicImage>) -> Result<()>) -> Result<()> {
        match &self.stored {
            Stored::Files(files) => files.iter().enumerate().try_for_each(|(step, file)| {
                let picture = (!file.is_empty()).then(|| decode_picture(file)).transpose();
                take(picture.map_err(|cause| self.at(step, cause))?)
            }),
            Stored::Raw { rgb, size: [height, width] } => rgb.chunks_exact(height * width * 3).try_for_each(|frame| {
                take(RgbImage::from_raw(*width as u32, *height as u32, frame.to_vec()).map(Into::into))
            }),
            Stored::Video(clip) => clip.decode(&self.path, self.episode, &mut |frame| take(Some(frame.into()))),
        }
    }

    /// Names the file, the key and the step that a fault is about.
    pub fn at(&self, step: usize, cause: impl Into<Diagnostic>) -> Diagnostic {
        let Self { path, episode, key, .. } = self;
        Diagnostic::at(path, message!("{key} in step {step} of episode {episode}: {}", cause.into()))
    }
}
