//! The work that waits for the next submission.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use relume_compute::Result;

use crate::chain::{CHAIN_WORDS, Chain, Step};
use crate::device::{AdapterKind, Device, IMMEDIATE_BYTES};
use crate::gpu::striding;
use crate::kernel::Pipeline;
use crate::memory::{Block, Memory, Pool};
use crate::profile::Profile;
use crate::transfer::Transfer;

/// The words that the host can send with one submission: weights, pixels, ids, spans and pages.
pub const UPLOAD_WORDS: usize = 2 << 20;
/// With room for the steps of two chains: one that the last dispatch ends, and one that it starts.
pub const LIST_BYTES: usize = 4 * (UPLOAD_WORDS + 2 * CHAIN_WORDS);
/// The most dispatches in one submission, which a step of the largest models stays under.
pub const DISPATCHES: usize = 4000;
/// More bind groups than any step needs, so mostly those of shapes that have passed.
const BIND_GROUPS: usize = 1 << 14;

/// What has passed between the host and the device since a backend was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Batches of work.
    pub submissions: u64,
    /// The bytes that were read back.
    pub bytes_read: u64,
    /// Allocations on the device.
    pub allocations: u64,
    /// Bind groups that were made.
    pub bind_groups: u64,
    /// The most bytes that a kernel was given as one tensor.
    pub largest_binding: u64,
}

struct Dispatch {
    pipeline: Arc<Pipeline>,
    bindings: wgpu::BindGroup,
    parameters: ([u8; IMMEDIATE_BYTES], usize),
    grid: [u32; 2],
}

pub struct Queue {
    device: Arc<Device>,
    pool: Arc<Pool>,
    dispatches: Vec<Dispatch>,
    /// What follows them, which may yet grow.
    chain: Option<Chain>,
    /// The multiply-adds of their products.
    work: u64,
    /// Some of `uploads`, the parameter that they are part of, and their place in it.
    stores: Vec<(Range<usize>, wgpu::Buffer, usize)>,
    /// Words for `lists`, or for `stores`.
    uploads: Vec<u32>,
    lists: Block,
    /// By how many are read, and the ids of all.
    bind_groups: HashMap<(usize, [u64; 8]), wgpu::BindGroup>,
    pub transfer: Transfer,
    profile: Option<Profile>,
    pub traffic: Traffic,
}

impl Queue {
    pub fn new(device: Arc<Device>, pool: Arc<Pool>, lists: Block, profile: Option<Profile>) -> Result<Self> {
        let (transfer, (dispatches, chain, work, stores, uploads, bind_groups, traffic)) =
            (Transfer::new(&device)?, Default::default());
        Ok(Self {
            device,
            pool,
            dispatches,
            chain,
            work,
            stores,
            uploads,
            lists,
            bind_groups,
            transfer,
            profile,
            traffic,
        })
    }

    /// Queues at most [`UPLOAD_WORDS`] for a block that no queued work uses.
    pub fn store(&mut self, words: &[u32], to: &Memory, offset: usize) {
        let start = self.admit(words) as usize;
        self.stores.push((start..start + words.len(), to.buffer().clone(), offset));
    }

    /// Before a product of so many multiply-adds. Drivers reset a GPU whose submission takes a few seconds, so a
    /// long prompt's pass is cut at about a second of the slowest GPUs of its kind.
    pub fn foresee(&mut self, work: u64) {
        let most = if self.device.adapter().kind == AdapterKind::Discrete { 500e9 } else { 100e9 };
        if self.work + work > most as u64 {
            _ = self.flush();
        }
        self.work += work;
    }

    /// Makes room for one dispatch, and says where its `words` will be.
    pub fn admit(&mut self, words: &[u32]) -> u32 {
        assert!(words.len() <= UPLOAD_WORDS, "a list fits the uploads");
        if self.uploads.len() + words.len() > UPLOAD_WORDS || self.dispatches.len() + 2 > DISPATCHES {
            // A failure is the device's, and the next result reports it.
            _ = self.flush();
        }
        self.uploads.extend_from_slice(words);
        (self.uploads.len() - words.len()) as u32
    }

    pub fn push(&mut self, pipeline: Arc<Pipeline>, [reads, writes]: [&[&Memory]; 2], given: &[u8], grid: [usize; 2]) {
        self.close_chain();
        self.note(pipeline, reads.iter().chain(writes).map(|memory| memory.block()), given, grid);
    }

    /// Adds a step to the chain before it, if it can.
    pub fn push_step(&mut self, pipeline: Arc<Pipeline>, step: &Step<'_>) {
        if !self.chain.as_mut().is_some_and(|chain| chain.try_add(step)) {
            self.close_chain();
            self.chain = Some(Chain::new(pipeline, step));
        }
    }

    fn close_chain(&mut self) {
        let Some(chain) = self.chain.take() else { return };
        let (lists, grid) = (self.lists.clone(), [striding(chain.range.len()), 1]);
        let parameters = chain.list(&mut self.uploads);
        self.note(
            chain.pipeline.clone(),
            [&lists].into_iter().chain(chain.slots()),
            bytemuck::bytes_of(&parameters),
            grid,
        );
    }

