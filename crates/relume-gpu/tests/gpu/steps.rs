//! Whole models: what a step sends to the device and reads back, and that splitting tensors changes nothing.

use std::path::Path;
use std::sync::Arc;
use std::thread;

use relume_compute::{Backend, Epilogue};
use relume_formats::Checkpoint;
use relume_gpu::{Gpu, GpuOptions, Traffic};
use relume_models::policy::{Image, Key, Observation, RolloutOptions, Task};
use relume_models::{Cancellation, Feed, LanguageModel, LoadOptions, Network, Output, Recognised};
use relume_tensor::DType;

use crate::subjects::{SMALL_PIECES, device};
use crate::support::*;

const LANGUAGE_MODELS: [&str; 4] = ["t5-x-scanned", "phi-gguf-fused", "llama-gguf-q8-0", "rwkv6-pth"];
const LOADING: LoadOptions = LoadOptions { quantize: None, threads: 2, keep_mapped: false };

fn backend(piece_bytes: Option<usize>) -> Option<Arc<Gpu>> {
    Some(Gpu::new(device()?, GpuOptions { piece_bytes, ..GpuOptions::default() }).unwrap().into())
}

fn fixture(name: &str) -> (Checkpoint, Recognised) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name);
    let case = std::fs::read_to_string(folder.join("case.json")).unwrap();
    let model =
        serde_json::from_str::<serde_json::Value>(&case).unwrap()["model"].as_str().map(|model| folder.join(model));
    let mut stored = relume_formats::open(&model.unwrap(), &Default::default()).unwrap();
    let recognised = relume_models::recognise(&mut stored, &[]).unwrap();
    (stored, recognised)
}

fn load(name: &str, gpu: &Arc<Gpu>) -> Box<dyn LanguageModel> {
    let (stored, recognised) = fixture(name);
    let Ok(Network::Language(model)) = relume_models::load(&recognised, &stored, gpu.clone(), &LOADING) else {
        panic!("{name} does not load")
    };
    gpu.check_loaded().unwrap();
    model
}

/// The submissions, the bytes read back, and the allocations and bind groups of some work.
fn cost(gpu: &Gpu, work: impl FnOnce()) -> [u64; 4] {
    let counts = |t: Traffic| [t.submissions, t.bytes_read, t.allocations, t.bind_groups];
    let before = counts(gpu.traffic());
    work();
    let after = counts(gpu.traffic());
    std::array::from_fn(|index| after[index] - before[index])
}

/// The logits after each of three prompts.
fn logits(model: &dyn LanguageModel) -> Vec<f32> {
    let prompts = [40, 3, 17].map(|length| Vec::from_iter((0..length).map(|i| 3 + 7 * i % 60)));
    let (mut session, mut logits) = (model.session(Cancellation::default()), Vec::new());
    let sequences = session.begin(&prompts.each_ref().map(Vec::as_slice), 0).unwrap();
    let feeds = sequences.iter().zip(&prompts).map(|(&sequence, ids)| Feed { sequence, tokens: ids.len(), outputs: 1 });
    session.step(&Vec::from_iter(feeds), &prompts.concat(), Output::Logits(&mut |row| logits.extend(row))).unwrap();
    logits
}

#[test]
fn a_step_is_one_submission_and_reads_back_only_what_was_asked_for() {
    for name in LANGUAGE_MODELS {
        let Some(gpu) = backend(None) else { return };
        let model = load(name, &gpu);
        let (mut session, mut ids) = (model.session(Cancellation::default()), Vec::new());
        let sequences = session.begin(&[&[5, 6, 7], &[8, 9, 10]], 20).unwrap();
        let feeds = |tokens| Vec::from_iter(sequences.iter().map(|&sequence| Feed { sequence, tokens, outputs: 1 }));
        let prompt = cost(&gpu, || session.step(&feeds(3), &[5, 6, 7, 8, 9, 10], Output::Argmax(&mut ids)).unwrap());
        assert_eq!(prompt[..2], [1, 2 * 4], "{name}");

        let mut step = || cost(&gpu, || session.step(&feeds(1), &[4, 4], Output::Argmax(&mut ids)).unwrap());
        let costs = [(); 6].map(|()| step());
        assert!(costs.iter().all(|cost| cost[..2] == [1, 2 * 4]), "{name}: {costs:?}");
        assert_eq!(costs[5][2..], [0, 0], "{name} makes something anew in a steady step");

        let asked = cost(&gpu, || session.step(&feeds(1)[..1], &[4], Output::Logits(&mut |_| {})).unwrap());
        assert_eq!(asked[..2], [1, 4 * model.facts().vocabulary as u64], "{name}");
    }
}

