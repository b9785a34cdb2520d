//! The tape, through every family: between them they use each of its operations.

use std::path::Path;
use std::sync::Arc;

use relume_compute::learn::Loss;
use relume_compute::{Cpu, CpuOptions, Isa, Reference};
use relume_formats::{Checkpoint, OpenOptions};
use relume_models::export::Parameters;
use relume_models::training::{Forced, Method, Trainable};
use relume_models::{Feed, Kind, LoadOptions, Network, Output, Recognised};
use relume_tensor::Quantization;
use relume_train::tape::{IGNORED, Pass, Sequence, Trainer};

use crate::support::{assert_near, noise, norm, open, threads};

type Model = (Checkpoint, Recognised);

const LORA: Method = Method::Lora { rank: 3, alpha: 5.0, seed: 1, quantize: None };
const PASS: Pass =
    Pass { loss: Loss { z_loss: 0.01, label_smoothing: 0.1 }, dropout: 0.2, lora_dropout: 0.3, seed: 3, step: 4 };
/// Several blocks of queries, distances beyond the position bias's reach, and lengths around a vector's.
const LONG: [(usize, usize); 4] = [(135, 3), (1, 1), (17, 100), (16, 15)];
/// Beyond a window, and beyond two of WKV's kept states.
const SHORT: [(usize, usize); 3] = [(5, 35), (1, 1), (3, 8)];
const DECODERS: [&str; 11] = [
    "llama-3-tied",
    "llama-mistral-window",
    "llama-phi3-longrope",
    "phi-head-norms",
    "qwen3",
    "gemma-1",
    "gemma-2",
    "gemma-3-vision",
    "rwkv6-pth",
    "rwkv6-ncnn-kclamp-fp16",
    "rwkv7-pth",
];

fn exact() -> CpuOptions {
    CpuOptions { exact: true, ..threads(1) }
}

fn trainable((checkpoint, recognised): &Model, method: Method) -> Result<Trainable<'_>, String> {
    Trainable::new(Parameters::stored(recognised, checkpoint).unwrap(), method).map_err(|error| error.to_string())
}

fn fresh(model: &Trainable<'_>, cpu: CpuOptions) -> Trainer {
    let mut trainer = Trainer::new(model, Cpu::new(cpu).unwrap()).unwrap();
    trainer.load(model).unwrap();
    trainer
}

/// B is moved from zero, where A has no gradient.
fn trainer(model: &Model, method: Method, cpu: CpuOptions) -> Trainer {
    let mut trainer = fresh(&trainable(model, method).unwrap(), cpu);
    for (_, range) in trainer.layout.masters.iter().filter(|(master, _)| master.name.ends_with("lora_b")) {
        range.clone().for_each(|at| trainer.weights[at] = 0.05 * noise(at));
    }
    trainer
}

/// Every third position has no label.
fn batch(trainer: &Trainer, lengths: &[(usize, usize)]) -> Vec<Sequence> {
    let mut ids =
        (0..).map(|index| (1.0 + (trainer.facts().vocabulary.min(48) - 2) as f32 * noise(index).abs()) as u32);
    let sequence = |(key, &(source, fed)): (u64, &(usize, usize))| Sequence {
        source: ids.by_ref().take(if trainer.facts().kind == Kind::Decoder { 0 } else { source }).collect(),
        fed: ids.by_ref().take(fed).collect(),
        labels: (0..fed).zip(ids.by_ref()).map(|(at, id)| if at % 3 == 1 { IGNORED } else { id }).collect(),
        divisor: 1.0,
        key,
    };
    (0..).zip(lengths).map(sequence).collect()
}

fn gradients(trainer: &mut Trainer, batch: &[Sequence]) -> Vec<f32> {
    trainer.gradients.fill(0.0);
    trainer.gradients(batch, &PASS).unwrap();
    trainer.gradients.to_vec()
}

