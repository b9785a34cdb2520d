//! Signals that ask a command to stop in good order. A second one does not wait.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Once};
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::terminal;

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on, Ctrl-C, SIGTERM and SIGHUP only set [`is_requested`].
pub fn catch() {
    // A second handler would take the first signal for the second.
    static CAUGHT: Once = Once::new();
    CAUGHT.call_once(catch_all);
}

fn catch_all() {
    [SIGINT, SIGTERM].into_iter().for_each(catch_signal);
    // A terminal that closes and its shell both send SIGHUP, so a second one is not impatience.
    #[cfg(unix)]
    if !is_under_nohup() {
        let _ = flag::register(signal_hook::consts::SIGHUP, REQUESTED.clone());
    }
}

/// Whether SIGHUP was set to be ignored, which a handler would undo. Without `/proc`, the sign is that `nohup` has
/// taken standard error from the terminal.
#[cfg(unix)]
fn is_under_nohup() -> bool {
    use std::io::IsTerminal;

    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.map_or_else(|| !std::io::stderr().is_terminal(), |mask| mask & 1 << (signal_hook::consts::SIGHUP - 1) != 0)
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
