//! Training's two products with a packed matrix, against plain sums over its decoded weights.

use relume_compute::learn::{Learner, MatrixView};
use relume_compute::{Backend, Cpu, CpuOptions, Isa};
use relume_tensor::{BlockType, DType, Tensor};

use crate::support::*;

/// Both operands lie within wider rows, and the result is added to what is there.
fn products(options: CpuOptions, tensor: &Tensor, rows: usize) -> [Vec<f32>; 2] {
    let mut learner = Learner::new(Cpu::new(options).unwrap());
    let (matrix, [outputs, inputs]) = (learner.cpu().matrix(&plain(tensor)).unwrap(), plain(tensor).shape());
    [(false, inputs, outputs), (true, outputs, inputs)].map(|(is_back, depth, width)| {
        let (x, mut out) = (noise(1, rows * (depth + 5)), vec![0.25; rows * (width + 3)]);
        let x = MatrixView::new(&x, depth + 5).columns(5..depth + 5);
        match is_back {
            false => learner.multiply_frozen(x, &matrix, &mut out, width + 3, true),
            true => learner.multiply_frozen_back(x, &matrix, &mut out, width + 3, true),
        }
        out
    })
}

fn expected(tensor: &Tensor, rows: usize) -> [Vec<f32>; 2] {
    let (w, [outputs, inputs]) = (tensor.to_f32(), plain(tensor).shape());
    [([1, inputs], inputs, outputs), ([inputs, 1], outputs, inputs)].map(|([along, across], depth, width)| {
        let x = noise(1, rows * (depth + 5));
        let at = |place: usize| {
            let (x, column) = (&x[place / (width + 3) * (depth + 5) + 5..], place % (width + 3));
            (0..depth).filter(|_| column < width).fold(0.25, |sum, k| sum + x[k] * w[k * along + column * across])
        };
        (0..rows * (width + 3)).map(at).collect()
    })
}

#[track_caller]
fn check(options: CpuOptions, tensor: &Tensor, rows: usize, tolerance: f32) {
    let expected = expected(tensor, rows);
    for isa in Isa::available() {
        let on = |threads: usize| CpuOptions { isa: Some(isa), threads: threads.try_into().ok(), ..options };
        let got = products(on(1), tensor, rows);
        for (way, (got, expected)) in ["forward", "back"].iter().zip(got.iter().zip(&expected)) {
            let error = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
            let error = (error / expected.iter().map(|value| (value - 0.25).powi(2)).sum::<f32>()).sqrt();
            assert!(error <= tolerance, "{isa}, {} {:?}, {way}: {error}", tensor.dtype(), tensor.shape());
        }
        assert!(got == products(on(3), tensor, rows), "{isa}: dividing the work changed the result");
    }
}

#[test]
fn every_block_type_multiplies_both_ways() {
    for kind in BlockType::ALL {
        let tensor = blocks(kind, [75, kind.weights() * if kind.weights() > 64 { 1 } else { 3 }], 2);
        check(CpuOptions::default(), &tensor, 14, 1e-2);
        check(CpuOptions { exact: true, ..CpuOptions::default() }, &tensor, 2, 1e-5);
    }
}

#[test]
fn long_sums_and_many_tokens_are_cut_into_pieces() {
    check(CpuOptions::default(), &blocks(BlockType::Q4_0, [2100, 96], 3), 2, 1e-2);
    check(CpuOptions::default(), &blocks(BlockType::Q4_0, [16, 32], 3), 800, 1e-2);
}

#[test]
fn floats_multiply_both_ways() {
    for shape @ [outputs, inputs] in [[1, 1], [530, 67]] {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            check(CpuOptions::default(), &floats(dtype, shape, &noise(4, outputs * inputs)), 7, 1e-5);
        }
        let rounded = floats(DType::BF16, shape, &noise(4, outputs * inputs));
        check(CpuOptions { bf16: true, ..CpuOptions::default() }, &rounded, 7, 4e-3);
    }
}
