use std::sync::Arc;

use relume_compute::{CpuOptions, Isa, Reference};
use relume_models::{Feed, LoadOptions, Output};
use relume_train::Trainer;

use crate::support::*;

const REGULARISED: &str = "T5Config.dropout_rate = 0.2
EncoderDecoderModel.z_loss = 0.01
EncoderDecoderModel.label_smoothing = 0.1
";

/// Several blocks of queries, distances beyond the position bias's reach, and lengths around a vector's.
const LENGTHS: [(usize, usize); 4] = [(135, 3), (1, 1), (17, 100), (16, 15)];

#[test]
fn every_gradient_agrees_with_finite_differences() {
    let models = [
        open("t5-train-v11", &[]),
        open("t5-hf-v10-bin", &[]),
        open("t5-hf-umt5-bf16", &[]),
        open("t5-x-scanned", &[("activations", "silu,gelu_tanh")]),
    ];
    let batch = batch(&LENGTHS);
    for model in &models {
        let mut trainer = trainer(model, REGULARISED);
        let (_, all) = gradients(&mut trainer, &batch, 0..4);
        let weights = trainer.with_weights(|weights| weights.to_vec());
        for (name, range) in trainer.parameters().map(|(name, range)| (name.to_owned(), range)).collect::<Vec<_>>() {
            // Half along the gradient, which tests its size, and half at random, which tests what it leaves out.
            let (g, p) = (&all[range.clone()], &weights[range.clone()]);
            let (size, spread) = (norm(g.iter().copied()), norm(range.clone().map(noise)));
            let direction: Vec<_> = g
                .iter()
                .zip(range.clone())
                .map(|(&g, at)| f64::from(g) / size + f64::from(noise(at)) / spread)
                .collect();
            let mut loss_at = |step: f64| {
                let moved = p.iter().zip(&direction).map(|(&p, d)| (f64::from(p) + step * d) as f32);
                trainer.with_weights(|weights| weights[range.clone()].copy_from_slice(&moved.collect::<Vec<_>>()));
                trainer.gradients(&batch, 0..4).unwrap().loss
            };
            let step = 0.02 / size;
            let measured = (loss_at(step) - loss_at(-step)) / (2.0 * step);
            let claimed: f64 = g.iter().zip(&direction).map(|(&g, d)| f64::from(g) * d).sum();
            assert!((measured - claimed).abs() < 0.02 * size, "{:?} {name}: {measured} and {claimed}", model.0.path);
            trainer.with_weights(|all| all[range.clone()].copy_from_slice(p));
        }
    }
}

#[test]
fn the_loss_is_that_of_the_logits_of_inference() {
    for fixture in ["t5-hf-v10-bin", "t5-hf-umt5-bf16", "t5-x-scanned", "t5-mt5"] {
        let (model, batch) = (open(fixture, &[]), batch(&LENGTHS));
        let options = LoadOptions { quantize: None, threads: 1, keep_mapped: false };
        let relume_models::Network::Language(network) =
            relume_models::load(&model.1, &model.0, Arc::new(Reference), &options).unwrap()
        else {
            panic!("T5 is a language model")
        };
        let (mut session, mut expected) = (network.session(Default::default()), 0.0);
        for example in &batch.examples {
            let (sequence, tokens) = (session.begin(&[&example.inputs], 100).unwrap()[0], example.targets.len());
            let (fed, mut targets) = ([&[0], &example.targets[..tokens - 1]].concat(), example.targets.iter());
            let mut add = |logits: &[f32]| {
                let log_total = logits.iter().map(|&z| f64::from(z).exp()).sum::<f64>().ln();
                let target = *targets.next().unwrap() as usize;
                let wanted = |id| if id == target { 0.9 } else { 0.1 / (logits.len() - 1) as f64 };
                let terms =
                    logits.iter().enumerate().map(|(id, &z)| wanted(id) * (wanted(id).ln() + log_total - f64::from(z)));
                expected += terms.sum::<f64>() + 0.01 * log_total * log_total;
            };
            session.step(&[Feed { sequence, tokens, outputs: tokens }], &fed, Output::Logits(&mut add)).unwrap();
        }
        let got = trainer(&model, REGULARISED).predict(&batch).unwrap().0.loss;
        assert!((got - expected).abs() < 1e-5 * expected, "{fixture}: {got} and {expected}");
    }
}

