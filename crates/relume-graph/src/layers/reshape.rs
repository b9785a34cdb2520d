//! Layers that keep the C order of the data.

use relume_formats::ncnn::Parameters;
use relume_tensor::element_count;

use super::axes::{self, Letter, UNSET};
use super::expression::Expressions;
use super::{ANY, Rule};
use crate::Checked;
use crate::plan::{Plan, Value};

/// The parameter that gives a letter's size or flag.
fn id(letter: Letter) -> u8 {
    match letter {
        Letter::W => 0,
        Letter::H => 1,
        Letter::C => 2,
        Letter::D => 11,
    }
}

pub fn reshape(p: &Parameters, bottoms: usize) -> Checked<Rule> {
    const NO_BATCH: i32 = 233;
    if [p.int(12, NO_BATCH)?, p.int(13, NO_BATCH)?] != [NO_BATCH; 2] {
        return Err("batch axes (parameters 12 and 13) are not supported".into());
    }
    if let Some(text) = p.text(6)? {
        let sizes = Expressions::parse(text, bottoms)?;
        axes::blob_shape(0..sizes.len())?;
        return Rule::joining(ANY, move |plan, x, _| {
            to_sizes(plan, x[0], &sizes.evaluate(x)?.into_iter().rev().collect::<Vec<_>>())
        });
    }
    let given = [Letter::W, Letter::H, Letter::C, Letter::D].into_iter();
    let rank = given.take_while(|&letter| p.int(id(letter), UNSET) != Ok(UNSET)).count();
    if rank == 0 {
        return Err("parameter 0 is missing".into());
    }
    let sizes = Letter::all(rank).iter().map(|&letter| p.int(id(letter), UNSET)).collect::<Checked<Vec<_>>>()?;
    Rule::single(move |plan, x, _| to_sizes(plan, x, &sizes))
}

/// A size of 0 is the blob's own for that letter, and one of -1 is what remains.
fn to_sizes(plan: &mut Plan, x: Value, sizes: &[i32]) -> Checked<Value> {
    let size = |(&size, letter): (&i32, &Letter)| if size == 0 { letter.size(x) } else { size.unsigned_abs() as usize };
    let mut shape: Vec<_> = sizes.iter().zip(Letter::all(sizes.len())).map(size).collect();
    if let Some(rest) = sizes.iter().position(|&size| size == -1) {
        shape[rest] = element_count(&shape).map_or(0, |others| x.elements() / others);
    }
    let is_sound = sizes.iter().filter(|&&size| size < 0).map(|&size| i64::from(size)).sum::<i64>() >= -1;
    match is_sound && element_count(&shape) == Some(x.elements()) {
        true => plan.reshape(x, &shape),
        false => Err(format!("its {} values do not make the shape {sizes:?}", x.elements())),
    }
}

pub fn squeeze(p: &Parameters) -> Checked<Rule> {
    let listed = p.ints(3)?.to_vec();
    let flags = Letter::all(4).iter().map(|&letter| Ok(p.flag(id(letter), false)?.then_some(letter)));
    let flagged: Vec<_> = flags.filter_map(Result::transpose).collect::<Checked<_>>()?;
    Rule::single(move |_, x, _| {
        let dropped: Vec<_> = match &listed[..] {
            [] => flagged.iter().filter_map(|letter| letter.axis(x)).collect(),
            _ => listed.iter().map(|&number| axes::axis(number, x.rank())).collect::<Checked<_>>()?,
        };
        let kept = x.shape().iter().enumerate().filter(|&(axis, &size)| size > 1 || !dropped.contains(&axis));
        Ok(x.viewed(&axes::blob_shape(kept.map(|(_, &size)| size))?))
    })
}

pub fn expand(p: &Parameters) -> Checked<Rule> {
    let listed = p.ints(3)?.to_vec();
    Rule::single(move |_, x, _| {
        let mut is_new = vec![false; x.rank() + listed.len()];
        for &number in &listed {
            let axis = axes::axis(number, is_new.len())?;
            if std::mem::replace(&mut is_new[axis], true) {
                return Err(format!("it adds axis {axis} twice"));
            }
        }
        let mut own = x.shape().iter().copied();
        let sizes = is_new.into_iter().filter_map(|is_new| if is_new { Some(1) } else { own.next() });
        Ok(x.viewed(&axes::blob_shape(sizes)?))
    })
}
