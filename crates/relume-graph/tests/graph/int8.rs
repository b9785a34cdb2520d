//! Int8 layers against sums in integers.

use crate::support::{Net, noise, outputs};

/// The tag of int8 weights, and the weights, as the words of a `.bin`.
fn words(weights: &[i8]) -> Vec<f32> {
    let packed = weights.as_chunks::<4>().0.iter().map(|word| f32::from_le_bytes(word.map(i8::cast_unsigned)));
    [f32::from_bits(0x000d_4b38)].into_iter().chain(packed).collect()
}

#[test]
fn only_a_tie_rounds_away_from_zero() {
    let net = Net::new(&["InnerProduct p 1 1 x y 0=4 2=4 8=1"], &[words(&[1; 4]), vec![1.0; 5]].concat());
    let x = [2.5, 2.5f32.next_down(), -36.5, (-36.5f32).next_up(), 0.5, 300.0];
    let [y] = outputs(&net.compile(&[6, 1]), &x);
    assert_eq!(y.iter().step_by(4).collect::<Vec<_>>(), [&3.0, &2.0, &-37.0, &-36.0, &1.0, &127.0]);
}

#[test]
fn sums_beyond_the_whole_numbers_of_f32_are_exact() {
    const TERMS: usize = 9 * 512;
    let large = |count, seed| noise(count, seed).into_iter().map(|value| (115.0 + 12.0 * value).round());
    let (weights, x): (Vec<_>, Vec<_>) = (large(8 * TERMS, 1).map(|w| w as i8).collect(), large(TERMS, 2).collect());
    let sum = |row: &[i8]| row.iter().zip(&x).map(|(&w, &x)| i32::from(w) * x as i32).sum::<i32>() as f32;
    let expected: Vec<_> = weights.chunks(TERMS).map(sum).collect();
    for layer in ["Convolution c 1 1 x y 0=8 1=3 6=36864 8=1", "InnerProduct p 1 1 x y 0=8 2=36864 8=1"] {
        let net = Net::new(&[layer], &[words(&weights), vec![1.0; 9]].concat());
        assert_eq!(outputs::<1>(&net.compile(&[512, 3, 3]), &x)[0], expected, "{layer}");
    }
}
