//! Pictures, as 8-bit RGB.

use std::io::Read;
use std::path::Path;

use image::GenericImageView;
use relume_data::{PICTURE_BYTES, decode_picture};

use crate::{Error, Result};

/// Rows of pixels from the top left, each three bytes: red, green and blue.
#[derive(Clone, PartialEq, Eq)]
pub struct Picture {
    width: usize,
    height: usize,
    rgb: Vec<u8>,
    had_transparency: bool,
}

impl Picture {
    /// Takes `height` rows of `width` pixels.
    pub fn new(width: usize, height: usize, rgb: Vec<u8>) -> Result<Self> {
        if rgb.is_empty() || relume_tensor::element_count(&[height, width, 3]) != Some(rgb.len()) {
            return Err(Error::input(format!("{} bytes are not a picture of {width}×{height} RGB pixels", rgb.len())));
        }
        Ok(Self { width, height, rgb, had_transparency: false })
    }

    /// Reads a PNG or a JPEG, turned as its EXIF data says. Grey becomes RGB, 16 bits become 8, and alpha is dropped.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(PICTURE_BYTES).read_to_end(&mut bytes))
            .map_err(|error| Error::io(path, error))?;
        let image = decode_picture(&bytes).map_err(|cause| Error::at(path, cause))?;
        let had_transparency = image.color().has_alpha() && image.pixels().any(|(.., pixel)| pixel[3] < u8::MAX);
        let picture = Self::new(image.width() as usize, image.height() as usize, image.into_rgb8().into_raw());
        Ok(Self { had_transparency, ..picture? })
    }

    /// A sentence, if the file may look different in a viewer than the pixels that were taken from it.
    pub fn warning(&self) -> Option<&'static str> {
        self.had_transparency.then_some(
            "it has transparent pixels, whose stored colours are used as if opaque; flatten it onto the background you mean",
        )
    }

    /// In pixels.
    pub fn width(&self) -> usize {
        self.width
    }

    /// In pixels.
    pub fn height(&self) -> usize {
        self.height
    }

    /// `[height, width, 3]`.
    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }
}

impl std::fmt::Debug for Picture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Picture({}×{})", self.width, self.height)
    }
}
