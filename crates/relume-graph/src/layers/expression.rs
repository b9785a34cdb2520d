//! Sizes written as a list of formulas over the bottoms' shapes, such as `-1,*(0h,2),+(1c,2)`.

use super::axes::Letter;
use crate::Checked;
use crate::plan::Value;

const DEEPEST: usize = 32;
const BINARY: [&str; 7] = ["+", "-", "*", "/", "//", "max", "min"];
const UNARY: [&str; 7] = ["neg", "abs", "square", "floor", "ceil", "trunc", "round"];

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
    let name = known.ok_or_else(|| format!("has {word:?} of {} operands, which is not supported", operands.len()))?;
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
                match (a, b) {
                    (Number::Int(a), Number::Int(b)) if *name != "/" => on_ints(name, a, b).map(Number::Int),
                    _ => Some(on_floats(name, a.float(), b.float())),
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
        _ => Some(a),
    }
}

fn on_floats(name: &str, a: f32, b: f32) -> Number {
    match name {
        "+" => Number::Float(a + b),
        "-" => Number::Float(a - b),
        "*" | "square" => Number::Float(a * b),
        "/" => Number::Float(a / b),
        "//" => Number::Float((a / b).floor()),
        "max" => Number::Float(a.max(b)),
        "min" => Number::Float(a.min(b)),
        "neg" => Number::Float(-a),
        "abs" => Number::Float(a.abs()),
        "floor" => Number::Int(a.floor() as i32),
        "ceil" => Number::Int(a.ceil() as i32),
        "round" => Number::Int(a.round() as i32),
        _ => Number::Int(a as i32),
    }
}
