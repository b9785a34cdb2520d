//! Fits a picture into a square as openpi's clients do: with Pillow's bilinear filter, bit for bit, on black.

use crate::contract::policy::Image;

/// The bits after the point in Pillow's weights.
const PRECISION: u32 = 22;

/// `[side, side, 3]`.
pub fn letterbox(Image { width, height, rgb }: Image<'_>, side: usize) -> Vec<u8> {
    let ratio = (width as f64 / side as f64).max(height as f64 / side as f64);
    let [columns, rows] = [width, height].map(|own| ((own as f64 / ratio) as usize).clamp(1, side));
    let across = taps(width, columns);
    let mut narrowed = Vec::with_capacity(3 * height * columns);
    for line in rgb.chunks_exact(3 * width) {
        for (first, weights) in &across {
            narrowed.extend((0..3).map(|channel| filter(weights, &line[3 * first + channel..], 3)));
        }
    }
    let (mut square, line) = (vec![0; 3 * side * side], 3 * columns);
    let (top, left) = ((side - rows) / 2, (side - columns) / 2);
    for (out, (first, weights)) in square.chunks_exact_mut(3 * side).skip(top).zip(taps(height, rows)) {
        for (at, byte) in out[3 * left..][..line].iter_mut().enumerate() {
            *byte = filter(&weights, &narrowed[first * line + at..], line);
        }
    }
    square
}

/// For each output, its first input and the weights from there on.
fn taps(inputs: usize, outputs: usize) -> Vec<(usize, Vec<u32>)> {
    let scale = inputs as f64 / outputs as f64;
    let reach = scale.max(1.0);
    let of = |output: usize| {
        let centre = (output as f64 + 0.5) * scale;
        let within = (centre - reach + 0.5) as usize..inputs.min((centre + reach + 0.5) as usize);
        let weights =
            within.clone().map(|input| (1.0 - ((input as f64 - centre + 0.5) * reach.recip()).abs()).max(0.0));
        let total: f64 = weights.clone().sum();
        (within.start, weights.map(|weight| (0.5 + weight / total * f64::from(1 << PRECISION)) as u32).collect())
    };
    (0..outputs).map(of).collect()
}

fn filter(weights: &[u32], bytes: &[u8], stride: usize) -> u8 {
    let sum: u32 =
        weights.iter().zip(bytes.iter().step_by(stride)).map(|(weight, &byte)| weight * u32::from(byte)).sum();
    ((sum + (1 << (PRECISION - 1))) >> PRECISION).min(255) as u8
}
