//! Attention, and rotary positions.

use relume_compute::array::Operator::{Add, Multiply, Subtract};
use relume_compute::array::{Function, Normalisation};
use relume_formats::ncnn::{Parameters, has_int8_matrices};

use super::projection::{Projection, Quantised};
use super::{Rule, axes};
use crate::Checked;
use crate::plan::{Plan, Value};

/// `softmax(scale · q·kᵀ + mask) · v`, of `[heads, tokens, width]`. Consecutive query heads share keys and values.
fn attend(plan: &mut Plan, [q, k, v]: [Value; 3], scale: f32, mask: Option<Value>, is_int8: bool) -> Checked<Value> {
    let ([heads, queries, width], [groups, keys, _]) = (axes::three_axes(q)?, axes::three_axes(k)?);
    if !heads.is_multiple_of(groups) || k.width() != width || axes::three_axes(v)?[..2] != [groups, keys] {
        return Err("its queries, keys and values do not fit together".into());
    }
    let grouped = |x: Value| x.viewed(&[groups, x.shape()[0] / groups, x.shape()[1], x.width()]);
    // In int8, each row of `a` has a scale, and each head of `b`.
    let multiply = |plan: &mut Plan, a: Value, b: Value| {
        if !is_int8 {
            return plan.multiply(a, b);
        }
        let (a, b) = (Quantised::new(plan, a, 1)?, Quantised::new(plan, b, 2)?);
        a.times(plan, b)
    };
    let scores = multiply(plan, grouped(q), grouped(k).transposed())?.viewed(&[heads, queries, keys]);
    let mut scores = plan.apply(scores, &[Function::Affine(scale, 0.0)])?;
    if let Some(mask) = mask {
        if ![&[queries, keys][..], &[1, queries, keys], &[heads, queries, keys]].contains(&mask.shape()) {
            return Err(format!("it wants a mask of {:?}, or one for each of {heads} heads", [queries, keys]));
        }
        scores = plan.combine(Add, scores, mask.raised(3))?;
    }
    let weights = plan.normalise(scores, keys, Normalisation::Softmax)?;
    Ok(multiply(plan, grouped(weights), grouped(v))?.viewed(&[heads, queries, v.width()]))
}

/// The keys and the values of a cache, from the bottoms that follow all others.
fn cache(rest: &[Value]) -> Checked<[Option<Value>; 2]> {
    match *rest {
        [] => Ok([None; 2]),
        [keys, values] => Ok([Some(keys), Some(values)]),
        _ => Err("it wants both the keys and the values of its cache, or neither".into()),
    }
}

/// Puts the new tokens after the cached ones, along the second axis.
fn append(plan: &mut Plan, past: Option<Value>, new: Value) -> Checked<Value> {
    let Some(past) = past else { return Ok(new) };
    if past.rank() != new.rank() || past.rank() < 2 || past.shape_with(1, 1) != new.shape_with(1, 1) {
        return Err(format!("its cache must be like {:?}, but for the tokens on the second axis", new.shape()));
    }
    plan.concatenate(&[past, new], 1)
}

