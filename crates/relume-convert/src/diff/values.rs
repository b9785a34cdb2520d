//! How far apart two tensors are, and whether one is the other rearranged.

use relume_tensor::{DType, Tensor};

use super::TensorDifference;

/// A relative error below this is what quantising leaves. Unrelated weights have about 1.4.
const ALIKE: f64 = 0.2;

pub fn of_shapes(names: [String; 2], shapes: [Vec<usize>; 2]) -> TensorDifference {
    TensorDifference { names, shapes, error: None, relative_error: None, hint: None }
}

/// `None` if they hold the same values, in whatever types.
pub fn compare(names: [String; 2], a: &Tensor, b: &Tensor) -> Option<TensorDifference> {
    let errors = (a.shape() == b.shape()).then(|| errors(a, b)).flatten();
    let difference = errors.is_none_or(|(error, _)| error > 0.0).then(|| TensorDifference {
        error: errors.map(|(error, _)| error),
        relative_error: errors.map(|(_, relative)| relative),
        hint: hint(a, b, errors.map(|(_, relative)| relative)),
        ..of_shapes(names, [a, b].map(|tensor| tensor.shape().to_vec()))
    });
    [a, b].iter().for_each(|tensor| tensor.bytes().release());
    difference
}

/// The bounded error and the relative one, of as many elements in order. `None` unless both are finite.
fn errors(a: &Tensor, b: &Tensor) -> Option<(f64, f64)> {
    let is_same_type = a.dtype() == b.dtype();
    if is_same_type && a.bytes()[..] == b.bytes()[..] {
        return Some((0.0, 0.0));
    }
    let (mut largest, mut worst, mut squares, mut squared_gaps) = (1f32, 0f64, 0.0, 0.0);
    let (per_unit, unit_bytes) = b.dtype().unit();
    let (mut others, mut rest) = (Vec::new(), &b.bytes()[..]);
    a.for_each_run(|values| {
        others.resize(values.len(), 0.0);
        b.dtype().decode(rest.split_off(..values.len() / per_unit * unit_bytes).expect("it has as many"), &mut others);
        for (&own, &its) in values.iter().zip(&others) {
            let gap = if own == its || (own.is_nan() && its.is_nan()) { 0.0 } else { f64::from(own) - f64::from(its) };
            let own = if own.is_finite() { own } else { 0.0 };
            (largest, worst) = (largest.max(own.abs()), worst.max(gap.abs()));
            squares += f64::from(own).powi(2);
            squared_gaps += gap * gap;
        }
    });
    // These types can differ by less than f32 shows.
    if is_same_type && (!a.dtype().is_real() || a.dtype() == DType::F64) {
        worst = worst.max(f64::EPSILON);
    }
    let relative = (squared_gaps / if squares > 0.0 { squares } else { squared_gaps.max(1.0) }).sqrt();
    squared_gaps.is_finite().then_some((worst / f64::from(largest), relative))
}

fn hint(a: &Tensor, b: &Tensor, relative: Option<f64>) -> Option<&'static str> {
    if a.elements() != b.elements() || a.elements() == 0 {
        return None;
    }
    let before = relative.unwrap_or(f64::INFINITY);
    let is_alike = |b: &Tensor| errors(a, b).is_some_and(|(_, after)| after < ALIKE.min(before / 4.0));
    let is_matrix = a.shape().len() == 2;
    if is_matrix && a.shape().iter().eq(b.shape().iter().rev()) && before > ALIKE / 4.0 && is_alike(&b.turned()) {
        return Some("one is the other's transpose");
    } else if a.shape() != b.shape() && is_alike(b) {
        return Some("the same values in another shape");
    } else if fingerprint(a, 1) != fingerprint(b, 1) {
        return None;
    }
    let has_same_rows = |a: &Tensor, b: &Tensor| fingerprint(a, a.shape()[1]) == fingerprint(b, b.shape()[1]);
    Some(match is_matrix && a.shape() == b.shape() {
        true if has_same_rows(a, b) => "a permutation of the same rows",
        true if has_same_rows(&a.turned(), &b.turned()) => "a permutation of the same columns",
        _ => "a permutation of the same values",
    })
}

/// A hash of the runs of `length` elements, whatever their order.
fn fingerprint(tensor: &Tensor, length: usize) -> u64 {
    let (mut sum, mut hash, mut left) = (0u64, 0u64, length);
    tensor.for_each_run(|values| {
        for value in values {
            // Adding zero makes -0 the same as 0.
            hash = (hash ^ u64::from((value + 0.0).to_bits()) ^ 1 << 63).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            hash = (hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            left -= 1;
            if left == 0 {
                (sum, hash, left) = (sum.wrapping_add(hash ^ hash >> 32), 0, length);
            }
        }
    });
    sum
}
