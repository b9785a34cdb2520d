//! GGUF: settings, vocabulary and tensors in one file, or split over several.

mod file;
pub mod types;

use std::path::Path;

pub use file::{Contents, MAGIC};
use relume_diagnostic::{Diagnostic, Result};
use serde_json::{Map, Value};

use super::Container;
use super::shards::{self, ShardName};
use crate::checkpoint::summarise;
use crate::files::folder::FileHeader;
use crate::files::map::MappedFile;
use crate::files::paths;
use crate::stored::first_absence;
use crate::{Checkpoint, Format};

pub(super) const CONTAINER: Container = Container {
    format: Format::Gguf,
    has_signature: |file| file.start.starts_with(MAGIC),
    claims,
    find: |folder| shards::one_per_set(folder.files.iter().filter(|file| claims(file))),
    open: |path, _| open(path),
    manifest: None,
};

fn claims(file: &FileHeader) -> bool {
    super::claims(file, Format::Gguf, |name| name.to_lowercase().ends_with(".gguf"))
}

/// The header of one file, which need not have tensors.
pub fn read_gguf_header(path: &Path) -> Result<Map<String, Value>> {
    MappedFile::open(path)?.parse(Contents::parse).map(|contents| contents.header)
}

fn open(path: &Path) -> Result<Checkpoint> {
    let contents = MappedFile::open(path)?.parse(Contents::parse)?;
    let mut checkpoint = Checkpoint::new(path, Format::Gguf, vec![paths::parent(path)]);
    checkpoint.variant = format!("version {}", contents.version);
    match contents.number("split.count") {
        Some(count @ 2..) => add_splits(&mut checkpoint, count)?,
        _ => {
            checkpoint.problems.extend(first_absence(&contents.tensors));
            (checkpoint.tensors, checkpoint.settings.header) = (contents.tensors, Some(contents.header));
        }
    }
    let of_adapter = checkpoint.settings.header.as_ref().filter(|header| header.contains_key("adapter.type")).cloned();
    Ok(if let Some(header) = of_adapter { checkpoint.with_own_adapter(header) } else { checkpoint })
}

/// Only the first split has the settings, and only their names link the splits.
fn add_splits(checkpoint: &mut Checkpoint, count: u64) -> Result<()> {
    let given = checkpoint.path.clone();
    let name = paths::name(&given);
    let set = ShardName::parse(&name).filter(|set| set.count as u64 == count).ok_or_else(|| {
        Diagnostic::at(
            &given,
            format!("it is one of {count} splits, so it must be named like NAME-00001-of-{count:05}.gguf"),
        )
    })?;
    let (mut faults, mut announced) = (Vec::new(), None);
    for (name, number) in set.all().zip(0..) {
        let path = given.with_file_name(name);
        match shards::map(&path).and_then(|file| file.parse(Contents::parse)) {
            Ok(split) if (split.number("split.no"), split.number("split.count")) == (Some(number), Some(count)) => {
                announced = announced.or(split.number("split.tensors.count"));
                faults.extend(first_absence(&split.tensors));
                checkpoint.tensors.extend(split.tensors);
                if number == 0 {
                    (checkpoint.path, checkpoint.settings.header) = (path, Some(split.header));
                }
            }
            Ok(_) => {
                faults.push(Diagnostic::at(path, format!("its header does not say split {} of {count}", number + 1)))
            }
            Err(error) => faults.push(error),
        }
    }
    let found = checkpoint.tensors.len();
    if let Some(announced) = announced.filter(|&announced| faults.is_empty() && announced != found as u64) {
        faults.push(Diagnostic::at(&given, format!("its splits should hold {announced} tensors, but hold {found}")));
    }
    checkpoint.variant += &format!(", {count} splits");
    checkpoint.problems = summarise(faults.into_iter(), "splits");
    Ok(())
}
