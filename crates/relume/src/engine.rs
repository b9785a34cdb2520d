//! The backend behind a [`Device`]. This is the one place where the families are bound to each.

use std::sync::Arc;

use relume_compute::Cpu;
use relume_models::policy::PolicyModel;
use relume_models::{LanguageModel, Recognised};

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

    pub(crate) fn load_network(&self, engine: &Engine, options: &LoadOptions) -> Result<Box<dyn LanguageModel>> {
        let packing = &engine.packing(options);
        engine.checked(match (engine, &self.recognised) {
            (Engine::Cpu(cpu), None) => return self.load_language_graph(cpu.clone(), packing.quantize),
            (Engine::Cpu(cpu), Some(recognised)) => recognised.load(&self.stored, cpu.clone(), packing),
            #[cfg(feature = "gpu")]
            (Engine::Gpu(..), None) => return Err(self.needs_cpu()),
            #[cfg(feature = "gpu")]
            (Engine::Gpu(gpu, _), Some(recognised)) => recognised.load(&self.stored, gpu.clone(), packing),
        })
    }

    pub(crate) fn load_policy_network(
        &self,
        recognised: &Recognised,
        engine: &Engine,
        options: &LoadOptions,
    ) -> Result<Arc<dyn PolicyModel>> {
        let packing = &engine.packing(options);
        engine.checked(match engine {
            Engine::Cpu(cpu) => recognised.load_policy(&self.stored, cpu.clone(), packing),
            #[cfg(feature = "gpu")]
            Engine::Gpu(gpu, _) => recognised.load_policy(&self.stored, gpu.clone(), packing),
        })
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

    fn packing(&self, options: &LoadOptions) -> relume_models::LoadOptions {
        relume_models::LoadOptions {
            quantize: options.quantization(),
            threads: self.threads(),
            keep_mapped: options.keep_mapped,
        }
    }

    fn checked<T>(&self, loaded: Result<T>) -> Result<T> {
        let loaded = loaded?;
        #[cfg(feature = "gpu")]
        if let Self::Gpu(gpu, _) = self {
            gpu.check_loaded()?;
        }
        Ok(loaded)
    }
}
