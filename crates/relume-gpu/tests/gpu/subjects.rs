//! The backends that the shared tests hold against the reference.

use std::cell::Cell;
use std::io::{Write, stderr};
use std::sync::{Arc, LazyLock};

use relume_gpu::{Device, Gpu, GpuOptions};

/// Small enough for most tensors of the tests to be split.
pub const SMALL_PIECES: usize = 16 << 10;

/// The best adapter, newly opened. Without one, the test says that it is skipped, or fails if `RELUME_TEST_GPU` is set.
pub fn open() -> Option<Arc<Device>> {
    let Some(adapter) = relume_gpu::adapters().into_iter().next() else { return skip() };
    Some(Arc::new(Device::open(&adapter).unwrap()))
}

/// The one that tests share, so that each kernel is compiled once.
pub fn device() -> Option<Arc<Device>> {
    static DEVICE: LazyLock<Option<Arc<Device>>> = LazyLock::new(open);
    DEVICE.clone().or_else(skip)
}

fn skip<T>() -> Option<T> {
    thread_local!(static HAS_SAID: Cell<bool> = const { Cell::new(false) });
    assert!(std::env::var_os("RELUME_TEST_GPU").is_none(), "there is no GPU adapter");
    if !HAS_SAID.replace(true) {
        // Past the test harness, which hides what a passing test prints.
        let line =
            format!("skipped: {}, as there is no GPU adapter\n", std::thread::current().name().unwrap_or("a test"));
        stderr().write_all(line.as_bytes()).unwrap();
    }
    None
}

/// With subgroups, if there are any, and without. Each has whole tensors, and its twin has them split.
pub fn processors(exact: bool) -> &'static [[Gpu; 2]] {
    static ALL: LazyLock<[Vec<[Gpu; 2]>; 2]> = LazyLock::new(|| {
        let device = device().expect("it was found");
        let pair = |avoid_subgroups, exact| {
            let options = |piece_bytes| GpuOptions { exact, avoid_subgroups, piece_bytes, ..GpuOptions::default() };
            [None, Some(SMALL_PIECES)].map(|pieces| Gpu::new(device.clone(), options(pieces)).unwrap())
        };
        let ways = if device.has_subgroups() { &[false, true][..] } else { &[true] };
        [false, true].map(|exact| ways.iter().map(|&avoid_subgroups| pair(avoid_subgroups, exact)).collect())
    });
    device().map_or(&[], |_| &ALL[usize::from(exact)])
}

pub fn name(gpu: &Gpu) -> String {
    format!("{}, {} subgroups", gpu.device().adapter().name, if gpu.uses_subgroups() { "with" } else { "without" })
}
