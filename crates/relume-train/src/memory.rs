//! The memory that a run will need, and that the machine has for it.

use std::fs;
use std::path::Path;

use relume_diagnostic::{Diagnostic, Kind, Message, Result};

/// What the process is taken to hold where the system does not say.
const PROGRAM_BYTES: u64 = 64 << 20;

/// The peak of this process once it holds `more` bytes than now. If those cannot be had, the `remedy` is in the error.
pub fn peak_with(more: u64, remedy: Message) -> Result<u64> {
    let held = field("/proc/self/status", "VmRSS:").unwrap_or(PROGRAM_BYTES);
    let peak = held.saturating_add(more);
    let free = field("/proc/meminfo", "MemAvailable:").zip(field("/proc/meminfo", "SwapFree:"));
    let limit = free.map(|(memory, swap)| held + memory + swap).into_iter().chain(cgroup_limit()).min();
    if let Some(limit) = limit.filter(|&limit| limit < peak) {
        let [peak, limit] = [peak, limit].map(|bytes| bytes >> 20);
        let cause = format!("this run needs about {peak} MiB of memory, and {limit} MiB are to be had");
        return Err(Diagnostic::new(Kind::Compute, cause).remedy(remedy));
    }
    // Reading the data may have taken more than training will.
    Ok(peak.max(field("/proc/self/status", "VmHWM:").unwrap_or(0)))
}

/// In bytes, a line of one of Linux's tables of kibibytes.
fn field(file: &str, name: &str) -> Option<u64> {
    let table = fs::read_to_string(file).ok()?;
    let kibibytes = table.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?;
    kibibytes.parse::<u64>().ok()?.checked_mul(1024)
}

/// The memory limit of a container or a service, beyond which the kernel kills the process.
fn cgroup_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = Path::new(groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default());
    let files = own.ancestors().map(|group| group.join("memory.max")).chain(["memory/memory.limit_in_bytes".into()]);
    files.filter_map(|file| fs::read_to_string(Path::new("/sys/fs/cgroup").join(file)).ok()?.trim().parse().ok()).min()
}
