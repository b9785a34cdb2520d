//! PNG and JPEG files, decoded within a limit.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult};
use relume_diagnostic::{Diagnostic, Result};

/// The most that a picture's file may hold, and decode to.
pub const PICTURE_BYTES: u64 = 512 << 20;

/// Decodes a PNG or a JPEG, turned as its EXIF data says.
pub fn decode_picture(bytes: &[u8]) -> Result<DynamicImage> {
    let mut decoder = open(bytes)?;
    let orientation = decoder.orientation().map_err(unreadable)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// The height and the width, from the header alone.
pub(crate) fn picture_size(bytes: &[u8]) -> Result<[usize; 2]> {
    let (width, height) = open(bytes)?.dimensions();
    Ok([height as usize, width as usize])
}

fn open(bytes: &[u8]) -> Result<impl ImageDecoder> {
    let format = match image::guess_format(bytes) {
        Ok(ImageFormat::Jpeg) if !has_jpeg_end(bytes) => return Err("the JPEG is cut short; copy it again".into()),
        Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg)) => format,
        _ if bytes.is_empty() => return Err("the file is empty; copy it again".into()),
        _ => return Err("it is not a PNG or a JPEG; convert it to one".into()),
    };
    let decoder = bounded(bytes, format).map_err(unreadable)?;
    let (width, height) = decoder.dimensions();
    if width == 0 || height == 0 { Err("the picture has no pixels".into()) } else { Ok(decoder) }
}

fn bounded(bytes: &[u8], format: ImageFormat) -> ImageResult<impl ImageDecoder> {
    let decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?;
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(PICTURE_BYTES);
    // Grey takes more once it is RGB.
    let (width, height) = decoder.dimensions();
    limits.reserve(decoder.total_bytes().max((u64::from(width) * u64::from(height)).saturating_mul(3)))?;
    Ok(decoder)
}

fn unreadable(cause: image::ImageError) -> Diagnostic {
    format!("the picture cannot be read ({cause})").into()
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
