//! The backends that these tests hold against the reference. The GPU's tests have their own, and share all else.

use std::num::NonZeroUsize;
use std::sync::LazyLock;

use relume_compute::{Cpu, CpuOptions, Isa};

/// For each instruction set, one thread and three.
pub fn processors(exact: bool) -> &'static [[Cpu; 2]] {
    static ALL: LazyLock<[Vec<[Cpu; 2]>; 2]> = LazyLock::new(|| {
        let cpu = |isa, threads, exact| CpuOptions {
            threads: NonZeroUsize::new(threads),
            isa: Some(isa),
            exact,
            bf16: false,
        };
        let pair = |isa, exact| [1, 3].map(|threads| Cpu::new(cpu(isa, threads, exact)).unwrap());
        [false, true].map(|exact| Isa::available().map(|isa| pair(isa, exact)).collect())
    });
    &ALL[usize::from(exact)]
}

pub fn name(cpu: &Cpu) -> String {
    cpu.isa().to_string()
}
