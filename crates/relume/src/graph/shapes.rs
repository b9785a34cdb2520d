//! Planning for the shapes at hand, and finding one that fits where those do not.

use std::time::{Duration, Instant};

use relume_graph::{Interpreter, Plan};

use super::Interpreted;
use crate::{Result, message, setting};

const LONGEST_SEARCH: Duration = Duration::from_secs(2);
const LARGEST_TRIED: usize = 2048;
const MOST_INPUTS_TRIED: usize = 4;

impl Interpreted<'_> {
    /// An error says which shape the graph was exported for, and `of_pictures` how to resize to that.
    pub(super) fn plan(&self, interpreter: &Interpreter<'_>, shapes: &[Vec<usize>], of_pictures: bool) -> Result<Plan> {
        interpreter.plan(shapes).map_err(|cause| {
            let (declared, words) = (declared(interpreter, shapes), "the graph was exported for");
            let found = || {
                Some((search(interpreter, shapes)?, "the graph does not say what it was exported for, but it takes"))
            };
            let Some((fitting, words)) = declared.map(|shapes| (shapes, words)).or_else(found) else {
                return self.misuse(cause);
            };
            let changed = (0..shapes.len()).filter(|&index| shapes[index] != fitting[index]);
            let listed =
                changed.clone().map(|index| format!("{:?} {:?}", interpreter.inputs()[index].blob, fitting[index]));
            let error = self.misuse(format!("{cause}; {words} {}", Vec::from_iter(listed).join(", ")));
            match changed.map(|index| (&shapes[index][..], &fitting[index][..])).next() {
                Some((&[given, ..], &[channels @ (1 | 3), height, width])) if of_pictures => {
                    let resize = setting("resize").to(format!("{width}x{height}"));
                    let colours = setting("channels").to(if channels == 1 { "grey" } else { "rgb" });
                    error.remedy(if given == channels {
                        message!("use {}", resize)
                    } else {
                        message!("use {} {}", resize, colours)
                    })
                }
                _ => error,
            }
        })
    }
}

/// The shapes that the `Input` layers state, if they are right.
fn declared(interpreter: &Interpreter<'_>, given: &[Vec<usize>]) -> Option<Vec<Vec<usize>>> {
    let own = interpreter.inputs().iter().zip(given).map(|(input, given)| {
        input.layer.declared_shape().filter(|_| input.layer.kind == "Input").unwrap_or_else(|| given.clone())
    });
    Some(Vec::from_iter(own)).filter(|shapes| interpreter.plan(shapes).is_ok())
}

/// pnnx states no shapes, yet writes the sizes that follow from them into its layers. This tries others for one input at
/// a time. Padding lets neighbouring sizes through too, so the roundest come first.
fn search(interpreter: &Interpreter<'_>, given: &[Vec<usize>]) -> Option<Vec<Vec<usize>>> {
    let mut sizes = Vec::from_iter(1..=LARGEST_TRIED);
    sizes.sort_by_key(|size| std::cmp::Reverse(size.trailing_zeros().min(5)));
    let (mut whole, mut by_axis) = (Vec::new(), Vec::new());
    for (index, shape) in given.iter().enumerate().take(MOST_INPUTS_TRIED) {
        match shape[..] {
            [1, _, _, _] => whole.push((index, shape[1..].to_vec())),
            [own, _, _] => {
                let channels = [own, if own == 3 { 1 } else { 3 }];
                whole.extend(
                    sizes.iter().flat_map(|&side| channels.map(|channels| (index, vec![channels, side, side]))),
                );
            }
            _ => {}
        }
        for &size in &sizes {
            by_axis
                .extend((0..shape.len()).map(|axis| (index, [&shape[..axis], &[size], &shape[axis + 1..]].concat())));
        }
    }
    let candidates = whole
        .into_iter()
        .chain(by_axis)
        .map(|(index, shape)| [&given[..index], &[shape], &given[index + 1..]].concat());
    let start = Instant::now();
    candidates.take_while(|_| start.elapsed() < LONGEST_SEARCH).find(|shapes| interpreter.plan(shapes).is_ok())
}
