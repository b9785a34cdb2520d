//! Persistent threads that share out numbered tasks in well under a microsecond.
//!
//! Each thread is dealt an equal run of the tasks, so that it meets the same weights at every token, and steals
//! from the others' ends when its own are done. The caller works too, and waits for tasks to be finished, not for
//! threads to arrive: a worker that the system has descheduled holds nobody up.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io, ptr};

/// About 30 µs of spinning, which spans the gaps within a step.
const SPINS: u32 = 1500;
/// Waking a parked thread costs as much as a small product, so a worker yields for this long first.
const PATIENCE: Duration = Duration::from_millis(2);
/// Less work than this, in multiply-adds or their like, is done sooner by the caller alone.
const WORTH_SHARING: usize = 16_000;

type Job<'a, L> = &'a (dyn Fn(usize, &mut L) + Sync);

/// What a thread works in.
pub trait Workplace: Default + 'static {
    /// Called before the thread's first task of a job.
    fn begin(&mut self);

    /// Something brief to do while waiting. False if there is nothing.
    fn pass_time(&mut self) -> bool;
}

/// Threads that each own an `L` to work in.
pub struct Pool<L> {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    local: L,
}

#[derive(Default)]
struct Shared {
    signal: Padded<Signal>,
    unfinished: Padded<AtomicUsize>,
    /// Each thread's tasks: the end in the high half, the next in the low.
    queues: Vec<Padded<AtomicU64>>,
}

#[derive(Default)]
struct Signal {
    /// Counts the jobs.
    epoch: AtomicUsize,
    /// Points to a `Job` on the caller's stack.
    job: AtomicPtr<()>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

impl<L: Workplace> Pool<L> {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> io::Result<Self> {
        let queues = (0..threads).map(|_| Padded::default()).collect();
        let shared = Arc::new(Shared { queues, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), local: L::default() };
        for index in 1..threads {
            let shared = pool.shared.clone();
            pool.workers.push(thread::Builder::new().name("relume".into()).spawn(move || shared.serve::<L>(index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.queues.len()
    }

    /// Calls `task` once for each index below `tasks`. `work` is roughly their multiply-adds in all.
    pub fn run(&mut self, tasks: usize, work: usize, task: impl Fn(usize, &mut L) + Sync) {
        if tasks > 1 && work >= WORTH_SHARING && !self.workers.is_empty() {
            self.share(tasks, &task);
        } else {
            self.local.begin();
            (0..tasks).for_each(|index| task(index, &mut self.local));
        }
    }

    /// Cuts `out` into rows of `width`, and calls `task` with each and its index.
    pub fn run_rows<T: Send>(
        &mut self,
        out: &mut [T],
        width: usize,
        work: usize,
        task: impl Fn(usize, &mut [T], &mut L) + Sync,
    ) {
        let rows = out.len().checked_div(width).unwrap_or(0);
        let per_task = rows.div_ceil(8 * self.threads()).max(1);
        let out = Disjoint::new(out);
        self.run(rows.div_ceil(per_task), work, |index, local| {
            for row in index * per_task..rows.min((index + 1) * per_task) {
                // SAFETY: each row is in one task.
                task(row, unsafe { out.slice(row * width..(row + 1) * width) }, local);
            }
        });
    }

    fn share(&mut self, tasks: usize, job: Job<'_, L>) {
        assert!(u32::try_from(tasks).is_ok());
        let Shared { signal: Padded(signal), unfinished: Padded(unfinished), queues } = &*self.shared;
        signal.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        unfinished.store(tasks, Relaxed);
        let boundary = |thread: usize| (tasks * thread).div_ceil(queues.len()) as u64;
        for (thread, queue) in queues.iter().enumerate() {
            queue.0.store(boundary(thread + 1) << 32 | boundary(thread), Release);
        }
        signal.epoch.fetch_add(1, SeqCst);
        if signal.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }

        self.shared.work(0, &mut self.local);
        while !spin_until(&mut self.local, || unfinished.load(Acquire) == 0) {
            thread::yield_now();
        }
        assert!(!signal.panicked.load(Relaxed), "a kernel panicked");
    }
}

impl<L> Drop for Pool<L> {
    fn drop(&mut self) {
        self.shared.signal.0.closing.store(true, SeqCst);
        self.shared.signal.0.epoch.fetch_add(1, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker catches its tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve<L: Workplace>(&self, thread: usize) {
        let mut local = L::default();
        loop {
            let epoch = self.signal.0.epoch.load(SeqCst);
            if self.signal.0.closing.load(SeqCst) {
                return;
            }
            self.work(thread, &mut local);
            self.wait_past(epoch, &mut local);
        }
    }

    fn wait_past(&self, epoch: usize, local: &mut impl Workplace) {
        let signal = &self.signal.0;
        let is_past = || signal.epoch.load(SeqCst) != epoch;
        if spin_until(local, is_past) {
            return;
        }
        let start = Instant::now();
        while !is_past() {
            if start.elapsed() < PATIENCE {
                thread::yield_now();
            } else {
                signal.sleepers.fetch_add(1, SeqCst);
                if !is_past() {
                    thread::park();
                }
                signal.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }

    fn work<L: Workplace>(&self, thread: usize, local: &mut L) {
        local.begin();
        let mut finished = 0;
        for offset in 0..self.queues.len() {
            let queue = &self.queues[(thread + offset) % self.queues.len()].0;
            while let Some(task) = claim(queue, offset == 0) {
                // SAFETY: the claim acquired the pointer that `share` stored before it filled the queue, and
                // `share` does not return until this task is counted as finished. Its `L` is the pool's.
                let job = unsafe { *self.signal.0.job.load(Relaxed).cast::<Job<'_, L>>() };
                if catch_unwind(AssertUnwindSafe(|| job(task, local))).is_err() {
                    self.signal.0.panicked.store(true, Relaxed);
                }
                finished += 1;
            }
        }
        if finished > 0 {
            self.unfinished.0.fetch_sub(finished, Release);
        }
    }
}

/// Takes the first task of one's own queue, or the last of another's.
fn claim(queue: &AtomicU64, own: bool) -> Option<usize> {
    let bounds = |state: u64| (state as u32 as usize, (state >> 32) as usize);
    let take = |state: u64| {
        let (next, end) = bounds(state);
        (next < end).then(|| if own { state + 1 } else { state - (1 << 32) })
    };
    let (next, end) = bounds(queue.fetch_update(AcqRel, Acquire, take).ok()?);
    Some(if own { next } else { end - 1 })
}

fn spin_until(local: &mut impl Workplace, done: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if done() {
            return true;
        }
        if !local.pass_time() {
            hint::spin_loop();
        }
    }
    false
}

/// A slice whose parts are written by different tasks.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only lends `&mut [T]`, which `slice`'s callers keep apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(all: &'a mut [T]) -> Self {
        Self { start: all.as_mut_ptr(), len: all.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other slice that overlaps `range` may be in use at the same time.
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the borrowed slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}
