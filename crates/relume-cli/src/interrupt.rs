//! Signals that ask a command to stop in good order. A second one does not wait.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::terminal;

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on, Ctrl-C and SIGTERM only set [`is_requested`]. A command calls this once.
pub fn catch() {
    [SIGINT, SIGTERM].into_iter().for_each(catch_signal);
}

/// The same, where Ctrl-C ends a part of the work, and SIGTERM should still end the process.
pub fn catch_ctrl_c() {
    catch_signal(SIGINT);
}

fn catch_signal(signal: c_int) {
    // Without a handler, the signal still ends the process.
    let _ = flag::register_conditional_default(signal, REQUESTED.clone());
    let _ = flag::register(signal, REQUESTED.clone());
}

pub fn is_requested() -> bool {
    REQUESTED.load(Relaxed)
}

/// The request has been met, and the command goes on.
pub fn clear() {
    REQUESTED.store(false, Relaxed);
}

/// Says `line` as soon as a stop is requested, for work that takes a while to notice.
pub fn acknowledge(line: &'static str) {
    thread::spawn(move || {
        while !is_requested() {
            thread::sleep(Duration::from_millis(100));
        }
        terminal::say(line);
    });
}
