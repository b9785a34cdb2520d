//! Flax's encoding of a tree of arrays in MessagePack, which T5X uses too.

use relume_tensor::{Bytes, DType};

use super::msgpack::Value;
use super::numpy;
use crate::error::Parsed;
use crate::files::map::MappedFile;
use crate::stored::Source;
use crate::{StoredTensor, limits};

const ARRAY: u8 = 1;
const COMPLEX: u8 = 2;
const SCALAR: u8 = 3;
const TUPLE: u8 = 4;

/// The path of a child in a tree.
pub fn join(path: &str, key: &str) -> Parsed<String> {
    if path.len() + key.len() >= limits::NAME_BYTES {
        return Err(format!("a name in it is over {} bytes long", limits::NAME_BYTES));
    }
    Ok(if path.is_empty() { key.into() } else { format!("{path}/{key}") })
}

/// Adds a tensor to those of one file.
pub fn push(tensors: &mut Vec<StoredTensor>, tensor: StoredTensor) -> Parsed<()> {
    tensors.push(tensor);
    if tensors.len() > limits::TENSORS { Err(format!("it has over {} tensors", limits::TENSORS)) } else { Ok(()) }
}

/// Makes a tensor of a node that stands for data kept elsewhere, and passes over any other.
pub type Reference<'a> = dyn Fn(&str, &Value) -> Parsed<Option<StoredTensor>> + 'a;

/// Lists the tensors of `root`, a value parsed from `file`, depth first.
pub fn tensors(file: &MappedFile, root: &Value, reference: &Reference) -> Parsed<Vec<StoredTensor>> {
    let mut walk = Walk { file, reference, tensors: Vec::new() };
    walk.visit("", root, 0)?;
    Ok(walk.tensors)
}

/// Makes nil of each array whose element type is not a number.
pub fn drop_unknown_arrays(node: &mut Value) {
    match node {
        Value::Map(entries) => entries.iter_mut().for_each(|(_, child)| drop_unknown_arrays(child)),
        _ if type_name(node).is_some_and(|name| numpy::dtype(name).is_none()) => *node = Value::Nil,
        _ => {}
    }
}

struct Walk<'a> {
    file: &'a MappedFile,
    reference: &'a Reference<'a>,
    tensors: Vec<StoredTensor>,
}

