//! Where a model runs: naming a device, and listing those that there are.

#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
mod gpu;

use std::fmt;
use std::str::FromStr;

use relume_compute::{Cpu, CpuOptions};
use serde::Serialize;

pub(crate) use self::gpu::start as start_gpu;
use crate::{Error, Result};

/// Where a model runs. As text it is `cpu`, `gpu` or `gpu:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The processor.
    #[default]
    Cpu,
    /// The GPU of this number among [`devices`], which puts the best at 0. It needs the cargo feature `gpu`.
    Gpu(usize),
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "cpu" => Some(Self::Cpu),
            "gpu" => Some(Self::Gpu(0)),
            _ => text.strip_prefix("gpu:").and_then(|number| number.parse().ok()).map(Self::Gpu),
        }
        .ok_or_else(|| Error::input(format!("{text:?} is no device; give cpu, gpu, or gpu:N from `relume devices`")))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Gpu(number) => write!(f, "gpu:{number}"),
        }
    }
}

impl Serialize for Device {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A device that this machine has.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What chooses it.
    pub device: Device,
    /// As its maker calls it; for the processor, its architecture.
    pub name: String,
    /// `processor`, `discrete`, `integrated`, `virtual`, `other`, or `software` for a GPU that the processor imitates.
    pub kind: &'static str,
    /// The processor's instruction set, or a GPU's interface and driver.
    pub driver: String,
}

/// The processor, then the GPUs from the best down. Without the cargo feature `gpu` there are none of those.
pub fn devices() -> Vec<DeviceInfo> {
    let isa = Cpu::new(CpuOptions { threads: 1.try_into().ok(), ..CpuOptions::default() }).map(|cpu| cpu.isa());
    let driver = isa.map_or_else(|error| error.to_string(), |isa| isa.to_string());
    let processor = DeviceInfo { device: Device::Cpu, name: std::env::consts::ARCH.into(), kind: "processor", driver };
    [processor].into_iter().chain(gpu::list()).collect()
}