#[test]
fn a_control_step_is_one_submission_and_reads_back_only_the_actions() {
    let Some(gpu) = backend(None) else { return };
    let (stored, recognised) = fixture("octo-15-wrist-goal-padded");
    let Ok(Network::Policy(policy)) = relume_models::load(&recognised, &stored, gpu.clone(), &LOADING) else {
        panic!("it does not load")
    };
    let (dataset, encode) =
        (Some("bridge_dataset".into()), Box::new(|_: &str| unreachable!("there is no instruction")));
    let options = RolloutOptions { dataset, crop: false, is_for_timing: false, encode, tell: Box::new(drop) };
    let mut rollout = policy.rollout(options).unwrap();
    let facts = recognised.policy().unwrap().interface;
    rollout.begin(&Task::default()).unwrap();
    let grey = Image { width: 1, height: 1, rgb: &[90; 3] };
    let observation = Observation { images: [("primary", grey), ("wrist", grey)].into(), ..Observation::default() };
    let step = |_| cost(&gpu, || drop(rollout.step(observation.clone(), Some(Key::new(0, false))).unwrap()));
    let costs = Vec::from_iter((0..7).map(step));
    assert!(costs.iter().all(|cost| cost[..2] == [1, 4 * (facts.horizon * facts.action_dim) as u64]), "{costs:?}");
    assert_eq!(costs.last().unwrap()[2], 0, "a steady step allocates");
    assert_eq!(cost(&gpu, || rollout.prepare().unwrap())[..2], [1, 0]);
}

#[test]
fn small_bindings_give_the_same_bits() {
    for name in LANGUAGE_MODELS {
        let Some((whole, split)) = backend(None).zip(backend(Some(SMALL_PIECES / 4))) else { return };
        assert!(logits(&*load(name, &whole)) == logits(&*load(name, &split)), "{name}");
        let [whole, split] = [whole, split].map(|gpu| gpu.traffic().largest_binding);
        assert!(split < whole, "{name}: {split} and {whole}");
    }
}

#[test]
fn no_binding_exceeds_the_limit() {
    let Some(gpu) = backend(Some(SMALL_PIECES)) else { return };
    let (tensor, mut out) = (floats(DType::F16, [600, 96], &noise(1, 600 * 96)), Default::default());
    let mut x = Default::default();
    gpu.gather(&gpu.table(tensor.clone()), &Vec::from_iter((0..100).map(|i| 599 - 6 * i)), &mut x);
    gpu.linear(&linear(&*gpu, &[plain(&tensor)], None), &x, Epilogue::Store(&mut out));
    assert_eq!(values(&*gpu, &out).len(), 100 * 600);
    assert_eq!(gpu.traffic().submissions, 1);
    assert!(gpu.traffic().largest_binding <= SMALL_PIECES as u64);
}

#[test]
fn more_than_one_submission_holds_is_sent_in_several() {
    let Some(gpu) = backend(None) else { return };
    let (many, mut few, mut other) = (noise(1, 5 << 20), buffer(&*gpu, &[0.0], 1), Default::default());
    assert!(values(&*gpu, &buffer(&*gpu, &many, 1 << 20)) == many);
    let one = buffer(&*gpu, &[1.0], 1);
    for _ in 0..2500 {
        gpu.add(1.0, &one, &mut few);
        gpu.select(&few, &[0], &mut other);
    }
    assert_eq!(values(&*gpu, &other), [2500.0]);
}

#[test]
fn threads_may_share_a_model() {
    let Some(gpu) = backend(None) else { return };
    let model = load("llama-gguf-q8-0", &gpu);
    let alone = logits(&*model);
    thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| (0..3).for_each(|_| assert!(logits(&*model) == alone)))))
    });
}
