//! What stands for `gpu.rs` in a build without GPUs.

use super::DeviceInfo;
use crate::engine::Engine;
use crate::{Checkpoint, Error, LoadOptions, Result, message, setting};

pub(super) fn list() -> Vec<DeviceInfo> {
    Vec::new()
}

pub(crate) fn start(_: &Checkpoint, _: usize, _: &LoadOptions) -> Result<Engine> {
    let remedy = message!("install it with `--features gpu`, or use {}", setting("device").to("cpu"));
    Err(Error::input("this relume was built without GPUs").remedy(remedy))
}
