use std::collections::TryReserveError;
use std::fmt;
use std::ops::Range;

use crate::{Bytes, DType};

/// The product of `shape`, or `None` if it overflows.
pub fn element_count(shape: &[usize]) -> Option<usize> {
    // Zeros are set aside so that no partial product of an empty tensor can overflow later.
    let product = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size.max(1)))?;
    Some(if shape.contains(&0) { 0 } else { product })
}

/// An array in host memory, whose bytes are known to fit its type and shape. Cloning copies nothing.
#[derive(Clone, Debug)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Bytes,
}

/// Bytes that do not fit the type and shape given for them.
#[derive(Debug)]
pub struct SizeError {
    dtype: DType,
    shape: Vec<usize>,
    found: usize,
}

impl fmt::Display for SizeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, shape, found } = self;
        match dtype.byte_count(shape) {
            Some(wanted) => write!(f, "{dtype} {shape:?} takes {wanted} bytes, but there are {found}"),
            None => write!(f, "{shape:?} is not a possible shape in {dtype}"),
        }
    }
}

impl std::error::Error for SizeError {}

impl Tensor {
    /// Checks that `bytes` are exactly a tensor of this type and shape.
    pub fn new(dtype: DType, shape: Vec<usize>, bytes: Bytes) -> Result<Self, SizeError> {
        if dtype.byte_count(&shape) == Some(bytes.len()) {
            Ok(Self { dtype, shape, bytes })
        } else {
            Err(SizeError { dtype, shape, found: bytes.len() })
        }
    }

    /// An f32 tensor. Panics unless `values` fill `shape`.
    pub fn from_f32(shape: Vec<usize>, values: Vec<f32>) -> Self {
        Self::new(DType::F32, shape, Bytes::new(values)).expect("the values fill the shape")
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its sizes, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its data.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The same tensor, copied if it is a view of a file.
    pub fn owned(&self) -> Result<Self, TryReserveError> {
        Ok(Self { bytes: self.bytes.owned()?, ..self.clone() })
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Every element, widened, rounded or dequantised.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.elements()];
        self.dtype.decode(&self.bytes, &mut values);
        values
    }

    /// Shows the elements in order, as f32, a few thousand at a time.
    pub fn for_each_run(&self, mut visit: impl FnMut(&[f32])) {
        const RUN: usize = 4096;
        let ((per_unit, unit_bytes), mut values) = (self.dtype.unit(), [0.0; RUN]);
        for bytes in self.bytes.chunks(RUN / per_unit * unit_bytes) {
            let values = &mut values[..bytes.len() / unit_bytes * per_unit];
            self.dtype.decode(bytes, values);
            visit(values);
        }
    }

    /// Every element, if the type is an integer. Unsigned values beyond `i64` saturate.
    pub fn to_i64(&self) -> Option<Vec<i64>> {
        fn each<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> i64) -> Option<Vec<i64>> {
            Some(bytes.as_chunks().0.iter().map(|&element| value(element)).collect())
        }
        let bytes = &*self.bytes;
        match self.dtype {
            DType::I64 => each(bytes, i64::from_le_bytes),
            DType::I32 => each(bytes, |b| i32::from_le_bytes(b).into()),
            DType::I16 => each(bytes, |b| i16::from_le_bytes(b).into()),
            DType::I8 => each(bytes, |b| i8::from_le_bytes(b).into()),
            DType::U64 => each(bytes, |b| u64::from_le_bytes(b).try_into().unwrap_or(i64::MAX)),
            DType::U32 => each(bytes, |b| u32::from_le_bytes(b).into()),
            DType::U16 => each(bytes, |b| u16::from_le_bytes(b).into()),
            DType::U8 => each(bytes, |[b]| b.into()),
            _ => None,
        }
    }

    /// The same bytes under another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self, SizeError> {
        Self::new(self.dtype, shape.to_vec(), self.bytes.clone())
    }

    /// The bytes of one step along the first axis.
    pub fn row_bytes(&self) -> usize {
        self.bytes.len() / self.shape[0].max(1)
    }

    /// The data of one step along the first axis.
    pub fn row(&self, index: usize) -> &[u8] {
        let size = self.row_bytes();
        &self.bytes[index * size..][..size]
    }

    /// A range of the first axis, without copying. Panics if it is out of bounds.
    pub fn rows(&self, range: Range<usize>) -> Self {
        let size = self.row_bytes();
        let bytes = self.bytes.slice(range.start * size..range.end * size).expect("the rows exist");
        Self { dtype: self.dtype, shape: [&[range.len()], &self.shape[1..]].concat(), bytes }
    }

    /// A copy whose first axis holds the given rows, in that order.
    pub fn gather_rows(&self, rows: impl ExactSizeIterator<Item = usize>) -> Self {
        let shape = [&[rows.len()], &self.shape[1..]].concat();
        let bytes = rows.map(|index| self.row(index)).collect::<Vec<_>>().concat();
        Self { dtype: self.dtype, shape, bytes: Bytes::new(bytes) }
    }

    /// A copy of position `index` of `axis`, without that axis. Panics if it would cut through blocks.
    pub fn select(&self, axis: usize, index: usize) -> Self {
        let size = self.dtype.byte_count(&self.shape[axis + 1..]).expect("the axis is outside the blocks");
        let pieces = self.bytes.chunks_exact(size.max(1)).skip(index).step_by(self.shape[axis]);
        let shape = [&self.shape[..axis], &self.shape[axis + 1..]].concat();
        Self { dtype: self.dtype, shape, bytes: Bytes::new(pieces.collect::<Vec<_>>().concat()) }
    }

    /// The transpose of a matrix, in f32.
    pub fn transposed(&self) -> Self {
        let &[rows, columns] = &self.shape[..] else { panic!("only a matrix has a transpose") };
        let values = self.to_f32();
        let transposed = (0..columns).flat_map(|column| values.iter().skip(column).step_by(columns).copied());
        Self::from_f32(vec![columns, rows], transposed.collect())
    }
}
