//! A recipe's way to the gradients, and to an update.

use relume_compute::{CpuOptions, Isa};
use relume_train::TrainState;

use crate::support::*;

const REGULARISED: &str = "T5Config.dropout_rate = 0.2
EncoderDecoderModel.z_loss = 0.01
EncoderDecoderModel.label_smoothing = 0.1
";

/// Several blocks of queries, distances beyond the position bias's reach, and lengths around a vector's.
const LENGTHS: [(usize, usize); 4] = [(135, 3), (1, 1), (17, 100), (16, 15)];

#[test]
fn threads_change_no_bit_and_instruction_sets_agree() {
    // Enough rows that sums over them are cut into pieces.
    let (model, batch) = (open("t5-train-v11", &[]), batch(&[LENGTHS; 5].concat()));
    let run = |cpu: CpuOptions| {
        let mut state = trainer_on(cpu, &model, &format!("{REGULARISED}Adafactor.step_offset = 7"));
        let (_, gradients) = gradients(&mut state, &batch, 0..20);
        state.apply().unwrap();
        (gradients, state.trainer.weights.to_vec())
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
    let (mut state, batch) = (trainer(&open("t5-train-v11", &[]), &gin), batch(&[LENGTHS; 5].concat()));
    let (loss, whole) = gradients(&mut state, &batch, 0..20);
    let [(first_loss, first), (second_loss, second)] = [0..7, 7..20].map(|share| gradients(&mut state, &batch, share));
    assert!((first_loss + second_loss - loss).abs() < 1e-9);
    assert_near(&first.iter().zip(second).map(|(a, b)| a + b).collect::<Vec<_>>(), &whole, 1e-5, "the workers' sum");
    state.trainer.microbatch_tokens = 120;
    assert_near(&gradients(&mut state, &batch, 0..20).1, &whole, 1e-5, "the accumulated gradient");
}

#[test]
fn normalisers_divide_the_loss_and_its_gradient() {
    let (model, batch) = (open("t5-x-scanned", &[]), batch(&[(5, 2), (4, 6)]));
    let with = |factor: &str| -> TrainState {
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
