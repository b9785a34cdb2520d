//! PyTorch: a pickled state dict, whose tensors are views of storages that lie beside the pickle.

mod archive;
pub mod legacy;
mod state_dict;
mod view;

use std::collections::HashMap;
use std::path::PathBuf;

use super::{Container, shards};
use crate::error::Parsed;
use crate::files::folder::{FileHeader, Folder};
use crate::files::impostor::CUT_SHORT;
use crate::files::map::MappedFile;
use crate::{Format, StoredTensor};

pub(super) const CONTAINER: Container = Container {
    format: Format::Pytorch,
    has_signature,
    claims,
    find,
    open: |path, _| shards::open(path, Format::Pytorch, list),
    manifest: None,
};

pub const ZIP: &[u8] = b"PK\x03\x04";
const BIG_ENDIAN: &str = "it was saved on a big-endian machine, which is not supported";

/// The bytes of each storage, by its key.
pub type Storages<'a> = HashMap<String, &'a [u8]>;

fn has_signature(file: &FileHeader) -> bool {
    let is_archive = file.start.starts_with(ZIP) && (file.mentions(b"/data.pkl") || file.mentions(b"/version"));
    is_archive || legacy::has_signature(&file.start)
}

fn claims(file: &FileHeader) -> bool {
    // Too many other things end in `.bin` for that alone to count.
    super::claims(file, Format::Pytorch, |name| {
        name.ends_with(".pt")
            || name.ends_with(".pth")
            || name.ends_with(".bin.index.json")
            || (name.starts_with("pytorch_model") && name.ends_with(".bin"))
    })
}

fn find(folder: &Folder) -> Vec<PathBuf> {
    shards::find(folder, "pytorch_model.bin", claims)
}

fn list(file: &MappedFile) -> Parsed<Vec<StoredTensor>> {
    let (pickle, storages) = if file.bytes.starts_with(ZIP) {
        archive::parse(&file.bytes)?
    } else if legacy::has_signature(&file.bytes) {
        legacy::parse(&file.bytes)?
    } else if file.bytes.len() < 32 {
        return Err(CUT_SHORT.into());
    } else {
        return Err("it does not start as a file from torch.save does; download or copy it again".into());
    };
    state_dict::tensors(file, &pickle, &storages)
}
