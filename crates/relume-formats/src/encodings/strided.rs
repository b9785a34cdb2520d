//! Copies between layouts of an array. Strides are in bytes.

use relume_tensor::{Bytes, element_count};

use crate::error::Parsed;
use crate::files::buffer::Buffer;
use crate::limits;

/// The strides of C order. The array's size must be known not to overflow.
pub fn c_order(shape: &[usize], element: usize) -> Vec<usize> {
    let mut strides = vec![element; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis];
    }
    strides
}

/// Whether elements at these strides lie in C order without gaps.
pub fn is_contiguous(shape: &[usize], strides: &[usize], element: usize) -> bool {
    shape.iter().zip(strides).zip(c_order(shape, element)).all(|((&size, &stride), dense)| size == 1 || stride == dense)
}

/// Steps `index` to the next position within `shape`, in C order. False after the last.
pub fn advance(index: &mut [usize], shape: &[usize]) -> bool {
    for (position, &size) in index.iter_mut().zip(shape).rev() {
        *position += 1;
        if *position < size {
            return true;
        }
        *position = 0;
    }
    false
}

pub fn offset(index: &[usize], strides: &[usize]) -> usize {
    index.iter().zip(strides).map(|(position, stride)| position * stride).sum()
}

/// Copies a box of `shape`, which is not empty and lies within both sides.
pub fn copy(shape: &[usize], element: usize, from: &[u8], from_strides: &[usize], to: &mut [u8], to_strides: &[usize]) {
    // Inner axes that are dense on both sides move as one run.
    let (mut outer, mut run) = (shape.len(), element);
    while outer > 0 && (shape[outer - 1] == 1 || [from_strides[outer - 1], to_strides[outer - 1]] == [run; 2]) {
        outer -= 1;
        run *= shape[outer];
    }
    let mut index = vec![0; outer];
    loop {
        to[offset(&index, to_strides)..][..run].copy_from_slice(&from[offset(&index, from_strides)..][..run]);
        if !advance(&mut index, &shape[..outer]) {
            return;
        }
    }
}

/// The bytes from the first element of a view to the end of its last, or `None` on overflow.
pub fn span(shape: &[usize], strides: &[usize], element: usize) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape
        .iter()
        .zip(strides)
        .try_fold(element, |span, (size, &stride)| span.checked_add((size - 1).checked_mul(stride)?))
}

/// A view's elements in C order.
pub fn gather(view: &Bytes, shape: &[usize], strides: &[usize], element: usize) -> Parsed<Bytes> {
    let fits = shape.len() == strides.len() && span(shape, strides, element) == Some(view.len());
    let size = element_count(shape).and_then(|count| count.checked_mul(element)).filter(|&size| fits && size > 0);
    let size = size.ok_or("its shape does not fit its strides")?;
    if size > view.len().max(limits::EXPANDED_BYTES) {
        return Err(format!("it repeats {} stored bytes to fill {size}", view.len()));
    }
    let mut dense = Buffer::zeroed(size)?;
    copy(shape, element, view, strides, &mut dense, &c_order(shape, element));
    view.release();
    Ok(Bytes::new(dense))
}
