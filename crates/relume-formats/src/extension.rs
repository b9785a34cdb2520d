//! An output is what its extension says, or is refused.

use std::path::Path;

use relume_diagnostic::{Diagnostic, Result};

/// The extensions that promise a kind of file. Any other, as in `model-1.5` or `run.best`, is only a part of a name.
const KNOWN: &str = "7z arrow avi bin bmp bz2 ckpt csv db dlc doc docx engine eps feather ggml gguf gif gin gz h5 hdf5 \
                     htm html ipynb joblib jpeg jpg json jsonl keras llamafile mat md mlmodel mlmodelc mlpackage mnn \
                     mov mp4 msgpack npy npz onnx ort param parquet pb pbtxt pdf pickle pkl png ppm ps pt pt2 pte pth \
                     py rar rknn safetensors sqlite svg tar tflite tfrecord tgz tif tiff toml torchscript trt tsv txt \
                     wav webp xls xlsx xml xz yaml yml zarr zip zst";

/// In lower case, if it promises a kind of file.
pub fn of(path: &Path) -> Option<&'static str> {
    let own = path.extension()?;
    KNOWN.split(' ').find(|known| own.eq_ignore_ascii_case(known))
}

/// Which of the extensions that `can_be` written a file's name asks for. One that says nothing gets the first.
pub fn check_file(path: &Path, can_be: &[&'static str]) -> Result<&'static str> {
    match of(path) {
        Some(own) if !can_be.contains(&own) => {
            let cause = format!("this output cannot be a .{own} file");
            Err(Diagnostic::input(Diagnostic::at(path, cause))
                .remedy(format!("end its name in .{}", can_be.join(" or ."))))
        }
        own => Ok(own.unwrap_or(can_be[0])),
    }
}

/// Refuses a file's name for a folder.
pub fn check_folder(path: &Path) -> Result<()> {
    let Some(own) = of(path) else { return Ok(()) };
    let cause = format!("this output is a folder, and cannot be a .{own} file");
    Err(Diagnostic::input(Diagnostic::at(path, cause)).remedy("leave the extension out"))
}
