//! Where the time of one run goes, beside the roofline of this machine.

use relume_compute::Cpu;
use serde::Serialize;

use crate::Result;

/// The median run, operation by operation, and what the threads were measured to do at best.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// The whole run. What the operations leave of it went on the work between them.
    pub ms: f64,
    /// The longest first.
    pub operations: Vec<OperationProfile>,
    /// Read from memory that is in no cache.
    pub memory_gb_per_s: f64,
    /// In f32.
    pub float_gflop_per_s: f64,
    /// In int8.
    pub integer_gop_per_s: f64,
}

/// All calls of one operation on operands of one size.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OperationProfile {
    /// Such as `linear` or `attention`.
    pub name: &'static str,
    /// The tokens or pixels of a call.
    pub rows: usize,
    /// The inputs and the outputs of a product.
    pub shape: Option<[usize; 2]>,
    /// How many.
    pub calls: usize,
    /// What they took.
    pub ms: f64,
    /// What their multiplications take at the peak rate.
    pub arithmetic_ms: f64,
    /// What reading their weights and caches takes. The larger of the two is the roofline, which only weights that
    /// stay in the processor's cache can beat.
    pub memory_ms: f64,
}

impl Profile {
    /// Of the median of so many runs. `run` returns its own milliseconds.
    pub(super) fn of(cpu: &Cpu, runs: usize, mut run: impl FnMut() -> Result<f64>) -> Result<Self> {
        let profiled = (0..runs).map(|_| cpu.profile(&mut run)).map(|(ms, totals)| Ok((ms?, totals)));
        let mut profiled = profiled.collect::<Result<Vec<_>>>()?;
        profiled.sort_by(|a, b| a.0.total_cmp(&b.0));
        let ((ms, totals), limits) = (profiled.swap_remove(runs / 2), cpu.limits()?);
        let operations = totals.into_iter().map(|(operation, total)| {
            let [arithmetic_ms, memory_ms] = limits.seconds(total.cost).map(|seconds| 1e3 * seconds);
            let (name, rows, shape, calls) = (operation.name, operation.rows, operation.shape, total.calls);
            OperationProfile { name, rows, shape, calls, ms: 1e3 * total.time.as_secs_f64(), arithmetic_ms, memory_ms }
        });
        let mut operations: Vec<_> = operations.collect();
        operations.sort_by(|a, b| b.ms.total_cmp(&a.ms));
        Ok(Self {
            ms,
            operations,
            memory_gb_per_s: limits.bytes / 1e9,
            float_gflop_per_s: limits.float_operations / 1e9,
            integer_gop_per_s: limits.integer_operations / 1e9,
        })
    }
}
