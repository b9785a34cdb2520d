//! ncnn's two ways to name an axis, by letter and by number, and its view of a blob as an image.

use relume_compute::array::Taps;

use crate::Checked;
use crate::plan::Value;

/// "Unset", "automatic" or "the rest".
pub const UNSET: i32 = -233;
/// The taps of one axis of a pooling or a resizing.
const MOST_TAPS: usize = 1 << 24;

/// The axes of a blob are (w), (h, w), (c, h, w) or (c, d, h, w).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Letter {
    W,
    H,
    D,
    C,
}

impl Letter {
    /// Those of a blob, outermost first.
    pub fn all(rank: usize) -> &'static [Self] {
        use Letter::{C, D, H, W};
        [&[W][..], &[H, W], &[C, H, W], &[C, D, H, W]][rank - 1]
    }

    pub fn axis(self, x: Value) -> Option<usize> {
        Self::all(x.rank()).iter().position(|&letter| letter == self)
    }

    /// 1 if the blob lacks it.
    pub fn size(self, x: Value) -> usize {
        self.axis(x).map_or(1, |axis| x.shape()[axis])
    }
}

/// Counted from the outermost, or if negative from the end.
pub fn axis(number: i32, rank: usize) -> Checked<usize> {
    let axis = if number < 0 { rank.checked_add_signed(number as isize) } else { Some(number as usize) };
    axis.filter(|&axis| axis < rank).ok_or_else(|| format!("there is no axis {number} among {rank}"))
}

/// A shape of 1 to 4 axes. There is no rank 0.
pub fn blob_shape(sizes: impl IntoIterator<Item = usize>) -> Checked<Vec<usize>> {
    match sizes.into_iter().collect::<Vec<_>>() {
        shape if shape.is_empty() => Ok(vec![1]),
        shape if shape.len() > 4 => Err(format!("that would make {} axes, and a blob has at most 4", shape.len())),
        shape => Ok(shape),
    }
}

pub fn three_axes(x: Value) -> Checked<[usize; 3]> {
    x.shape().try_into().map_err(|_| "it wants 3 axes".into())
}

/// Whether a layer slides over (c, h, w), or over (channels, length).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Plane,
    Line,
}

impl Space {
    pub fn of(kind: &str) -> Self {
        if kind.ends_with("1D") { Self::Line } else { Self::Plane }
    }

    /// A blob as `[height, width, channels]`.
    pub fn image(self, x: Value) -> Checked<Value> {
        match (self, x.shape()) {
            (Self::Plane, [_, _] | [_, _, _]) => Ok(x.raised(3).permuted(&[1, 2, 0])),
            (Self::Line, [_] | [_, _]) => Ok(x.raised(3).transposed()),
            (Self::Plane, _) => Err("it wants [channels, height, width], without a batch axis".into()),
            (Self::Line, _) => Err("it wants [channels, length], without a batch axis".into()),
        }
    }

    /// Undoes [`Self::image`].
    pub fn blob(self, image: Value) -> Value {
        match self {
            Self::Plane => image.permuted(&[2, 0, 1]),
            Self::Line => image.viewed(&image.shape()[1..]).transposed(),
        }
    }
}

/// The taps that `of` gives for each of so many outputs.
pub fn taps<I: Iterator<Item = (usize, f32)>>(outputs: usize, of: impl Fn(usize) -> I) -> Checked<Taps> {
    let (mut taps, mut count) = (Taps::default(), outputs);
    for output in 0..outputs {
        count += of(output).size_hint().0;
        if count > MOST_TAPS {
            return Err(format!("an axis of {outputs} outputs would take over {MOST_TAPS} taps"));
        }
        taps.push(of(output));
    }
    Ok(taps)
}

/// Leaves an axis as it is.
pub fn same_taps(length: usize) -> Checked<Taps> {
    taps(length, |position| [(position, 1.0)].into_iter())
}
