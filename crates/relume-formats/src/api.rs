#![allow(missing_docs, dead_code)]
use crate::*;
use relume_tensor::{DType, Tensor};
use std::{fmt, io, path::Path, str::FromStr};
fn pending<T>(path: &Path) -> Result<T> {
    Err(Error::new(path, "not supported yet"))
}
#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    pub step: Option<u64>,
    pub format: Option<Format>,
}
pub fn open(path: &Path, _options: &OpenOptions) -> Result<Checkpoint> {
    pending(path)
}
impl Format {
    pub fn name(self) -> &'static str {
        ["t5x", "ipex-low-bit", "safetensors", "pytorch", "gguf", "flax"][self as usize]
    }
}
impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
impl FromStr for Format {
    type Err = String;
    fn from_str(name: &str) -> std::result::Result<Self, String> {
        Err(name.into())
    }
}
impl Checkpoint {
    pub fn get(&self, name: &str) -> Option<&StoredTensor> {
        self.tensors.iter().find(|t| t.name == name)
    }
    pub fn parameters(&self) -> impl Iterator<Item = &StoredTensor> {
        self.tensors.iter().filter(|t| !t.is_state)
    }
    pub fn is_manifest(&self) -> bool {
        false
    }
    pub fn missing_data(&self) -> Vec<String> {
        Vec::new()
    }
}
impl StoredTensor {
    pub fn has_data(&self) -> bool {
        false
    }
    pub fn is_unshaped(&self) -> bool {
        false
    }
    pub fn byte_count(&self) -> Option<usize> {
        None
    }
    pub fn read(&self) -> Result<Tensor> {
        pending(self.name.as_ref())
    }
    pub fn with_shape(&self, _shape: &[usize]) -> Result<StoredTensor> {
        pending(self.name.as_ref())
    }
}
pub struct AtomicFile(Vec<u8>);
impl AtomicFile {
    pub fn create(path: &Path, _force: bool) -> Result<Self> {
        pending(path)
    }
    pub fn commit(self) -> Result<()> {
        Ok(())
    }
}
impl io::Write for AtomicFile {
    fn write(&mut self, b: &[u8]) -> io::Result<usize> {
        self.0.write(b)
    }
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
pub fn write_safetensors(
    path: &Path,
    _force: bool,
    _layout: &[(String, DType, Vec<usize>)],
    _next: impl FnMut(usize) -> Result<Tensor>,
) -> Result<()> {
    pending(path)
}
pub fn read_safetensors(path: &Path) -> Result<Vec<(String, Tensor)>> {
    pending(path)
}
pub fn read_text(path: &Path) -> Result<String> {
    pending(path)
}
