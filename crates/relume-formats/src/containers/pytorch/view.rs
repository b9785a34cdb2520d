//! One pickled tensor: the calls that would rebuild it, read as a view of a storage.

use relume_tensor::DType;

use super::Storages;
use crate::encodings::pickle::{Id, Object, Pickle};
use crate::encodings::{numpy, strided};
use crate::error::Parsed;
use crate::files::map::MappedFile;
use crate::stored::Source;
use crate::{StoredTensor, limits};

/// How a pickle refers to a storage.
pub struct StorageId<'a> {
    pub key: &'a str,
    class: &'a str,
    device: &'a str,
    /// In elements. Before torch 0.4, a storage could be a part of another.
    offset: usize,
}

impl<'a> StorageId<'a> {
    pub fn parse(pickle: &Pickle<'a>, object: &Object) -> Option<Self> {
        let &Object::Persistent(id) = object else { return None };
        let &[tag, class, key, device, _count, ref part @ ..] = pickle.sequence(id)? else { return None };
        let offset = match part.first().and_then(|&part| pickle.sequence(part)) {
            Some(part) => pickle.size(*part.get(1)?)?,
            None => 0,
        };
        let key = pickle.text(key).filter(|key| key.len() < limits::NAME_BYTES)?;
        let device = pickle.text(device).unwrap_or_default();
        (pickle.text(tag)? == "storage").then_some(Self { key, class: pickle.global(class)?.1, device, offset })
    }

    pub fn dtype(&self) -> Parsed<DType> {
        Ok(match self.class {
            "DoubleStorage" => DType::F64,
            "FloatStorage" => DType::F32,
            "HalfStorage" => DType::F16,
            "BFloat16Storage" => DType::BF16,
            "LongStorage" => DType::I64,
            "IntStorage" => DType::I32,
            "ShortStorage" => DType::I16,
            "CharStorage" => DType::I8,
            "ByteStorage" | "UntypedStorage" => DType::U8,
            "BoolStorage" => DType::Bool,
            other => return Err(format!("it holds a {other:?}, whose element type is not supported")),
        })
    }
}

pub struct View<'a> {
    storage: StorageId<'a>,
    /// Named apart for the types that have no storage class.
    dtype: Option<&'a str>,
    /// In elements, as the strides are.
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<'a> View<'a> {
    /// The view that `id` stands for, or `None` if it is anything but a plain, dense tensor.
    pub fn parse(pickle: &Pickle<'a>, id: Id) -> Option<Self> {
        let call = |id| match pickle[id] {
            Object::Call { function, arguments, .. } => Some((function, arguments)),
            _ => None,
        };
        let (mut function, mut arguments) = call(id)?;
        for _ in 0..limits::DEPTH {
            (function, arguments) = match (pickle.global(function)?, pickle.sequence(arguments)?) {
                (("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state"), &[data, ..]) => call(data)?,
                (
                    ("torch._tensor" | "torch.tensor", "_rebuild_from_type" | "_rebuild_from_type_v2"),
                    &[inner, _, arguments, _],
                ) => (inner, arguments),
                (("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2"), arguments) => {
                    return Self::new(pickle, arguments, None, arguments.get(6));
                }
                (("torch._utils", "_rebuild_tensor_v3"), arguments) => {
                    return Self::new(pickle, arguments, Some(pickle.global(*arguments.get(6)?)?.1), arguments.get(7));
                }
                _ => return None,
            };
        }
        None
    }

    fn new(pickle: &Pickle<'a>, arguments: &[Id], dtype: Option<&'a str>, flags: Option<&Id>) -> Option<Self> {
        // The flags mark a negation or conjugation that has not been applied to the storage.
        if flags.and_then(|&flags| pickle.entries(flags)?.next()).is_some() {
            return None;
        }
        let sizes = |id| -> Option<Vec<_>> {
            pickle.sequence(id).filter(|sizes| sizes.len() <= limits::RANK)?.iter().map(|&id| pickle.size(id)).collect()
        };
        let &[storage, offset, shape, strides, ..] = arguments else { return None };
        let (storage, offset) = (StorageId::parse(pickle, &pickle[storage])?, pickle.size(offset)?);
        let (shape, strides) = (sizes(shape)?, sizes(strides)?);
        (shape.len() == strides.len()).then_some(Self { storage, dtype, offset, shape, strides })
    }

    pub fn locate(self, name: &str, file: &MappedFile, storages: &Storages) -> Parsed<StoredTensor> {
        let Self { storage, dtype, offset, shape, strides } = self;
        let dtype = match dtype {
            Some(dtype) => numpy::dtype(dtype).ok_or_else(|| numpy::unsupported(name, dtype))?,
            None => storage.dtype().map_err(|_| numpy::unsupported(name, storage.class))?,
        };
        let element = dtype.unit().1;
        let strides: Vec<_> = strides.iter().map(|stride| stride.saturating_mul(element)).collect();
        let bytes = storages.get(storage.key).ok_or_else(|| format!("the storage of tensor {name:?} is missing"))?;
        let viewed = || match strided::span(&shape, &strides, element)? {
            0 => bytes.get(..0),
            span => bytes.get(offset.checked_add(storage.offset)?.checked_mul(element)?..)?.get(..span),
        };
        let viewed = viewed().ok_or_else(|| format!("tensor {name:?} reaches past the end of its storage"))?;
        let is_dense = dtype.byte_count(&shape) == Some(viewed.len())
            && (viewed.is_empty() || strided::is_contiguous(&shape, &strides, element));
        let source =
            if is_dense { Source::Whole(file.view(viewed)) } else { Source::Strided(file.view(viewed), strides) };
        let tensor = StoredTensor::new(name.into(), dtype, shape, &file.path, source)?;
        Ok(StoredTensor { was_on_xpu: storage.device.starts_with("xpu"), ..tensor })
    }
}
