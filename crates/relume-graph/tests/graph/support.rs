use std::fs;
use std::sync::Arc;

use relume_compute::{Cpu, CpuOptions, Isa};
use relume_formats::Checkpoint;
use relume_graph::{Interpreter, Program};
use tempfile::TempDir;

/// A graph with the input `x`, and raw words for its `.bin`: a tag of f32 is `0.0`.
pub struct Net {
    pub checkpoint: Checkpoint,
    _folder: TempDir,
}

impl Net {
    pub fn new(layers: &[&str], weights: &[f32]) -> Self {
        let folder = TempDir::new().unwrap();
        let text = format!("7767517\n{} 999\nInput input 0 1 x\n{}\n", layers.len() + 1, layers.join("\n"));
        fs::write(folder.path().join("net.param"), text).unwrap();
        if !weights.is_empty() {
            fs::write(folder.path().join("net.bin"), bytemuck::cast_slice(weights)).unwrap();
        }
        Self { checkpoint: relume_formats::open(folder.path(), &Default::default()).unwrap(), _folder: folder }
    }

    pub fn compile_for(&self, shape: &[usize], isa: Option<Isa>, threads: usize) -> Program {
        assert_eq!(self.checkpoint.problems, []);
        let cpu = Cpu::new(CpuOptions { threads: threads.try_into().ok(), isa, ..CpuOptions::default() }).unwrap();
        let plan = Interpreter::new(&self.checkpoint).unwrap().plan(&[shape.to_vec()]).unwrap();
        plan.compile(Arc::new(cpu), None).unwrap()
    }

    pub fn compile(&self, shape: &[usize]) -> Program {
        self.compile_for(shape, None, 1)
    }
}

/// The first `N` outputs.
pub fn outputs<const N: usize>(program: &Program, x: &[f32]) -> [Vec<f32>; N] {
    let mut run = program.start().unwrap();
    run.input(0).copy_from_slice(x);
    // The second pass meets what the first left in the buffers.
    run.execute();
    run.execute();
    std::array::from_fn(|index| run.output(index).to_vec())
}

pub fn noise(count: usize, seed: usize) -> Vec<f32> {
    (0..count).map(|index| ((index * index + seed * 7919 + index * 31) % 1009) as f32 / 504.0 - 1.0).collect()
}
