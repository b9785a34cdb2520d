//! Pictures: 8-bit RGB, or depth.

use std::io::Read;
use std::path::Path;

use image::{DynamicImage, GenericImageView};
use relume_data::{PICTURE_BYTES, decode_picture};

use crate::{Camera, Error, Result};

/// Rows of pixels from the top left, each three bytes: red, green and blue. A depth camera's has one float each.
#[derive(Clone, PartialEq)]
pub struct Picture {
    width: usize,
    height: usize,
    rgb: Vec<u8>,
    /// Of this and `rgb`, one is empty.
    depth: Vec<f32>,
    had_transparency: bool,
}

/// No depth is NaN.
impl Eq for Picture {}

impl Picture {
    /// Takes `height` rows of `width` pixels.
    pub fn new(width: usize, height: usize, rgb: Vec<u8>) -> Result<Self> {
        if rgb.is_empty() || relume_tensor::element_count(&[height, width, 3]) != Some(rgb.len()) {
            return Err(Error::input(format!("{} bytes are not a picture of {width}×{height} RGB pixels", rgb.len())));
        }
        Ok(Self { width, height, rgb, depth: Vec::new(), had_transparency: false })
    }

    /// Takes `height` rows of `width` depths, in the units that the policy was trained with.
    pub fn of_depth(width: usize, height: usize, depth: Vec<f32>) -> Result<Self> {
        if depth.is_empty() || height.checked_mul(width) != Some(depth.len()) {
            return Err(Error::input(format!("{} numbers are not a picture of {width}×{height} depths", depth.len())));
        }
        if !depth.iter().all(|value| value.is_finite()) {
            return Err(Error::input("the depth picture holds NaN or infinity").remedy("fill its holes as in training"));
        }
        Ok(Self { width, height, rgb: Vec::new(), depth, had_transparency: false })
    }

    /// Reads a picture of the kind that a policy's camera takes.
    ///
    /// Depth is a grey PNG, whose full range becomes 0 to 1 as in Octo's loader; or an RGBA PNG whose pixels are
    /// little-endian floats, as RLDS stores them.
    pub fn open_for(camera: &Camera, path: impl AsRef<Path>) -> Result<Self> {
        /// Opaque colours, read as floats, are NaN or beyond this.
        const FARTHEST: f32 = 1e37;
        let path = path.as_ref();
        if !camera.is_depth {
            return Self::open(path);
        }
        let image = read(path)?;
        let (width, height) = (image.width() as usize, image.height() as usize);
        let depth = match image {
            DynamicImage::ImageLuma8(_) | DynamicImage::ImageLuma16(_) => image.to_luma32f().into_raw(),
            DynamicImage::ImageRgba8(bytes) => bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            _ => Vec::new(),
        };
        if depth.is_empty() || !depth.iter().all(|value| value.abs() < FARTHEST) {
            let fault =
                format!("{} takes depth: a grey PNG, or an RGBA one whose pixels are finite floats", camera.name);
            return Err(Error::at(path, fault));
        }
        Self::of_depth(width, height, depth)
    }

    /// Reads a PNG or a JPEG, turned as its EXIF data says. Grey becomes RGB, 16 bits become 8, and alpha is dropped.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let image = read(path.as_ref())?;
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

    /// `[height, width, 3]`. Empty for a picture of depth.
    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }

    /// `[height, width]`, if it is a picture of depth.
    pub fn depth(&self) -> Option<&[f32]> {
        Some(&self.depth[..]).filter(|depth| !depth.is_empty())
    }
}

impl std::fmt::Debug for Picture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Picture({}×{})", self.width, self.height)
    }
}

fn read(path: &Path) -> Result<DynamicImage> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(PICTURE_BYTES).read_to_end(&mut bytes))
        .map_err(|error| Error::io(path, error))?;
    decode_picture(&bytes).map_err(|cause| Error::at(path, cause))
}
