//! The backend's own state, and what every operation needs of it: memory, and a way to queue a kernel.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use bytemuck::Pod;
use relume_compute::{Error, Result};

use crate::backend::Vector;
use crate::chain::{SLOTS, Step};
use crate::device::Device;
use crate::kernel::{GRID, Kernel, THREADS};
use crate::memory::{Memory, Pool};
use crate::profile::Profile;
use crate::queue::{LIST_BYTES, Queue, Traffic, UPLOAD_WORDS};

/// How a [`Gpu`] is to run. The defaults use all that the device has.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuOptions {
    /// Keeps caches and the scales of blocks in f32.
    pub exact: bool,
    /// Reduces through workgroup memory even where there are subgroups.
    pub avoid_subgroups: bool,
    /// Splits tensors at this size, as far as they can be split, and not only at the size of a binding.
    pub piece_bytes: Option<usize>,
    /// Takes no more memory than this.
    pub memory_bytes: Option<usize>,
    /// Times every kernel, and prints the times on standard error when the backend is dropped.
    pub profile: bool,
}

/// The backend that runs on a [`Device`]. Threads may share it; their work then takes turns.
pub struct Gpu {
    pub(crate) device: Arc<Device>,
    pub(crate) exact: bool,
    pub(crate) piece_bytes: usize,
    subgroups: bool,
    pool: Arc<Pool>,
    queue: Mutex<Queue>,
    /// What the host sends with a submission.
    pub(crate) lists: Memory,
    /// Fills a binding that a dispatch does not use.
    pub(crate) blank: Memory,
    /// The first parameter that found no room.
    refused_parameter: OnceLock<usize>,
}

/// A dispatch, but for its parameters. The kernel's bindings are `reads`, then `writes`.
pub struct Launch<'a> {
    pub kernel: Kernel,
    pub reads: &'a [&'a Memory],
    pub writes: &'a [&'a Memory],
    /// Workgroups.
    pub grid: [usize; 2],
}

/// The workgroups for a kernel whose threads stride over so many values.
pub fn striding(values: usize) -> usize {
    values.div_ceil(THREADS).min(GRID)
}

impl Gpu {
    /// A backend with nothing loaded.
    pub fn new(device: Arc<Device>, options: GpuOptions) -> Result<Self> {
        let binding = device.binding_bytes();
        let pool = Pool::new(device.handle.clone(), (binding, options.memory_bytes.unwrap_or(usize::MAX)));
        let (lists, blank) = (pool.fresh(LIST_BYTES), pool.fresh(16));
        if let Some(bytes) = lists.refused().or(blank.refused()) {
            return Err(device.full(bytes));
        }
        let profile = options.profile.then(|| Profile::new(&device)).transpose()?;
        Ok(Self {
            exact: options.exact,
            piece_bytes: options.piece_bytes.unwrap_or(binding).min(binding),
            subgroups: device.has_subgroups() && !options.avoid_subgroups,
            queue: Mutex::new(Queue::new(device.clone(), pool.clone(), lists.block().clone(), profile)?),
            refused_parameter: OnceLock::new(),
            device,
            pool,
            lists,
            blank,
        })
    }

    /// What it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether its kernels reduce with subgroups.
    pub fn uses_subgroups(&self) -> bool {
        self.subgroups
    }

    /// Fails unless every parameter that it was given is on the device. Taking vectors and tables cannot say so.
    pub fn check_loaded(&self) -> Result<()> {
        self.queue().flush()?;
        self.refused_parameter.get().map_or(Ok(()), |&bytes| Err(self.full(bytes)))
    }

    /// The counts so far.
    pub fn traffic(&self) -> Traffic {
        Traffic { allocations: self.pool.made(), ..self.queue().traffic }
    }

    pub(crate) fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().expect("no submission has panicked")
    }

    pub(crate) fn full(&self, bytes: usize) -> Error {
        self.device.full(bytes)
    }

    /// Memory with any contents.
    pub(crate) fn allocate(&self, bytes: usize) -> Memory {
        self.insisting(|| self.pool.recycled(bytes))
    }

    /// Memory that holds a parameter.
    pub(crate) fn store(&self, words: &[u32]) -> Memory {
        let memory = self.insisting(|| self.pool.fresh(size_of_val(words)));
        if let Some(bytes) = memory.refused() {
            _ = self.refused_parameter.set(bytes);
            return memory;
        }
        for (index, words) in words.chunks(UPLOAD_WORDS).enumerate() {
            self.queue().store(words, &memory, index * UPLOAD_WORDS);
        }
        memory
    }

    fn insisting(&self, allocate: impl Fn() -> Memory) -> Memory {
        let memory = allocate();
        if memory.refused().is_none() {
            return memory;
        }
        self.free_spare();
        allocate()
    }

    /// Frees all that is only kept for reuse or for queued work.
    pub(crate) fn free_spare(&self) {
        self.pool.free_idle();
        _ = self.queue().flush();
    }

    pub(crate) fn run(&self, launch: Launch<'_>, parameters: impl Pod) {
        self.run_with(&[], launch, |_| parameters);
    }

    /// `parameters` is told where `list` starts in [`Self::lists`].
    pub(crate) fn run_with<P: Pod>(&self, list: &[u32], launch: Launch<'_>, parameters: impl FnOnce(u32) -> P) {
        let Launch { kernel, reads, writes, grid: [x, y] } = launch;
        if can_run(reads, writes) && x > 0 && y > 0 {
            let pipeline = self.device.pipeline(kernel, self.subgroups, [reads.len(), writes.len()]);
            let mut queue = self.queue();
            let parameters = parameters(queue.admit(list));
            queue.push(pipeline, [reads, writes], bytemuck::bytes_of(&parameters), [x, y]);
        }
    }

    /// `values` are those of a step that writes them.
    pub(crate) fn run_step(&self, values: &[u32], mut step: Step<'_>) {
        if can_run(&step.inputs, &[step.out]) {
            let pipeline = self.device.pipeline(Kernel::Elements, self.subgroups, [1, SLOTS]);
            let mut queue = self.queue();
            let start = queue.admit(values);
            step.argument = if values.is_empty() { step.argument } else { start };
            queue.push_step(pipeline, &step);
        }
    }

    pub(crate) fn or_blank<'a>(&'a self, vector: &'a Option<Vector>) -> &'a Memory {
        vector.as_ref().map_or(&self.blank, |vector| &vector.memory)
    }
}

/// If an operand is spoilt, so are the results.
fn can_run(reads: &[&Memory], writes: &[&Memory]) -> bool {
    let refused = reads.iter().chain(writes).find_map(|memory| memory.refused());
    refused.inspect(|&bytes| writes.iter().for_each(|memory| memory.spoil(bytes))).is_none()
}
