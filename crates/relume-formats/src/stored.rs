//! A tensor that is listed, and the ways to fetch it.

use std::path::Path;
use std::sync::Arc;

use relume_diagnostic::{At, Diagnostic, Message, Result};
use relume_tensor::{BlockType, Bytes, DType, Tensor};

use crate::encodings::low_bit::LowBit;
use crate::encodings::{strided, zarr};
use crate::error::Parsed;
use crate::files::buffer::Buffer;
use crate::files::impostor::CUT_SHORT;
use crate::limits;
use crate::remote::Pending;

/// One tensor of a [`Checkpoint`](crate::Checkpoint), not yet read.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    /// Its own name, with tree paths joined by `/`.
    pub name: String,
    /// Unknown in most manifests, and for unshaped bytes.
    pub dtype: Option<DType>,
    /// The container's name for its type, where relume cannot read that.
    pub unsupported_type: Option<String>,
    /// Unknown in some manifests, and for unshaped bytes.
    pub shape: Option<Vec<usize>>,
    /// Whether it is training state (optimizer moments, the step) and not a parameter.
    pub is_state: bool,
    /// The shape of the pieces it is stored in, where the container cuts arrays up.
    pub chunks: Option<Vec<usize>>,
    /// The mesh axis over which each of its axes was partitioned, where that is recorded.
    pub partition: Option<Vec<Option<String>>>,
    /// The file, or the folder, that holds it.
    pub(crate) path: Arc<Path>,
    pub(crate) source: Source,
    /// Whether PyTorch saved it from an Intel GPU.
    pub(crate) was_on_xpu: bool,
    /// What fetches its file, if that was not downloaded when it was listed.
    pub(crate) pending: Option<Arc<Pending>>,
}

/// Where a tensor's elements are.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// Nowhere, for this reason.
    Absent(Message),
    /// In these bytes, in C order.
    Whole(Bytes),
    /// In these runs, one after another.
    Pieces(Vec<Bytes>),
    /// Spread over these bytes, with strides in bytes.
    Strided(Bytes, Vec<usize>),
    /// In a table of 256 f32, with a byte for each element that says where.
    Indexed { table: Bytes, indices: Bytes },
    /// In the chunks of a zarr array.
    Zarr(zarr::Location),
    /// In quantised blocks whose type follows from a shape that is not stored.
    Unshaped(Bytes, LowBit),
    /// In the same blocks, once their type is known.
    LowBit(Bytes, LowBit, BlockType),
}

impl Source {
    /// The bytes of a tensor, or `None` where the file ends before they do.
    pub(crate) fn unless_cut(name: &str, bytes: Option<Bytes>) -> Self {
        let cut = || Self::Absent(format!("tensor {name:?} reaches past the end, so {CUT_SHORT}").into());
        bytes.map_or_else(cut, Self::Whole)
    }
}

/// Why the first tensor without data has none.
pub(crate) fn first_absence(tensors: &[StoredTensor]) -> Option<Diagnostic> {
    tensors.iter().find(|tensor| matches!(tensor.source, Source::Absent(_)))?.read().err()
}

impl StoredTensor {
    /// Checks that the shape is possible, and that bytes which are already at hand fill it.
    pub(crate) fn new(name: String, dtype: DType, shape: Vec<usize>, path: &Arc<Path>, source: Source) -> Parsed<Self> {
        if shape.len() > limits::RANK {
            return Err(format!("tensor {name:?} has {} axes, and the limit is {}", shape.len(), limits::RANK));
        }
        let Some(wanted) = dtype.byte_count(&shape) else {
            return Err(format!("tensor {name:?} has the shape {shape:?}, which is not possible in {dtype}"));
        };
        let found = match &source {
            Source::Whole(bytes) => bytes.len(),
            Source::Pieces(pieces) => pieces.iter().map(|piece| piece.len()).sum(),
            _ => wanted,
        };
        if found != wanted {
            return Err(format!("tensor {name:?} has {found} bytes, but {dtype} {shape:?} takes {wanted}"));
        }
        Ok(Self { dtype: Some(dtype), shape: Some(shape), ..Self::named(name, path, source) })
    }

    /// A tensor of unknown type and shape.
    pub(crate) fn named(name: String, path: &Arc<Path>, source: Source) -> Self {
        Self {
            name,
            dtype: None,
            unsupported_type: None,
            shape: None,
            is_state: false,
            chunks: None,
            partition: None,
            path: path.clone(),
            source,
            was_on_xpu: false,
            pending: None,
        }
    }

    /// False in a manifest, and where its shard or its array's folder does not exist.
    pub fn has_data(&self) -> bool {
        match &self.source {
            Source::Absent(_) => false,
            Source::Zarr(location) => self.pending.is_some() || location.store.exists(),
            _ => true,
        }
    }

    /// Whether it is quantised bytes that need [`with_shape`](Self::with_shape) before they can be read.
    pub fn is_unshaped(&self) -> bool {
        matches!(self.source, Source::Unshaped(..))
    }

    /// How many elements it has, if its shape is known.
    pub fn elements(&self) -> Option<u64> {
        relume_tensor::element_count(self.shape.as_ref()?).map(|count| count as u64)
    }

    /// The bytes that [`read`](Self::read) gives, after any decompression.
    pub fn byte_count(&self) -> Option<usize> {
        match &self.source {
            Source::Unshaped(bytes, _) => Some(bytes.len()),
            _ => self.dtype?.byte_count(self.shape.as_ref()?),
        }
    }