fn check_by_differences(mut trainer: Trainer, lengths: &[(usize, usize)], what: &str) {
    let batch = batch(&trainer, lengths);
    let (all, weights) = (gradients(&mut trainer, &batch), trainer.weights.to_vec());
    for (master, range) in trainer.layout.masters.clone() {
        // Half along the gradient, which tests its size, and half at random, which tests what it leaves out.
        let (g, p) = (&all[range.clone()], &weights[range.clone()]);
        let (size, spread) = (norm(g.iter().copied()), norm(range.clone().map(noise)));
        let direction: Vec<_> =
            g.iter().zip(range.clone()).map(|(&g, at)| f64::from(g) / size + f64::from(noise(at)) / spread).collect();
        let mut loss_at = |step: f64| {
            let moved = p.iter().zip(&direction).map(|(&p, d)| (f64::from(p) + step * d) as f32);
            trainer.weights[range.clone()].copy_from_slice(&moved.collect::<Vec<_>>());
            trainer.gradients(&batch, &PASS).unwrap().loss
        };
        let step = (0.02 / size).min(0.02);
        let measured = (loss_at(step) - loss_at(-step)) / (2.0 * step);
        let claimed: f64 = g.iter().zip(&direction).map(|(&g, d)| f64::from(g) * d).sum();
        assert!((measured - claimed).abs() < 0.02 * size, "{what} {}: {measured} and {claimed}", master.name);
        trainer.weights[range].copy_from_slice(p);
    }
}

#[test]
fn every_gradient_of_t5_agrees_with_finite_differences() {
    let gated = [("activations", "silu,gelu_tanh")];
    let models =
        [("t5-train-v11", &[][..]), ("t5-hf-v10-bin", &[]), ("t5-hf-umt5-bf16", &[]), ("t5-x-scanned", &gated)];
    for (fixture, overrides) in models {
        let (checkpoint, recognised) = open(fixture, overrides);
        let model = Trainable::t5x(Parameters::stored(&recognised, &checkpoint).unwrap(), None).unwrap();
        check_by_differences(fresh(&model, exact()), &LONG, fixture);
    }
    check_by_differences(trainer(&open("t5-mt5", &[]), Method::Whole, exact()), &SHORT, "t5-mt5");
}

#[test]
fn every_gradient_of_a_decoder_agrees_with_finite_differences() {
    for fixture in DECODERS {
        check_by_differences(trainer(&open(fixture, &[]), Method::Whole, exact()), &SHORT, fixture);
    }
    // A window that hides whole blocks of keys.
    check_by_differences(trainer(&open("llama-mistral-window", &[]), Method::Whole, exact()), &LONG, "a long window");
}

#[test]
fn every_gradient_of_an_adapter_agrees_with_finite_differences() {
    for fixture in ["t5-mt5", "phi-lowbit-asym-int5", "llama-gguf-q8-0", "gemma-2", "rwkv6-pth", "rwkv7-pth"] {
        check_by_differences(trainer(&open(fixture, &[]), LORA, exact()), &SHORT, fixture);
    }
}

/// For each labelled position in turn: those of a session, which the pass for training must give on any backend.
fn logits_of_inference((checkpoint, recognised): &Model, batch: &[Sequence]) -> Vec<Vec<f32>> {
    let options = LoadOptions { quantize: None, threads: 1, keep_mapped: false };
    let network = relume_models::load(recognised, checkpoint, Arc::new(Reference), &options).unwrap();
    let Network::Language(network) = network else { panic!("it is a language model") };
    let (mut session, mut rows) = (network.session(Default::default()), Vec::new());
    for Sequence { source, fed, .. } in batch {
        let sequence = session.begin(&[if source.is_empty() { fed } else { source }], 100).unwrap()[0];
        let feed = Feed { sequence, tokens: fed.len(), outputs: fed.len() };
        session.step(&[feed], fed, Output::Logits(&mut |logits| rows.push(logits.to_vec()))).unwrap();
    }
    let labels = batch.iter().flat_map(|sequence| &sequence.labels);
    let wanted: Vec<u32> = (0..).zip(labels).filter(|(_, label)| **label != IGNORED).map(|(row, _)| row).collect();
    let rows: Vec<_> = wanted.iter().map(|&row| rows[row as usize].clone()).collect();

    let sources: Vec<_> = batch.iter().map(|it| &it.source[..]).filter(|ids| !ids.is_empty()).collect();
    let fed: Vec<_> = batch.iter().map(|it| &it.fed[..]).collect();
    let forced = Forced { sources: &sources, fed: &fed, wanted: &[&wanted[..4], &wanted[4..]] };
    assert_near(&network.teacher_force(forced).unwrap(), &rows.concat(), 1e-5, "the pass over whole sequences");
    rows
}

