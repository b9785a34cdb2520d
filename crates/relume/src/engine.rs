//! The backend behind a [`Device`]. This is the one place where the families are bound to each.

use std::sync::Arc;

use relume_compute::Cpu;
use relume_models::Network;

use crate::{Checkpoint, Device, LoadOptions, Result};

/// A started backend. Clones share it.
#[derive(Clone)]
pub(crate) enum Engine {
    Cpu(Arc<Cpu>),
    /// With the threads that load its weights.
    #[cfg(feature = "gpu")]
    Gpu(Arc<relume_gpu::Gpu>, usize),
}

impl Checkpoint {
    pub(crate) fn engine(&self, options: &LoadOptions) -> Result<Engine> {
        if let Some(graph) = self.interpreted() {
            return graph.cpu(options).map(Engine::Cpu);
        }
        match options.device {
            Device::Gpu(number) => crate::device::start_gpu(self, number, options),
            Device::Cpu => options.cpu().map(Engine::Cpu),
        }
    }

    pub(crate) fn load_network(&self, engine: &Engine, options: &LoadOptions) -> Result<Network> {
        let packing = &relume_models::LoadOptions {
            quantize: options.quantize,
            threads: engine.threads(),
            keep_mapped: options.keep_mapped,
        };
        match (engine, &self.recognised) {
            (Engine::Cpu(cpu), None) => {
                self.graph()?.language_model(cpu.clone(), packing.quantize).map(Network::Language)
            }
            (Engine::Cpu(cpu), Some(recognised)) => relume_models::load(recognised, &self.stored, cpu.clone(), packing),
            #[cfg(feature = "gpu")]
            (Engine::Gpu(..), None) => Err(self.graph()?.needs_cpu()),
            #[cfg(feature = "gpu")]
            (Engine::Gpu(gpu, _), Some(recognised)) => {
                let network = relume_models::load(recognised, &self.stored, gpu.clone(), packing)?;
                Ok(gpu.check_loaded().map(|()| network)?)
            }
        }
    }
}

impl Engine {
    pub fn cpu(&self) -> Option<&Cpu> {
        match self {
            Self::Cpu(cpu) => Some(cpu),
            #[cfg(feature = "gpu")]
            Self::Gpu(..) => None,
        }
    }

    pub fn threads(&self) -> usize {
        match self {
            Self::Cpu(cpu) => cpu.threads(),
            #[cfg(feature = "gpu")]
            Self::Gpu(_, threads) => *threads,
        }
    }

    /// The instruction set, or the GPU's name.
    pub fn hardware(&self) -> String {
        match self {
            Self::Cpu(cpu) => cpu.isa().to_string(),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu, _) => gpu.device().adapter().name.clone(),
        }
    }

    pub fn check(&self) -> Result<()> {
        match self {
            Self::Cpu(_) => Ok(()),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu, _) => Ok(gpu.device().check()?),
        }
    }
}
