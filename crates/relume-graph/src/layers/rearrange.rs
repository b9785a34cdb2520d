//! Layers that put the data in another order, or repeat it.

use relume_formats::ncnn::Parameters;

use super::{Rule, axes, choose};
use crate::Checked;
use crate::plan::{Plan, Value};

pub fn permute(p: &Parameters) -> Checked<Rule> {
    let number = p.size(0, 0)?;
    Rule::single(move |_, x, _| {
        let (mut left, mut orders) = ((0..x.rank()).collect::<Vec<_>>(), (1..=x.rank()).product::<usize>());
        if x.rank() > 1 && number >= orders {
            return Err(format!("there is no order {number} of {} axes", x.rank()));
        }
        // Orders are numbered as in a dictionary, so the digits of the number in factorial base pick the axes.
        let pick = |remaining| {
            orders /= remaining;
            left.remove(number / orders % remaining)
        };
        Ok(x.permuted(&(1..=x.rank()).rev().map(pick).collect::<Vec<_>>()))
    })
}

pub fn tile(p: &Parameters) -> Checked<Rule> {
    let (axis, times) = (p.int(0, 0)?, p.count(1, 1)?);
    let repeats = p.ints(2)?.iter().map(|&times| usize::try_from(times).ok().filter(|&times| times > 0));
    let repeats: Vec<_> = repeats.collect::<Option<_>>().ok_or("parameter 2 must hold counts of 1 or more")?;
    axes::blob_shape(repeats.iter().copied())?;
    Rule::single(move |plan, x, _| {
        let x = x.raised(x.rank().max(repeats.len()));
        let counts = match &repeats[..] {
            [] => vec![(axes::axis(axis, x.rank())?, times)],
            _ => (x.rank() - repeats.len()..).zip(repeats.iter().copied()).collect(),
        };
        counts.into_iter().try_fold(x, |x, (axis, times)| plan.repeat(x, axis, x.shape()[axis], times))
    })
}

/// Copies `cut`, whose axes are those of an image cut up and in its order, to an image of this shape.
fn as_blob(plan: &mut Plan, cut: Value, image: [usize; 3]) -> Checked<Value> {
    Ok(plan.reshape(cut, &image)?.permuted(&[2, 0, 1]))
}

pub fn shuffle_channels(p: &Parameters) -> Checked<Rule> {
    let (group, is_reversed) = (p.count(0, 1)?, p.flag(1, false)?);
    Rule::single(move |plan, x, _| {
        let [channels, height, width] = axes::three_axes(x)?;
        if !channels.is_multiple_of(group) {
            return Err(format!("it wants channels that make {group} groups"));
        }
        let groups = if is_reversed { channels / group } else { group };
        let cut = x.viewed(&[groups, channels / groups, height, width]).permuted(&[2, 3, 1, 0]);
        as_blob(plan, cut, [height, width, channels])
    })
}

pub fn pixel_shuffle(p: &Parameters) -> Checked<Rule> {
    let (side, is_cell_outermost) = (p.count(0, 1)?, choose(p, 1, &[false, true])?);
    Rule::single(move |plan, x, _| {
        let [channels, height, width] = axes::three_axes(x)?;
        if !channels.is_multiple_of(side * side) {
            return Err(format!("it wants a multiple of {} channels", side * side));
        }
        let channels = channels / (side * side);
        let cut = match is_cell_outermost {
            true => x.viewed(&[side, side, channels, height, width]).permuted(&[3, 0, 4, 1, 2]),
            false => x.viewed(&[channels, side, side, height, width]).permuted(&[3, 1, 4, 2, 0]),
        };
        as_blob(plan, cut, [height * side, width * side, channels])
    })
}

/// The inverse of PixelShuffle.
pub fn reorg(p: &Parameters) -> Checked<Rule> {
    let (side, is_cell_outermost) = (p.count(0, 1)?, choose(p, 1, &[false, true])?);
    Rule::single(move |plan, x, _| {
        let [channels, height, width] = axes::three_axes(x)?;
        let [height, width] = [height / side, width / side];
        if height == 0 || width == 0 {
            return Err(format!("it wants at least {side} × {side} pixels"));
        }
        let cells = x.sliced(1, 0..height * side).sliced(2, 0..width * side);
        let order = if is_cell_outermost { [1, 3, 2, 4, 0] } else { [1, 3, 0, 2, 4] };
        let cut = cells.viewed(&[channels, height, side, width, side]).permuted(&order);
        as_blob(plan, cut, [height, width, channels * side * side])
    })
}
