use proptest::prelude::*;
use proptest::sample::select;
use relume_compute::{Backend, Epilogue, Error, Weights};
use relume_tensor::{DType, Quantization};

use crate::support::*;

proptest! {
    #![proptest_config(seeded(40))]

    /// Rows that differ by far less than an int8 step, or not at all, are what the screen could get wrong.
    #[test]
    fn it_is_the_first_maximum_of_the_scores(
        (outputs, rows, seed) in (prop_oneof![1..40usize, 1024..2100usize], 1..11usize, 0..1000u64),
        (inputs, spread) in (select(&[24usize, 64, 160][..]), select(&[0.0f32, 1e-4, 1e-2, 0.1, 1.0][..])),
        dtype in select(&[DType::F32, DType::BF16][..]),
        (quantize, bias) in (prop::option::of(Just(Quantization::Q8)), any::<Option<u64>>()),
    ) {
        let (shared, own) = (noise(seed, inputs), noise(seed + 1, outputs * inputs));
        let weights: Vec<f32> = own.iter().zip(shared.iter().cycle()).map(|(own, shared)| shared + spread * own).collect();
        let tensor = floats(dtype, [outputs, inputs], &weights);
        for cpu in processors(false).as_flattened() {
            let head = linear(cpu, &[Weights { quantize, is_head: true, ..plain(&tensor) }], bias);
            let (x, mut scores, mut got) = (buffer(cpu, &noise(seed + 2, rows * inputs), inputs), Default::default(), vec![]);
            cpu.argmax(&head, &x, &mut got).unwrap();
            cpu.linear(&head, &x, Epilogue::Store(&mut scores));
            let first_maximum = |row: &[f32]| (0..outputs).fold(0, |best, i| if row[i] > row[best] { i } else { best }) as u32;
            prop_assert_eq!(got, values(cpu, &scores).chunks(outputs).map(first_maximum).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_damaged_weight_is_an_error_and_not_a_token() {
    let mut weights = noise(1, 1100 * 32);
    weights[1234] = f32::NAN;
    let tensor = floats(DType::F32, [1100, 32], &weights);
    for [cpu, _] in processors(false) {
        let head = linear(cpu, &[Weights { is_head: true, ..plain(&tensor) }], None);
        assert!(matches!(cpu.argmax(&head, &buffer(cpu, &noise(2, 32), 32), &mut vec![]), Err(Error::NotFinite)));
    }
}
