//! Convolutions over a plane or a line, in any number of groups.

use relume_compute::Slide;
use relume_compute::array::{Function, Window};
use relume_formats::ncnn::Parameters;

use super::axes::{Space, UNSET};
use super::int8::Weights;
use super::{Rule, elementwise};
use crate::Checked;
use crate::plan::Value;

/// Like [`UNSET`], with the larger half of the padding first.
pub const SAME_LOWER: i32 = -234;

/// What convolutions and deconvolutions share.
pub struct Options {
    pub space: Space,
    pub groups: usize,
    /// Down and across, without their padding.
    pub slides: [Slide; 2],
    pub padding: Padding,
    pub has_bias: bool,
    pub activation: Vec<Function>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Padding {
    /// Before and after, down and then across.
    Given([[usize; 2]; 2]),
    Same {
        larger_first: bool,
    },
}

/// Cuts a padding in two.
pub fn halves(total: usize, larger_first: bool) -> [usize; 2] {
    if larger_first { [total.div_ceil(2), total / 2] } else { [total / 2, total.div_ceil(2)] }
}

/// The padding that makes one output for each stride.
pub fn same(slide: Slide, length: usize, larger_first: bool) -> [usize; 2] {
    halves((slide.extent() + (length - 1) / slide.stride * slide.stride).saturating_sub(length), larger_first)
}

impl Options {
    pub fn read(kind: &str, p: &Parameters) -> Checked<Self> {
        let space = Space::of(kind);
        let across =
            Slide { kernel: p.count(1, 0)?, dilation: p.count(2, 1)?, stride: p.count(3, 1)?, padding: [0; 2] };
        let (left, mut down) = (p.int(4, 0)?, Slide::new(1, 1, 0));
        let mut pads = [left.min(0), left.min(0), left, p.int(15, left)?];
        if space == Space::Plane {
            (down.kernel, down.dilation) = (p.count(11, across.kernel)?, p.count(12, across.dilation)?);
            down.stride = p.count(13, across.stride)?;
            pads[0] = p.int(14, left)?;
            pads[1] = p.int(16, pads[0])?;
        }
        let padding = match pads {
            [UNSET, UNSET, UNSET, UNSET] => Padding::Same { larger_first: false },
            [SAME_LOWER, SAME_LOWER, SAME_LOWER, SAME_LOWER] => Padding::Same { larger_first: true },
            [top, bottom, left, right] if pads.iter().all(|&pad| pad >= 0) => {
                Padding::Given([[top, bottom], [left, right]].map(|ends| ends.map(|pad| pad as usize)))
            }
            _ => return Err(format!("its pads are {pads:?}, and must be 0 or more, or all -233, or all -234")),
        };
        let (outputs, groups) = (p.count(0, 0)?, if kind.contains("DepthWise") { p.count(7, 1)? } else { 1 });
        if !outputs.is_multiple_of(groups) {
            return Err(format!("its {outputs} outputs do not make {groups} groups"));
        }
        let (has_bias, activation) = (p.flag(5, false)?, elementwise::activation(p)?);
        Ok(Self { space, groups, slides: [down, across], padding, has_bias, activation })
    }

    /// The bottom as an image, and the weights with a kernel of two axes.
    pub fn operands(&self, x: Value, arrays: &[Value]) -> Checked<(Value, Weights)> {
        let (image, mut weights) = (self.space.image(x)?, Weights::new(arrays, self.has_bias));
        let [outputs, channels] = [0, 1].map(|axis| weights.matrix.shape()[axis]);
        weights.matrix = weights.matrix.viewed(&[outputs, channels, self.slides[0].kernel, self.slides[1].kernel]);
        match image.width() == channels * self.groups {
            true => Ok((image, weights)),
            false => Err(format!("it wants {} channels, and not {}", channels * self.groups, image.width())),
        }
    }
}

pub fn convolution(kind: &str, p: &Parameters, takes_int8: bool) -> Checked<Rule> {
    let (options, fill) = (Options::read(kind, p)?, p.float(18, 0.0)?);
    let is_pointwise = options.space == Space::Plane && options.slides.iter().all(|slide| slide.kernel == 1);
    Rule::single(move |plan, x, arrays| {
        let is_flat = is_pointwise && x.rank() == 1;
        let (image, weights) = options.operands(if is_flat { x.extended(3) } else { x }, arrays)?;
        let mut window = Window { slides: options.slides, fill };
        for (axis, slide) in window.slides.iter_mut().enumerate().filter(|_| !is_flat) {
            slide.padding = match options.padding {
                Padding::Given(pads) => pads[axis],
                Padding::Same { larger_first } => same(*slide, image.shape()[axis], larger_first),
            };
            if slide.outputs(image.shape()[axis]) == 0 {
                return Err(format!("its kernel spans {} cells; give a larger input", slide.extent()));
            }
        }
        let y = weights.convolve(plan, (image, takes_int8), options.groups, window, &options.activation)?;
        Ok(if is_flat { y.viewed(&[y.width()]) } else { options.space.blob(y) })
    })
}
