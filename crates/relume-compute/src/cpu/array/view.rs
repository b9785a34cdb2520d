//! Where the elements of an array lie.

use std::cmp::Reverse;
use std::ops::Range;

/// Enough to cut two axes of an image in two.
pub const RANK: usize = 6;

/// A shape, outermost axis first, and the strides that place it in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct View {
    offset: usize,
    rank: usize,
    shape: [usize; RANK],
    strides: [usize; RANK],
}

impl View {
    /// In C order.
    pub fn dense(shape: &[usize]) -> Self {
        Self::ordered(shape, &[0, 1, 2, 3, 4, 5][..shape.len()])
    }

    /// Without gaps, with the axes in memory in this order, outermost first.
    pub fn ordered(shape: &[usize], order: &[usize]) -> Self {
        let (mut view, mut stride) = (Self::of(0, shape.iter().map(|&size| (size, 0))), 1);
        for &axis in order.iter().rev() {
            view.strides[axis] = stride;
            stride *= shape[axis];
        }
        view
    }

    fn of(offset: usize, axes: impl Iterator<Item = (usize, usize)>) -> Self {
        let mut view = Self { offset, rank: 0, shape: [1; RANK], strides: [0; RANK] };
        for axis in axes {
            (view.shape[view.rank], view.strides[view.rank]) = axis;
            view.rank += 1;
        }
        view
    }

    /// The place of the first element.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The step along each axis. That of an axis of size 1 means nothing.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    /// The axes as they lie in memory, outermost first.
    pub fn order(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        let mut order = [0, 1, 2, 3, 4, 5];
        order[..self.rank].sort_unstable_by_key(|&axis| (Reverse(self.strides[axis]), self.shape[axis] == 1, axis));
        order.into_iter().take(self.rank)
    }

    /// Whether the elements along an axis are neighbours.
    pub fn is_adjacent(&self, axis: usize) -> bool {
        self.shape[axis] == 1 || self.strides[axis] == 1
    }

    /// Whether it is in C order, without gaps.
    pub fn is_dense(&self) -> bool {
        self.reshaped(&[self.elements()]).is_some_and(|flat| flat.is_adjacent(0))
    }

    /// With axis `i` being the former `order[i]`.
    pub fn permuted(&self, order: &[usize]) -> Self {
        assert_eq!(order.len(), self.rank);
        Self::of(self.offset, order.iter().map(|&axis| (self.shape()[axis], self.strides[axis])))
    }

    /// A range of one axis.
    pub fn sliced(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start < range.end && range.end <= self.shape()[axis]);
        self.offset += range.start * self.strides[axis];
        self.shape[axis] = range.len();
        self
    }

    /// With axes of size 1 repeated to fill `shape`.
    pub fn stretched(&self, shape: &[usize]) -> Self {
        assert!(shape.len() == self.rank && self.shape().iter().zip(shape).all(|(&own, &to)| own == to || own == 1));
        Self::of(
            self.offset,
            self.axes().zip(shape).map(|((own, stride), &to)| (to, if own == 1 { 0 } else { stride })),
        )
    }

    /// The same elements in the same C order under another shape, if strides can say that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        assert_eq!(self.elements(), shape.iter().product());
        let mut view = Self::of(self.offset, shape.iter().map(|&size| (size, 0)));
        let mut own = self.axes().rev().filter(|&(size, _)| size > 1);
        // A run of evenly spaced elements, from which new axes are cut.
        let (mut run, mut step) = (1, 1);
        for (axis, &size) in shape.iter().enumerate().rev() {
            while !usize::is_multiple_of(run, size) {
                match own.next()? {
                    next if run == 1 => (run, step) = next,
                    (more, stride) if stride == run * step => run *= more,
                    _ => return None,
                }
            }
            view.strides[axis] = step;
            (run, step) = (run / size, step * size);
        }
        Some(view)
    }

    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    /// The place after its last element, unless it has none or that overflows.
    pub(super) fn end(&self) -> Option<usize> {
        let reach =
            |end: usize, (size, stride): (usize, usize)| end.checked_add(size.checked_sub(1)?.checked_mul(stride)?);
        self.axes().try_fold(self.offset.checked_add(1)?, reach)
    }

    /// Whether each element has a place of its own, because each axis steps over all that lies inside it.
    pub(super) fn is_disjoint(&self) -> bool {
        let step_over = |span: usize, axis: usize| {
            (self.strides[axis] >= span).then(|| span + (self.shape[axis] - 1) * self.strides[axis])
        };
        self.order().rev().filter(|&axis| self.shape[axis] > 1).try_fold(1, step_over).is_some()
    }
}