    /// This tensor under the shape that the config implies, which settles the block type of unshaped bytes.
    /// A tensor that has a shape must have this one.
    pub fn with_shape(&self, shape: &[usize]) -> Result<Self> {
        let shaped = Self { shape: Some(shape.to_vec()), ..self.clone() };
        match (&self.source, &self.shape) {
            (Source::Unshaped(bytes, low_bit), _) => {
                let blocks = low_bit.block_type(&self.name, bytes.len(), shape).at(&self.path)?;
                let source = Source::LowBit(bytes.clone(), *low_bit, blocks);
                Ok(Self { dtype: Some(DType::Blocks(blocks)), source, ..shaped })
            }
            (_, Some(own)) if own != shape => {
                Err(self.error(&format!("has the shape {own:?}, but the config gives {shape:?}")))
            }
            _ => Ok(shaped),
        }
    }

    /// Its data, in C order: a view of the mapped file where the container allows, else decoded on this thread.
    pub fn read(&self) -> Result<Tensor> {
        if let Some(pending) = &self.pending {
            return pending.read(self);
        }
        let bytes = match &self.source {
            Source::Absent(reason) => return Err(Diagnostic::at(&self.path, reason.clone())),
            Source::Unshaped(..) => return Err(self.error("is quantised, and only the model's config gives its shape")),
            Source::Whole(bytes) => bytes.clone(),
            Source::LowBit(bytes, low_bit, blocks) => low_bit.restore(*blocks, bytes),
            Source::Pieces(pieces) => join(pieces).at(&self.path)?,
            Source::Strided(bytes, strides) => {
                let (dtype, shape) = self.layout()?;
                let gathered = strided::gather(bytes, shape, strides, dtype.unit().1);
                gathered.map_err(|cause| self.error(&format!("cannot be read: {cause}")))?
            }
            Source::Indexed { table, indices } => {
                let table = table.as_chunks::<4>().0;
                Bytes::new(indices.iter().map(|&index| table[usize::from(index)]).collect::<Vec<_>>())
            }
            Source::Zarr(location) => self.zarr_array(location)?.read()?,
        };
        let (dtype, shape) = self.layout()?;
        Tensor::new(dtype, shape.to_vec(), bytes).map_err(|cause| self.error(&format!("is damaged: {cause}")))
    }

    /// Hands `take` each step along its first axis, with its index. Where the container allows, only one is in memory.
    pub fn for_each_slice(&self, mut take: impl FnMut(usize, Tensor) -> Result<()>) -> Result<()> {
        if let (Source::Zarr(location), None) = (&self.source, &self.pending)
            && let array = self.zarr_array(location)?
            && array.can_stream()
        {
            let ((dtype, shape), mut indices) = (self.layout()?, 0..);
            return array.stream(&mut |bytes| {
                let slice = Tensor::new(dtype, shape[1..].to_vec(), bytes).expect("it was decoded to this size");
                take(indices.next().unwrap_or_default(), slice)
            });
        }
        let whole = self.read()?;
        (0..whole.shape().first().copied().unwrap_or(0)).try_for_each(|index| {
            let slice =
                whole.rows(index..index + 1).reshape(&whole.shape()[1..]).map_err(|_| self.error("is no stack"))?;
            slice.bytes().prefetch();
            take(index, slice.clone()).map(|()| slice.bytes().release())
        })
    }

    /// Checks that the files which opening did not touch are there.
    pub(crate) fn check_files(&self) -> Result<()> {
        match &self.source {
            Source::Zarr(location) if self.pending.is_none() => self.zarr_array(location)?.check_chunks(),
            _ => Ok(()),
        }
    }

    /// `None` unless some of its chunks are not stored, and read as zeros.
    pub(crate) fn absent_chunks(&self) -> Option<zarr::ChunkCount> {
        let Source::Zarr(location @ zarr::Location { is_sparse: true, .. }) = &self.source else { return None };
        let array = self.zarr_array(location).ok().filter(|array| array.header.fills_with_zeros)?;
        array.count_chunks().ok().filter(|count| count.absent > 0)
    }

    /// The same tensor, read into memory.
    pub fn owned(&self) -> Result<Self> {
        let bytes = self.read()?.bytes().owned().map_err(|_| self.error("does not fit in memory"))?;
        Ok(Self { source: Source::Whole(bytes), pending: None, ..self.clone() })
    }

    fn layout(&self) -> Result<(DType, &[usize])> {
        self.dtype.zip(self.shape.as_deref()).ok_or_else(|| self.error("has no type or no shape"))
    }

    fn zarr_array<'a>(&self, location: &'a zarr::Location) -> Result<zarr::Array<'a>> {
        let (dtype, shape) = self.layout()?;
        zarr::Array::open(location)?.require(dtype, shape)
    }

    fn error(&self, predicate: &str) -> Diagnostic {
        Diagnostic::at(&self.path, format!("tensor {:?} {predicate}", self.name))
    }
}

fn join(pieces: &[Bytes]) -> Parsed<Bytes> {
    let mut joined = Buffer::zeroed(pieces.iter().map(|piece| piece.len()).sum())?;
    let mut start = 0;
    for piece in pieces {
        joined[start..start + piece.len()].copy_from_slice(piece);
        piece.release();
        start += piece.len();
    }
    Ok(Bytes::new(joined))
}
