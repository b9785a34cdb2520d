//! NumPy's names for element types, which JAX, zarr and PyTorch share.

use relume_tensor::DType;

/// The type with this name (`float32`) or little-endian code (`<f4`).
pub fn dtype(name: &str) -> Option<DType> {
    Some(match name {
        "float64" | "<f8" => DType::F64,
        "float32" | "<f4" => DType::F32,
        "float16" | "<f2" => DType::F16,
        "bfloat16" => DType::BF16,
        "int64" | "<i8" => DType::I64,
        "int32" | "<i4" => DType::I32,
        "int16" | "<i2" => DType::I16,
        "int8" | "|i1" | "<i1" => DType::I8,
        "uint64" | "<u8" => DType::U64,
        "uint32" | "<u4" => DType::U32,
        "uint16" | "<u2" => DType::U16,
        "uint8" | "|u1" | "<u1" => DType::U8,
        "bool" | "|b1" => DType::Bool,
        _ => return None,
    })
}

/// The sentence for a type that has no [`DType`].
pub fn unsupported(tensor: &str, dtype: &str) -> String {
    format!("tensor {tensor:?} has the element type {dtype:?}, which is not supported")
}
