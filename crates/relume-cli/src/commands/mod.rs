//! One module for each command: its flags, and how its result is shown.

pub mod act;
pub mod bench;
pub mod chat;
pub mod completions;
pub mod convert;
pub mod devices;
pub mod diff;
pub mod embed;
pub mod forward;
pub mod init;
pub mod inspect;
pub mod run;
pub mod score;
#[cfg(feature = "serve")]
pub mod serve;
pub mod train;

use std::io;
use std::ops::ControlFlow;

/// Turns the first failure to write into a request to stop, and keeps it for later.
fn until_failure(failure: &mut io::Result<()>, written: io::Result<()>) -> ControlFlow<()> {
    *failure = written;
    if failure.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}
