//! Pictures, as 8-bit RGB.

use std::io::{Cursor, Read};
use std::path::Path;

use image::{DynamicImage, GenericImageView, ImageDecoder, ImageFormat, ImageReader, ImageResult};

use crate::{Error, Result};

/// The most that a file may hold, and decode to.
const MOST_BYTES: u64 = 512 << 20;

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
        let fault = |message: &str| Error::at(path, message);
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes))
            .map_err(|error| Error::io(path, error))?;
        let format = match image::guess_format(&bytes) {
            Ok(ImageFormat::Jpeg) if !has_jpeg_end(&bytes) => {
                return Err(fault("the JPEG is cut short; copy it again"));
            }
            Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg)) => format,
            _ if bytes.is_empty() => return Err(fault("the file is empty; copy it again")),
            _ => return Err(fault("it is not a PNG or a JPEG; convert it to one")),
        };
        let image = decode(&bytes, format).map_err(|cause| fault(&format!("the picture cannot be read ({cause})")))?;
        let had_transparency = image.color().has_alpha() && image.pixels().any(|(.., pixel)| pixel[3] < u8::MAX);
        let picture = Self::new(image.width() as usize, image.height() as usize, image.into_rgb8().into_raw());
        Ok(Self { had_transparency, ..picture.map_err(|_| fault("the picture has no pixels"))? })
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

fn decode(bytes: &[u8], format: ImageFormat) -> ImageResult<DynamicImage> {
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?;
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(MOST_BYTES);
    // Grey takes more once it is RGB.
    let (width, height) = decoder.dimensions();
    limits.reserve(decoder.total_bytes().max((u64::from(width) * u64::from(height)).saturating_mul(3)))?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// The decoder would fill in grey for what is missing. A thumbnail has an end too, so the headers are skipped.
fn has_jpeg_end(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    let mut rest = &bytes[2..];
    while let [0xff, marker @ ..=0xfe, high, low, ..] = *rest
        && marker != START_OF_SCAN
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).rev().any(|pair| pair == [0xff, 0xd9])
}
