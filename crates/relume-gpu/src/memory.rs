//! Memory on the device. What a step frees is kept for the next, so that a step allocates nothing and its bind groups
//! stay valid.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use wgpu::BufferUsages;

/// The most that is kept without being used: in bytes, and in blocks.
const IDLE: (usize, usize) = (512 << 20, 1024);

#[derive(Clone)]
pub struct Block {
    /// Never given twice.
    pub id: u64,
    pub bytes: usize,
    pub buffer: wgpu::Buffer,
}

/// An allocation, or the record that one was refused.
///
/// Operations cannot fail, so a refusal spreads from an operand to all that is computed from it, until that is read.
/// The work of other threads goes on.
pub struct Memory {
    block: Option<Block>,
    /// The size of the refused allocation that spoilt its contents, or zero.
    refused: AtomicUsize,
    pool: Arc<Pool>,
}

impl Memory {
    pub fn buffer(&self) -> &wgpu::Buffer {
        &self.block().buffer
    }

    pub fn block(&self) -> &Block {
        self.block.as_ref().expect("what was refused is not bound")
    }

    pub fn holds(&self, bytes: usize) -> bool {
        self.block.as_ref().is_some_and(|block| block.bytes >= bytes)
    }

    pub fn refused(&self) -> Option<usize> {
        Some(self.refused.load(Relaxed)).filter(|&bytes| bytes > 0)
    }

    pub fn spoil(&self, refused: usize) {
        self.refused.store(refused, Relaxed);
    }

    /// Before its contents are replaced.
    pub fn mend(&mut self) {
        if self.block.is_some() {
            *self.refused.get_mut() = 0;
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        let mut stock = self.pool.stock();
        stock.idle_bytes += block.bytes;
        stock.idle.push_back(block);
        stock.trim(IDLE);
    }
}

/// Hands out memory. A block may change hands while work on it is queued, because that work runs in order.
pub struct Pool {
    device: wgpu::Device,
    /// Of one block, and of all together.
    limits: (usize, usize),
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    /// The oldest first.
    idle: VecDeque<Block>,
    idle_bytes: usize,
    /// Of all blocks, in use or idle.
    bytes: usize,
    made: u64,
    /// The blocks that were given up, which bind groups may still keep alive.
    freed: Vec<u64>,
}

impl Stock {
    fn trim(&mut self, (bytes, blocks): (usize, usize)) {
        while self.idle_bytes > bytes || self.idle.len() > blocks {
            let block = self.idle.pop_front().expect("something is idle");
            self.idle_bytes -= block.bytes;
            self.bytes -= block.bytes;
            self.freed.push(block.id);
        }
    }
}

impl Pool {
    pub fn new(device: wgpu::Device, limits: (usize, usize)) -> Arc<Self> {
        Arc::new(Self { device, limits, stock: Mutex::default() })
    }

    fn stock(&self) -> MutexGuard<'_, Stock> {
        self.stock.lock().expect("no allocation has panicked")
    }

    /// A block that nothing has used, so that it can be filled ahead of the queued work.
    pub fn fresh(self: &Arc<Self>, bytes: usize) -> Memory {
        let (bytes, mut stock) = (bytes.max(1).next_multiple_of(16), self.stock());
        if bytes > self.limits.0 || stock.bytes + bytes > self.limits.1 {
            return self.wrap(None, bytes);
        }
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let Some(buffer) = create(&self.device, bytes, usage) else { return self.wrap(None, bytes) };
        (stock.bytes, stock.made) = (stock.bytes + bytes, stock.made + 1);
        self.wrap(Some(Block { id: stock.made, bytes, buffer }), 0)
    }

    /// A block with any contents, from among four sizes to each power of two.
    pub fn recycled(self: &Arc<Self>, bytes: usize) -> Memory {
        let step = (1 << bytes.max(1).ilog2() >> 2).max(256);
        let bytes = bytes.max(1).next_multiple_of(step).min(self.limits.0).max(bytes);
        let mut stock = self.stock();
        let Some(index) = stock.idle.iter().rposition(|block| block.bytes == bytes) else {
            drop(stock);
            return self.fresh(bytes);
        };
        stock.idle_bytes -= bytes;
        self.wrap(stock.idle.remove(index), 0)
    }

    fn wrap(self: &Arc<Self>, block: Option<Block>, refused: usize) -> Memory {
        Memory { block, refused: refused.into(), pool: self.clone() }
    }

    pub fn free_idle(&self) {
        self.stock().trim((0, 0));
    }

    /// The blocks that were given up since the last call, in order of their ids.
    pub fn take_freed(&self) -> Vec<u64> {
        let mut freed = std::mem::take(&mut self.stock().freed);
        freed.sort_unstable();
        freed
    }

    /// How many blocks were ever made.
    pub fn made(&self) -> u64 {
        self.stock().made
    }
}

/// Nothing, if there is no room for it.
pub fn create(device: &wgpu::Device, bytes: usize, usage: BufferUsages) -> Option<wgpu::Buffer> {
    let scope = device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
    let descriptor = wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false };
    let buffer = device.create_buffer(&descriptor);
    pollster::block_on(scope.pop()).is_none().then_some(buffer)
}
