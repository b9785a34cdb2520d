//! Decoding allocates nothing. The count is the whole process's, so this file holds one test.

use std::alloc::System;
use std::ops::ControlFlow;

use relume::{Checkpoint, GenerateOptions, LoadOptions, OpenOptions};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");

#[test]
fn decoding_allocates_nothing() {
    for (name, temperature) in [
        ("t5-flax-v11", 0.0),
        ("phi-lowbit-asym-int5", 0.8),
        ("llama-gguf-q8-0", 0.0),
        ("rwkv6-pth", 0.0),
        ("rwkv7-time-state", 0.0),
        ("rwkv6-ncnn-edited-op", 0.0),
    ] {
        let mut open = OpenOptions::default();
        open.tokenizer = Some(format!("{FIXTURES}/spiece.model"));
        let mut load = LoadOptions::default();
        load.threads = 1.try_into().ok();
        let model = Checkpoint::open(format!("{FIXTURES}/{name}/model"), &open).unwrap().load(&load).unwrap();
        let mut options = GenerateOptions::default();
        (options.max_tokens, options.ignore_eos, options.temperature) = (50, true, Some(temperature));
        options.seed = Some(1);
        options.logprobs = (temperature > 0.0).then_some(0);

        let mut counts = Vec::with_capacity(50);
        let count = |_: relume::Delta| {
            let stats = ALLOCATOR.stats();
            counts.push(stats.allocations + stats.reallocations);
            ControlFlow::Continue(())
        };
        model.stream(&[5, 6, 7], &options, count).unwrap();
        assert_eq!(counts[2], counts[49], "{name}: {counts:?}");
    }
}
