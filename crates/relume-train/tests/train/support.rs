use std::ops::Range;
use std::path::Path;

use relume_compute::{Cpu, CpuOptions};
use relume_formats::Checkpoint;
use relume_formats::gin::Gin;
use relume_models::Recognised;
use relume_models::export::Parameters;
use relume_models::training::Trainable;
use relume_train::tape::Trainer;
use relume_train::{Batch, Example, Recipe, TrainState};

pub fn recipe(gin: &str) -> Result<Recipe, String> {
    Recipe::from_gin(&Gin::parse(gin).unwrap(), &Default::default()).map_err(|error| error.to_string())
}

pub fn open(fixture: &str, overrides: &[(&str, &str)]) -> (Checkpoint, Recognised) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(fixture).join("model");
    let mut checkpoint = relume_formats::open(&path, &Default::default()).unwrap();
    let overrides: Vec<_> = overrides.iter().map(|&(field, value)| (field.into(), value.into())).collect();
    let recognised = relume_models::recognise(&mut checkpoint, &overrides).unwrap();
    (checkpoint, recognised)
}

pub fn trainer_on(cpu: CpuOptions, (checkpoint, recognised): &(Checkpoint, Recognised), gin: &str) -> TrainState {
    let model = Trainable::t5x(Parameters::stored(recognised, checkpoint).unwrap(), None).unwrap();
    let mut state =
        TrainState::new(Trainer::new(&model, Cpu::new(cpu).unwrap()).unwrap(), recipe(gin).unwrap()).unwrap();
    state.trainer.load(&model).unwrap();
    state.step = checkpoint.step.unwrap_or(0);
    state
}

pub fn trainer(model: &(Checkpoint, Recognised), gin: &str) -> TrainState {
    trainer_on(threads(1), model, gin)
}

pub fn threads(count: usize) -> CpuOptions {
    CpuOptions { threads: count.try_into().ok(), ..CpuOptions::default() }
}

/// Evenly spread over -1 to 1, and the same every time.
pub fn noise(index: usize) -> f32 {
    let mixed = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 23) as f32 - 1.0
}

/// Examples of these lengths, with ids that every fixture has.
pub fn batch(lengths: &[(usize, usize)]) -> Batch {
    let mut ids = (0..).map(|index| (24.0 + 22.0 * noise(index)) as u32);
    let example = |&(inputs, targets): &(usize, usize)| Example {
        inputs: ids.by_ref().take(inputs).collect(),
        targets: ids.by_ref().take(targets).collect(),
        labels: None,
    };
    Batch { examples: lengths.iter().map(example).collect(), padded_targets: 200 * lengths.len() }
}

/// Those of a share of the batch alone.
pub fn gradients(state: &mut TrainState, batch: &Batch, share: Range<usize>) -> (f64, Vec<f32>) {
    state.trainer.gradients.fill(0.0);
    (state.gradients(batch, share).unwrap().loss, state.trainer.gradients.to_vec())
}

pub fn norm(values: impl IntoIterator<Item = f32>) -> f64 {
    values.into_iter().map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

#[track_caller]
pub fn assert_near(got: &[f32], expected: &[f32], tolerance: f64, what: &str) {
    let error = norm(got.iter().zip(expected).map(|(a, b)| a - b)) / norm(expected.iter().copied());
    assert!(got.len() == expected.len() && error <= tolerance, "{what} is off by {error}");
}
