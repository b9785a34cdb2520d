//! Listing and starting GPUs, in a build that has them.

use std::sync::Arc;

use relume_gpu::{AdapterKind, Gpu, GpuOptions};

use super::{Device, DeviceInfo};
use crate::engine::Engine;
use crate::{Checkpoint, Error, ErrorKind, LoadOptions, Result, command, message, setting};

pub(super) fn list() -> Vec<DeviceInfo> {
    let describe = |(number, adapter): (usize, relume_gpu::Adapter)| {
        let kind = match adapter.kind {
            AdapterKind::Discrete => "discrete",
            AdapterKind::Integrated => "integrated",
            AdapterKind::Virtual => "virtual",
            AdapterKind::Other => "other",
            AdapterKind::Software => "software",
        };
        DeviceInfo { device: Device::Gpu(number), name: adapter.name, kind, driver: adapter.driver }
    };
    relume_gpu::adapters().into_iter().enumerate().map(describe).collect()
}

pub(crate) fn start(checkpoint: &Checkpoint, number: usize, options: &LoadOptions) -> Result<Engine> {
    let cpu = || setting("device").to("cpu");
    if options.bf16 {
        return Err(Error::input(message!("{} is for the CPU; leave it out, or use {}", setting("bf16"), cpu())));
    }
    let adapters = relume_gpu::adapters();
    let adapter = adapters.get(number).ok_or_else(|| match adapters.len() {
        0 => Error::new(
            ErrorKind::Compute,
            message!("no GPU was found; install its driver for Vulkan, Metal or Direct3D 12, or use {}", cpu()),
        ),
        count => {
            Error::input(message!("there is no gpu:{number}; {} lists the {count} that were found", command("devices")))
        }
    })?;
    if adapter.kind == AdapterKind::Software {
        let name = &adapter.name;
        let note = message!("{name} is no GPU but a software driver, which is far slower than {}", cpu());
        checkpoint.options.warn(note);
    }
    let is_set = |name, to: &str| std::env::var_os(name).is_some_and(|value| value == to);
    let (profile, avoid_subgroups) = (is_set("RELUME_GPU_PROFILE", "1"), is_set("RELUME_GPU_SUBGROUPS", "0"));
    let device = Arc::new(relume_gpu::Device::open(adapter)?);
    let gpu = Gpu::new(device, GpuOptions { exact: options.exact, profile, avoid_subgroups, ..GpuOptions::default() });
    let threads = options.threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, usize::from);
    Ok(Engine::Gpu(Arc::new(gpu?), threads))
}
