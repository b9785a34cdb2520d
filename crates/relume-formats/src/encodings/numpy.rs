//! NumPy's names for element types, which JAX, zarr and PyTorch share.

use relume_tensor::DType;

/// Each type's name, and its little-endian code without the byte order.
const TYPES: [(DType, &str, &str); 16] = [
    (DType::F64, "float64", "f8"),
    (DType::F32, "float32", "f4"),
    (DType::F16, "float16", "f2"),
    (DType::BF16, "bfloat16", ""),
    (DType::F8E4M3, "float8_e4m3fn", ""),
    (DType::F8E5M2, "float8_e5m2", ""),
    (DType::C64, "complex64", "c8"),
    (DType::I64, "int64", "i8"),
    (DType::I32, "int32", "i4"),
    (DType::I16, "int16", "i2"),
    (DType::I8, "int8", "i1"),
    (DType::U64, "uint64", "u8"),
    (DType::U32, "uint32", "u4"),
    (DType::U16, "uint16", "u2"),
    (DType::U8, "uint8", "u1"),
    (DType::Bool, "bool", "b1"),
];

/// The type with this name (`float32`) or little-endian code (`<f4`).
pub fn dtype(text: &str) -> Option<DType> {
    let code = text.strip_prefix(['<', '|']).filter(|code| !code.is_empty());
    TYPES.iter().find(|&&(_, name, own)| name == text || code == Some(own)).map(|&(dtype, ..)| dtype)
}

/// Such as `float32`. Quantised blocks have no name.
pub fn name(dtype: DType) -> Option<&'static str> {
    TYPES.iter().find(|(own, ..)| *own == dtype).map(|&(_, name, _)| name)
}

/// As a zarr header has it: the code with its byte order, or the name of a type that has no code.
pub fn code(dtype: DType) -> Option<String> {
    let &(_, name, code) = TYPES.iter().find(|(own, ..)| *own == dtype)?;
    Some(if code.is_empty() { name.into() } else { format!("{}{code}", if dtype.unit().1 == 1 { '|' } else { '<' }) })
}

/// The sentence for a type that has no [`DType`].
pub fn unsupported(tensor: &str, dtype: &str) -> String {
    format!("tensor {tensor:?} has the element type {dtype:?}, which is not supported")
}
