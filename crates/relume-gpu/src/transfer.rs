//! The buffers that the host can map, through which everything reaches the device and comes back.
//!
//! wgpu's own `write_buffer` allocates at each call, and loses the device if that is refused.

use std::sync::mpsc;

use relume_compute::Result;
use wgpu::{BufferUsages, MapMode};

use crate::device::Device;
use crate::memory;
use crate::queue::LIST_BYTES;

/// Of a submission's number, which stands before its uploads.
const HEADER: usize = 8;

pub struct Transfer {
    /// Mapped, but during a submission.
    outbox: wgpu::Buffer,
    /// Gets the submission's number last of all. Metal does not report work that failed, and the downloads would
    /// still hold the results before it.
    receipt: wgpu::Buffer,
    number: u64,
    /// One for each piece of a result.
    downloads: Vec<wgpu::Buffer>,
}

impl Transfer {
    pub fn new(device: &Device) -> Result<Self> {
        let outbox =
            memory::create(&device.handle, HEADER + LIST_BYTES, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC);
        let (outbox, receipt) = outbox.zip(readable(device, HEADER)).ok_or_else(|| device.full(LIST_BYTES))?;
        map(device, [(&outbox, MapMode::Write)])?;
        Ok(Self { outbox, receipt, number: 0, downloads: Vec::new() })
    }

    /// Makes room for results of these sizes, or says which was refused.
    pub fn expect(&mut self, device: &Device, sizes: impl Iterator<Item = usize>) -> std::result::Result<(), usize> {
        for (index, bytes) in sizes.enumerate() {
            if self.downloads.get(index).is_none_or(|download| download.size() < bytes as u64) {
                self.downloads.truncate(index);
                self.downloads.push(readable(device, bytes).ok_or(bytes)?);
            }
        }
        Ok(())
    }

    /// Sends `words` of the uploads to `offset` words into `to`.
    pub fn deliver(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        words: std::ops::Range<usize>,
        to: &wgpu::Buffer,
        offset: usize,
    ) {
        let [from, offset, bytes] = [HEADER + 4 * words.start, 4 * offset, 4 * words.len()].map(|bytes| bytes as u64);
        encoder.copy_buffer_to_buffer(&self.outbox, from, to, offset, bytes);
    }

    /// Submits the work with its uploads, and does not wait. The first so many bytes of each result will come back.
    pub fn send(
        &mut self,
        device: &Device,
        mut encoder: wgpu::CommandEncoder,
        uploads: &[u32],
        results: &[(&wgpu::Buffer, usize)],
    ) {
        self.number += 1;
        let Ok(mut view) = self.outbox.get_mapped_range_mut(..(HEADER + size_of_val(uploads)) as u64) else {
            return device.lose("its memory cannot be written");
        };
        view.slice(..HEADER).copy_from_slice(&self.number.to_le_bytes());
        view.slice(HEADER..).copy_from_slice(bytemuck::cast_slice(uploads));
        drop(view);
        self.outbox.unmap();
        for (&(result, bytes), download) in results.iter().zip(&self.downloads) {
            encoder.copy_buffer_to_buffer(result, 0, download, 0, bytes as u64);
        }
        encoder.copy_buffer_to_buffer(&self.outbox, 0, &self.receipt, 0, HEADER as u64);
        device.queue.submit([encoder.finish()]);
    }

    /// Waits for what was sent, and gives `take` each of its results.
    pub fn receive(
        &self,
        device: &Device,
        results: &[(&wgpu::Buffer, usize)],
        mut take: impl FnMut(&[u8]),
    ) -> Result<()> {
        let incoming = self.downloads[..results.len()].iter().chain([&self.receipt]);
        map(device, incoming.map(|buffer| (buffer, MapMode::Read)).chain([(&self.outbox, MapMode::Write)]))?;
        read(device, &self.receipt, HEADER, |number| {
            if number != self.number.to_le_bytes() {
                device.lose("it did not finish its work");
            }
        })?;
        results
            .iter()
            .zip(&self.downloads)
            .try_for_each(|(&(_, bytes), download)| read(device, download, bytes, &mut take))
    }
}

pub fn readable(device: &Device, bytes: usize) -> Option<wgpu::Buffer> {
    memory::create(&device.handle, bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
}

/// Waits for all that was submitted.
pub fn map<'a>(device: &Device, buffers: impl IntoIterator<Item = (&'a wgpu::Buffer, MapMode)>) -> Result<()> {
    device.check()?;
    let (sender, outcomes) = mpsc::channel();
    for (buffer, mode) in buffers {
        let sender = sender.clone();
        buffer.map_async(mode, .., move |outcome| _ = sender.send(outcome));
    }
    drop(sender);
    device.wait()?;
    if outcomes.iter().any(|outcome| outcome.is_err()) {
        device.lose("its memory cannot be mapped");
    }
    device.check()
}

/// Gives `take` the first `bytes` of a mapped buffer, and unmaps it.
pub fn read(device: &Device, buffer: &wgpu::Buffer, bytes: usize, take: impl FnOnce(&[u8])) -> Result<()> {
    match buffer.get_mapped_range(..bytes as u64) {
        Ok(view) => take(&view),
        Err(_) => device.lose("its memory cannot be read"),
    }
    buffer.unmap();
    device.check()
}
