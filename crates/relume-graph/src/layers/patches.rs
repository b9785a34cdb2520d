//! Windows as matrices of patches: Unfold and Fold, and through them the convolutions that the kernels do not have,
//! which are those of volumes and those whose weights come as blobs.

use relume_compute::Slide;
use relume_compute::array::{Function, Operator};
use relume_formats::ncnn::Parameters;
use relume_tensor::element_count;

use super::axes::UNSET;
use super::convolution::{SAME_LOWER, halves, same};
use super::{Rule, elementwise};
use crate::Checked;
use crate::plan::{Plan, Value, check_size};

/// How a kernel slides over depth, height and width. A plane or a line has 1 for the axes that it lacks.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub slides: [Slide; 3],
    /// The axes that the layer has.
    rank: usize,
    /// If the padding is "same", whether its larger half comes first.
    same: Option<bool>,
}

impl Geometry {
    pub fn read(p: &Parameters, rank: usize) -> Checked<Self> {
        let (left, mut slides) = (p.int(4, 0)?, [Slide::new(1, 1, 0); 3]);
        let same = [UNSET, SAME_LOWER].contains(&left).then_some(left == SAME_LOWER);
        let ids = [[21, 22, 23, 24, 17], [11, 12, 13, 14, 16], [1, 2, 3, 4, 15]];
        for (slide, [kernel, dilation, stride, before, after]) in slides.iter_mut().zip(ids).skip(3 - rank) {
            slide.kernel = p.size(kernel, p.size(1, 0)?)?.max(1);
            slide.dilation = p.count(dilation, p.count(2, 1)?)?;
            slide.stride = p.count(stride, p.count(3, 1)?)?;
            if same.is_none() {
                slide.padding[0] = p.size(before, p.size(4, 0)?)?;
                slide.padding[1] = p.size(after, slide.padding[0])?;
            }
        }
        Ok(Self { slides, rank, same })
    }

    /// The depth, height and width of a blob.
    pub fn size(&self, x: Value) -> Checked<[usize; 3]> {
        match x.rank() == self.rank + 1 {
            true => Ok(x.shape()[1..].iter().fold([1; 3], |[_, a, b], &size| [a, b, size])),
            false => Err(format!("it wants channels and {} more axes, without a batch axis", self.rank)),
        }
    }

    /// With its padding worked out for this size, and the size of the result.
    pub fn over(mut self, size: [usize; 3]) -> Checked<(Self, [usize; 3])> {
        for (slide, length) in self.slides.iter_mut().zip(size) {
            slide.padding = self.same.map_or(slide.padding, |larger_first| same(*slide, length, larger_first));
            if slide.outputs(length) == 0 {
                return Err(format!("its kernel spans {} cells; give a larger input", slide.extent()));
            }
        }
        let outputs = [0, 1, 2].map(|axis| self.slides[axis].outputs(size[axis]));
        check_size(&[self.slides.map(|slide| slide.kernel), outputs].concat())?;
        Ok((self, outputs))
    }

    pub fn taps(&self) -> usize {
        self.slides.iter().map(|slide| slide.kernel).product()
    }

    fn shape(&self, channels: usize, size: [usize; 3]) -> Vec<usize> {
        [&[channels], &size[3 - self.rank..]].concat()
    }

    /// Tells, for each tap and then each output, which cell lies under it, if any.
    fn walk(&self, size: [usize; 3], mut visit: impl FnMut(Option<usize>)) {
        let [deep, down, across] = self.slides;
        let cells = |axis: usize, tap: usize| {
            let Slide { stride, dilation, padding, .. } = self.slides[axis];
            let cell = move |output: usize| (output * stride + tap * dilation).checked_sub(padding[0]);
            (0..self.slides[axis].outputs(size[axis])).map(move |output| cell(output).filter(|&cell| cell < size[axis]))
        };
        for tap in 0..deep.kernel * down.kernel * across.kernel {
            for z in cells(0, tap / across.kernel / down.kernel) {
                for y in cells(1, tap / across.kernel % down.kernel) {
                    let row = z.zip(y).map(|(z, y)| (z * size[1] + y) * size[2]);
                    cells(2, tap % across.kernel).for_each(|x| visit(row.zip(x).map(|(row, x)| row + x)));
                }
            }
        }
    }

