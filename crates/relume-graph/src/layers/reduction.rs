//! Sums and their like, over any axes.

use relume_compute::array::{Fold, Function, Operator, Reduce};
use relume_formats::ncnn::Parameters;

use super::elementwise::{ABS, LN, SQRT};
use super::{Rule, axes, choose, pooling};
use crate::Checked;
use crate::plan::{Plan, Value};

#[derive(Clone, Copy)]
enum Reduction {
    /// What is applied before it, the fold, and what is applied after.
    Folding(&'static [Function], Fold, &'static [Function]),
    Mean,
    LogSumExp,
}

const REDUCTIONS: [Reduction; 11] = [
    Reduction::Folding(&[], Fold::Sum, &[]),
    Reduction::Folding(&[ABS], Fold::Sum, &[]),
    Reduction::Folding(&[Function::Square], Fold::Sum, &[]),
    Reduction::Mean,
    Reduction::Folding(&[], Fold::Max, &[]),
    Reduction::Folding(&[], Fold::Min, &[]),
    Reduction::Folding(&[], Fold::Product, &[]),
    Reduction::Folding(&[ABS], Fold::Sum, &[]),
    Reduction::Folding(&[Function::Square], Fold::Sum, &[SQRT]),
    Reduction::Folding(&[], Fold::Sum, &[LN]),
    Reduction::LogSumExp,
];

pub fn reduction(p: &Parameters) -> Checked<Rule> {
    let (reduction, takes_all, coefficient) = (choose(p, 0, &REDUCTIONS)?, p.flag(1, true)?, p.float(2, 1.0)?);
    let (listed, keeps_axes) = (p.ints(3)?.to_vec(), p.flag(4, false)?);
    if !listed.is_empty() && !p.flag(5, false)? {
        return Err("it has axes without 5=1, from before the meaning of those changed; convert it again".into());
    }
    Rule::single(move |plan, x, _| {
        let mut is_reduced = vec![takes_all; x.rank()];
        for &number in listed.iter().filter(|_| !takes_all) {
            is_reduced[axes::axis(number, x.rank())?] = true;
        }
        let (reduced, kept): (Vec<_>, Vec<_>) = (0..x.rank()).partition(|&axis| is_reduced[axis]);
        let y = if matches!(reduction, Reduction::Mean) && reduced == [1, 2] && kept == [0] && x.view.is_adjacent(0) {
            pooling::global(plan, x.permuted(&[1, 2, 0]), Reduce::Sum)?
        } else {
            let length: usize = reduced.iter().map(|&axis| x.shape()[axis]).product();
            let rows = plan.reshape(x.permuted(&[kept, reduced].concat()), &[x.elements() / length, length])?;
            reduce_rows(plan, rows, reduction)?
        };
        let sizes = x.shape().iter().zip(is_reduced);
        let sizes =
            sizes.filter_map(|(&size, is_reduced)| if is_reduced { keeps_axes.then_some(1) } else { Some(size) });
        plan.apply(y.viewed(&axes::blob_shape(sizes)?), &[Function::Affine(coefficient, 0.0)])
    })
}

fn reduce_rows(plan: &mut Plan, rows: Value, reduction: Reduction) -> Checked<Value> {
    let mut folding = |rows, before: &[Function], fold, after: &[Function]| {
        let terms = plan.apply(rows, before)?;
        let folded = plan.fold(terms, fold)?;
        plan.apply(folded, after)
    };
    match reduction {
        Reduction::Folding(before, fold, after) => folding(rows, before, fold, after),
        Reduction::Mean => folding(rows, &[], Fold::Sum, &[Function::Affine((rows.width() as f32).recip(), 0.0)]),
        Reduction::LogSumExp => {
            let most = folding(rows, &[], Fold::Max, &[Function::Clamp(f32::MIN, f32::MAX)])?;
            let shifted = plan.combine(Operator::Subtract, rows, most)?;
            let rest = reduce_rows(plan, shifted, Reduction::Folding(&[Function::Exp], Fold::Sum, &[LN]))?;
            plan.combine(Operator::Add, rest, most)
        }
    }
}
