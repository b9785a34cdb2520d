//! The CPU backend. `docs/kernels.md` explains its layouts and why they are so.

// Loops over small constant ranges are how a tile stays in registers.
#![allow(clippy::needless_range_loop)]

mod activations;
mod argmax;
pub mod array;
mod attention;
mod backend;
mod cache;
mod convolution;
mod epilogue;
mod feed_forward;
mod fetch;
mod float;
mod groups;
mod integer;
mod isa;
mod layout;
pub mod learn;
mod linear;
mod matrix;
mod memory;
mod pack;
mod pairs;
mod patch;
mod pool;
pub mod profile;
mod rows;
mod simd;
mod tiles;
mod wkv;

use std::num::NonZeroUsize;
use std::sync::{Mutex, MutexGuard};

pub use self::isa::Isa;
use self::isa::Kernels;
use self::memory::{Arena, Buffer, Scratch};
use crate::{Error, Result};

/// How a [`Cpu`] is to run.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuOptions {
    /// By default, the physical cores that this process may use.
    pub threads: Option<NonZeroUsize>,
    /// The best instruction set to use, if the processor has it.
    pub isa: Option<Isa>,
    /// Keeps activations and caches in f32 even where the weights are quantised.
    pub exact: bool,
    /// Rounds float matrices, and the activations that they multiply, to bf16.
    pub bf16: bool,
}

/// The processor, on packed weights and a pool of threads. Operations run at once, one at a time.
pub struct Cpu {
    kernels: Kernels,
    options: CpuOptions,
    arena: Arena,
    recorder: profile::Recorder,
    engine: Mutex<Engine>,
}

/// The threads, and what an operation keeps between its stages.
struct Engine {
    workers: Workers,
    rounded: linear::Rounded,
    tiles: Vec<attention::Tile>,
    scores: Buffer,
    terms: Buffer,
}

type Workers = pool::Pool<Local>;

/// A thread's own working memory.
#[derive(Default)]
struct Local {
    sums: Scratch,
    scores: Scratch,
    widened: Scratch,
    patches: Scratch,
    rounded: Scratch,
    foresight: fetch::Foresight,
}

impl pool::Workplace for Local {
    fn begin(&mut self) {
        self.foresight.begin_operation();
    }

    fn pass_time(&mut self) -> bool {
        self.foresight.fetch()
    }
}

impl Cpu {
    /// Starts the threads.
    pub fn new(options: CpuOptions) -> Result<Self> {
        let threads = options.threads.map_or_else(default_threads, NonZeroUsize::get);
        let workers = Workers::new(threads)
            .map_err(|error| Error::Unavailable(format!("cannot start {threads} threads: {error}")))?;
        let (rounded, tiles, scores, terms) = Default::default();
        let engine = Engine { workers, rounded, tiles, scores, terms };
        let kernels = Kernels::up_to(options.isa.unwrap_or(Isa::Avx512));
        Ok(Self { kernels, options, arena: Arena::default(), recorder: Default::default(), engine: Mutex::new(engine) })
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.kernels.isa()
    }

    /// The threads in use, the caller's included.
    pub fn threads(&self) -> usize {
        self.engine().workers.threads()
    }

    fn engine(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().expect("no operation has panicked")
    }

    /// Shares out the rows of `x`. `cost` is the work for each value.
    fn each_row(&self, x: &mut Buffer, cost: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
        let (width, work) = (x.width, cost * x.values().len());
        self.engine().workers.run_rows(x.values_mut(), width, work, |index, row, _| task(index, row));
    }
}

/// Sibling threads of one core share its multipliers, and a spinning one slows the other.
fn default_threads() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(num_cpus::get_physical()).max(1)
}
