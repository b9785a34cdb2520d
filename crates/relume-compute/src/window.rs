//! The geometry of a convolution.

/// How a kernel slides along one axis of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slide {
    /// The kernel's taps.
    pub kernel: usize,
    /// The step from one output to the next.
    pub stride: usize,
    /// The step from one tap to the next.
    pub dilation: usize,
    /// The cells added before the axis, and after it.
    pub padding: [usize; 2],
}

impl Slide {
    /// Without dilation, and with the same padding at both ends.
    pub const fn new(kernel: usize, stride: usize, padding: usize) -> Self {
        Self { kernel, stride, dilation: 1, padding: [padding; 2] }
    }

    /// The cells from the first tap to the last.
    pub const fn extent(&self) -> usize {
        self.dilation * (self.kernel - 1) + 1
    }

    /// The outputs from an axis of `length`: none, if the kernel does not fit.
    pub const fn outputs(&self, length: usize) -> usize {
        match (length + self.padding[0] + self.padding[1]).checked_sub(self.extent()) {
            Some(travel) => travel / self.stride + 1,
            None => 0,
        }
    }

    /// The cell under a tap of an output. In the padding, on either side, it is not below the axis's length.
    #[inline(always)]
    pub(crate) const fn source(&self, output: usize, tap: usize) -> usize {
        (output * self.stride + tap * self.dilation).wrapping_sub(self.padding[0])
    }
}

/// A kernel's way over images, which are padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Convolution {
    /// The height and the width of each image.
    pub size: [usize; 2],
    /// Down, and across.
    pub slides: [Slide; 2],
}

impl Convolution {
    /// The height and the width of each result.
    pub const fn output_size(&self) -> [usize; 2] {
        [self.slides[0].outputs(self.size[0]), self.slides[1].outputs(self.size[1])]
    }
}
