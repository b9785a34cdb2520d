//! The norms of rows, of heads, and of an image's groups.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use relume_compute::Activation;

use crate::Gpu;
use crate::buffer::{Buffer, View, runs};
use crate::gpu::Launch;
use crate::kernel::Kernel;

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
}
