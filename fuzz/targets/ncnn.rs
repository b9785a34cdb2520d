//! ncnn's graphs, as text and as words, their weights, the planner, and the kernels of a small plan.
#![no_main]

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};

use relume_compute::{Cpu, CpuOptions};
use relume_formats::Checkpoint;
use relume_fuzz::Folder;
use relume_graph::Interpreter;

/// Beyond this many values, a plan is made but not run.
const SMALL: usize = 1 << 14;

static CPU: LazyLock<Arc<Cpu>> = LazyLock::new(|| {
    Arc::new(Cpu::new(CpuOptions { threads: Some(NonZeroUsize::MIN), ..Default::default() }).expect("one thread"))
});

/// Zeros are sound as values and as tags.
fn blank_weights(listed: &Checkpoint) -> Option<Vec<u8>> {
    let arrays = listed.graph.as_ref()?.layers.iter().flat_map(|layer| layer.arrays().ok().flatten()).flatten();
    let mut words = 0;
    for array in arrays {
        let count = array.shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size));
        words += count.filter(|&count| count <= SMALL)? + usize::from(array.is_tagged);
    }
    Some(vec![0; 4 * words])
}

fn run(checkpoint: &Checkpoint) -> Option<()> {
    let inputs = checkpoint.graph.as_ref().filter(|_| checkpoint.problems.is_empty())?.inputs();
    let shapes = inputs.map(|layer| layer.declared_shape()).collect::<Option<Vec<_>>>()?;
    let plan = Interpreter::new(checkpoint).ok()?.plan(&shapes).ok().filter(|plan| plan.elements() <= SMALL)?;
    plan.compile(CPU.clone(), None).ok()?.start().ok()?.execute();
    Some(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = Folder::unpack(input);
    let open = || relume_formats::open(&folder.path().join("net.param"), &Default::default()).ok();
    let Some(listed) = open() else { return };
    if let Some(weights) = blank_weights(&listed).filter(|_| listed.is_manifest()) {
        folder.write("net.bin", &weights);
    }
    let _ = relume::Checkpoint::open(folder.path(), &Default::default()).map(|checkpoint| checkpoint.report());
    open().as_ref().and_then(run);
});
