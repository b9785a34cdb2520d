//! Calls into libraries that panic on some damaged input.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

thread_local! {
    static IS_CAUGHT: Cell<bool> = const { Cell::new(false) };
}

/// `None` if `call` panics. The caller makes an error of that.
pub fn catch_panic<T>(call: impl FnOnce() -> T) -> Option<T> {
    let outer = IS_CAUGHT.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    IS_CAUGHT.set(outer);
    outcome.ok()
}

/// For a program's panic hook: whether this thread's panic will become an ordinary error. Such a panic should not be
/// printed, as its text may quote an untrusted file.
pub fn is_panic_caught() -> bool {
    IS_CAUGHT.get()
}