pub fn multi_head(p: &Parameters, bottoms: usize) -> Checked<Rule> {
    let (width, heads, masks) = (p.count(0, 0)?, p.count(1, 1)?, usize::from(p.flag(5, false)?));
    if !width.is_multiple_of(heads) {
        return Err(format!("its width of {width} does not make {heads} heads"));
    }
    let scale = p.float(6, ((width / heads) as f32).sqrt().recip())?;
    let (caches, is_int8) = (2 * usize::from(p.flag(7, false)?), has_int8_matrices(p)?);
    let rule = Rule::new(1 + masks + caches..=3 + masks + caches, 1 + caches..=1 + caches, move |plan, x, arrays| {
        let (sources, rest) = x.split_at(bottoms - masks - caches);
        let (mask, past) = (rest[..masks].first().copied(), cache(&rest[masks..])?);
        let project = |plan: &mut Plan, index: usize, x: Value| {
            // The scales follow all matrices and biases.
            let projection = Projection { matrix: arrays[2 * index], scales: is_int8.then(|| arrays[8 + index]) };
            projection.apply(plan, x.raised(x.rank().max(2)), index == 3, Some(arrays[2 * index + 1]))
        };
        // A cache is [width, tokens]. That of cross-attention stands for the keys and values, and does not grow.
        let mut memory = Vec::new();
        for (index, past) in [1, 2].into_iter().zip(past) {
            memory.push(match past.filter(|_| sources.len() > 1) {
                Some(past) if past.rank() == 2 && past.shape()[0] == width => past,
                Some(_) => return Err(format!("its cache must be [{width}, tokens]")),
                None => {
                    let new = project(plan, index, sources[index.min(sources.len() - 1)])?;
                    append(plan, past, new.transposed())?
                }
            });
        }
        let by_head = |y: Value| y.viewed(&[y.shape()[0], heads, width / heads]).swapped(0, 1);
        let projected = [project(plan, 0, sources[0])?, memory[0].transposed(), memory[1].transposed()].map(by_head);
        let attended = attend(plan, projected, scale, mask, is_int8)?.swapped(0, 1);
        let rows = plan.reshape(attended, &[attended.shape()[0], width])?;
        Ok(vec![project(plan, 3, rows)?, memory[0], memory[1]])
    });
    Ok(Rule { caches, ..rule? })
}

pub fn scaled_dot_product(p: &Parameters) -> Checked<Rule> {
    let (masks, scale, is_int8) = (usize::from(p.flag(5, false)?), p.float(6, 0.0)?, p.flag(18, false)?);
    let caches = 2 * usize::from(p.flag(7, false)?);
    let rule = Rule::new(3 + masks + caches..=3 + masks + caches, 1 + caches..=1 + caches, move |plan, x, _| {
        let scale = if scale == 0.0 { (x[0].width() as f32).sqrt().recip() } else { scale };
        let [past_keys, past_values] = cache(&x[3 + masks..])?;
        let (keys, values) = (append(plan, past_keys, x[1])?, append(plan, past_values, x[2])?);
        Ok(vec![attend(plan, [x[0], keys, values], scale, x[3..][..masks].first().copied(), is_int8)?, keys, values])
    });
    Ok(Rule { caches, ..rule? })
}

pub fn rotary(p: &Parameters) -> Checked<Rule> {
    let is_interleaved = p.flag(0, false)?;
    Rule::joining(3..=3, move |plan, bottoms, _| {
        let (x, [heads, tokens, width]) = (bottoms[0], axes::three_axes(bottoms[0])?);
        let half = width / 2;
        let fits =
            |angles: &Value| [half, width].contains(&angles.width()) && angles.elements() / angles.width() >= tokens;
        if width % 2 == 1 || !bottoms[1..].iter().all(fits) {
            return Err(format!("it wants an even width, and cosines and sines of {:?}", [tokens, half]));
        }
        // The two of a pair differ on this axis.
        let axis = if is_interleaved { 3 } else { 2 };
        let paired = |heads, two| if is_interleaved { [heads, tokens, half, two] } else { [heads, tokens, two, half] };
        let [a, b] = [0, 1].map(|index| x.viewed(&paired(heads, 2)).part(axis, index, 2));
        let mut turned = Vec::new();
        for (index, (operator, own, other)) in [(Subtract, a, b), (Add, b, a)].into_iter().enumerate() {
            let mut times = |factor: Value, angles: Value| {
                let rows = plan.reshape(angles, &[angles.elements() / angles.width(), angles.width()])?;
                let start = if rows.width() == width && !is_interleaved { index * half } else { 0 };
                let angles = rows.sliced(0, 0..tokens).sliced(1, start..start + half);
                plan.combine(Multiply, angles.viewed(&paired(1, 1)), factor)
            };
            let (along, across) = (times(own, bottoms[1])?, times(other, bottoms[2])?);
            turned.push(plan.combine(operator, along, across)?);
        }
        let pairs = plan.concatenate(&turned, axis)?;
        plan.reshape(pairs, x.shape())
    })
}
