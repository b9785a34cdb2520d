//! The backend behind a [`Device`]. This is the one place where the families are bound to each.

use std::sync::Arc;

use relume_compute::Cpu;
use relume_models::Network;

use crate::{Checkpoint, Device, Error, LoadOptions, Result};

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
        match options.device {
            _ if self.interpreted().is_some() => self.graph_cpu(options).map(Engine::Cpu),
            Device::Gpu(number) => crate::device::start_gpu(self, number, options),
            Device::Cpu => options.cpu().map(Engine::Cpu),
        }
    }

    /// For a graph that is interpreted.
    pub(crate) fn graph_cpu(&self, options: &LoadOptions) -> Result<Arc<Cpu>> {
        if options.bf16 {
            return Err(Error::input(
                self.about("it is an interpreted ncnn graph, which runs in f32; leave out --bf16"),
            ));
        }
        if options.device == Device::Cpu { options.cpu() } else { Err(self.needs_cpu()) }
    }

    fn needs_cpu(&self) -> Error {
        Error::input(self.about("it is an interpreted ncnn graph, and those do not run on a GPU; use --device cpu"))
    }

    pub(crate) fn load_network(&self, engine: &Engine, options: &LoadOptions) -> Result<Network> {
        let packing = &relume_models::LoadOptions {
            quantize: options.quantization(),
            threads: engine.threads(),
            keep_mapped: options.keep_mapped,
        };
        match (engine, &self.recognised) {
            (Engine::Cpu(cpu), None) => self.load_language_graph(cpu.clone(), packing.quantize).map(Network::Language),
            (Engine::Cpu(cpu), Some(recognised)) => relume_models::load(recognised, &self.stored, cpu.clone(), packing),
            #[cfg(feature = "gpu")]
            (Engine::Gpu(..), None) => Err(self.needs_cpu()),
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
            Self::Gpu(gpu, _) => gpu.device().check().map_err(Error::from),
        }
    }
}
