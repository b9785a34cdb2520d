//! Arrays in memory.

use relume_tensor::{Bytes, DType};

use crate::{Error, Result};

/// An array in memory, in C order. Cloning copies nothing.
///
/// ```
/// let ids = relume::Tensor::from_bytes("u16", &[2], vec![7, 0, 0, 1])?;
/// assert_eq!(ids.to_f32(), [7.0, 256.0]);
/// # Ok::<(), relume::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Tensor(pub(crate) relume_tensor::Tensor);

impl Tensor {
    /// Fails unless the values fill the shape.
    pub fn from_f32(shape: &[usize], values: Vec<f32>) -> Result<Self> {
        Self::new(DType::F32, shape, Bytes::new(values))
    }

    /// Fails unless the values fill the shape.
    pub fn from_i64(shape: &[usize], values: Vec<i64>) -> Result<Self> {
        Self::new(DType::I64, shape, Bytes::new(values))
    }

    /// Little-endian elements of `f16`, `bf16`, `f32`, `f64`, `i8` to `i64`, `u8` to `u64`, or `bool`.
    pub fn from_bytes(dtype: &str, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        use DType::*;
        let known = [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Bool];
        let found = known.into_iter().find(|known| known.to_string() == dtype);
        let unknown = || Error::input(format!("{dtype} is not a type that a model takes; give floats or integers"));
        Self::new(found.ok_or_else(unknown)?, shape, Bytes::new(bytes))
    }

    fn new(dtype: DType, shape: &[usize], bytes: Bytes) -> Result<Self> {
        relume_tensor::Tensor::new(dtype, shape.to_vec(), bytes)
            .map(Self)
            .map_err(|error| Error::input(error.to_string()))
    }

    /// The type of its elements or of its quantised blocks, as in [`TensorInfo`](crate::TensorInfo).
    pub fn dtype(&self) -> String {
        self.0.dtype().to_string()
    }

    /// In elements, also where those are quantised in blocks.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// Its elements or blocks, little-endian, at any alignment.
    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// A copy of its values, which is exact for blocks and narrower floats. A complex number gives its modulus.
    pub fn to_f32(&self) -> Vec<f32> {
        self.0.to_f32()
    }
}

/// What a pass gives.
pub(crate) type Outputs = Vec<(String, Tensor)>;

/// Fails if a name is given twice.
pub(crate) fn unwrapped(given: &[(&str, Tensor)]) -> Result<Vec<(String, relume_tensor::Tensor)>> {
    let mut names = std::collections::HashSet::new();
    let each = |(name, tensor): &(&str, Tensor)| match names.insert(name.to_string()) {
        true => Ok((name.to_string(), tensor.0.clone())),
        false => Err(Error::input(format!("the input {name} is given twice"))),
    };
    given.iter().map(each).collect()
}

pub(crate) fn wrapped(results: Vec<(impl ToString, relume_tensor::Tensor)>) -> Outputs {
    results.into_iter().map(|(name, tensor)| (name.to_string(), Tensor(tensor))).collect()
}
