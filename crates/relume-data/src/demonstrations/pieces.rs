//! The pieces that Octo's standardisation functions are made of: pick, slice and join keys, and change their numbers.
//!
//! ```text
//! pieces = piece {"," piece}
//! piece  = KEY ["[" INDEX "]" | "[" [START] ":" [END] "]"] | FUNCTION "(" piece ")" | "clip(" piece "," LOW "," HIGH ")"
//! ```

use std::ops::Range;

use relume_diagnostic::{Diagnostic, Result};

use crate::datasets::{Column, Dataset, FeatureKind, Recording};

/// The most numbers in an action or in proprioception.
const MOST_WIDTH: usize = 4096;

/// Numbers for each step, joined from parts of keys.
#[derive(Clone, Debug)]
pub struct Pieces {
    /// As they were written.
    pub text: String,
    pieces: Vec<Piece>,
}

#[derive(Clone, Debug)]
struct Piece {
    key: String,
    /// How many numbers the key has in a step.
    size: usize,
    taken: Range<usize>,
    names: Vec<String>,
    /// Innermost first.
    functions: Vec<Function>,
}

#[derive(Clone, Copy, Debug)]
enum Function {
    Clip(f32, f32),
    /// 1 − x.
    Invert,
    /// The next step's value less this one's, so the last step is lost.
    Delta,
    /// A gripper on its way between 0 and 1 counts as where it arrives.
    Binarize,
    /// From commands that close (above 0.1) and open (below −0.1) a gripper to its state, with 1 for open.
    Absolute,
}

impl Pieces {
    pub fn parse(text: &str, dataset: &Dataset) -> Result<Self> {
        let pieces = arguments(text).into_iter().map(|text| Piece::parse(text, dataset)).collect::<Result<_>>()?;
        let pieces = Self { text: text.into(), pieces };
        match pieces.width() {
            ..=MOST_WIDTH => Ok(pieces),
            width => Err(Diagnostic::input(format!("{text} has {width} numbers, over the limit of {MOST_WIDTH}"))),
        }
    }

    pub fn width(&self) -> usize {
        self.pieces.iter().map(|piece| piece.taken.len()).sum()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.pieces.iter().map(|piece| &*piece.key)
    }

    /// The dataset's name for each number, if it names them all.
    pub fn names(&self) -> Option<Vec<String>> {
        let names = self.pieces.iter().map(|piece| piece.names.get(piece.taken.clone()));
        names.collect::<Option<Vec<_>>>().map(|names| names.concat())
    }

    /// The steps at the end of an episode for which there are no numbers.
    pub fn lost_steps(&self) -> usize {
        let deltas = |piece: &Piece| piece.functions.iter().filter(|it| matches!(it, Function::Delta)).count();
        self.pieces.iter().map(deltas).max().unwrap_or(0)
    }

    /// `[steps, width]`, for the first `steps`. The error says which number is not finite.
    pub fn apply(&self, recording: &Recording, steps: usize) -> std::result::Result<Vec<f32>, String> {
        let numbers =
            self.pieces.iter().flat_map(|piece| piece.taken.clone().map(move |at| piece.series(recording, at)));
        let numbers = numbers.collect::<std::result::Result<Vec<_>, _>>()?;
        Ok((0..steps).flat_map(|step| numbers.iter().map(move |series| series[step])).collect())
    }
}

impl Piece {
    fn parse(mut text: &str, dataset: &Dataset) -> Result<Self> {
        let mut functions = Vec::new();
        while let Some((name, inner)) = text.strip_suffix(')').and_then(|call| call.split_once('(')) {
            let arguments = arguments(inner);
            functions.insert(0, Function::parse(name.trim(), &arguments[1..])?);
            text = arguments[0];
        }
        let (name, slice) = text.strip_suffix(']').and_then(|text| text.split_once('[')).unwrap_or((text, ":"));
        let feature = dataset.feature(name.trim())?;
        let (key, size) = (feature.key.clone(), feature.size());
        if feature.kind != FeatureKind::Numbers || !feature.is_per_step {
            return Err(Diagnostic::input(format!("{key} does not hold a fixed count of numbers for each step")));
        }
        let outside = || Diagnostic::input(format!("[{slice}] is not a part of the {size} numbers of {key}"));
        let taken = range(slice, size).filter(|taken| !taken.is_empty() && taken.end <= size).ok_or_else(outside)?;
        Ok(Self { key, size, taken, names: feature.names.clone(), functions })
    }