    /// `[channels · taps, outputs]`, and the size of the result.
    fn unfold(self, plan: &mut Plan, x: Value, fill: f32) -> Checked<(Value, [usize; 3])> {
        let size = self.size(x)?;
        let (geometry, outputs) = self.over(size)?;
        let (channels, positions) = (x.shape()[0], outputs.iter().product::<usize>());
        let patches = plan.routine("unfold", &[x], &[channels * geometry.taps(), positions], move |x, out| {
            let mut out = out.iter_mut();
            for cells in x[0].chunks_exact(x[0].len() / channels) {
                geometry
                    .walk(size, |cell| *out.next().expect("they were counted") = cell.map_or(fill, |cell| cells[cell]));
            }
        })?;
        Ok((patches, outputs))
    }

    /// Adds `[channels · taps, outputs]` up where [`Self::unfold`] would have taken them from.
    fn fold(self, plan: &mut Plan, patches: Value, size: [usize; 3]) -> Checked<Value> {
        check_size(&size)?;
        let (geometry, outputs) = self.over(size)?;
        let (channels, positions) = (patches.shape()[0] / geometry.taps(), outputs.iter().product::<usize>());
        if patches.shape() != [channels * geometry.taps(), positions] {
            return Err(format!("it wants [a multiple of {}, {positions}]", geometry.taps()));
        }
        plan.routine("fold", &[patches], &geometry.shape(channels, size), move |x, out| {
            let (mut values, length) = (x[0].iter(), out.len() / channels);
            out.fill(0.0);
            for cells in out.chunks_exact_mut(length) {
                geometry.walk(size, |cell| {
                    cell.zip(values.next()).into_iter().for_each(|(cell, value)| cells[cell] += value)
                });
            }
        })
    }
}

pub fn unfold(p: &Parameters) -> Checked<Rule> {
    let (geometry, fill) = (Geometry::read(p, 2)?, p.float(18, 0.0)?);
    Rule::single(move |plan, x, _| Ok(geometry.unfold(plan, x.raised(x.rank().max(3)), fill)?.0))
}

pub fn fold(p: &Parameters) -> Checked<Rule> {
    let (geometry, size) = (Geometry::read(p, 2)?, [1, p.count(21, p.count(20, 0)?)?, p.count(20, 0)?]);
    Rule::single(move |plan, x, _| geometry.fold(plan, x, size))
}

/// What a convolution has besides its input.
pub struct Filters {
    pub geometry: Geometry,
    groups: usize,
    has_bias: bool,
    activation: Vec<Function>,
    are_bottoms: bool,
}

impl Filters {
    pub fn read(kind: &str, p: &Parameters) -> Checked<Self> {
        let rank = if kind.ends_with("3D") { 3 } else { 2 - usize::from(kind.ends_with("1D")) };
        Ok(Self {
            geometry: Geometry::read(p, rank)?,
            groups: if kind.contains("DepthWise") { p.count(7, 1)? } else { 1 },
            has_bias: p.flag(5, false)?,
            activation: elementwise::activation(p)?,
            are_bottoms: rank < 3 && kind.contains("onvolution"),
        })
    }

    /// `lower` is given the input, the weights and perhaps the bias, and the geometry with the weights' kernel.
    fn rule(
        self,
        lower: impl Fn(&Self, &mut Plan, Value, &[Value], Geometry) -> Checked<Value> + 'static,
    ) -> Checked<Rule> {
        let bottoms = if self.are_bottoms { 2 + usize::from(self.has_bias) } else { 1 };
        Rule::joining(bottoms..=bottoms, move |plan, x, arrays| {
            let (arrays, mut geometry) = (if self.are_bottoms { &x[1..] } else { arrays }, self.geometry);
            if arrays[0].rank() != geometry.rank + 2 || !arrays[0].shape()[0].is_multiple_of(self.groups) {
                return Err(format!("it wants weights of {} axes, in {} groups", geometry.rank + 2, self.groups));
            }
            geometry
                .slides
                .iter_mut()
                .rev()
                .zip(arrays[0].shape()[2..].iter().rev())
                .for_each(|(slide, &size)| slide.kernel = size);
            lower(&self, plan, x[0], arrays, geometry)
        })
    }