#[test]
fn threads_change_no_bit_and_instruction_sets_agree() {
    // Enough rows that sums over them are cut into pieces.
    let (model, batch) = (open("t5-train-v11", &[]), batch(&[LENGTHS; 5].concat()));
    let run = |cpu: CpuOptions| {
        let mut trainer = trainer_on(cpu, &model, &format!("{REGULARISED}Adafactor.step_offset = 7"));
        let (_, gradients) = gradients(&mut trainer, &batch, 0..20);
        trainer.apply().unwrap();
        (gradients, trainer.with_weights(|weights| weights.to_vec()))
    };
    let alone = run(threads(1));
    assert!(run(threads(2)) == alone && run(threads(5)) == alone);
    for isa in Isa::available() {
        let (gradients, weights) = run(CpuOptions { isa: Some(isa), ..threads(1) });
        assert_near(&gradients, &alone.0, 1e-5, &format!("{isa}'s gradient"));
        assert_near(&weights, &alone.1, 1e-6, &format!("{isa}'s update"));
    }
}

#[test]
fn shares_and_microbatches_add_up_to_the_batch() {
    let gin = format!("{REGULARISED}EncoderDecoderModel.loss_normalizing_factor = 'NUM_REAL_TARGET_TOKENS'");
    let (mut trainer, batch) = (trainer(&open("t5-train-v11", &[]), &gin), batch(&[LENGTHS; 5].concat()));
    let (loss, whole) = gradients(&mut trainer, &batch, 0..20);
    let [(first_loss, first), (second_loss, second)] =
        [0..7, 7..20].map(|share| gradients(&mut trainer, &batch, share));
    assert!((first_loss + second_loss - loss).abs() < 1e-9);
    assert_near(&first.iter().zip(second).map(|(a, b)| a + b).collect::<Vec<_>>(), &whole, 1e-5, "the workers' sum");
    trainer.microbatch_tokens = 120;
    assert_near(&gradients(&mut trainer, &batch, 0..20).1, &whole, 1e-5, "the accumulated gradient");
}

#[test]
fn normalisers_divide_the_loss_and_its_gradient() {
    let (model, batch) = (open("t5-x-scanned", &[]), batch(&[(5, 2), (4, 6)]));
    let with = |factor: &str| -> Trainer {
        trainer(&model, &format!("T5Config.dropout_rate = 0\nEncoderDecoderModel.loss_normalizing_factor = {factor}"))
    };
    let [first, second] = [0..1, 1..2].map(|share| gradients(&mut with("None"), &batch, share));
    let cases = [
        ("233472", [233_472.0; 2]),
        ("'NUM_REAL_TARGET_TOKENS'", [8.0; 2]),
        ("'NUM_TOTAL_TARGET_TOKENS'", [400.0; 2]),
        ("'AVERAGE_PER_SEQUENCE'", [4.0, 12.0]),
    ];
    for (factor, [a, b]) in cases {
        let (loss, gradient) = gradients(&mut with(factor), &batch, 0..2);
        assert!((loss - (first.0 / a + second.0 / b)).abs() < 1e-9 * loss, "{factor}");
        let expected: Vec<_> = first.1.iter().zip(&second.1).map(|(x, y)| x / a as f32 + y / b as f32).collect();
        assert_near(&gradient, &expected, 1e-5, factor);
    }
}

#[test]
fn dropout_hides_a_share_of_the_hidden_units_from_all_positions_at_once() {
    let (mut trainer, batch) =
        (trainer(&open("t5-train-v11", &[]), "T5Config.dropout_rate = 0.25"), batch(&[(9, 9); 8]));
    let (_, range) = trainer.parameters().find(|(name, _)| *name == "decoder.0.mlp.wo").unwrap();
    let hidden = |(_, all): (f64, Vec<f32>)| all[range.clone()].chunks(128).map(|unit| unit == [0.0; 128]).collect();
    let masks: Vec<Vec<bool>> =
        (0..8).map(|example| hidden(gradients(&mut trainer, &batch, example..example + 1))).collect();
    let share = masks.concat().iter().filter(|&&is_hidden| is_hidden).count() as f64 / 1024.0;
    assert!((0.2..0.3).contains(&share) && masks[0] != masks[1], "{share}");
}
