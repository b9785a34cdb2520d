//! The kernels: which files and constants make up each, and its compiled form.

use std::fmt::Write;
use std::sync::OnceLock;

use relume_compute::Activation;

use crate::cache::{Entries, PAGE};
use crate::weights::{Encoding, Levels, PANEL};

/// The threads of a workgroup, unless a kernel has a number of its own.
pub const THREADS: usize = 256;
/// The outputs in a tile of a product.
pub const TILE_OUTPUTS: usize = 64;
/// The most workgroups along one axis of a dispatch.
pub const GRID: usize = 65_535;
/// Stands for an index or a size that is not given.
pub const NONE: u32 = u32::MAX;

/// A file of `shaders/`, and the constants that it is compiled with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Attend {
        entries: Entries,
        blocks: usize,
    },
    Argmax,
    Lerp,
    Copy,
    Duplicate,
    Elements,
    Gather(Encoding),
    Matvec {
        encoding: Encoding,
        is_aligned: bool,
        rows: usize,
    },
    Norm {
        in_place: bool,
        over_rows: bool,
    },
    Wkv6 {
        head_size: usize,
    },
    Wkv7 {
        head_size: usize,
    },
    Wkv7Output {
        head_size: usize,
    },
    AppendKv(Entries),
    Rope,
    Shift,
    /// `rows` are those of one thread.
    Tiles {
        encoding: Encoding,
        is_aligned: bool,
        patches: bool,
        threads: usize,
        rows: usize,
    },
}

/// What a product does with its result.
#[derive(Clone, Copy)]
pub enum Ending {
    Store,
    Add,
    AddGated,
    Multiply,
}

/// A step of [`Kernel::Elements`].
#[derive(Clone, Copy)]
pub enum Operation {
    Activate,
    AddScaled,
    Scale,
    Clamp,
    Write,
}

/// The constants of every kernel.
const SHARED: &[(&str, usize)] = &[
    ("PAGE", PAGE),
    ("PANEL", PANEL),
    ("RELU", Activation::Relu as usize),
    ("RELU_SQUARED", Activation::ReluSquared as usize),
    ("GELU_TANH", Activation::GeluTanh as usize),
    ("GELU_ERF", Activation::GeluErf as usize),
    ("SILU", Activation::Silu as usize),
    ("SIGMOID", Activation::Sigmoid as usize),
    ("TANH", Activation::Tanh as usize),
    ("ADD", Ending::Add as usize),
    ("ADD_GATED", Ending::AddGated as usize),
    ("MULTIPLY", Ending::Multiply as usize),
    ("ADD_SCALED", Operation::AddScaled as usize),
    ("SCALE", Operation::Scale as usize),
    ("CLAMP", Operation::Clamp as usize),
    ("WRITE", Operation::Write as usize),
    ("FLOAT", Levels::Float as usize),
    ("HALF", Levels::Half as usize),
    ("BRAIN", Levels::Brain as usize),
    ("SYMMETRIC", Levels::Symmetric as usize),
    ("AFFINE", Levels::Affine as usize),
    ("AFFINE_HALVES", Levels::AffineHalves as usize),
    ("TABLE", Levels::Table as usize),
    ("E5M2", Levels::E5M2 as usize),
    ("E4M3", Levels::E4M3 as usize),
];

macro_rules! files {
    ($($name:literal),+) => { concat!($(include_str!(concat!("shaders/", $name, ".wgsl"))),+) };
}

/// WGSL that is being put together.
#[derive(Default)]
struct Source(String);

impl Source {
    fn code(&mut self, code: &str) -> &mut Self {
        self.0.push_str(code);
        self
    }

    fn number(&mut self, name: &str, value: usize) -> &mut Self {
        writeln!(self.0, "const {name} = {value}u;").expect("a string takes anything");
        self
    }

    fn flag(&mut self, name: &str, value: bool) -> &mut Self {
        self.code(&format!("const {name} = {value};\n"))
    }

    fn weights(&mut self, encoding: Encoding) -> &mut Self {
        self.number("LEVELS", encoding.levels as usize).number("BITS", encoding.bits);
        self.number("WORDS", encoding.words()).number("FACTOR_BYTES", encoding.factor_bytes).code(files!("weights"))
    }

    fn product(&mut self, encoding: Encoding, is_aligned: bool, patches: bool) -> &mut Self {
        self.weights(encoding)
            .flag("ALIGNED", is_aligned)
            .flag("PATCHES", patches)
            .code(files!("activation", "product"))
    }

    fn cache(&mut self, entries: Entries) -> &mut Self {
        self.number("HEAD_SIZE", entries.head_size).code(files!("cache"));
        self.code(if entries.are_halves { files!("entries_f16") } else { files!("entries_f32") })
    }
}

