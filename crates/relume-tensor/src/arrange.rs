//! Moves a tensor's elements about, and leaves each as it is.

use crate::{Bytes, DType, Tensor};

impl Tensor {
    /// The transpose of a matrix, in its own type. Blocks run along rows, so they become f32.
    pub fn turned(&self) -> Self {
        let &[rows, columns] = self.shape() else { panic!("only a matrix has a transpose") };
        let bytes = match self.dtype().unit() {
            (1, 1) => turn::<1>(self.bytes(), rows, columns),
            (1, 2) => turn::<2>(self.bytes(), rows, columns),
            (1, 4) => turn::<4>(self.bytes(), rows, columns),
            (1, _) => turn::<8>(self.bytes(), rows, columns),
            _ => return self.recoded(DType::F32).expect("anything widens").turned(),
        };
        Self::new(self.dtype(), vec![columns, rows], Bytes::new(bytes)).expect("it has the same elements")
    }

    /// A tensor of `shape` whose `axis` runs through `parts`, which have one type. Panics unless they fill it.
    pub fn joined(parts: &[Self], axis: usize, shape: &[usize]) -> Self {
        if let [only] = parts {
            return only.reshape(shape).expect("the part fills the shape");
        }
        let outer: usize = shape[..axis].iter().product();
        let mut bytes = Vec::with_capacity(parts.iter().map(|part| part.bytes().len()).sum());
        for index in 0..outer {
            for part in parts {
                let size = part.bytes().len() / outer;
                bytes.extend_from_slice(&part.bytes()[index * size..][..size]);
            }
        }
        Self::new(parts[0].dtype(), shape.to_vec(), Bytes::new(bytes)).expect("the parts fill the shape")
    }
}

/// In tiles, so that both sides stay in the cache.
fn turn<const N: usize>(bytes: &[u8], rows: usize, columns: usize) -> Vec<u8> {
    const TILE: usize = 16;
    let (from, mut turned) = (bytes.as_chunks::<N>().0, vec![0; bytes.len()]);
    let to = turned.as_chunks_mut::<N>().0;
    for top in (0..rows).step_by(TILE) {
        for left in (0..columns).step_by(TILE) {
            for column in left..columns.min(left + TILE) {
                for row in top..rows.min(top + TILE) {
                    to[column * rows + row] = from[row * columns + column];
                }
            }
        }
    }
    turned
}
