//! Types, sizes and the quantisers. The block layouts are held against real files by the tests of the command.

use half::f16;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use relume_tensor::{BlockType, Bytes, DType, Quantization, Tensor};

#[test]
fn every_f16_widens_exactly() {
    let bytes: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let widened = Tensor::new(DType::F16, vec![1 << 16], Bytes::new(bytes)).unwrap().to_f32();
    for (bits, got) in (0..=u16::MAX).zip(widened) {
        let expected = f16::from_bits(bits).to_f32();
        assert!(got.to_bits() == expected.to_bits() || (got.is_nan() && expected.is_nan()), "{bits:#x}");
    }
}

#[test]
fn sizes_that_cannot_be_are_refused() {
    assert_eq!(DType::F32.byte_count(&[usize::MAX, 2]), None);
    assert_eq!(DType::Blocks(BlockType::SymInt4).byte_count(&[2, 32]), None);
    assert_eq!(DType::Blocks(BlockType::Q4_0).byte_count(&[2, 32]), Some(36));
    let error = Tensor::new(DType::BF16, vec![2, 3], Bytes::new(vec![0u8; 11])).unwrap_err();
    assert_eq!(error.to_string(), "bf16 [2, 3] takes 12 bytes, but there are 11");
}

#[test]
fn parts_of_a_tensor() {
    let counting = |shape: &[usize]| Tensor::from_f32(shape.to_vec(), (0..12u8).map(f32::from).collect());
    assert_eq!(counting(&[2, 3, 2]).select(1, 2).to_f32(), [4.0, 5.0, 10.0, 11.0]);
    assert_eq!(counting(&[6, 2]).rows(1..3).to_f32(), [2.0, 3.0, 4.0, 5.0]);
    assert_eq!(counting(&[6, 2]).gather_rows([5, 0].into_iter()).to_f32(), [10.0, 11.0, 0.0, 1.0]);
    assert_eq!(counting(&[3, 4]).transposed().to_f32()[..4], [0.0, 4.0, 8.0, 1.0]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn quantising_stays_within_a_step(values in prop::array::uniform32(-4.0f32..4.0)) {
        let largest = values.iter().fold(0.0, |most, value| value.abs().max(most));
        // Four bits reach -8 but only +7, so the far side may be a whole step off.
        for (quantization, limit) in [(Quantization::Q8, 0.57 / 127.0), (Quantization::Q4, 1.01 / 8.0)] {
            let (mut block, mut back) = (vec![0; quantization.blocks().bytes()], [0.0; 32]);
            quantization.encode(&values, &mut block);
            DType::Blocks(quantization.blocks()).decode(&block, &mut back);
            prop_assert!(values.iter().zip(back).all(|(value, back)| (value - back).abs() <= limit * largest));
        }
    }
}

#[test]
fn a_gpus_q6_k_is_repacked() {
    // Where ipex-llm 2.2.0's `ggml_q_format_convet_cpu2xpu` puts bit 0 of a byte of three blocks.
    let moves =
        [(0, 192, 4), (7, 195, 0), (24, 204, 4), (64, 256, 4), (128, 0, 6), (136, 0, 2), (159, 7, 0), (160, 32, 6)];
    for (byte, on_gpu, bit) in moves.into_iter().chain([(210, 320, 4), (548, 128, 6), (402, 592, 0), (418, 626, 0)]) {
        let (mut planar, mut expected) = ([0; 630], [0; 630]);
        (planar[on_gpu], expected[byte]) = (1 << bit, 1);
        assert_eq!(relume_tensor::xpu::interleave(relume_tensor::BlockType::Q6K, &planar), expected, "{byte}");
    }
}
