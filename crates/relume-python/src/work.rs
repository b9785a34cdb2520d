//! Every call runs on a thread of its own, which never touches the interpreter. The caller waits without the GIL, and
//! looks for signals meanwhile. So Ctrl-C is answered at once even where the work cannot stop at once.

use std::mem::ManuallyDrop;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;
use std::{process, thread};

use pyo3::prelude::*;
use relume::{Event, Observer};

use crate::failure::{Failure, Outcome};
use crate::wording::AsKeywords;

const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// As much as the command's main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Tells work that nobody wants it any more.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    pub fn set(&self) {
        self.0.store(true, Relaxed);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// A `progress` callback for the library, which stops the work once this is set.
    pub fn progress(&self) -> impl FnMut(usize, usize) -> ControlFlow<()> {
        |_, _| if self.is_set() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    /// A clone of `model` whose calls fail once this is set.
    pub fn interruptible(&self, model: &relume::Model) -> relume::Model {
        let stop = self.clone();
        model.interruptible(move || stop.is_set())
    }
}

/// What the library has said of one checkpoint, until a waiting caller logs it.
#[derive(Clone, Default)]
pub struct Notes(Arc<Mutex<Vec<relume::Diagnostic>>>);

impl Notes {
    /// Downloads get the command's bar, which shows only on a terminal.
    pub fn observer(&self) -> Observer {
        let (notes, terminal) = (self.clone(), relume_cli::observer());
        Arc::new(move |event| match event {
            Event::Note(note) => notes.add(note.clone()),
            other => terminal(other),
        })
    }

    pub fn add(&self, note: relume::Diagnostic) {
        lock(&self.0).push(note);
    }

    fn log(&self, py: Python<'_>) -> PyResult<()> {
        let notes = std::mem::take(&mut *lock(&self.0));
        notes.into_iter().try_for_each(|note| {
            py.import("relume._errors")?
                .call_method1("log", (note.worded(&AsKeywords), note.kind() == relume::ErrorKind::Warning))
                .map(drop)
        })
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("an earlier call on this object failed half way")
}

pub fn spawn(work: impl FnOnce() + Send + 'static) -> Outcome<()> {
    let spawned = thread::Builder::new().name("relume".into()).stack_size(STACK_BYTES).spawn(work);
    spawned.map(drop).map_err(|error| Failure::new("ComputeError", format!("no thread could be started: {error}")))
}

pub fn guarded<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(Failure::of_panic)?
}

/// The next message, or `None` if no more will come. Fails with what a signal's handler raises.
pub fn receive<T: Send>(py: Python<'_>, notes: &Notes, receiver: &mut Receiver<T>) -> PyResult<Option<T>> {
    loop {
        let receiver = &mut *receiver;
        let received = py.detach(move || receiver.recv_timeout(SIGNAL_POLL_INTERVAL));
        notes.log(py)?;
        match received {
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            settled => return Ok(settled.ok()),
        }
    }
}

/// Work that is under way.
pub struct Task<T> {
    outcome: Receiver<Outcome<T>>,
    stop: Cancellation,
}

impl<T: Send + 'static> Task<T> {
    pub fn start(work: impl FnOnce(&Cancellation) -> Outcome<T> + Send + 'static) -> Outcome<Self> {
        let ((sender, outcome), stop) = (channel(), Cancellation::default());
        let own = stop.clone();
        spawn(move || drop(sender.send(guarded(|| work(&own)))))?;
        Ok(Self { outcome, stop })
    }

    /// If that is interrupted, the work is told to stop.
    fn wait(&mut self, py: Python<'_>, notes: &Notes) -> PyResult<Outcome<T>> {
        let outcome = receive(py, notes, &mut self.outcome).inspect_err(|_| self.stop.set())?;
        Ok(outcome.unwrap_or_else(|| Err(Failure::new("InternalError", "the work ended without a result"))))
    }
}

/// On Ctrl-C the work is left to end by itself.
pub fn run<T: Send + 'static>(
    py: Python<'_>,
    notes: &Notes,
    work: impl FnOnce(&Cancellation) -> Outcome<T> + Send + 'static,
) -> PyResult<T> {
    Ok(Task::start(work)?.wait(py, notes)??)
}

/// On Ctrl-C the work is waited for while it removes what it has written, unless a second one comes.
pub fn run_with_cleanup<T: Send + 'static>(
    py: Python<'_>,
    notes: &Notes,
    work: impl FnOnce(&Cancellation) -> Outcome<T> + Send + 'static,
) -> PyResult<T> {
    let mut task = Task::start(work)?;
    match task.wait(py, notes) {
        Ok(outcome) => Ok(outcome?),
        Err(interruption) => task.wait(py, notes).and(Err(interruption)),
    }
}

/// Fails in a forked child of a process that has used a GPU, whose drivers do not survive a fork.
pub fn claim_gpus() -> Outcome<()> {
    static FIRST_USER: OnceLock<u32> = OnceLock::new();
    let message = "the parent of this forked process has used a GPU driver; start processes with \"spawn\" instead";
    if *FIRST_USER.get_or_init(process::id) == process::id() { Ok(()) } else { Err(Failure::new("ForkError", message)) }
}

/// Something that has threads, which a fork does not copy. A child process neither uses it nor drops it.
pub struct ProcessLocal<T> {
    value: ManuallyDrop<Option<T>>,
    process: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(Some(value)), process: process::id() }
    }

    pub fn get(&self) -> Outcome<&T> {
        let message = "this was loaded before the process forked, and a fork does not copy its threads; call \
                       relume.load in the child";
        self.value.as_ref().filter(|_| self.process == process::id()).ok_or_else(|| Failure::new("ForkError", message))
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.process == process::id() {
            self.value.take();
        }
    }
}
