//! Layers that join blobs, cut them up, or add margins.

use relume_formats::ncnn::Parameters;

use super::axes::{self, Letter, UNSET};
use super::expression::Expressions;
use super::{ANY, Rule, choose};
use crate::Checked;
use crate::plan::{Value, check_size};

pub fn concatenate(p: &Parameters) -> Checked<Rule> {
    let axis = p.int(0, 0)?;
    Rule::joining(ANY, move |plan, pieces, _| {
        let axis = axes::axis(axis, pieces[0].rank())?;
        let agrees = |x: &Value| x.rank() == pieces[0].rank() && x.shape_with(axis, 1) == pieces[0].shape_with(axis, 1);
        match pieces.iter().all(agrees) {
            true => plan.concatenate(pieces, axis),
            false => Err(format!("it wants blobs that differ only on axis {axis}")),
        }
    })
}

/// A range of an axis, if it lies within it and is not empty.
fn cut(x: Value, axis: usize, start: i64, end: i64) -> Checked<Value> {
    match 0 <= start && start < end && end <= x.shape()[axis] as i64 {
        true => Ok(x.sliced(axis, start as usize..end as usize)),
        false => Err(format!("axis {axis} has no part from {start} up to {end}")),
    }
}

pub fn slice(p: &Parameters, tops: usize) -> Checked<Rule> {
    let (sizes, axis, cuts) = (p.ints(0)?.to_vec(), p.int(1, 0)?, p.ints(2)?.to_vec());
    let pieces = if cuts.is_empty() { sizes.len() } else { cuts.len() + 1 };
    Rule::new(1..=1, pieces..=pieces, move |_, x, _| {
        let (x, axis) = (x[0], axes::axis(axis, x[0].rank())?);
        let (length, mut end) = (x.shape()[axis] as i64, 0);
        let piece = |index: usize| {
            let start = end;
            end = match cuts.get(index) {
                Some(&at) => i64::from(at) + if at < 0 { length } else { 0 },
                None if !cuts.is_empty() => length,
                None if sizes[index] == UNSET => start + (length - start) / (tops - index) as i64,
                None => start + i64::from(sizes[index]),
            };
            cut(x, axis, start, end)
        };
        (0..tops).map(piece).collect()
    })
}

pub fn crop(p: &Parameters, bottoms: usize) -> Checked<Rule> {
    if let (Some(starts), Some(ends)) = (p.text(19)?, p.text(20)?) {
        let parse = |text| Expressions::parse(text, bottoms);
        let (starts, ends, axes) = (parse(starts)?, parse(ends)?, p.text(21)?.map(parse).transpose()?);
        return Rule::joining(ANY, move |_, x, _| {
            let axes = axes.as_ref().map_or(Ok(Vec::new()), |axes| axes.evaluate(x))?;
            crop_ranges(x[0], &starts.evaluate(x)?, &ends.evaluate(x)?, &axes)
        });
    }
    let [starts, ends, axes] = [p.ints(9)?.to_vec(), p.ints(10)?.to_vec(), p.ints(11)?.to_vec()];
    if !starts.is_empty() && !ends.is_empty() {
        return Rule::single(move |_, x, _| crop_ranges(x, &starts, &ends, &axes));
    }

    let ids = [(Letter::W, [0, 3, 6]), (Letter::H, [1, 4, 7]), (Letter::C, [2, 5, 8]), (Letter::D, [13, 14, 15])];
    let read = |(letter, [offset, size, margin]): (Letter, [u8; 3])| {
        Ok((letter, p.size(offset, 0)? as i64, p.int(size, UNSET)?, p.size(margin, 0)? as i64))
    };
    let letters = ids.into_iter().map(read).collect::<Checked<Vec<_>>>()?;
    Rule::joining(1..=2, move |_, bottoms, _| {
        letters.iter().try_fold(bottoms[0], |x, &(letter, offset, size, margin)| {
            let Some(axis) = letter.axis(x) else { return Ok(x) };
            let far_end = x.shape()[axis] as i64 - margin;
            let end = match bottoms.get(1) {
                Some(like) if letter == Letter::C && like.rank() < x.rank() => offset + x.shape()[axis] as i64,
                Some(&like) => offset + letter.size(like) as i64,
                None if size == UNSET => far_end,
                None => far_end.min(offset + i64::from(size)),
            };
            cut(x, axis, offset, end)
        })
    })
}

fn crop_ranges(whole: Value, starts: &[i32], ends: &[i32], axes: &[i32]) -> Checked<Value> {
    if starts.len() != ends.len() || ![0, starts.len()].contains(&axes.len()) {
        return Err(format!("it has {} starts, {} ends and {} axes", starts.len(), ends.len(), axes.len()));
    }
    (0..starts.len()).try_fold(whole, |x, index| {
        let axis = axes::axis(axes.get(index).copied().unwrap_or(index as i32), x.rank())?;
        let length = x.shape()[axis] as i64;
        let start = match starts[index] {
            UNSET => 0,
            start => i64::from(start) + if start < 0 { length } else { 0 },
        };
        let end = match ends[index] {
            UNSET => length,
            end => length.min(i64::from(end) + if end <= 0 { length } else { 0 }),
        };
        cut(x, axis, start, end)
    })
}

#[derive(Clone, Copy)]
enum Margin {
    Constant,
    Edge,
    Mirror,
}

pub fn pad(p: &Parameters) -> Checked<Rule> {
    let (margin, value) = (choose(p, 4, &[Margin::Constant, Margin::Edge, Margin::Mirror])?, p.float(5, 0.0)?);
    let pair = |before, after| Checked::Ok([p.size(before, 0)?, p.size(after, 0)?]);
    let innermost_first = [pair(2, 3)?, pair(0, 1)?, pair(7, 8)?];
    Rule::single(move |plan, x, weights| {
        let padded_axes: Vec<_> = (0..x.rank()).rev().zip(innermost_first).collect();
        let mut shape = x.shape().to_vec();
        padded_axes.iter().for_each(|&(axis, [before, after])| shape[axis] += before + after);
        check_size(&shape)?;
        let fill = match weights.first().filter(|_| x.rank() > 2) {
            Some(values) if values.elements() < shape[0] => {
                return Err(format!("it has values for {} channels, and not {}", values.elements(), shape[0]));
            }
            Some(values) => values.sliced(0, 0..shape[0]).extended(x.rank()),
            None => plan.scalar(value, x.rank()),
        };
        let fill = fill.stretched(&shape);

        padded_axes.into_iter().rev().try_fold(x, |x, (axis, [before, after])| {
            let length = x.shape()[axis];
            let line = |position: usize| x.sliced(axis, position..position + 1);
            let side = |start: usize, count: usize, edge: usize| match margin {
                _ if count == 0 => Ok(Vec::new()),
                Margin::Constant => {
                    let inner = (axis + 1..x.rank()).fold(fill, |fill, inner| fill.sliced(inner, 0..x.shape()[inner]));
                    Ok(vec![inner.sliced(axis, start..start + count)])
                }
                Margin::Edge => Ok(vec![line(edge).stretched(&x.shape_with(axis, count))]),
                Margin::Mirror if count >= length => Err(format!("axis {axis} is too short to mirror {count} cells")),
                Margin::Mirror if start == 0 => Ok((1..=count).rev().map(line).collect()),
                Margin::Mirror => Ok((edge - count..edge).rev().map(line).collect()),
            };
            let pieces = [side(0, before, 0)?, vec![x], side(before + length, after, length - 1)?].concat();
            plan.concatenate(&pieces, axis)
        })
    })
}
