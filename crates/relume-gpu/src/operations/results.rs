//! What comes back from the device: values, or only the id of the best.

use bytemuck::{Pod, Zeroable};
use relume_compute::{Error, Result};

use crate::Gpu;
use crate::buffer::{Buffer, runs};
use crate::gpu::Launch;
use crate::kernel::Kernel;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Argmax {
    x: [u32; 2],
    out: [u32; 2],
    width: u32,
}

impl Gpu {
    /// Appends the words of `x`, and returns those.
    fn download<'a, T: Pod>(&self, x: &Buffer, out: &'a mut Vec<T>) -> Result<&'a mut [T]> {
        self.device.check()?;
        if let Some(bytes) = x.refused() {
            return Err(self.full(bytes));
        }
        let (start, count) = (out.len(), x.rows * x.width);
        out.try_reserve(count).map_err(|_| Error::OutOfMemory(4 * count))?;
        let pieces =
            Vec::from_iter(x.pieces().map(|rows| (x.view(rows.start).memory.buffer(), 4 * rows.len() * x.width)));
        let ready = || {
            let mut queue = self.queue();
            queue.transfer.expect(&self.device, pieces.iter().map(|&(_, bytes)| bytes)).map(|()| queue)
        };
        let queue = ready().or_else(|_| {
            self.free_spare();
            ready()
        });
        queue
            .map_err(|bytes| self.full(bytes))?
            .submit(&pieces, |bytes| out.extend_from_slice(bytemuck::cast_slice(bytes)))?;
        Ok(&mut out[start..])
    }

    pub(crate) fn read_values(&self, x: &Buffer, out: &mut Vec<f32>) -> Result<()> {
        let are_finite = self.download(x, out)?.iter().fold(true, |all, value| all & value.is_finite());
        if are_finite { Ok(()) } else { Err(Error::NotFinite) }
    }

    pub(crate) fn read_argmax(&self, scores: &Buffer, out: &mut Vec<u32>) -> Result<()> {
        let winners = self.buffer([scores.rows, 1]);
        for rows in runs([scores, &winners]) {
            let (x, out) = (scores.view(rows.start), winners.view(rows.start));
            let launch =
                Launch { kernel: Kernel::Argmax, reads: &[x.memory], writes: &[out.memory], grid: [rows.len(), 1] };
            self.run(launch, Argmax { x: x.at, out: out.at, width: scores.width as u32 });
        }
        for winner in self.download(&winners, out)? {
            *winner = winner.checked_sub(1).ok_or(Error::NotFinite)?;
        }
        Ok(())
    }
}