impl Walk<'_> {
    fn visit(&mut self, path: &str, node: &Value, depth: usize) -> Parsed<()> {
        if depth > limits::DEPTH {
            return Err("its tree is too deep for a checkpoint".into());
        }
        if let Some(tensor) = (self.reference)(path, node)? {
            return push(&mut self.tensors, tensor);
        }
        if is_text_array(node) {
            return Ok(());
        }
        if let Some((dtype, shape, source)) = self.leaf(path, node)? {
            return push(&mut self.tensors, StoredTensor::new(path.into(), dtype, shape, &self.file.path, source)?);
        }
        match node {
            Value::Map(entries) => entries.iter().try_for_each(|(key, child)| match key {
                Value::Text(key) => self.visit(&join(path, key)?, child, depth + 1),
                Value::Int(key) => self.visit(&join(path, &key.to_string())?, child, depth + 1),
                _ => Err(format!("a key under {path:?} is not a name")),
            }),
            Value::List(items) => (items.iter().enumerate())
                .try_for_each(|(index, child)| self.visit(&join(path, &index.to_string())?, child, depth + 1)),
            Value::Extension(TUPLE, payload) => self.visit(path, &Value::parse(payload)?, depth + 1),
            Value::Extension(kind, _) => Err(format!("{path:?} is of the unknown MessagePack extension {kind}")),
            _ => Ok(()),
        }
    }

    fn leaf(&self, path: &str, node: &Value) -> Parsed<Option<(DType, Vec<usize>, Source)>> {
        let scalar = |dtype, bytes: &[u8]| (dtype, Vec::new(), Source::Whole(Bytes::new(bytes.to_vec())));
        Ok(Some(match *node {
            Value::Extension(ARRAY | SCALAR, _) => {
                let (dtype, shape, bytes) = self.array(path, node)?;
                (dtype, shape, Source::Whole(bytes))
            }
            Value::Map(_) if !node.get("__msgpack_chunked_array__").is_nil() => self.chunked_array(path, node)?,
            Value::Extension(COMPLEX, payload) => {
                let Value::List(parts) = Value::parse(payload)? else { return Err(damaged(path)) };
                let [Value::Float(real), Value::Float(imaginary)] = parts[..] else { return Err(damaged(path)) };
                scalar(DType::C64, bytemuck::cast_slice(&[real as f32, imaginary as f32]))
            }
            Value::Bool(value) => scalar(DType::Bool, &[value.into()]),
            Value::Float(value) => scalar(DType::F64, &value.to_le_bytes()),
            Value::Int(value) => {
                scalar(if value > i64::MAX.into() { DType::U64 } else { DType::I64 }, &value.to_le_bytes()[..8])
            }
            _ => return Ok(None),
        }))
    }

    fn array(&self, path: &str, node: &Value) -> Parsed<(DType, Vec<usize>, Bytes)> {
        if let Value::Extension(ARRAY | SCALAR, payload) = node
            && let Ok(Value::List(fields)) = Value::parse(payload)
            && let [shape, Value::Text(dtype), Value::Binary(bytes)] = &fields[..]
            && let Some(shape) = shape.sizes()
        {
            if *dtype == "int4" {
                let widened: Vec<_> = bytes.iter().map(|byte| (byte << 4).cast_signed() >> 4).collect();
                return Ok((DType::I8, shape, Bytes::new(widened)));
            }
            let dtype = numpy::dtype(dtype).ok_or_else(|| numpy::unsupported(path, dtype))?;
            return Ok((dtype, shape, self.file.view(bytes)));
        }
        Err(damaged(path))
    }

    /// An array too large for one MessagePack value, stored as flat pieces.
    fn chunked_array(&self, path: &str, node: &Value) -> Parsed<(DType, Vec<usize>, Source)> {
        let shape = numbered(node.get("shape")).and_then(|sizes| sizes.into_iter().map(Value::size).collect());
        let (shape, chunks) = shape.zip(numbered(node.get("chunks"))).ok_or_else(|| damaged(path))?;
        let pieces = chunks.into_iter().map(|chunk| self.array(path, chunk)).collect::<Parsed<Vec<_>>>()?;
        let dtype = pieces.first().map(|piece| piece.0).filter(|&dtype| pieces.iter().all(|piece| piece.0 == dtype));
        Ok((
            dtype.ok_or_else(|| damaged(path))?,
            shape,
            Source::Pieces(pieces.into_iter().map(|piece| piece.2).collect()),
        ))
    }
}

/// NumPy's name for the elements, if `node` is an array.
fn type_name<'a>(node: &Value<'a>) -> Option<&'a str> {
    let &Value::Extension(ARRAY | SCALAR, payload) = node else { return None };
    let Ok(Value::List(fields)) = Value::parse(payload) else { return None };
    fields.get(1)?.text()
}

/// An array of strings is no tensor. NumPy names its type by its length in bits, as in `str64`.
fn is_text_array(node: &Value) -> bool {
    type_name(node).is_some_and(|name| matches!(name.trim_end_matches(char::is_numeric), "str" | "bytes"))
}

/// The values of a map whose keys are "0", "1" and so on, in numeric order.
fn numbered<'a, 'b>(map: &'a Value<'b>) -> Option<Vec<&'a Value<'b>>> {
    let Value::Map(entries) = map else { return None };
    let mut values = vec![None; entries.len()];
    for (key, value) in entries {
        *values.get_mut(key.text()?.parse::<usize>().ok()?)? = Some(value);
    }
    values.into_iter().collect()
}

fn damaged(path: &str) -> String {
    format!("the record of tensor {path:?} is damaged")
}
