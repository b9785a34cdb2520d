//! The time that each operation takes, beside the least that this machine could take for it.

mod limits;
mod work;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use self::limits::Limits;
pub(super) use self::work::Work;
pub use self::work::{Cost, Operation};
use super::Cpu;

/// All the calls of one [`Operation`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Total {
    /// How many.
    pub calls: usize,
    /// How long they took.
    pub time: Duration,
    /// What they had to do.
    pub cost: Cost,
}

#[derive(Default)]
pub(super) struct Recorder {
    is_on: AtomicBool,
    totals: Mutex<BTreeMap<Operation, Total>>,
}

impl Recorder {
    fn totals(&self) -> MutexGuard<'_, BTreeMap<Operation, Total>> {
        self.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Records an operation when it is dropped.
pub(super) struct Timer<'a> {
    recorder: &'a Recorder,
    work: Work,
    start: Instant,
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        let (time, mut totals) = (self.start.elapsed(), self.recorder.totals());
        let total = totals.entry(self.work.operation).or_default();
        *total = Total { calls: total.calls + 1, time: total.time + time, cost: total.cost + self.work.cost };
    }
}

impl Cpu {
    /// Runs `job`, and totals the operations that any thread asks for meanwhile.
    pub fn profile<R>(&self, job: impl FnOnce() -> R) -> (R, BTreeMap<Operation, Total>) {
        self.recorder.is_on.store(true, Relaxed);
        let result = job();
        self.recorder.is_on.store(false, Relaxed);
        (result, std::mem::take(&mut self.recorder.totals()))
    }

    /// Costs one load, unless a profile is being taken.
    #[inline]
    pub(super) fn time(&self, work: impl FnOnce() -> Work) -> Option<Timer<'_>> {
        let recorder = &self.recorder;
        recorder.is_on.load(Relaxed).then(|| Timer { recorder, work: work(), start: Instant::now() })
    }
}
