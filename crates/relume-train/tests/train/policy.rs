//! Octo's loss over a batch: against JAX where a fixture has its numbers, and else against finite differences.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use relume_compute::{Cpu, CpuOptions, Isa};
use relume_models::fine_tune::{FineTune, Inputs, Labels, LanguageEncoder, Settings, TrainedPart};
use relume_tensor::Tensor;
use relume_train::tape::{Direction, Trainer};
use serde_json::Value;

use crate::support::{assert_near, noise, norm, open, threads};

const BACKWARD: Direction = Direction::Backward { seed: 3, step: 4 };

fn file(fixture: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(fixture).join(name)
}

fn tensors(fixture: &str, name: &str) -> HashMap<String, Tensor> {
    relume_formats::read_safetensors(&file(fixture, name)).unwrap().into_iter().collect()
}

/// A fixture's model with a batch.
struct Case {
    model: FineTune,
    settings: Settings,
    language: LanguageEncoder,
    trainer: Trainer,
    examples: Vec<(Inputs, Labels)>,
}

impl Case {
    /// Without a batch of its own, it has the inputs of `forward`, and random actions.
    fn new(fixture: &str, part: TrainedPart, dropout: f32, cpu: CpuOptions) -> Self {
        let (checkpoint, recognised) = open(fixture, &[]);
        let mut model = FineTune::new(&recognised, &checkpoint).unwrap();
        let has_batch = file(fixture, "batch.safetensors").exists();
        let mut batch = tensors(fixture, if has_batch { "batch.safetensors" } else { "inputs.safetensors" });
        if !has_batch {
            let chunk = tensors(fixture, "expected.safetensors")["actions"].shape()[1..].to_vec();
            let shape = [batch["observation/timestep_pad_mask"].shape(), &chunk].concat();
            let actions = (0..shape.iter().product()).map(noise).collect();
            batch.insert("action".into(), Tensor::from_f32(shape, actions));
        }
        let settings = model.settings(Some(dropout)).unwrap();
        let examples = model.read_batch(&Vec::from_iter(batch), &settings, &|_| ()).unwrap();
        let trainable = model.trainable(part, &settings).unwrap();
        let mut trainer = Trainer::new(&trainable, Cpu::new(cpu).unwrap()).unwrap();
        trainer.load(&trainable).unwrap();
        drop(trainable);
        let language = model.language_encoder(trainer.learner.cpu().clone(), usize::MAX).unwrap();
        Self { model, settings, language, trainer, examples }
    }

    fn loss(&mut self, direction: Direction) -> f64 {
        let Self { model, settings, language, trainer, examples } = self;
        let (inputs, labels): (Vec<_>, Vec<_>) =
            (0..).zip(&*examples).map(|(key, (a, b))| ((key, a), (key, b))).unzip();
        let labelled = examples.iter().map(|(_, labels)| labels.labelled()).sum();
        let loss = trainer.loss(direction, |g| {
            let readouts = model.trunk(g, settings, &inputs, &mut |instruction| language.encode(instruction))?;
            Ok(model.loss(g, settings, &readouts, &labels, labelled))
        });
        loss.unwrap()
    }

    fn gradients(&mut self) -> Vec<f32> {
        self.trainer.gradients.fill(0.0);
        self.loss(BACKWARD);
        self.trainer.gradients.to_vec()
    }
}

#[test]
fn the_first_gradients_are_those_of_jax() {
    for (fixture, part) in [("octo-train-diffusion", TrainedPart::Full), ("octo-train-l1-head-only", TrainedPart::Head)]
    {
        let expected: Value =
            serde_json::from_slice(&std::fs::read(file(fixture, "first-gradients.json")).unwrap()).unwrap();
        let mut case = Case::new(fixture, part, 0.0, threads(1));
        let (gradients, layout) = (case.gradients(), &case.trainer.layout);
        assert_eq!(layout.arrays.len(), expected.as_object().unwrap().len(), "{fixture}");
        for (index, ((name, ..), _)) in layout.arrays.iter().enumerate() {
            let values = layout.tensor(index, &gradients).to_f32();
            let ramp: f64 = values.iter().zip((1..8).cycle()).map(|(&v, i)| f64::from(v) * f64::from(i)).sum();
            let wanted = expected[name]["ramp"].as_f64().unwrap();
            assert!((ramp - wanted).abs() <= 1e-3 * norm(values).max(1.0), "{name}: {ramp} and {wanted}");
        }
    }
}

