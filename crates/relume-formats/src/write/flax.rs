//! A tree of arrays in Flax's MessagePack, which Orbax and T5X use too.

use std::io::{self, Write};
use std::path::Path;

use relume_diagnostic::{At, Diagnostic, Result};
use relume_tensor::Tensor;
use rmp::encode;

use crate::encodings::numpy;

/// The most in one array, as MessagePack's lengths have 32 bits.
const MOST_BYTES: usize = (1 << 32) - (1 << 20);

/// The file of a few small `arrays`, whose names are paths with slashes. Errors call it `path`.
pub fn flax_bytes(path: &Path, arrays: &[(String, Tensor)]) -> Result<Vec<u8>> {
    let (mut bytes, names) = (Vec::new(), Vec::from_iter(arrays.iter().map(|(name, _)| &**name)));
    write_tree(&mut bytes, path, &names, &mut |bytes, index| write_array(bytes, &arrays[index].1).at(path))?;
    Ok(bytes)
}

/// Writes the leaf at an index of the names.
type WriteLeaf<'a, W> = dyn FnMut(&mut W, usize) -> Result<()> + 'a;

/// Writes nested maps, whose keys are the parts of `names` between slashes.
pub fn write_tree<W: Write>(file: &mut W, path: &Path, names: &[&str], leaf: &mut WriteLeaf<'_, W>) -> Result<()> {
    write_map(file, path, &sorted(names), 0, leaf)
}

pub struct Leaf<'a> {
    pub keys: Vec<&'a str>,
    /// Among the names.
    index: usize,
}

/// Key by key, as Python sorts each level.
pub fn sorted<'a>(names: &[&'a str]) -> Vec<Leaf<'a>> {
    let leaf = |(index, name): (usize, &&'a str)| Leaf { keys: name.split('/').collect(), index };
    let mut leaves: Vec<_> = names.iter().enumerate().map(leaf).collect();
    leaves.sort_by(|a, b| a.keys.cmp(&b.keys));
    leaves
}

fn write_map<W: Write>(
    file: &mut W,
    path: &Path,
    leaves: &[Leaf<'_>],
    depth: usize,
    leaf: &mut WriteLeaf<'_, W>,
) -> Result<()> {
    let children = || leaves.chunk_by(|a, b| a.keys[depth] == b.keys[depth]);
    encode::write_map_len(file, children().count() as u32).map_err(io::Error::from).at(path)?;
    for child in children() {
        let Leaf { keys, index } = &child[0];
        encode::write_str(file, keys[depth]).map_err(io::Error::from).at(path)?;
        match (keys.len() > depth + 1, child.len()) {
            (true, _) => write_map(file, path, child, depth + 1, leaf)?,
            (false, 1) => leaf(file, *index)?,
            (false, _) => return Err(Diagnostic::at(path, format!("the name {:?} is used twice", keys.join("/")))),
        }
    }
    Ok(())
}

pub fn write_array(file: &mut impl Write, tensor: &Tensor) -> io::Result<()> {
    let (dtype, bytes) = (tensor.dtype(), tensor.bytes());
    if bytes.len() > MOST_BYTES {
        return write_chunked(file, tensor);
    }
    let name = numpy::name(dtype).ok_or_else(|| io::Error::other(format!("it cannot hold a tensor of {dtype}")))?;
    let too_large = |_| io::Error::other("it cannot hold a tensor of over 4 GiB");
    let mut head = Vec::new();
    encode::write_array_len(&mut head, 3)?;
    encode::write_array_len(&mut head, tensor.shape().len() as u32)?;
    for &size in tensor.shape() {
        encode::write_uint(&mut head, size as u64)?;
    }
    encode::write_str(&mut head, name)?;
    encode::write_bin_len(&mut head, bytes.len().try_into().map_err(too_large)?)?;
    encode::write_ext_meta(file, (head.len() + bytes.len()).try_into().map_err(too_large)?, 1)?;
    file.write_all(&head)?;
    file.write_all(bytes)?;
    bytes.release();
    Ok(())
}

/// As Flax and Orbax write a large array: flat, in pieces, under numbered keys.
fn write_chunked(file: &mut dyn Write, tensor: &Tensor) -> io::Result<()> {
    const ELEMENTS: usize = 1 << 27;
    let (mut file, count) = (file, tensor.elements());
    let flat = tensor.reshape(&[count]).map_err(io::Error::other)?;
    encode::write_map_len(&mut file, 3)?;
    encode::write_str(&mut file, "__msgpack_chunked_array__")?;
    encode::write_bool(&mut file, true)?;
    encode::write_str(&mut file, "shape")?;
    encode::write_map_len(&mut file, tensor.shape().len() as u32)?;
    for (axis, &size) in tensor.shape().iter().enumerate() {
        encode::write_str(&mut file, &axis.to_string())?;
        encode::write_uint(&mut file, size as u64)?;
    }
    encode::write_str(&mut file, "chunks")?;
    encode::write_map_len(&mut file, count.div_ceil(ELEMENTS) as u32)?;
    for (index, start) in (0..count).step_by(ELEMENTS).enumerate() {
        encode::write_str(&mut file, &index.to_string())?;
        write_array(&mut file, &flat.rows(start..count.min(start + ELEMENTS)))?;
    }
    Ok(())
}
