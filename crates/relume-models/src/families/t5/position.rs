//! T5's relative position bias, spread from buckets to distances.

use super::config::{Config, Side};

/// Places in `[heads, buckets]`, for `[heads, 2 · max_distance + 1]`: by the key's position minus the query's.
pub fn by_distance(side: Side, c: &Config) -> Vec<usize> {
    let reach = c.max_distance as isize;
    let buckets: Vec<usize> = (-reach..=reach)
        .map(|distance| match side {
            Side::Encoder if distance > 0 => {
                c.buckets / 2 + bucket(distance.unsigned_abs(), c.buckets / 2, c.max_distance)
            }
            Side::Encoder => bucket(distance.unsigned_abs(), c.buckets / 2, c.max_distance),
            Side::Decoder => bucket(distance.min(0).unsigned_abs(), c.buckets, c.max_distance),
        })
        .collect();
    (0..c.heads).flat_map(|head| buckets.iter().map(move |bucket| head * c.buckets + bucket)).collect()
}

/// Half of the buckets hold one distance each; the others grow logarithmically up to `max_distance`.
fn bucket(distance: usize, buckets: usize, max_distance: usize) -> usize {
    let exact = buckets / 2;
    if distance < exact {
        return distance;
    }
    let fraction = (distance as f64 / exact as f64).ln() / (max_distance as f64 / exact as f64).ln();
    // Some distances land exactly on a boundary, and must not round down from it.
    (exact + (fraction * (buckets - exact) as f64 + 1e-9) as usize).min(buckets - 1)
}
