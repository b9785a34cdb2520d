//! Changes of type and of layout. The block layouts themselves are held against real files by the tests of the command.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use relume_tensor::BlockType::*;
use relume_tensor::DType::{BF16, Blocks, F16, F32};
use relume_tensor::{BlockType, Bytes, Levels, Quantization, RecodeError, Tensor};

fn matrix() -> impl Strategy<Value = Tensor> {
    prop::collection::vec(-4f32..4.0, 3 * 192).prop_map(|values| Tensor::from_f32(vec![3, 192], values))
}

proptest! {
    #![proptest_config(Config { cases: 32, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() })]

    #[test]
    fn quantising_moves_a_value_by_at_most_a_level(tensor in matrix()) {
        for blocks in BlockType::ALL.into_iter().filter(|blocks| blocks.is_writable()) {
            let (Levels::Symmetric { bits } | Levels::Affine { bits }) = blocks.levels() else { unreachable!() };
            let (level, back) = (8.0 / ((1 << bits) - 1) as f32, tensor.recoded(Blocks(blocks)).unwrap().to_f32());
            prop_assert!(tensor.to_f32().iter().zip(back).all(|(a, b)| (a - b).abs() <= level), "{blocks:?}");
        }
    }

    #[test]
    fn files_get_the_blocks_that_loading_makes(tensor in matrix()) {
        for quantization in [Quantization::Q4, Quantization::Q8] {
            let recoded = tensor.recoded(Blocks(quantization.blocks())).unwrap();
            let mut encoded = vec![0; recoded.bytes().len()];
            quantization.encode(&tensor.to_f32(), &mut encoded);
            prop_assert_eq!(&recoded.bytes()[..], &encoded[..]);
        }
    }

    #[test]
    fn twin_blocks_hold_the_same_values(tensor in matrix()) {
        for (wide, narrow) in [(SymInt4, Q4_0), (AsymInt4, Q4_1), (SymInt5, Q5_0), (AsymInt5, Q5_1)] {
            let low_bit = tensor.recoded(Blocks(wide)).unwrap();
            let gguf = low_bit.recoded(Blocks(narrow)).unwrap();
            prop_assert_eq!(gguf.to_f32(), low_bit.to_f32());
            prop_assert_eq!(gguf.recoded(Blocks(wide)).unwrap().bytes().to_vec(), low_bit.bytes().to_vec());
        }
    }

    #[test]
    fn q4_k_is_regrouped_if_its_factors_have_six_bits(codes in [any::<u8>(); 128], factors in prop::array::uniform16(0..64u8)) {
        let block = |factors: &[u8]| {
            let bytes = [&[0x00, 0x2c, 0x00, 0x30], factors, &codes].concat();
            Tensor::new(Blocks(IpexQ4K), vec![1, 256], Bytes::new(bytes)).unwrap()
        };
        prop_assert_eq!(block(&factors).recoded(Blocks(Q4K)).unwrap().to_f32(), block(&factors).to_f32());
        prop_assert_eq!(block(&[64; 16]).recoded(Blocks(Q4K)).unwrap_err(), RecodeError::OutOfRange);
    }

    #[test]
    fn turning_keeps_the_type(tensor in matrix()) {
        for tensor in [F32, F16, BF16].map(|dtype| tensor.recoded(dtype).unwrap()) {
            let turned = tensor.turned();
            prop_assert_eq!((turned.dtype(), turned.to_f32()), (tensor.dtype(), tensor.transposed().to_f32()));
        }
    }
}

#[test]
fn a_tensor_that_is_shared_among_threads_stays_in_order() {
    let tensor = Tensor::from_f32(vec![1001, 601], (0..1001 * 601).map(|index| (index % 2039) as f32).collect());
    assert!(tensor.recoded(F16).unwrap().to_f32() == tensor.to_f32());
}

#[test]
fn no_value_is_lost_in_silence() {
    let of = |value: f32| Tensor::from_f32(vec![32], vec![value; 32]);
    assert_eq!(of(7e4).recoded(F16).unwrap_err(), RecodeError::OutOfRange);
    assert_eq!(of(f32::NAN).recoded(Blocks(Q8_0)).unwrap_err(), RecodeError::OutOfRange);
    assert_eq!(of(1.0).recoded(Blocks(SymInt4)).unwrap_err(), RecodeError::Unsupported);
    assert!(of(f32::NAN).recoded(F16).unwrap().to_f32()[0].is_nan());
}
