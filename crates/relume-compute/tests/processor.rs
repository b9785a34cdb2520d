//! What only the CPU has: bf16, cutting deep products into stretches, its profile, and its threads.

use std::num::NonZeroUsize;

use half::bf16;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use relume_compute::{Backend, Cpu, CpuOptions, Epilogue, Isa, Linear, Part, Reference, Weights};
use relume_tensor::{Quantization, Tensor};

fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut random = oorandom::Rand32::new(seed);
    (0..count).map(|_| 2.0 * random.rand_float() - 1.0).collect()
}

fn cpu(isa: Isa, threads: usize, bf16: bool) -> Cpu {
    Cpu::new(CpuOptions { threads: NonZeroUsize::new(threads), isa: Some(isa), exact: false, bf16 }).unwrap()
}

fn product<B: Backend>(b: &B, weights: Weights<'_>, x: &[f32]) -> Vec<f32> {
    let part = Part { name: String::new(), low_rank: None, matrix: b.matrix(&weights).unwrap(), bias: None };
    let ([mut input, mut output], mut values) = (<[B::Buffer; 2]>::default(), Vec::new());
    b.write(x, weights.shape()[1], &mut input);
    b.linear(&Linear { parts: vec![part], dropout: None }, &input, Epilogue::Store(&mut output));
    b.read(&output, &mut values).unwrap();
    values
}

fn plain(tensor: &Tensor) -> Weights<'_> {
    Weights { tensor, transposed: false, quantize: None, is_head: false }
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn bf16_is_the_product_of_the_rounded_operands(
        (outputs, inputs, rows) in (1..100usize, 1..700usize, 1..30usize),
        (transposed, seed) in (any::<bool>(), 0..1000u64),
    ) {
        let rounded = |values: &[f32]| Vec::from_iter(values.iter().map(|&value| bf16::from_f32(value).to_f32()));
        let (values, x) = (noise(seed, outputs * inputs), noise(seed + 1, rows * inputs));
        let shape = if transposed { vec![inputs, outputs] } else { vec![outputs, inputs] };
        let tensors = [rounded(&values), values].map(|values| Tensor::from_f32(shape.clone(), values));
        let [narrow, wide] = tensors.each_ref().map(|tensor| Weights { transposed, ..plain(tensor) });
        let expected = product(&Reference, narrow, &rounded(&x));
        // ARM's instruction cuts its sums off and does not round them, so their errors add up.
        let limit = inputs as f32 * f32::EPSILON * expected.iter().fold(1.0, |most, value| value.abs().max(most));
        for isa in Isa::available() {
            let got = product(&cpu(isa, 1, true), wide, &x);
            prop_assert!(got.iter().zip(&expected).all(|(got, expected)| (got - expected).abs() <= limit), "{isa}");
            prop_assert!(got == product(&cpu(isa, 3, true), wide, &x), "{isa}");
        }
    }

    #[test]
    fn cutting_the_inputs_into_stretches_changes_no_bit(
        (outputs, blocks, rows, seed) in (1..100usize, 7..75usize, 2..32usize, 0..1000u64),
        (quantize, in_bf16) in prop::sample::select(&[
            (None, false), (None, true), (Some(Quantization::Q8), false), (Some(Quantization::Q4), false),
        ][..]),
    ) {
        let inputs = 32 * blocks + if quantize.is_none() { seed as usize % 32 } else { 0 };
        let (tensor, x) = (Tensor::from_f32(vec![outputs, inputs], noise(seed, outputs * inputs)), noise(1, rows * inputs));
        for isa in Isa::available() {
            let (cpu, weights) = (cpu(isa, 2, in_bf16), Weights { quantize, ..plain(&tensor) });
            let last_alone = product(&cpu, weights, &x[(rows - 1) * inputs..]);
            prop_assert!(product(&cpu, weights, &x)[(rows - 1) * outputs..] == last_alone, "{isa}");
        }
    }
}

#[test]
fn a_profile_counts_what_was_asked_for_while_it_was_taken() {
    let (cpu, tensor) = (cpu(Isa::Avx512, 2, false), Tensor::from_f32(vec![48, 64], noise(1, 48 * 64)));
    let run = |quantize| product(&cpu, Weights { quantize, ..plain(&tensor) }, &noise(2, 5 * 64));
    run(None);
    let (_, totals) = cpu.profile(|| [run(None), run(Some(Quantization::Q8))]);
    let (operation, total) = totals.into_iter().find(|(operation, _)| operation.name == "linear").unwrap();
    assert_eq!((operation.rows, operation.shape, total.calls), (5, Some([64, 48]), 2));
    assert_eq!([total.cost.float_operations, total.cost.integer_operations], [2.0 * 5.0 * 64.0 * 48.0; 2]);
    assert_eq!(total.cost.bytes, 48.0 * 64.0 * (4.0 + 34.0 / 32.0));
    run(None);
    assert!(cpu.profile(|| ()).1.is_empty());
}

/// It may have to outlast the other tests, whose pools are in the same process.
#[cfg(target_os = "linux")]
#[test]
fn an_idle_pool_sleeps() {
    use std::collections::BTreeSet;
    use std::time::Duration;

    let workers = || -> BTreeSet<_> {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
        tasks.filter(|task| std::fs::read_to_string(task.join("comm")).is_ok_and(|name| name == "relume\n")).collect()
    };
    let (cpu, tensor) = (cpu(Isa::Avx512, 4, false), Tensor::from_f32(vec![512, 512], noise(1, 512 * 512)));
    product(&cpu, plain(&tensor), &noise(2, 512));
    // A thread that yields or spins is runnable, however busy the machine.
    let is_asleep =
        |task: &std::path::PathBuf| std::fs::read_to_string(task.join("stat")).is_ok_and(|stat| stat.contains(") S "));
    let all_sleep = (0..6000).any(|_| {
        std::thread::sleep(Duration::from_millis(20));
        let workers = workers();
        workers.len() >= 3 && workers.iter().all(is_asleep)
    });
    assert!(all_sleep);
}