    /// One number of the key, through the episode.
    fn series(&self, recording: &Recording, number: usize) -> std::result::Result<Vec<f32>, String> {
        let mut series: Vec<_> = match &recording.columns[&self.key] {
            Column::Floats(values) => values.chunks(self.size).map(|step| step[number] as f32).collect(),
            Column::Integers(values) => values.chunks(self.size).map(|step| step[number] as f32).collect(),
            _ => unreachable!("the key was checked to hold numbers"),
        };
        let check = |series: &[f32]| match series.iter().position(|value| !value.is_finite()) {
            Some(step) => Err(format!("{}[{number}] is {} in step {step}", self.key, series[step])),
            None => Ok(()),
        };
        // Before too, as a comparison would hide a NaN.
        check(&series)?;
        self.functions.iter().for_each(|function| function.apply(&mut series));
        check(&series).map(|()| series)
    }
}

impl Function {
    fn parse(name: &str, more: &[&str]) -> Result<Self> {
        let numbers: Option<Vec<f32>> = more.iter().map(|number| number.parse().ok()).collect();
        match (name, numbers.as_deref()) {
            ("clip", Some([])) => Ok(Self::Clip(0.0, 1.0)),
            ("clip", Some(&[low, high])) if low <= high => Ok(Self::Clip(low, high)),
            ("invert", Some([])) => Ok(Self::Invert),
            ("delta", Some([])) => Ok(Self::Delta),
            ("binarize", Some([])) => Ok(Self::Binarize),
            ("absolute", Some([])) => Ok(Self::Absolute),
            _ => Err(Diagnostic::input(format!("there is no function {name} with those arguments"))
                .remedy("there are clip(X), clip(X,LOW,HIGH), invert(X), delta(X), binarize(X) and absolute(X)")),
        }
    }

    fn apply(self, series: &mut Vec<f32>) {
        match self {
            Self::Clip(low, high) => series.iter_mut().for_each(|value| *value = value.clamp(low, high)),
            Self::Invert => series.iter_mut().for_each(|value| *value = 1.0 - *value),
            Self::Delta => *series = series.windows(2).map(|pair| pair[1] - pair[0]).collect(),
            Self::Binarize => {
                let mut next = series.last().copied().unwrap_or(0.0);
                for value in series.iter_mut().rev() {
                    if !(0.05..=0.95).contains(value) {
                        next = f32::from(*value > 0.95);
                    }
                    *value = next;
                }
            }
            Self::Absolute => {
                let opens = |value: f32| (value.abs() > 0.1).then_some(value < 0.0);
                let mut is_open = series.iter().find_map(|&value| opens(value)).is_none_or(|first| !first);
                for value in series {
                    is_open = opens(*value).unwrap_or(is_open);
                    *value = is_open.into();
                }
            }
        }
    }
}

/// Splits at the commas that are outside all brackets.
fn arguments(text: &str) -> Vec<&str> {
    let mut depth = 0i64;
    let parts = text.split(|c| {
        depth += i64::from(matches!(c, '(' | '[')) - i64::from(matches!(c, ')' | ']'));
        c == ',' && depth == 0
    });
    parts.map(str::trim).collect()
}

/// Python's index or slice, in which a negative number counts from the end.
fn range(slice: &str, size: usize) -> Option<Range<usize>> {
    let place = |text: &str| match text.trim().parse::<isize>().ok()? {
        back @ ..0 => size.checked_add_signed(back),
        place => Some(place.cast_unsigned()),
    };
    let bound = |text: &str, default| if text.trim().is_empty() { Some(default) } else { place(text) };
    match slice.split_once(':') {
        Some((start, end)) => Some(bound(start, 0)?..bound(end, size)?),
        None => place(slice).map(|place| place..place + 1),
    }
}
