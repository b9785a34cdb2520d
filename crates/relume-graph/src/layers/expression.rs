//! Sizes written as a list of formulas over the bottoms' shapes, such as `-1,*(0h,2),+(1c,2)`.

use super::axes::Letter;
use super::elementwise::{erf, log_add_exp};
use crate::Checked;
use crate::plan::Value;

const DEEPEST: usize = 32;
/// These give an int of ints.
#[rustfmt::skip]
const BINARY: [&str; 11] = ["+", "-", "*", "//", "max", "min", "and", "or", "xor", "lshift", "rshift"];
const UNARY: [&str; 8] = ["neg", "abs", "sign", "square", "floor", "ceil", "trunc", "round"];

/// A name, its number of operands, and what it computes. One of a single operand ignores the second.
type RealFunction = (&'static str, usize, fn(f32, f32) -> f32);

/// These always give a float.
#[rustfmt::skip]
const REAL: [RealFunction; 25] = [
    ("/", 2, |a, b| a / b), ("atan2", 2, f32::atan2), ("fmod", 2, |a, b| a % b), ("pow", 2, f32::powf),
    ("remainder", 2, |a, b| a - (a / b).floor() * b), ("logaddexp", 2, log_add_exp), ("acos", 1, |a, _| a.acos()),
    ("acosh", 1, |a, _| a.acosh()), ("asin", 1, |a, _| a.asin()), ("asinh", 1, |a, _| a.asinh()),
    ("atan", 1, |a, _| a.atan()), ("atanh", 1, |a, _| a.atanh()), ("cos", 1, |a, _| a.cos()),
    ("cosh", 1, |a, _| a.cosh()), ("erf", 1, |a, _| erf(a)), ("exp", 1, |a, _| a.exp()), ("log", 1, |a, _| a.ln()),
    ("log10", 1, |a, _| a.log10()), ("reciprocal", 1, |a, _| a.recip()), ("rsqrt", 1, |a, _| a.sqrt().recip()),
    ("sin", 1, |a, _| a.sin()), ("sinh", 1, |a, _| a.sinh()), ("sqrt", 1, |a, _| a.sqrt()), ("tan", 1, |a, _| a.tan()),
    ("tanh", 1, |a, _| a.tanh()),
];

pub struct Expressions(Vec<Term>);

enum Term {
    Literal(Number),
    Size { bottom: usize, letter: Letter },
    Call(&'static str, Vec<Term>),
}

#[derive(Clone, Copy)]
enum Number {
    Int(i32),
    Float(f32),
}

impl Expressions {
    /// For a layer with so many bottoms.
    pub fn parse(text: &str, bottoms: usize) -> Checked<Self> {
        let compact: String = text.split_whitespace().collect();
        let mut rest = &*compact;
        let terms = list(&mut rest, bottoms, 0);
        let terms = terms.and_then(|terms| if rest.is_empty() { Ok(terms) } else { Err("has a stray bracket".into()) });
        terms.map(Self).map_err(|cause| format!("the expression \"{:.80}\" {cause}", text.escape_debug().to_string()))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn evaluate(&self, bottoms: &[Value]) -> Checked<Vec<i32>> {
        let item = |term: &Term| match term.evaluate(bottoms)? {
            Number::Int(value) => Some(value),
            Number::Float(value) => value.is_finite().then_some(value as i32),
        };
        self.0
            .iter()
            .map(item)
            .collect::<Option<_>>()
            .ok_or_else(|| "its expression overflows or divides by zero".into())
    }
}

fn list(rest: &mut &str, bottoms: usize, depth: usize) -> Checked<Vec<Term>> {
    if depth > DEEPEST {
        return Err(format!("has over {DEEPEST} levels"));
    }
    let mut terms = vec![term(rest, bottoms, depth)?];
    while skip(rest, ',') {
        terms.push(term(rest, bottoms, depth)?);
    }
    Ok(terms)
}

fn skip(rest: &mut &str, mark: char) -> bool {
    rest.strip_prefix(mark).map(|after| *rest = after).is_some()
}

fn term(rest: &mut &str, bottoms: usize, depth: usize) -> Checked<Term> {
    let word;
    (word, *rest) = rest.split_at(rest.find(['(', ',', ')']).unwrap_or(rest.len()));
    if !skip(rest, '(') {
        return leaf(word, bottoms).ok_or_else(|| format!("has {word:?}, which is no number and no size of a bottom"));
    }
    let operands = list(rest, bottoms, depth + 1)?;
    let known =
        [&[][..], &UNARY, &BINARY].get(operands.len()).and_then(|names| names.iter().find(|&&name| name == word));
    let real = REAL.iter().find(|&&(name, count, _)| name == word && count == operands.len());
    let name = known
        .copied()
        .or(real.map(|real| real.0))
        .ok_or_else(|| format!("has {word:?} of {} operands, which is not supported", operands.len()))?;
    if skip(rest, ')') { Ok(Term::Call(name, operands)) } else { Err("lacks a bracket".into()) }
}

fn leaf(word: &str, bottoms: usize) -> Option<Term> {
    for (mark, letter) in [('w', Letter::W), ('h', Letter::H), ('d', Letter::D), ('c', Letter::C)] {
        if let Some(number) = word.strip_suffix(mark) {
            return number.parse().ok().filter(|&bottom| bottom < bottoms).map(|bottom| Term::Size { bottom, letter });
        }
    }
    word.parse().map(Number::Int).or_else(|_| word.parse().map(Number::Float)).ok().map(Term::Literal)
}

impl Term {
    fn evaluate(&self, bottoms: &[Value]) -> Option<Number> {
        match self {
            Self::Literal(number) => Some(*number),
            Self::Size { bottom, letter } => letter.size(bottoms[*bottom]).try_into().ok().map(Number::Int),
            Self::Call(name, operands) => {
                let a = operands[0].evaluate(bottoms)?;
                let b = operands.get(1).map_or(Some(a), |b| b.evaluate(bottoms))?;
                match (REAL.iter().find(|real| real.0 == *name), a, b) {
                    (Some((.., real)), ..) => Some(Number::Float(real(a.float(), b.float()))),
                    (_, Number::Int(a), Number::Int(b)) => on_ints(name, a, b).map(Number::Int),
                    _ => on_floats(name, a.float(), b.float()),
                }
            }
        }
    }
}

impl Number {
    fn float(self) -> f32 {
        match self {
            Self::Int(value) => value as f32,
            Self::Float(value) => value,
        }
    }
}

/// An operator of one operand is given it twice.
fn on_ints(name: &str, a: i32, b: i32) -> Option<i32> {
    match name {
        "+" => a.checked_add(b),
        "-" => a.checked_sub(b),
        "*" | "square" => a.checked_mul(b),
        "//" => a.checked_div(b),
        "max" => Some(a.max(b)),
        "min" => Some(a.min(b)),
        "neg" => a.checked_neg(),
        "abs" => a.checked_abs(),
        "sign" => Some(a.signum()),
        "and" => Some(a & b),
        "or" => Some(a | b),
        "xor" => Some(a ^ b),
        "lshift" => a.checked_shl(b.try_into().ok()?),
        "rshift" => a.checked_shr(b.try_into().ok()?),
        _ => Some(a),
    }
}

fn on_floats(name: &str, a: f32, b: f32) -> Option<Number> {
    Some(match name {
        "+" => Number::Float(a + b),
        "-" => Number::Float(a - b),
        "*" | "square" => Number::Float(a * b),
        "//" => Number::Float((a / b).floor()),
        "max" => Number::Float(a.max(b)),
        "min" => Number::Float(a.min(b)),
        "neg" => Number::Float(-a),
        "abs" => Number::Float(a.abs()),
        "floor" => Number::Int(a.floor() as i32),
        "ceil" => Number::Int(a.ceil() as i32),
        "round" => Number::Int(a.round() as i32),
        "sign" => Number::Float(if a == 0.0 { a } else { a.signum() }),
        _ => Number::Int(on_ints(name, a as i32, b as i32)?),
    })
}