#[test]
fn the_readouts_are_those_of_jax() {
    for fixture in ["octo-15-wrist-goal-padded", "octo-discrete", "octo-stacked-bins"] {
        let Case { model, settings, mut language, mut trainer, examples } =
            Case::new(fixture, TrainedPart::Head, 0.0, threads(1));
        let inputs: Vec<_> = examples.iter().map(|(inputs, _)| (0, inputs)).collect();
        let got =
            trainer.values(|g| Ok((model.trunk(g, &settings, &inputs, &mut |it| language.encode(it))?.tokens, ())));

        let all = tensors(fixture, "expected.safetensors")["readout"].to_f32();
        let frames: Vec<_> = examples.iter().flat_map(|(inputs, _)| &inputs.frames).collect();
        let real = all.chunks(all.len() / frames.len()).zip(frames).filter(|(_, frame)| frame.is_real);
        assert_near(&got.unwrap().0, &real.flat_map(|(own, _)| own.to_vec()).collect::<Vec<_>>(), 1e-5, fixture);
    }
}

#[test]
fn the_actions_of_jax_have_no_loss() {
    for fixture in ["octo-10-proprio-l1-goal", "octo-mean-of-obs", "octo-resnet"] {
        let mut case = Case::new(fixture, TrainedPart::Full, 0.0, threads(1));
        assert!(case.loss(Direction::Forward) > 1.0);
        let actions = tensors(fixture, "expected.safetensors")["actions"].to_f32();
        let chunks = actions.chunks(actions.len() / case.examples.len());
        for ((_, labels), chunk) in case.examples.iter_mut().zip(chunks) {
            let last_frame = labels.actions.len() - chunk.len();
            labels.actions[last_frame..].copy_from_slice(chunk);
            labels.mask[..last_frame].fill(false);
        }
        let loss = case.loss(Direction::Forward);
        assert!(loss < if fixture.contains("l1") { 1e-3 } else { 1e-8 }, "{fixture}: {loss}");
    }
}

#[test]
fn every_gradient_agrees_with_finite_differences() {
    for fixture in ["octo-discrete", "octo-mean-of-obs", "octo-resnet", "octo-stacked-bins"] {
        let mut case = Case::new(fixture, TrainedPart::Full, 0.2, threads(1));
        let (all, weights) = (case.gradients(), case.trainer.weights.to_vec());
        for (master, range) in case.trainer.layout.masters.clone() {
            let size = norm(all[range.clone()].iter().copied());
            if size < 1e-4 {
                // A softmax or a group norm undoes some biases, and the head reads only one readout.
                assert!(master.name.ends_with(".bias") || master.name.contains("readout"), "{}", master.name);
                continue;
            }
            let mut loss_at = |step: f64| {
                range.clone().for_each(|at| case.trainer.weights[at] = weights[at] + (step / size) as f32 * all[at]);
                case.loss(BACKWARD)
            };
            let step = (0.002 / size).min(0.02);
            let measured = (loss_at(step) - loss_at(-step)) / (2.0 * step);
            assert!((measured - size).abs() < 0.03 * size, "{fixture} {}: {measured} and {size}", master.name);
            case.trainer.weights[range.clone()].copy_from_slice(&weights[range]);
        }
    }
}

#[test]
fn threads_and_recomputation_change_no_bit_and_instruction_sets_agree() {
    for fixture in ["octo-train-diffusion", "octo-resnet"] {
        let run = |cpu: CpuOptions, activation_bytes: usize| {
            let mut case = Case::new(fixture, TrainedPart::Full, 0.1, cpu);
            case.trainer.activation_bytes = activation_bytes;
            case.gradients()
        };
        let alone = run(threads(1), usize::MAX);
        assert!(run(threads(3), usize::MAX) == alone && run(threads(1), 0) == alone, "{fixture}");
        for isa in Isa::available() {
            let got = run(CpuOptions { isa: Some(isa), ..threads(1) }, usize::MAX);
            assert_near(&got, &alone, 1e-4, &format!("{fixture}, {isa}"));
        }
    }
}
