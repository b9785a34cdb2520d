//! safetensors: the length of a JSON header, the header, then the tensors' bytes.

use std::path::{Path, PathBuf};

use relume_diagnostic::Result;
use relume_tensor::{DType, Tensor};
use safetensors::tensor::{Dtype, Metadata};

use super::{Container, shards};
use crate::encodings::cursor::Cursor;
use crate::encodings::{json, numpy};
use crate::error::Parsed;
use crate::files::folder::{FileHeader, Folder};
use crate::files::map::MappedFile;
use crate::stored::Source;
use crate::{Format, StoredTensor};

pub(super) const CONTAINER: Container = Container {
    format: Format::Safetensors,
    has_signature: |file| has_signature(&file.start),
    claims,
    find,
    open: |path, _| shards::open(path, Format::Safetensors, list),
    manifest: None,
};

/// The format's own limit.
const HEADER_BYTES: u64 = 100_000_000;

pub const TYPES: [(Dtype, DType); 16] = [
    (Dtype::F64, DType::F64),
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::C64, DType::C64),
    (Dtype::I64, DType::I64),
    (Dtype::I32, DType::I32),
    (Dtype::I16, DType::I16),
    (Dtype::I8, DType::I8),
    (Dtype::U64, DType::U64),
    (Dtype::U32, DType::U32),
    (Dtype::U16, DType::U16),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, DType::Bool),
];

pub fn has_signature(start: &[u8]) -> bool {
    start.get(8) == Some(&b'{') && Cursor(start).little(8).is_ok_and(|length| length <= HEADER_BYTES)
}

fn claims(file: &FileHeader) -> bool {
    super::claims(file, Format::Safetensors, |name| shards::without_index(name).ends_with(".safetensors"))
}

fn find(folder: &Folder) -> Vec<PathBuf> {
    // Beside a graph, loose files of tensors are its inputs and outputs.
    let is_model = ["model.safetensors", "config.json"].iter().any(|name| folder.file(name).is_some());
    if !is_model && !(super::ncnn::CONTAINER.find)(folder).is_empty() {
        return Vec::new();
    }
    shards::find(folder, "model.safetensors", claims)
}

fn list(file: &MappedFile) -> Parsed<Vec<StoredTensor>> {
    if file.bytes.len() > 8 && !has_signature(&file.bytes) {
        return Err("it does not start as a safetensors file does; download or copy it again".into());
    }
    let mut cursor = Cursor(&file.bytes);
    let header = cursor.counted(8)?;
    json::check_size(header)?;
    let header: Metadata =
        serde_json::from_slice(header).map_err(|cause| format!("its header is damaged ({cause})"))?;
    let (data, wanted) = (cursor.0, header.data_len());
    if data.len() > wanted {
        let fault = "the file is too long; download or copy it again";
        return Err(format!("its header lists {wanted} bytes of data and there are {}, so {fault}", data.len()));
    }
    let mut listed: Vec<_> = header.tensors().into_iter().collect();
    listed.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    let tensors = listed.into_iter().map(|(name, info)| {
        let known = TYPES.iter().find(|(stored, _)| *stored == info.dtype);
        let &(_, dtype) = known.ok_or_else(|| numpy::unsupported(&name, &info.dtype.to_string()))?;
        let bytes = data.get(info.data_offsets.0..info.data_offsets.1).map(|bytes| file.view(bytes));
        let source = Source::unless_cut(&name, bytes);
        StoredTensor::new(name, dtype, info.shape.clone(), &file.path, source)
    });
    tensors.collect()
}

/// Every tensor of one safetensors file, in the order of their data, without copying it.
pub fn read_safetensors(path: &Path) -> Result<Vec<(String, Tensor)>> {
    let tensors = MappedFile::open(path)?.parse(list)?;
    tensors.into_iter().map(|stored| stored.read().map(|tensor| (stored.name, tensor))).collect()
}