fn check_against_inference(model: &Model, method: Method) {
    let mut trainer = fresh(&trainable(model, method).unwrap(), exact());
    let (batch, mut expected, mut likeliest) = (batch(&trainer, &SHORT), 0.0, Vec::new());
    let labels = batch.iter().flat_map(|sequence| &sequence.labels).filter(|&&label| label != IGNORED);
    for (logits, &label) in logits_of_inference(model, &batch).iter().zip(labels) {
        let log_total = logits.iter().map(|&z| f64::from(z).exp()).sum::<f64>().ln();
        let wanted = |id| if id == label as usize { 0.9 } else { 0.1 / (logits.len() - 1) as f64 };
        let terms = logits.iter().enumerate().map(|(id, &z)| wanted(id) * (wanted(id).ln() + log_total - f64::from(z)));
        expected += terms.sum::<f64>() + 0.01 * log_total * log_total;
        likeliest.push((0..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best }) as u32);
    }
    let (metrics, predictions) = trainer.predict(&batch, PASS.loss).unwrap();
    assert!((metrics.loss - expected).abs() < 1e-5 * expected, "{:?}: {} and {expected}", model.0.path, metrics.loss);
    assert_eq!((metrics.tokens, predictions.concat()), (likeliest.len(), likeliest));
}

#[test]
fn the_loss_is_that_of_the_logits_of_inference() {
    let others = ["t5-hf-v10-bin", "t5-hf-umt5-bf16", "t5-x-scanned", "t5-mt5", "phi-gguf-fused", "rwkv7-ncnn"];
    for model in DECODERS.iter().chain(&others).map(|fixture| open(fixture, &[])) {
        check_against_inference(&model, Method::Whole);
        check_against_inference(&model, LORA);
    }
}

fn adapted(base: &str, adapter: &str) -> Model {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    let folders = [fixtures.join(base).join("model"), fixtures.join(adapter).join("adapter")];
    let [mut checkpoint, adapter] = folders.map(|path| relume_formats::open(&path, &OpenOptions::default()).unwrap());
    checkpoint.attach(adapter).unwrap();
    let recognised = relume_models::recognise(&mut checkpoint, &[]).unwrap();
    (checkpoint, recognised)
}

#[test]
fn an_adapter_is_carried_on_or_merged() {
    let model = adapted("lora-phi-lowbit", "lora-phi-lowbit");
    check_against_inference(&model, LORA);
    check_against_inference(&model, Method::Whole);
}

#[test]
fn threads_and_recomputation_change_no_bit_and_instruction_sets_agree() {
    let cases = [("t5-train-v11", Method::Whole), ("gemma-2", Method::Whole), ("phi-gguf-fused", LORA)];
    for (fixture, method) in cases.into_iter().chain([("rwkv6-pth", Method::Whole), ("rwkv7-pth", Method::Whole)]) {
        let model = open(fixture, &[]);
        // Enough rows that sums over them are cut into pieces.
        let run = |cpu: CpuOptions, share_of_memory: f64| {
            let mut trainer = trainer(&model, method, cpu);
            trainer.activation_bytes = (share_of_memory * 4e6) as usize;
            let batch = batch(&trainer, &[LONG; 5].concat());
            gradients(&mut trainer, &batch)
        };
        let alone = run(threads(1), 1000.0);
        assert!(run(threads(2), 1000.0) == alone && run(threads(5), 1000.0) == alone, "{fixture}");
        assert!([0.0, 0.5, 1.0, 2.0].iter().all(|&share| run(threads(1), share) == alone), "{fixture}");
        let alone = run(exact(), 1000.0);
        for isa in Isa::available() {
            assert_near(
                &run(CpuOptions { isa: Some(isa), ..exact() }, 1000.0),
                &alone,
                1e-5,
                &format!("{fixture}, {isa}"),
            );
        }
    }
}