impl Kernel {
    fn threads(self) -> usize {
        match self {
            Self::Wkv6 { head_size } | Self::Wkv7 { head_size } | Self::Wkv7Output { head_size } => {
                head_size.next_power_of_two().max(32)
            }
            Self::Tiles { threads, .. } => threads,
            _ => THREADS,
        }
    }

    fn source(self, subgroups: bool) -> String {
        let reductions = if subgroups { files!("reduce_subgroups") } else { files!("reduce_portable") };
        let mut s = Source::default();
        SHARED.iter().fold(&mut s, |s, &(name, value)| s.number(name, value));
        s.number("THREADS", self.threads()).code(files!("common"));
        match self {
            Self::Attend { entries, blocks } => {
                let lanes = 1 << (THREADS / entries.quads()).min(32).ilog2();
                s.cache(entries).number("BLOCKS", blocks).number("LANES", lanes);
                s.code(reductions).code(files!("activation", "attend"))
            }
            Self::Argmax => s.code(reductions).code(files!("argmax")),
            Self::Lerp => s.code(files!("lerp")),
            Self::Copy => s.code(files!("copy")),
            Self::Duplicate => s.code(files!("duplicate")),
            Self::Elements => s.code(files!("activation", "elements")),
            Self::Gather(encoding) => s.weights(encoding).code(files!("gather")),
            Self::Matvec { encoding, is_aligned, rows } => {
                s.product(encoding, is_aligned, false).number("ROWS", rows).code(reductions).code(files!("matvec"))
            }
            Self::Norm { in_place, over_rows } => {
                s.flag("IN_PLACE", in_place).flag("OVER_ROWS", over_rows);
                s.code(reductions).code(files!("activation", "norm"))
            }
            Self::Wkv6 { head_size } => {
                s.number("HEAD_SIZE", head_size).code(reductions).code(files!("activation", "wkv_state", "wkv6"))
            }
            Self::Wkv7 { head_size } => {
                s.number("HEAD_SIZE", head_size).code(reductions).code(files!("wkv7_common", "wkv_state", "wkv7"))
            }
            Self::Wkv7Output { head_size } => {
                s.number("HEAD_SIZE", head_size).code(reductions).code(files!("wkv7_common", "wkv7_output"))
            }
            Self::AppendKv(entries) => s.cache(entries).code(files!("append_kv")),
            Self::Rope => s.code(files!("rope")),
            Self::Shift => s.code(files!("shift")),
            Self::Tiles { encoding, is_aligned, patches, rows, .. } => {
                s.product(encoding, is_aligned, patches).number("ROWS", rows).code(files!("tiles"))
            }
        };
        s.0
    }
}

/// A kernel on a device. It is compiled when it is first to run.
pub struct Pipeline {
    pub kernel: Kernel,
    subgroups: bool,
    /// How many of its bindings are only read.
    pub reads: usize,
    pub layout: wgpu::BindGroupLayout,
    compiled: OnceLock<wgpu::ComputePipeline>,
}

impl Pipeline {
    /// Its first bindings are read, and the others written.
    pub fn new(device: &wgpu::Device, kernel: Kernel, subgroups: bool, [reads, writes]: [usize; 2]) -> Self {
        let entry = |binding: usize| wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: binding < reads },
                has_dynamic_offset: false,
                min_binding_size: wgpu::BufferSize::new(16),
            },
            count: None,
        };
        let entries = &Vec::from_iter((0..reads + writes).map(entry));
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries });
        Self { kernel, subgroups, reads, layout, compiled: OnceLock::new() }
    }

    pub fn is_compiled(&self) -> bool {
        self.compiled.get().is_some()
    }

    pub fn compiled(&self, device: &wgpu::Device) -> &wgpu::ComputePipeline {
        self.compiled.get_or_init(|| {
            let label = format!("{:?}", self.kernel);
            let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[Some(&self.layout)],
                immediate_size: crate::device::IMMEDIATE_BYTES as u32,
            });
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(&label),
                layout: Some(&layout),
                module: &self.module(device, &label),
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            })
        })
    }

    #[allow(unsafe_code)]
    fn module(&self, device: &wgpu::Device, label: &str) -> wgpu::ShaderModule {
        let source = wgpu::ShaderSource::Wgsl(self.kernel.source(self.subgroups).into());
        // The counter that wgpu adds to each loop keeps drivers from unrolling it.
        let checks = wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..Default::default() };
        // SAFETY: every loop of `shaders/` counts up by a positive step, to a bound that is below 2³¹.
        unsafe {
            device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label: Some(label), source }, checks)
        }
    }
}
