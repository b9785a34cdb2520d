//! Finding a GPU, opening it, and noticing when it fails.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use pollster::block_on;
use relume_compute::{Error, Result};
use wgpu::Features;

use crate::kernel::{Kernel, Pipeline};
use crate::profile;

/// What the kernels are written for. Desktop and Apple GPUs all have as much.
const WORKGROUP_BYTES: u32 = 32 << 10;
const WORKGROUP_THREADS: u32 = 256;
const STORAGE_BINDINGS: u32 = 8;
/// The parameters of a dispatch.
pub const IMMEDIATE_BYTES: usize = 128;

/// A GPU that could be opened.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// As its maker calls it.
    pub name: String,
    /// What it is.
    pub kind: AdapterKind,
    /// The interface, and the driver with its version.
    pub driver: String,
    handle: wgpu::Adapter,
}

/// What an adapter is, from the likely fastest to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AdapterKind {
    /// With memory of its own.
    Discrete,
    /// Sharing the processor's memory.
    Integrated,
    /// Lent by a hypervisor.
    Virtual,
    /// Its driver does not say.
    Other,
    /// Imitated by the processor.
    Software,
}

/// The GPUs of this machine, by kind. `WGPU_BACKEND` in the environment limits the interfaces that are asked.
pub fn adapters() -> Vec<Adapter> {
    static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
        let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
        descriptor.flags = wgpu::InstanceFlags::empty();
        // Beyond its budget a driver may move memory to the host in silence, which is far slower than failing.
        descriptor.memory_budget_thresholds.for_resource_creation = Some(98);
        wgpu::Instance::new(descriptor.with_env())
    });
    let mut all =
        Vec::from_iter(block_on(INSTANCE.enumerate_adapters(wgpu::Backends::all())).into_iter().map(describe));
    // Within an interface, the order of the PCI bus is that of `nvidia-smi`, by whose numbers schedulers hand GPUs out.
    all.sort_by_cached_key(|adapter| {
        let info = adapter.handle.get_info();
        (adapter.kind, info.backend as u8, info.device_pci_bus_id)
    });
    all
}

fn describe(handle: wgpu::Adapter) -> Adapter {
    let info = handle.get_info();
    let kind = match info.device_type {
        wgpu::DeviceType::DiscreteGpu => AdapterKind::Discrete,
        wgpu::DeviceType::IntegratedGpu => AdapterKind::Integrated,
        wgpu::DeviceType::VirtualGpu => AdapterKind::Virtual,
        wgpu::DeviceType::Other => AdapterKind::Other,
        wgpu::DeviceType::Cpu => AdapterKind::Software,
    };
    let driver = format!("{:?} {} {}", info.backend, info.driver, info.driver_info).trim().into();
    Adapter { name: info.name, kind, driver, handle }
}

/// An open GPU and the kernels compiled for it, which several backends may share.
pub struct Device {
    adapter: Adapter,
    pub(crate) handle: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    /// The first thing that went wrong. Nothing runs after it.
    failure: Arc<OnceLock<String>>,
    /// By kernel, and whether it uses subgroups.
    pipelines: Mutex<HashMap<(Kernel, bool), Arc<Pipeline>>>,
}

impl Device {
    /// Opens it with the largest limits that it has.
    pub fn open(adapter: &Adapter) -> Result<Self> {
        let refusal =
            |cause: &dyn Display| Error::Unsupported(format!("the GPU {} cannot be used: {cause}", adapter.name));
        let limits = adapter.handle.limits();
        let needs = [
            ("bytes of workgroup memory", limits.max_compute_workgroup_storage_size, WORKGROUP_BYTES),
            ("threads in a workgroup", limits.max_compute_invocations_per_workgroup, WORKGROUP_THREADS),
            ("storage bindings", limits.max_storage_buffers_per_shader_stage, STORAGE_BINDINGS),
            ("bytes of immediate data", limits.max_immediate_size, IMMEDIATE_BYTES as u32),
        ];
        if let Some((what, has, needed)) = needs.iter().find(|(_, has, needed)| has < needed) {
            return Err(refusal(&format!("it has {has} {what}, and the kernels need {needed}")));
        }
        let optional = adapter.handle.features() & (Features::SUBGROUP | profile::FEATURES);
        let descriptor = wgpu::DeviceDescriptor {
            required_features: Features::IMMEDIATES | optional,
            required_limits: limits,
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (handle, queue) = block_on(adapter.handle.request_device(&descriptor)).map_err(|error| refusal(&error))?;

        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        handle.on_uncaptured_error(Arc::new(move |error| _ = on_error.set(format!("failed: {}", one_line(&error)))));
        handle.set_device_lost_callback(move |_, cause| _ = on_loss.set(loss(&cause)));
        Ok(Self { adapter: adapter.clone(), handle, queue, failure, pipelines: Mutex::default() })
    }

    /// What was opened.
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// Whether threads can add up their values without workgroup memory.
    pub fn has_subgroups(&self) -> bool {
        self.handle.features().contains(Features::SUBGROUP) && self.handle.adapter_info().subgroup_min_size >= 4
    }

    /// Gives the GPU up, as a driver's reset does. Every later result is an error.
    pub fn disconnect(&self) {
        self.handle.destroy();
    }

    /// The most bytes that a kernel can be given as one tensor. Kernels count in 32 bits.
    pub(crate) fn binding_bytes(&self) -> usize {
        let limits = self.handle.limits();
        limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(i32::MAX as u64) as usize & !15
    }

    pub(crate) fn pipeline(&self, kernel: Kernel, subgroups: bool, bindings: [usize; 2]) -> Arc<Pipeline> {
        let mut pipelines = self.pipelines.lock().expect("no kernel's lookup has panicked");
        let new = || Arc::new(Pipeline::new(&self.handle, kernel, subgroups, bindings));
        pipelines.entry((kernel, subgroups)).or_insert_with(new).clone()
    }

    /// Waits for all that was submitted.
    pub(crate) fn wait(&self) -> Result<()> {
        // wgpu's own `poll` panics if the device is lost.
        let core = self.handle.as_core().expect("wgpu is built for native interfaces");
        if let Err(error) = core.poll(wgpu::wgt::PollType::wait_indefinitely()) {
            self.lose(&error.to_string());
        }
        self.check()
    }

    pub(crate) fn lose(&self, cause: &str) {
        self.fail(loss(cause));
    }

    pub(crate) fn full(&self, bytes: usize) -> Error {
        Error::DeviceFull { device: self.adapter.name.clone(), bytes }
    }

    /// `predicate` follows the GPU's name in a sentence.
    pub(crate) fn fail(&self, predicate: String) {
        _ = self.failure.set(predicate);
    }

    /// Fails if the device was lost, or can run nothing more for another reason.
    pub fn check(&self) -> Result<()> {
        let error = |predicate| Error::Unavailable(format!("the GPU {} {predicate}", self.adapter.name));
        self.failure.get().map(error).map_or(Ok(()), Err)
    }
}

fn loss(cause: &str) -> String {
    let cause = if cause.is_empty() { String::new() } else { format!(" ({cause})") };
    format!("was lost{cause}; load the model again, and look in the driver's log if this recurs")
}

fn one_line(error: &wgpu::Error) -> String {
    Vec::from_iter(error.to_string().split_whitespace()).join(" ")
}
