//! Attention, and rotary positions.

use relume_compute::array::Operator::{Add, Multiply, Subtract};
use relume_compute::array::{Function, Normalisation};
use relume_formats::ncnn::Parameters;

use super::{Rule, axes};
use crate::Checked;
use crate::plan::{Plan, Value};

/// `softmax(scale · q·kᵀ + mask) · v`, of `[heads, tokens, width]`. Consecutive query heads share keys and values.
fn attend(plan: &mut Plan, [q, k, v]: [Value; 3], scale: f32, mask: Option<Value>) -> Checked<Value> {
    let ([heads, queries, width], [groups, keys, _]) = (axes::three_axes(q)?, axes::three_axes(k)?);
    if !heads.is_multiple_of(groups) || k.width() != width || axes::three_axes(v)?[..2] != [groups, keys] {
        return Err("its queries, keys and values do not fit together".into());
    }
    let grouped = |x: Value| x.viewed(&[groups, x.shape()[0] / groups, x.shape()[1], x.width()]);
    let scores = plan.multiply(grouped(q), grouped(k).transposed())?.viewed(&[heads, queries, keys]);
    let mut scores = plan.apply(scores, &[Function::Affine(scale, 0.0)])?;
    if let Some(mask) = mask {
        if ![&[queries, keys][..], &[1, queries, keys], &[heads, queries, keys]].contains(&mask.shape()) {
            return Err(format!("it wants a mask of {:?}, or one for each of {heads} heads", [queries, keys]));
        }
        scores = plan.combine(Add, scores, mask.raised(3))?;
    }
    let weights = plan.normalise(scores, keys, Normalisation::Softmax)?;
    Ok(plan.multiply(grouped(weights), grouped(v))?.viewed(&[heads, queries, v.width()]))
}

pub fn multi_head(p: &Parameters) -> Checked<Rule> {
    let (width, heads, masks) = (p.count(0, 0)?, p.count(1, 1)?, usize::from(p.flag(5, false)?));
    if !width.is_multiple_of(heads) {
        return Err(format!("its width of {width} does not make {heads} heads"));
    }
    let scale = p.float(6, ((width / heads) as f32).sqrt().recip())?;
    Rule::joining(1 + masks..=3 + masks, move |plan, bottoms, weights| {
        let (sources, mask) = bottoms.split_at(bottoms.len() - masks);
        let mut project = |index: usize| {
            let x = sources[index.min(sources.len() - 1)];
            let y = plan.linear(x.raised(x.rank().max(2)), weights[2 * index], Some(weights[2 * index + 1]))?;
            Checked::Ok(y.viewed(&[y.shape()[0], heads, width / heads]).swapped(0, 1))
        };
        let projected = [project(0)?, project(1)?, project(2)?];
        let attended = attend(plan, projected, scale, mask.first().copied())?.swapped(0, 1);
        let rows = plan.reshape(attended, &[attended.shape()[0], width])?;
        plan.linear(rows, weights[6], Some(weights[7]))
    })
}

pub fn scaled_dot_product(p: &Parameters) -> Checked<Rule> {
    let (bottoms, scale) = (3 + usize::from(p.flag(5, false)?), p.float(6, 0.0)?);
    Rule::joining(bottoms..=bottoms, move |plan, x, _| {
        let scale = if scale == 0.0 { (x[0].width() as f32).sqrt().recip() } else { scale };
        attend(plan, [x[0], x[1], x[2]], scale, x.get(3).copied())
    })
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
