//! Interp, which is torch's `interpolate`.

use relume_compute::array::{Reduce, Taps};
use relume_formats::ncnn::Parameters;

use super::axes::{self, Letter, Space};
use super::expression::Expressions;
use super::{ANY, Rule};
use crate::Checked;
use crate::plan::{Value, check_size};

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Nearest,
    Bilinear,
    Bicubic,
}

/// Where the height and the width come from.
enum Size {
    Expression(Expressions),
    LikeSecond,
    Fixed([usize; 2]),
    Scaled([f32; 2]),
}

impl Size {
    fn of(&self, own: [usize; 2], bottoms: &[Value]) -> Checked<[usize; 2]> {
        Ok(match self {
            Self::Expression(sizes) => {
                let sizes: Vec<_> = sizes.evaluate(bottoms)?.into_iter().map(|size| size.max(0) as usize).collect();
                [sizes.get(1).copied().unwrap_or(own[0]), sizes[0]]
            }
            Self::LikeSecond => [Letter::H.size(bottoms[1]), Letter::W.size(bottoms[1])],
            Self::Fixed(size) => *size,
            Self::Scaled(scales) => [0, 1].map(|axis| (own[axis] as f32 * scales[axis]) as usize),
        })
    }
}

pub fn resize(p: &Parameters, bottoms: usize) -> Checked<Rule> {
    let method = match p.int(0, 0)? {
        1 => Method::Nearest,
        2 => Method::Bilinear,
        3 => Method::Bicubic,
        other => return Err(format!("parameter 0 is {other}, and only 1 to 3 are supported")),
    };
    let (size, counts) = match (p.text(9)?, [p.size(3, 0)?, p.size(4, 0)?]) {
        (Some(text), _) => match Expressions::parse(text, bottoms)? {
            sizes if sizes.len() > 2 => return Err("its expression has more sizes than w and h".into()),
            sizes => (Size::Expression(sizes), ANY),
        },
        _ if p.flag(5, false)? => (Size::LikeSecond, 2..=2),
        (_, size) if !size.contains(&0) => (Size::Fixed(size), 1..=1),
        _ => (Size::Scaled([p.float(1, 1.0)?, p.float(2, 1.0)?]), 1..=1),
    };
    let aligns_corners = p.flag(6, false)?;

    Rule::joining(counts, move |plan, bottoms, _| {
        let x = bottoms[0];
        if let &[channels] = x.shape() {
            let [height, width] = size.of([1, 1], bottoms)?;
            check_size(&[channels, height, width])?;
            return Ok(Space::Plane.blob(plan.dense(x.raised(3).stretched(&[height, width, channels]))?));
        }
        let space = if x.rank() == 2 { Space::Line } else { Space::Plane };
        let image = space.image(x)?;
        let from = [image.shape()[0], image.shape()[1]];
        let mut to = size.of(from, bottoms)?;
        to[0] = if space == Space::Line { 1 } else { to[0] };
        if to == from {
            return Ok(x);
        }
        check_size(&[image.width(), to[0], to[1]])?;
        let taps = |axis: usize| {
            let scale = if let Size::Scaled(scales) = size { Some(scales[axis]) } else { None };
            Axis { from: from[axis], to: to[axis], scale }.taps(method, aligns_corners)
        };
        Ok(space.blob(plan.resample(image, Reduce::Sum, [taps(0)?, taps(1)?])?))
    })
}

#[derive(Clone, Copy)]
struct Axis {
    from: usize,
    to: usize,
    /// If the size came from it.
    scale: Option<f32>,
}

impl Axis {
    fn taps(self, method: Method, aligns_corners: bool) -> Checked<Taps> {
        let Self { from, to, scale } = self;
        if method == Method::Nearest {
            let step = scale.map_or(from as f32 / to as f32, f32::recip);
            return axes::taps(to, |output| [(((output as f32 * step) as usize).min(from - 1), 1.0)].into_iter());
        }
        if method == Method::Bilinear && from == to {
            return axes::same_taps(from);
        }
        let step = scale.map_or(from as f64 / to as f64, |scale| f64::from(scale).recip());
        axes::taps(to, |output| {
            let position = match aligns_corners {
                true => output as f64 * (from - 1) as f64 / (to - 1).max(1) as f64,
                false => (output as f64 + 0.5) * step - 0.5,
            } as f32;
            let (reach, cell) = (if method == Method::Bilinear { 1 } else { 2 }, position.floor() as i64);
            (cell + 1 - reach..cell + 1 + reach).map(move |tap| {
                let distance = (position - tap as f32).abs();
                let weight = if method == Method::Bilinear { 1.0 - distance } else { keys(distance) };
                (tap.clamp(0, from as i64 - 1) as usize, weight)
            })
        })
    }
}

/// Keys' cubic kernel, at a distance of 0 to 2.
pub fn keys(distance: f32) -> f32 {
    const A: f32 = -0.75;
    match distance {
        ..=1.0 => ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0,
        _ => A * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
    }
}