#[test]
fn parts_microbatches_and_groups_of_logits_add_up_to_the_batch() {
    for (fixture, method) in [("t5-train-v11", Method::Whole), ("gemma-2", LORA), ("rwkv7-pth", Method::Whole)] {
        let mut trainer = trainer(&open(fixture, &[]), method, exact());
        let batch = batch(&trainer, &[SHORT; 3].concat());
        let whole = gradients(&mut trainer, &batch);
        let [first, second] = [&batch[..4], &batch[4..]].map(|part| gradients(&mut trainer, part));
        assert_near(&first.iter().zip(second).map(|(a, b)| a + b).collect::<Vec<_>>(), &whole, 1e-5, fixture);
        (trainer.microbatch_tokens, trainer.most_logits) = (50, 7 * trainer.facts().vocabulary);
        assert_near(&gradients(&mut trainer, &batch), &whole, 1e-5, fixture);
    }
}

#[test]
fn gradients_through_blocks_in_integers_are_near_the_exact_ones() {
    let quantized = Method::Lora { rank: 3, alpha: 5.0, seed: 1, quantize: Some(Quantization::Q4) };
    for (fixture, method) in [("phi-lowbit-asym-int5", LORA), ("llama-gguf-q8-0", LORA), ("qwen3", quantized)] {
        let [rounded, exact] = [threads(1), exact()].map(|cpu| {
            let mut trainer = trainer(&open(fixture, &[]), method, cpu);
            let batch = batch(&trainer, &SHORT);
            gradients(&mut trainer, &batch)
        });
        assert!(rounded != exact);
        assert_near(&rounded, &exact, 0.1, fixture);
    }
}

#[test]
fn a_smaller_budget_takes_less_memory() {
    let mut trainer = trainer(&open("gemma-3-vision", &[]), LORA, exact());
    let kept = trainer.memory([0, 20_000], 1).unwrap().activations;
    trainer.activation_bytes = 0;
    let recomputed = trainer.memory([0, 20_000], 1).unwrap().activations;
    assert!(4 * recomputed < 3 * kept, "{recomputed} and {kept}");
    // Saying so must not take it.
    trainer.microbatch_tokens = usize::MAX;
    assert!(trainer.memory([0, 30_000], 1 << 16).unwrap().activations > 1 << 40);
}

#[test]
fn what_cannot_be_trained_says_why() {
    let refusal = |model: Model, method| trainable(&model, method).err().unwrap();
    assert!(refusal(open("t5-encoder", &[]), LORA).contains("no decoder"));
    assert!(refusal(open("rwkv7-time-state", &[]), Method::Whole).contains("tuned time_state"));
    assert!(refusal(open("gemma-1-orbax-lora", &[]), LORA).contains("a LoRA of its own"));
    assert!(refusal(adapted("llama-3-tied", "lora-llama-tied"), LORA).contains("be carried on"));
}

#[test]
fn dropout_hides_a_share_of_the_hidden_units_from_all_positions_at_once() {
    let (checkpoint, recognised) = open("t5-train-v11", &[]);
    let model = Trainable::t5x(Parameters::stored(&recognised, &checkpoint).unwrap(), None).unwrap();
    let mut trainer = fresh(&model, exact());
    let (_, range) =
        trainer.layout.masters.iter().find(|(master, _)| master.name == "decoder.0.mlp.wo").unwrap().clone();
    let hidden = |all: Vec<f32>| all[range.clone()].chunks(128).map(|unit| unit == [0.0; 128]).collect();
    let batch = batch(&trainer, &[(9, 9); 8]);
    let masks: Vec<Vec<bool>> = batch.chunks(1).map(|example| hidden(gradients(&mut trainer, example))).collect();
    let share = masks.concat().iter().filter(|&&is_hidden| is_hidden).count() as f64 / 1024.0;
    assert!((0.15..0.25).contains(&share) && masks[0] != masks[1], "{share}");
}
