//! Zarr v2 arrays, cut and compressed so that T5X reads them.

use std::fs;
use std::path::Path;

use libdeflater::{CompressionLvl, Compressor};
use relume_diagnostic::{At, Diagnostic, Result};
use relume_tensor::{DType, Tensor};
use serde_json::json;

use crate::encodings::{numpy, strided};

/// gzip's level that only frames the bytes. Deflating weights saves a few percent, and takes most of a save's time.
pub const LEVEL: i32 = 0;
const CHUNK_BYTES: usize = 64 << 20;

/// T5X's rule: while a chunk is too large, its longest axis shrinks to the next divisor of the array's.
pub fn chunk_shape(shape: &[usize], dtype: DType) -> Vec<usize> {
    let mut chunks: Vec<_> = shape.iter().map(|&size| size.max(1)).collect();
    while dtype.byte_count(&chunks).is_some_and(|bytes| bytes > CHUNK_BYTES) {
        let axis = (0..chunks.len()).rev().max_by_key(|&axis| chunks[axis]).expect("a scalar is small");
        chunks[axis] = (1..chunks[axis]).rfind(|&size| shape[axis].is_multiple_of(size)).expect("1 divides it");
    }
    chunks
}

pub fn write(folder: &Path, tensor: &Tensor) -> Result<()> {
    let (dtype, shape) = (tensor.dtype(), tensor.shape());
    let code = numpy::code(dtype).ok_or_else(|| Diagnostic::at(folder, format!("zarr cannot hold {dtype}")))?;
    let chunks = chunk_shape(shape, dtype);
    let header = json!({
        "chunks": chunks, "compressor": {"id": "gzip", "level": LEVEL}, "dimension_separator": ".", "dtype": code,
        "fill_value": null, "filters": null, "order": "C", "shape": shape, "zarr_format": 2,
    });
    fs::create_dir(folder).at(folder)?;
    super::file(&folder.join(".zarray"), header.to_string().as_bytes())?;
    if tensor.elements() == 0 {
        return Ok(());
    }

    let element = dtype.unit().1;
    let (strides, chunk_strides) = (strided::c_order(shape, element), strided::c_order(&chunks, element));
    let grid: Vec<_> = shape.iter().zip(&chunks).map(|(size, chunk)| size / chunk).collect();
    let mut compressor = Compressor::new(CompressionLvl::new(LEVEL).expect("it is a level"));
    let mut chunk = vec![0; chunks.iter().product::<usize>() * element];
    let (mut framed, mut index) = (vec![0; compressor.gzip_compress_bound(chunk.len())], vec![0; grid.len()]);
    loop {
        let corner: Vec<_> = index.iter().zip(&chunks).map(|(place, size)| place * size).collect();
        let from = &tensor.bytes()[strided::offset(&corner, &strides)..];
        strided::copy(&chunks, element, from, &strides, &mut chunk, &chunk_strides);
        let size = compressor.gzip_compress(&chunk, &mut framed).expect("the buffer has the library's bound");
        let name = index.iter().map(usize::to_string).collect::<Vec<_>>().join(".");
        super::file(&folder.join(if name.is_empty() { "0" } else { &name }), &framed[..size])?;
        if !strided::advance(&mut index, &grid) {
            tensor.bytes().release();
            return Ok(());
        }
    }
}
