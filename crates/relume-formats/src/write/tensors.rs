//! One file of named tensors, in the format that its extension says.

use std::path::Path;

use relume_diagnostic::Result;
use relume_tensor::{DType, Tensor};

use super::numpy::{is_numpy_type, npy, npz};
use super::pytorch::{is_pytorch_type, pytorch};
use super::{Entry, Next, Output};
use crate::{extension, write_safetensors};

/// A format for loose tensors.
#[derive(Clone, Copy)]
pub struct TensorFile {
    extension: &'static str,
    holds: fn(DType) -> bool,
    write: fn(&Path, &[Entry], &mut Next<'_>) -> Result<()>,
}

const FORMATS: [TensorFile; 5] = [
    TensorFile {
        extension: "safetensors",
        holds: |_| true,
        write: |path, layout, next| write_safetensors(path, false, layout, next),
    },
    TensorFile { extension: "npz", holds: is_numpy_type, write: npz },
    TensorFile { extension: "npy", holds: is_numpy_type, write: npy },
    TensorFile { extension: "pth", holds: is_pytorch_type, write: pytorch },
    TensorFile { extension: "pt", holds: is_pytorch_type, write: pytorch },
];

impl TensorFile {
    /// The format that a name asks for, which is safetensors if it says nothing.
    pub fn named(path: &Path) -> Result<Self> {
        let wanted = extension::check_file(path, &FORMATS.map(|format| format.extension))?;
        Ok(FORMATS.into_iter().find(|format| format.extension == wanted).expect("it is one of those given"))
    }

    /// Whether it has this type.
    pub fn holds(self, dtype: DType) -> bool {
        (self.holds)(dtype)
    }

    /// Writes the file whole or not at all. Blocks, and narrow floats that the format lacks, become f32.
    pub fn write(self, path: &Path, force: bool, layout: &[Entry], next: &mut Next<'_>) -> Result<()> {
        let is_widened = |dtype| match dtype {
            DType::Blocks(_) => true,
            DType::BF16 | DType::F8E4M3 | DType::F8E5M2 => !(self.holds)(dtype),
            _ => false,
        };
        let mut layout = layout.to_vec();
        layout.iter_mut().filter(|(_, dtype, _)| is_widened(*dtype)).for_each(|(_, dtype, _)| *dtype = DType::F32);
        let mut widened = |index| {
            let tensor: Tensor = next(index)?;
            if !is_widened(tensor.dtype()) {
                return Ok(tensor);
            }
            let floats = Tensor::from_f32(tensor.shape().to_vec(), tensor.to_f32());
            tensor.bytes().release();
            Ok(floats)
        };
        let output = Output::file(path, force)?;
        (self.write)(&output.temporary_path(), &layout, &mut widened).map_err(|error| output.with_final_path(error))?;
        output.commit()
    }
}
