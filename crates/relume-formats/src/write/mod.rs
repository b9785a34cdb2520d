//! Writes the containers. Each writer is told the names, types and shapes first, then asks for each tensor once, and
//! holds only that one. Most write in place: an [`Output`] makes the result appear whole or not at all.

mod archive;
pub(crate) mod flax;
mod gguf;
mod listing;
mod model_info;
mod ncnn;
mod numpy;
pub(crate) mod orbax;
mod output;
mod pytorch;
pub(crate) mod safetensors;
mod shards;
pub mod t5x;
mod tensors;
mod zarr;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_tensor::{DType, Tensor};

pub use self::gguf::{gguf, gguf_splits, is_gguf_type};
pub use self::ncnn::ncnn;
pub use self::output::Output;
pub use self::pytorch::pytorch;
pub use self::shards::{ipex_low_bit, load_keys, shard_count, transformers};
pub use self::tensors::TensorFile;

/// A tensor's name, type and shape.
pub type Entry = (String, DType, Vec<usize>);

/// Gives the tensor at an index of the layout.
pub type Next<'a> = dyn FnMut(usize) -> Result<Tensor> + 'a;

/// Writes a new file of a few bytes, and syncs it.
pub fn file(path: &Path, content: &[u8]) -> Result<()> {
    let mut file = create(path)?;
    file.write_all(content).at(path)?;
    finish(file, path)
}

fn create(path: &Path) -> Result<BufWriter<File>> {
    File::create_new(path).map(BufWriter::new).at(path)
}

fn finish(file: BufWriter<File>, path: &Path) -> Result<()> {
    file.into_inner().map_err(io::Error::from).and_then(|file| file.sync_all()).at(path)
}

/// Holds a tensor against what was announced for it.
fn announced(tensor: Tensor, name: &str, dtype: DType, shape: &[usize], path: &Path) -> Result<Tensor> {
    if (tensor.dtype(), tensor.shape()) == (dtype, shape) {
        return Ok(tensor);
    }
    let found = format!("{} {:?}", tensor.dtype(), tensor.shape());
    Err(Diagnostic::at(path, format!("tensor {name:?} is {found}, but was announced as {dtype} {shape:?}")))
}

/// Writes the bytes of the tensor that `entry` announced.
fn put(out: &mut impl Write, tensor: Tensor, (name, dtype, shape): &Entry, path: &Path) -> Result<()> {
    let tensor = announced(tensor, name, *dtype, shape, path)?;
    out.write_all(tensor.bytes()).at(path)?;
    tensor.bytes().release();
    Ok(())
}

/// An impossible size saturates, and is refused when its tensor is asked for.
fn byte_count((_, dtype, shape): &Entry) -> u64 {
    dtype.byte_count(shape).map_or(u64::MAX, |bytes| bytes as u64)
}
