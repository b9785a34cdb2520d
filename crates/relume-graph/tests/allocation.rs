//! A steady run allocates nothing. The count is the whole process's, so this file holds one test.

use std::alloc::System;
use std::sync::Arc;

use relume_compute::{Cpu, CpuOptions};
use relume_graph::Interpreter;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn no_type_of_layer_allocates_after_the_first_pass() {
    let case = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/ncnn-layers");
    let checkpoint = relume_formats::open(format!("{case}/model").as_ref(), &Default::default()).unwrap();
    let given = relume_formats::read_safetensors(format!("{case}/inputs.safetensors").as_ref()).unwrap();
    let shape_of = |blob: &String| given.iter().find(|(name, _)| name == blob).unwrap().1.shape().to_vec();
    let shapes: Vec<_> = checkpoint.graph.as_ref().unwrap().inputs().map(|layer| shape_of(&layer.tops[0])).collect();
    let cpu = Arc::new(Cpu::new(CpuOptions { threads: 1.try_into().ok(), ..Default::default() }).unwrap());
    let program = Interpreter::new(&checkpoint).unwrap().plan(&shapes).unwrap().compile(cpu, None).unwrap();

    let mut run = program.start().unwrap();
    run.execute();
    let region = Region::new(ALLOCATOR);
    run.execute();
    assert_eq!(region.change().allocations + region.change().reallocations, 0);
}