    fn note<'a>(
        &mut self,
        pipeline: Arc<Pipeline>,
        blocks: impl Iterator<Item = &'a Block> + Clone,
        given: &[u8],
        grid: [usize; 2],
    ) {
        let mut ids = [0; 8];
        ids.iter_mut().zip(blocks.clone()).for_each(|(id, block)| *id = block.id);
        let bindings = self.bind_groups.entry((pipeline.reads, ids)).or_insert_with(|| {
            let sizes = blocks.clone().filter(|block| block.id != self.lists.id).map(|block| block.bytes as u64);
            self.traffic.largest_binding = sizes.fold(self.traffic.largest_binding, u64::max);
            self.traffic.bind_groups += 1;
            let entry = |(binding, block): (u32, &'a Block)| wgpu::BindGroupEntry {
                binding,
                resource: block.buffer.as_entire_binding(),
            };
            let entries = &Vec::from_iter((0..).zip(blocks).map(entry));
            self.device.handle.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.layout,
                entries,
            })
        });
        let mut parameters = ([0; IMMEDIATE_BYTES], given.len());
        parameters.0[..given.len()].copy_from_slice(given);
        self.dispatches.push(Dispatch {
            pipeline,
            bindings: bindings.clone(),
            parameters,
            grid: grid.map(|count| count as u32),
        });
    }

    pub fn flush(&mut self) -> Result<()> {
        self.submit(&[], |_| {})
    }

    /// Runs the queued work, and gives `take` the first so many bytes of each of `results`, which `transfer` expects.
    pub fn submit(&mut self, results: &[(&wgpu::Buffer, usize)], take: impl FnMut(&[u8])) -> Result<()> {
        self.close_chain();
        let is_idle = self.dispatches.is_empty() && self.stores.is_empty() && results.is_empty();
        let outcome = self.device.check().and_then(|()| if is_idle { Ok(()) } else { self.run(results, take) });
        self.work = 0;
        self.stores.clear();
        self.dispatches.clear();
        self.uploads.clear();
        let freed = self.pool.take_freed();
        if self.bind_groups.len() > BIND_GROUPS {
            self.bind_groups.clear();
        } else if !freed.is_empty() {
            self.bind_groups.retain(|(_, ids), _| ids.iter().all(|id| freed.binary_search(id).is_err()));
        }
        outcome
    }

    fn run(&mut self, results: &[(&wgpu::Buffer, usize)], take: impl FnMut(&[u8])) -> Result<()> {
        self.compile();
        let (start, encoder) = (Instant::now(), self.encode());
        self.transfer.send(&self.device, encoder, &self.uploads, results);
        let encoding = start.elapsed();
        self.transfer.receive(&self.device, results, take)?;
        self.traffic.submissions += 1;
        self.traffic.bytes_read += results.iter().map(|&(_, bytes)| bytes as u64).sum::<u64>();
        let kernels = self.dispatches.iter().map(|dispatch| (dispatch.pipeline.kernel, dispatch.grid));
        match &mut self.profile {
            Some(profile) if !self.dispatches.is_empty() => profile.record(&self.device, kernels, encoding),
            _ => Ok(()),
        }
    }

    /// Compiles the kernels that are new, side by side: it is most of a first step's time.
    fn compile(&self) {
        let mut new: Vec<&Arc<Pipeline>> = Vec::new();
        for Dispatch { pipeline, .. } in &self.dispatches {
            if !pipeline.is_compiled() && !new.iter().any(|&known| Arc::ptr_eq(known, pipeline)) {
                new.push(pipeline);
            }
        }
        let device = &self.device.handle;
        // One that gets no thread is compiled as it is encoded.
        thread::scope(|scope| {
            new.iter().skip(1).for_each(|new| _ = thread::Builder::new().spawn_scoped(scope, || new.compiled(device)));
            new.first().map(|first| first.compiled(device));
        });
    }

    fn encode(&self) -> wgpu::CommandEncoder {
        let mut encoder = self.device.handle.create_command_encoder(&Default::default());
        self.stores
            .iter()
            .for_each(|(words, to, offset)| self.transfer.deliver(&mut encoder, words.clone(), to, *offset));
        if self.dispatches.is_empty() {
            return encoder;
        }
        self.transfer.deliver(&mut encoder, 0..self.uploads.len(), &self.lists.buffer, 0);
        let mut pass = encoder.begin_compute_pass(&Default::default());
        self.profile.iter().for_each(|profile| profile.mark(&mut pass, 0));
        for (index, Dispatch { pipeline, bindings, parameters, grid: [x, y] }) in self.dispatches.iter().enumerate() {
            pass.set_pipeline(pipeline.compiled(&self.device.handle));
            pass.set_bind_group(0, bindings, &[]);
            pass.set_immediates(0, &parameters.0[..parameters.1]);
            pass.dispatch_workgroups(*x, *y, 1);
            self.profile.iter().for_each(|profile| profile.mark(&mut pass, index + 1));
        }
        drop(pass);
        encoder
    }
}
