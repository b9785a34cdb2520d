//! Pictures as a graph's blobs, and back.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use relume::{Channels, Error, ForwardInputs, Picture};

use crate::arrays::{self, Array, Packed};
use crate::failure::Failure;
use crate::keywords::Keywords;
use crate::work::{self, Notes};

#[derive(FromPyObject)]
pub enum Image<'py> {
    Array(Packed<'py>),
    File(PathBuf),
}

fn preparation(given: &Bound<'_, PyDict>) -> PyResult<ForwardInputs> {
    Keywords::read(given, |keywords, inputs: &mut ForwardInputs| {
        inputs.resize = keywords.take("resize")?;
        inputs.channels = match keywords.take::<String>("channels")?.as_deref() {
            None | Some("rgb") => Channels::Rgb,
            Some("bgr") => Channels::Bgr,
            Some("grey" | "gray") => Channels::Grey,
            Some(other) => {
                return Err(Failure::input(format!("channels is {other:?}, and must be rgb, bgr or grey")).into());
            }
        };
        keywords.set("mean", &mut inputs.mean)?;
        keywords.set("norm", &mut inputs.norm)
    })
}

#[pyfunction]
pub fn prepare_image(image: Image<'_>, options: &Bound<'_, PyDict>) -> PyResult<Array> {
    let (inputs, notes) = (preparation(options)?, Notes::default());
    let source = match image {
        Image::Array(array) => Ok(arrays::tensor("the image", &array)?),
        Image::File(path) => Err(path),
    };
    let warnings = notes.clone();
    work::run(options.py(), &notes, move |_| {
        let picture = match source {
            Ok(pixels) => match *pixels.shape() {
                [height, width, 3] if pixels.dtype() == "u8" => Picture::new(width, height, pixels.bytes().to_vec())?,
                _ => {
                    let found = format!("{} {:?}", pixels.dtype(), pixels.shape());
                    return Err(Failure::input(format!("the image is {found}, and must be uint8 [height, width, 3]")));
                }
            },
            Err(path) => Picture::open(&path).inspect(|picture| {
                picture.warning().into_iter().for_each(|cause| warnings.add(Error::warning(Error::at(&path, cause))));
            })?,
        };
        Array::of(&inputs.prepare(&picture)?)
    })
}

#[pyfunction]
pub fn restore_image(blob: Packed<'_>, options: &Bound<'_, PyDict>) -> PyResult<Array> {
    let (inputs, blob) = (preparation(options)?, arrays::tensor("the blob", &blob)?);
    work::run(options.py(), &Notes::default(), move |_| Array::of(&inputs.restore(&blob)?))
}
