//! Layers that move or sum values along their indices.

use relume_compute::array::Reduce;
use relume_formats::ncnn::Parameters;

use super::Rule;
use super::axes::{self, Letter, UNSET};
use crate::Checked;
use crate::plan::Value;

pub fn flip(p: &Parameters) -> Checked<Rule> {
    let listed = p.ints(0)?.to_vec();
    Rule::single(move |plan, x, _| {
        let flipped = listed.iter().map(|&number| axes::axis(number, x.rank())).collect::<Checked<Vec<_>>>()?;
        (0..x.rank()).filter(|axis| flipped.contains(axis)).try_fold(x, |x, axis| {
            let length = x.shape()[axis];
            plan.resample_axis(x, axis, Reduce::Sum, axes::taps(length, |at| [(length - 1 - at, 1.0)].into_iter())?)
        })
    })
}

/// The first bottom, with the second written over a part of it.
pub fn copy_to(p: &Parameters) -> Checked<Rule> {
    let (starts, listed) = (p.ints(9)?.to_vec(), p.ints(11)?.to_vec());
    let offsets = [
        (Letter::W, p.size(0, 0)?),
        (Letter::H, p.size(1, 0)?),
        (Letter::C, p.size(2, 0)?),
        (Letter::D, p.size(13, 0)?),
    ];
    Rule::joining(2..=2, move |plan, x, _| {
        let (whole, part, rank) = (x[0], x[1], x[0].rank());
        if part.shape() == whole.shape() {
            return Ok(part);
        }
        let mut corner = vec![0; rank];
        for (letter, offset) in offsets.into_iter().filter(|_| starts.is_empty()) {
            letter.axis(whole).into_iter().for_each(|axis| corner[axis] = offset as i64);
        }
        for (index, &start) in starts.iter().enumerate() {
            let axis = axes::axis(listed.get(index).copied().unwrap_or(index as i32), rank)?;
            corner[axis] = match start {
                UNSET => 0,
                _ => i64::from(start) + if start < 0 { whole.shape()[axis] as i64 } else { 0 },
            };
        }
        let part = part.raised(rank.max(part.rank()));
        let fits = |axis: usize| corner[axis] >= 0 && corner[axis] as usize + part.shape()[axis] <= whole.shape()[axis];
        if part.rank() != rank || !(0..rank).all(fits) {
            return Err(format!("the second does not fit into the first at {corner:?}"));
        }
        // From the innermost axis outwards, what is written so far is put between what lies before and after it.
        (0..rank).rev().try_fold(part, |inner, axis| {
            let span = |axis: usize| corner[axis] as usize..corner[axis] as usize + part.shape()[axis];
            let slab = (0..axis).fold(whole, |slab, outer| slab.sliced(outer, span(outer)));
            let [before, after] = [0..span(axis).start, span(axis).end..whole.shape()[axis]]
                .map(|range| (!range.is_empty()).then(|| slab.sliced(axis, range)));
            plan.concatenate(&[before.as_slice(), &[inner], after.as_slice()].concat(), axis)
        })
    })
}

/// A vector as a diagonal of a square, or that diagonal of a matrix.
pub fn diagonal(p: &Parameters) -> Checked<Rule> {
    let number = p.int(0, 0)?;
    let [row, column] = [number.min(0), number.max(0)].map(|shift| shift.unsigned_abs() as usize);
    Rule::single(move |plan, x, _| match *x.shape() {
        [length] => {
            let side = length + row + column;
            plan.routine("diagonal", &[x], &[side, side], move |x, out| {
                out.fill(0.0);
                out[row * side + column..].iter_mut().step_by(side + 1).zip(x[0]).for_each(|(out, x)| *out = *x);
            })
        }
        [height, width] => {
            let length = height.saturating_sub(row).min(width.saturating_sub(column));
            plan.routine("diagonal", &[x], &[length], move |x, out| {
                out.iter_mut()
                    .zip(x[0][row * width + column..].iter().step_by(width + 1))
                    .for_each(|(out, x)| *out = *x);
            })
        }
        _ => Err("it wants a vector or a matrix".into()),
    })
}

pub fn cumulative_sum(p: &Parameters) -> Checked<Rule> {
    let number = p.int(0, 0)?;
    Rule::single(move |plan, x: Value, _| {
        let axis = if x.rank() == 1 { 0 } else { axes::axis(number, x.rank())? };
        let (length, step) = (x.shape()[axis], x.shape()[axis + 1..].iter().product::<usize>());
        plan.routine("cumulative sum", &[x], x.shape(), move |x, out| {
            out.copy_from_slice(x[0]);
            for run in out.chunks_exact_mut(length * step) {
                (step..run.len()).for_each(|at| run[at] += run[at - step]);
            }
        })
    })
}
