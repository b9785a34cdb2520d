//! The time of each kernel, by the device's own clock.

use std::collections::HashMap;
use std::time::Duration;

use relume_compute::{Error, Result};
use wgpu::{BufferUsages, Features};

use crate::device::Device;
use crate::kernel::Kernel;
use crate::memory;
use crate::queue::DISPATCHES;
use crate::transfer::{map, read, readable};

pub const FEATURES: Features = Features::TIMESTAMP_QUERY.union(Features::TIMESTAMP_QUERY_INSIDE_PASSES);
const MARKS: usize = DISPATCHES + 1;

/// Prints what it found on standard error, when it is dropped.
pub struct Profile {
    marks: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    download: wgpu::Buffer,
    /// By kernel and grid: how often it ran, and its microseconds in all.
    kernels: HashMap<(Kernel, [u32; 2]), (usize, f64)>,
    submissions: usize,
    encoding: Duration,
}

impl Profile {
    pub fn new(device: &Device) -> Result<Self> {
        if !device.handle.features().contains(FEATURES) {
            return Err(Error::Unavailable(format!("the GPU {} cannot time its kernels", device.adapter().name)));
        }
        let resolved = memory::create(&device.handle, 8 * MARKS, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC);
        let (resolved, download) = resolved.zip(readable(device, 8 * MARKS)).ok_or_else(|| device.full(8 * MARKS))?;
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: MARKS as u32 };
        Ok(Self {
            marks: device.handle.create_query_set(&descriptor),
            resolved,
            download,
            kernels: HashMap::new(),
            submissions: 0,
            encoding: Duration::ZERO,
        })
    }

    /// After so many dispatches.
    pub fn mark(&self, pass: &mut wgpu::ComputePass<'_>, dispatches: usize) {
        pass.write_timestamp(&self.marks, dispatches as u32);
    }

    /// After a submission that took the host so long to encode.
    pub fn record(
        &mut self,
        device: &Device,
        ran: impl ExactSizeIterator<Item = (Kernel, [u32; 2])>,
        encoding: Duration,
    ) -> Result<()> {
        (self.submissions, self.encoding) = (self.submissions + 1, self.encoding + encoding);
        let (marks, mut encoder) = (ran.len() + 1, device.handle.create_command_encoder(&Default::default()));
        encoder.resolve_query_set(&self.marks, 0..marks as u32, &self.resolved, 0);
        encoder.copy_buffer_to_buffer(&self.resolved, 0, &self.download, 0, 8 * marks as u64);
        device.queue.submit([encoder.finish()]);
        let tick = f64::from(device.queue.get_timestamp_period()) / 1e3;
        map(device, [(&self.download, wgpu::MapMode::Read)])?;
        read(device, &self.download, 8 * marks, |bytes| {
            for (key, times) in ran.zip(bytemuck::cast_slice::<_, u64>(bytes).windows(2)) {
                let (count, sum) = self.kernels.entry(key).or_default();
                (*count, *sum) = (*count + 1, *sum + times[1].saturating_sub(times[0]) as f64 * tick);
            }
        })
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        let mut rows = Vec::from_iter(self.kernels.drain());
        rows.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
        let (dispatches, time) = rows.iter().fold((0, 0.0), |(n, sum), (_, (count, time))| (n + count, sum + time));
        eprintln!(
            "{} submissions of {dispatches} dispatches: {:.1} ms on the GPU, {:.1} ms to encode",
            self.submissions,
            time / 1e3,
            1e3 * self.encoding.as_secs_f64()
        );
        eprintln!("      ms    runs  µs each  workgroups, kernel");
        for ((kernel, grid), (count, time)) in rows {
            eprintln!("{:8.2} {count:7} {:8.1}  {grid:?} {kernel:?}", time / 1e3, time / count as f64);
        }
    }
}
