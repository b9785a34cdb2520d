//! One module for each command: its flags, and how its result is shown.

pub mod act;
pub mod bench;
#[cfg(feature = "hub")]
pub mod cache;
pub mod chat;
pub mod completions;
pub mod convert;
pub mod devices;
pub mod diff;
pub mod embed;
pub mod eval;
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
use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::arguments::UsageError;

/// The work before a plot can take long, so this is not left until its end.
fn check_plot(path: &Path, force: bool) -> Result<()> {
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
        bail!(UsageError(format!("{}: plots are SVG; end the name with .svg", path.display())));
    }
    ensure!(force || !path.exists(), "{}: it already exists; pass --force to replace it", path.display());
    ensure!(path.with_file_name(".").is_dir(), "{}: its folder does not exist", path.display());
    Ok(())
}

/// Turns the first failure to write into a request to stop, and keeps it for later.
pub fn until_failure(failure: &mut io::Result<()>, written: io::Result<()>) -> ControlFlow<()> {
    *failure = written;
    if failure.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
}
