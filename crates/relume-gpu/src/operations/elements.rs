//! Operations on each value, norms, and rotation.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use relume_compute::{Activation, Shares};

use crate::Gpu;
use crate::backend::Vector;
use crate::buffer::{Buffer, View, runs};
use crate::gpu::{Launch, striding};
use crate::kernel::{Kernel, Operation, THREADS};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Elements {
    inputs: [[u32; 2]; 3],
    out: [u32; 2],
    operation: u32,
    activation: u32,
    factor: f32,
    rows: u32,
    width: u32,
    period: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Norm {
    x: [u32; 2],
    out: [u32; 2],
    size: u32,
    count: u32,
    first_scale: u32,
    scale_step: u32,
    has_bias: u32,
    is_centred: u32,
    epsilon: f32,
    activation: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Rotate {
    angles: [u32; 2],
    x: [u32; 2],
    heads: u32,
    head_size: u32,
    pairs: u32,
}

/// An operation on each value of a buffer, and the operands that it takes.
#[derive(Clone, Copy)]
pub enum Formula<'a> {
    Activate(Activation),
    Scale(f32),
    Add(f32, &'a Buffer),
    Clamp([&'a Buffer; 2]),
    Blend([&'a Buffer; 2], &'a Shares<'a, Gpu>),
}

/// One dispatch of `norm.wgsl`.
struct Normalising<'a> {
    norm: &'a relume_compute::Norm<Gpu>,
    /// Nothing, if `out` is the input too.
    x: Option<View<'a>>,
    out: View<'a>,
    /// The rows and the columns of a workgroup.
    region: [usize; 2],
    /// The regions down and across.
    grid: [usize; 2],
    /// The first region's first scale, and the step to that of the next across.
    scales: [usize; 2],
    activation: Activation,
}

impl Gpu {
    pub(crate) fn apply(&self, formula: Formula<'_>, out: &Buffer) {
        let (operation, activation, factor, [a, b]) = match formula {
            Formula::Activate(activation) => (Operation::Activate, activation, 0.0, [None; 2]),
            Formula::Scale(factor) => (Operation::Scale, Activation::Identity, factor, [None; 2]),
            Formula::Add(factor, x) => (Operation::AddScaled, Activation::Identity, factor, [Some(x), None]),
            Formula::Clamp(bounds) => (Operation::Clamp, Activation::Identity, 0.0, bounds.map(Some)),
            Formula::Blend(ends, _) => (Operation::Blend, Activation::Identity, 0.0, ends.map(Some)),
        };
        let (c, fixed) = match formula {
            Formula::Blend(_, Shares::Rows(shares)) => (Some(*shares), &self.blank),
            Formula::Blend(_, Shares::Fixed(shares)) => (None, &shares.memory),
            _ => (None, &self.blank),
        };
        let period = a.unwrap_or(out).width;
        assert!(out.width.is_multiple_of(period) && b.is_none_or(|b| b.width == period), "the operands are as wide");
        for rows in runs([Some(out), a, b, c].map(|buffer| buffer.unwrap_or(out))) {
            let inputs =
                [a, b, c].map(|buffer| buffer.map_or(View::new(fixed, 0, 0), |buffer| buffer.view(rows.start)));
            let to = out.view(rows.start);
            let (reads, grid) = (&inputs.map(|input| input.memory), [striding(rows.len() * out.width), 1]);
            let parameters = Elements {
                inputs: inputs.map(|input| input.at),
                out: to.at,
                operation: operation as u32,
                activation: activation as u32,
                factor,
                rows: rows.len() as u32,
                width: out.width as u32,
                period: period as u32,
            };
            self.run(Launch { kernel: Kernel::Elements, reads, writes: &[to.memory], grid }, parameters);
        }
    }

    fn normalise(&self, Normalising { norm, x, out, region, grid, scales, activation }: Normalising<'_>) {
        let launch = Launch {
            kernel: Kernel::Norm { in_place: x.is_none(), over_rows: region[0] > 1 },
            reads: &[x.map_or(&self.blank, |x| x.memory), &norm.scale.memory, self.or_blank(&norm.bias)],
            writes: &[out.memory],
            grid,
        };
        let parameters = Norm {
            x: x.unwrap_or(out).at,
            out: out.at,
            size: region[1] as u32,
            count: (region[0] * region[1]) as u32,
            first_scale: scales[0] as u32,
            scale_step: scales[1] as u32,
            has_bias: norm.bias.is_some().into(),
            is_centred: norm.centred.into(),
            epsilon: norm.epsilon,
            activation: activation as u32,
        };
        self.run(launch, parameters);
    }

    pub(crate) fn or_blank<'a>(&'a self, vector: &'a Option<Vector>) -> &'a crate::memory::Memory {
        vector.as_ref().map_or(&self.blank, |vector| &vector.memory)
    }

    /// Each head that lies in `columns` of `x`, or else of `out`.
    pub(crate) fn norm_rows(
        &self,
        norm: &relume_compute::Norm<Self>,
        columns: Range<usize>,
        x: Option<&Buffer>,
        out: &Buffer,
    ) {
        let size = norm.scale.len;
        assert!(columns.end <= out.width && columns.len().is_multiple_of(size), "the columns are whole heads");
        for rows in runs([x.unwrap_or(out), out]) {
            self.normalise(Normalising {
                norm,
                x: x.map(|x| x.view(rows.start).skip(columns.start)),
                out: out.view(rows.start).skip(columns.start),
                region: [1, size],
                grid: [rows.len(), columns.len() / size],
                scales: [0, 0],
                activation: Activation::Identity,
            });
        }
    }

    pub(crate) fn norm_image(
        &self,
        norm: &relume_compute::Norm<Self>,
        groups: usize,
        activation: Activation,
        x: &Buffer,
    ) {
        let region @ [_, size] = [x.rows, x.width / groups];
        let normalise = |x: &Buffer, first: usize, groups| {
            let (grid, scales) = ([1, groups], [first * size, size]);
            self.normalise(Normalising { norm, x: None, out: x.view(0), region, grid, scales, activation });
        };
        if x.is_whole() {
            return normalise(x, 0, groups);
        }
        let aside = self.whole_buffer(region);
        for group in 0..groups {
            self.copy_between((x, [0, group * size]), (&aside, [0, 0]), region);
            normalise(&aside, group, 1);
            self.copy_between((&aside, [0, 0]), (x, [0, group * size]), region);
        }
    }

    pub(crate) fn turn(&self, angles: &Buffer, heads: usize, head_size: usize, x: &Buffer) {
        let pairs = angles.width / 2;
        assert!(2 * pairs <= head_size && heads * head_size <= x.width, "the pairs are within the row");
        for rows in (pairs > 0).then(|| runs([angles, x])).into_iter().flatten() {
            let (angles, x) = (angles.view(rows.start), x.view(rows.start));
            let grid = [(heads * pairs).div_ceil(THREADS), rows.len()];
            let [heads, head_size, pairs] = [heads, head_size, pairs].map(|number| number as u32);
            let launch = Launch { kernel: Kernel::Rotate, reads: &[angles.memory], writes: &[x.memory], grid };
            self.run(launch, Rotate { angles: angles.at, x: x.at, heads, head_size, pairs });
        }
    }
}
