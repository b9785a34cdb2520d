//! Walks a `.bin` as its graph says to.

use std::path::Path;
use std::sync::Arc;

use relume_diagnostic::{Message, Result};
use relume_tensor::{Bytes, DType, element_count};

use crate::StoredTensor;
use crate::error::Parsed;
use crate::files::map::MappedFile;
use crate::ncnn::{Array, Graph, Layer};
use crate::stored::Source;

pub const HALF_TAG: u32 = 0x0130_6b47;
const FLOAT_TAGS: [u32; 2] = [0, 0x0002_c056];
pub const INT8_TAG: u32 = 0x000d_4b38;
/// Any other tag is followed by 256 f32, and then by indices into them.
const TABLE_BYTES: usize = 1024;
const REMEDY: &str = "get the .bin that was made with this .param";

/// Adds the graph's tensors that `tensors` still lacks, as ones that cannot be read.
pub fn list(graph: &Graph, path: &Path, reason: Message, tensors: &mut Vec<StoredTensor>) {
    let (path, source) = (Arc::from(path), Source::Absent(reason));
    let arrays = graph.layers.iter().flat_map(|layer| layer.tensors.iter().zip(arrays(layer).unwrap_or_default()));
    for (name, array) in arrays.skip(tensors.len()) {
        let shape = element_count(&array.shape).map(|_| array.shape);
        tensors.push(StoredTensor { shape, ..StoredTensor::named(name.clone(), &path, source.clone()) });
    }
}

/// Lists every tensor, whether or not the file is sound. None of a file that does not fit its graph can be read.
pub fn read(graph: &Graph, uncounted: &[Layer], path: &Path, tensors: &mut Vec<StoredTensor>) -> Result<()> {
    let walked = MappedFile::open(path).and_then(|file| file.parse(|file| walk(graph, uncounted, file)));
    let unknown = graph.layers.iter().find(|layer| arrays(layer).is_none());
    match &walked {
        Ok(found) => tensors.clone_from(found),
        Err(error) => list(graph, path, error.explanation(), tensors),
    }
    if let Some(layer) = unknown {
        let reason = format!("nothing can be read past {}, which is not supported", layer.title());
        list(graph, path, reason.into(), tensors);
    }
    walked.map(drop)
}

fn arrays(layer: &Layer) -> Option<Vec<Array>> {
    layer.arrays().expect("parsing has checked the sizes")
}

/// The tensors up to the first layer whose arrays are not known.
fn walk(graph: &Graph, uncounted: &[Layer], file: &MappedFile) -> Parsed<Vec<StoredTensor>> {
    let mut walk = Walk { file, offset: 0, first_table: None };
    let (mut tensors, mut last) = (Vec::new(), None);
    for layer in &graph.layers {
        let Some(arrays) = arrays(layer) else { return Ok(tensors) };
        for (name, array) in layer.tensors.iter().zip(arrays) {
            let (dtype, source) = walk.array(layer, &array)?;
            tensors.push(StoredTensor::new(name.clone(), dtype, array.shape, &file.path, source)?);
            last = Some(layer);
        }
    }
    let (used, size) = (walk.offset, file.bytes.len());
    // The layers that the header leaves out may have their weights here all the same.
    let mut rest = Walk { first_table: None, ..walk };
    for layer in uncounted {
        layer.arrays().ok().flatten().iter().flatten().for_each(|array| drop(rest.array(layer, array)));
    }
    if used == size || rest.offset == size {
        return Ok(tensors);
    }
    let last = last.map_or_else(String::new, |layer| format!(", ending with {}", layer.title()));
    let clue = walk.clue();
    Err(format!("it has {size} bytes, but the graph reads {used}{last}{clue}; it is another graph's: {REMEDY}"))
}

struct Walk<'a> {
    file: &'a MappedFile,
    offset: usize,
    /// Tables are rare, so in a file that does not fit, the first one is likely where the walk lost its way.
    first_table: Option<(&'a Layer, usize)>,
}

impl<'a> Walk<'a> {
    fn array(&mut self, layer: &'a Layer, array: &Array) -> Parsed<(DType, Source)> {
        let start = self.offset;
        let tag = match array.is_tagged {
            true => u32::from_le_bytes(self.take(Some(4), layer, array)?[..].try_into().expect("four bytes")),
            false => FLOAT_TAGS[0],
        };
        let dtype = match tag {
            HALF_TAG => DType::F16,
            INT8_TAG => DType::I8,
            _ if FLOAT_TAGS.contains(&tag) => DType::F32,
            _ => {
                self.first_table.get_or_insert((layer, start));
                let table = self.take(Some(TABLE_BYTES), layer, array)?;
                let indices = self.take(element_count(&array.shape), layer, array)?;
                return Ok((DType::F32, Source::Indexed { table, indices }));
            }
        };
        Ok((dtype, Source::Whole(self.take(dtype.byte_count(&array.shape), layer, array)?)))
    }

    /// The next `size` bytes, and their padding to a multiple of four.
    fn take(&mut self, size: Option<usize>, layer: &Layer, array: &Array) -> Parsed<Bytes> {
        let (size, left) = (size.unwrap_or(usize::MAX), self.file.bytes.len() - self.offset);
        let Some(padded) = size.checked_next_multiple_of(4).filter(|&padded| padded <= left) else {
            return Err(format!(
                "{} wants {size} bytes for its {} {:?} at byte {}, but only {left} are left{}; \
                 it is cut short or another graph's: {REMEDY}",
                layer.title(),
                array.role,
                array.shape,
                self.offset,
                self.clue()
            ));
        };
        self.offset += padded;
        Ok(self.file.range(self.offset - padded, size).expect("the bytes are there"))
    }

    fn clue(&self) -> String {
        let describe = |(layer, at): (&Layer, _)| format!(" ({} found no usual tag at byte {at})", layer.title());
        self.first_table.map(describe).unwrap_or_default()
    }
}
