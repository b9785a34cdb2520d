//! Decides what is a finding. Hangs go by CPU time, as a busy machine sets off libFuzzer's own timeout, and a panic
//! that relume turns into an error is none.

use std::sync::Once;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;
use std::{panic, process, thread};

use rustix::time::{ClockId, clock_gettime};

const SECONDS: i64 = 10;

/// Aborts the process, so that libFuzzer keeps the input, if the next call is over ten seconds of CPU time away.
pub fn watch() {
    static STARTED: AtomicI64 = AtomicI64::new(0);
    static WATCHING: Once = Once::new();
    let now = || clock_gettime(ClockId::ProcessCPUTime).tv_sec;
    STARTED.store(now(), Relaxed);
    WATCHING.call_once(|| {
        let abort = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !relume::is_panic_caught() {
                abort(info);
            }
        }));
        thread::spawn(move || {
            while now() - STARTED.load(Relaxed) <= SECONDS {
                thread::sleep(Duration::from_secs(1));
            }
            eprintln!("panicked at a hang: one input took over {SECONDS} s of CPU time");
            process::abort();
        });
    });
}