    /// Multiplies the patches of an image, `[channels · taps, outputs]`, by the weights, and finishes that.
    pub fn apply(&self, plan: &mut Plan, (patches, size): (Value, [usize; 3]), arrays: &[Value]) -> Checked<Value> {
        let (groups, outputs) = (self.groups, arrays[0].shape()[0]);
        let depth = arrays[0].elements() / outputs;
        if patches.shape()[0] != groups * depth {
            return Err(format!("it wants {} channels", groups * arrays[0].shape()[1]));
        }
        let weights = plan.reshape(arrays[0], &[groups, outputs / groups, depth])?;
        let y = plan.multiply(weights, patches.viewed(&[groups, depth, patches.width()]))?;
        let y = plan.reshape(y, &self.geometry.shape(outputs, size))?;
        self.finish(plan, y, arrays)
    }

    fn finish(&self, plan: &mut Plan, y: Value, arrays: &[Value]) -> Checked<Value> {
        let y = arrays.get(1).map_or(Ok(y), |&bias| plan.per_channel(Operator::Add, y, bias))?;
        plan.apply(y, &self.activation)
    }
}

pub fn convolution(kind: &str, p: &Parameters) -> Checked<Rule> {
    let fill = p.float(18, 0.0)?;
    Filters::read(kind, p)?.rule(move |filters, plan, x, arrays, geometry| {
        let patches = geometry.unfold(plan, x, fill)?;
        filters.apply(plan, patches, arrays)
    })
}

pub fn deconvolution(kind: &str, p: &Parameters) -> Checked<Rule> {
    let filters = Filters::read(kind, p)?;
    let (rank, mut extra, mut wanted) = (filters.geometry.rank, [0; 3], [1; 3]);
    let size_ids = if rank == 3 { [27, 26, 25] } else { [0, 21, 20] };
    for axis in 3 - rank..3 {
        extra[axis] = p.size([20, 19, 18][axis], p.size(18, 0)?)?;
        wanted[axis] = p.size(size_ids[axis], p.size(size_ids[2], 0)?)?;
    }
    filters.rule(move |filters, plan, x, arrays, mut geometry| {
        let (size, groups, [first, second]) =
            (geometry.size(x)?, filters.groups, [0, 1].map(|axis| arrays[0].shape()[axis]));
        // Stored weights are [outputs, inputs, …], and those that come as blobs are torch's [inputs, outputs, …].
        let weights = plan.reshape(arrays[0], &[groups, first / groups, second, geometry.taps()])?;
        let weights = weights.permuted(if filters.are_bottoms { &[0, 2, 3, 1] } else { &[0, 1, 3, 2] });
        let (outputs, inputs) = (weights.shape()[1], weights.width());
        if x.shape()[0] != groups * inputs {
            return Err(format!("it wants {} channels", groups * inputs));
        }
        let weights = plan.reshape(weights, &[groups, outputs * geometry.taps(), inputs])?;
        let rows = plan.reshape(x, &[groups, inputs, x.elements() / x.shape()[0]])?;
        let patches = plan.multiply(weights, rows)?;
        let patches = plan.reshape(patches, &[groups * outputs * geometry.taps(), rows.width()])?;

        // The result is what a convolution with these pads would take, to give the input.
        let mut result = [0; 3];
        for (axis, slide) in geometry.slides.iter_mut().enumerate() {
            let whole = (size[axis] - 1) * slide.stride + slide.extent() + extra[axis];
            if let Some(larger_first) = geometry.same.filter(|_| !wanted.contains(&0)) {
                slide.padding = halves(whole.saturating_sub(wanted[axis]), larger_first);
            }
            result[axis] = whole.saturating_sub(slide.padding[0] + slide.padding[1]);
        }
        if element_count(&result) == Some(0) {
            return Err("its pads leave nothing; give a larger input".into());
        }
        let y = Geometry { same: None, ..geometry }.fold(plan, patches, result)?;
        filters.finish(plan, y, arrays)
    })
}
