//! The bounds that the engine's fuel leaves out.
//!
//! Fuel pays for making a value, but not for the values that it shares: a few steps make one that is a million levels
//! deep, holds itself, or takes years to print. So the compiled template gets a check wherever a value is made.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::tests::is_sameas;
use minijinja::value::{ValueKind, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

/// The parser recurses along chains such as `a + b + …`. Real templates are up to some 20 KB long.
const MAX_TOKENS: usize = 50_000;
const MAX_TAG_TOKENS: usize = 2000;
const MAX_DEPTH: usize = 32;
/// The namespaces inside other values.
const MAX_HELD: usize = 4096;
/// What a value weighs, beyond its text.
const VALUE_BYTES: usize = 32;

/// Each grows with the conversation, so that only a template's own excess meets it.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_BYTE: u64 = 64;
const BASE_BYTES: usize = 1 << 20;
const BYTES_PER_BYTE: usize = 16;
const BASE_TIME: Duration = Duration::from_secs(5);
const TIME_PER_BYTE: Duration = Duration::from_micros(10);

/// Filters that no template can name.
const MADE: &str = "(made)";
const FETCHED: &str = "(fetched)";
const CHANGED: &str = "(changed)";

/// What one rendering may use.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    fuel: u64,
    /// Of the output, and of any one value.
    bytes: usize,
    deadline: Instant,
}

pub(super) fn exceeded() -> Error {
    ErrorKind::OutOfFuel.into()
}

impl Bounds {
    /// For a conversation of `size` bytes, from now on.
    pub(super) fn new(size: usize) -> Self {
        Self {
            fuel: BASE_FUEL + FUEL_PER_BYTE * size as u64,
            bytes: BASE_BYTES + BYTES_PER_BYTE * size,
            deadline: Instant::now() + BASE_TIME + TIME_PER_BYTE.mul_f64(size as f64),
        }
    }

    pub(super) fn render(self, mut environment: Environment<'_>, source: &str, root: Value) -> Result<String, Error> {
        environment.set_fuel(Some(self.fuel));
        environment.set_recursion_limit(100);
        // A namespace is the one value that changes after it is made. One that another value holds may no longer change,
        // as that would grow its holder unseen. Any other is fetched, and so weighed, before each use.
        let held = Arc::new(Mutex::new(Vec::new()));
        let weigh = |held: Arc<Mutex<Vec<Value>>>, is_wanted: fn(&Value) -> bool| {
            move |value: ValueOrKwargs| {
                let (value, held) = (value.into_value(), &mut *held.lock().unwrap_or_else(PoisonError::into_inner));
                self.weigh(if is_wanted(&value) { &value } else { &Value::UNDEFINED }, held).map(|_| value)
            }
        };
        environment.add_filter(MADE, weigh(held.clone(), |_| true));
        environment.add_filter(FETCHED, weigh(held.clone(), is_namespace));
        environment.add_filter(CHANGED, move |value: Value| {
            match held.lock().unwrap_or_else(PoisonError::into_inner).iter().any(|own| is_sameas(own, &value)) {
                true => Err(exceeded()),
                false => Ok(value),
            }
        });
        let (instructions, blocks, mut text) = (compile(source)?, BTreeMap::new(), String::new());
        let mut output = machinery::make_string_output(&mut text);
        machinery::eval(&environment, &instructions, root, &blocks, &mut output, AutoEscape::None)?;
        if text.len() > self.bytes { Err(exceeded()) } else { Ok(text) }
    }

    /// `str.format` pads to any width, and repeats an argument as often as it is told to.
    pub(super) fn check_format(self, pattern: &str, arguments: &[Value]) -> Result<(), Error> {
        let fields = pattern.split('{').skip(1).map(|rest| rest.split('}').next().unwrap_or_default());
        let numbers = fields.flat_map(|field| field.split(|c: char| !c.is_ascii_digit())).filter(|run| !run.is_empty());
        let widest = numbers.map(|digits| digits.parse().unwrap_or(usize::MAX)).max().unwrap_or(0);
        let heaviest = arguments
            .iter()
            .try_fold(0, |most, value| self.weigh(value, &mut Vec::new()).map(|weight| weight.max(most)))?;
        let most = pattern.matches('{').count().saturating_mul(widest.max(heaviest));
        if most / BYTES_PER_BYTE > self.bytes { Err(exceeded()) } else { Ok(()) }
    }

    /// Its bytes, with whatever is shared counted each time. The namespaces inside it join `held`.
    fn weigh(self, value: &Value, held: &mut Vec<Value>) -> Result<usize, Error> {
        let mut weight = 0;
        self.add(value, 0, &mut weight, held).filter(|()| Instant::now() < self.deadline).ok_or_else(exceeded)?;
        Ok(weight)
    }

    fn add(self, value: &Value, depth: usize, weight: &mut usize, held: &mut Vec<Value>) -> Option<()> {
        *weight += VALUE_BYTES + value.as_bytes().map_or(0, <[u8]>::len);
        if *weight > self.bytes || depth > MAX_DEPTH || held.len() > MAX_HELD {
            return None;
        }
        if depth > 0 && is_namespace(value) && !held.iter().any(|own| is_sameas(own, value)) {
            held.push(value.clone());
        }
        let Some(Ok(items)) = value.as_object().map(|_| value.try_iter()) else { return Some(()) };
        for item in items {
            self.add(&item, depth + 1, weight, held)?;
            if value.kind() == ValueKind::Map {
                self.add(&value.get_item(&item).unwrap_or_default(), depth + 1, weight, held)?;
            }
        }
        Some(())
    }
}

fn is_namespace(value: &Value) -> bool {
    value.as_object().is_some_and(|object| object.type_name().ends_with("::Namespace"))
}

fn compile(source: &str) -> Result<Instructions<'_>, Error> {
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    let mut tag = 0;
    for (count, token) in machinery::tokenize(source, false, syntax.clone()).enumerate() {
        if matches!(token?.0, Token::BlockStart | Token::VariableStart) {
            tag = count;
        }
        if count > MAX_TOKENS || count - tag > MAX_TAG_TOKENS {
            return Err(Error::new(ErrorKind::SyntaxError, "it is too long"));
        }
    }
    let mut generator = CodeGenerator::new("template", source);
    generator.compile_stmt(&machinery::parse(source, "template", syntax)?);
    Ok(with_checks(generator.finish().0))
}

/// An instruction that needs a check becomes a jump to a detour after the last one, so that no address changes.
fn with_checks(mut program: Instructions<'_>) -> Instructions<'_> {
    use Instruction::*;
    let check = |filter| ApplyFilter(filter, Some(1), !0);
    let end = program.add(Jump(u32::MAX));
    for place in 0..end {
        let own = program.get(place).expect("it lies before the end").clone();
        let detour = match own {
            BuildList(_) | BuildTuple(_) | BuildMap(_) | Add | Mul | StringConcat | LoadConst(_) => [own, check(MADE)],
            ApplyFilter(..) | CallFunction(..) | CallMethod(..) | CallObject(_) => [own, check(MADE)],
            StoreLocal(_) => [check(MADE), own],
            SetAttr(_) => [check(CHANGED), own],
            Lookup(_) => [own, check(FETCHED)],
            _ => continue,
        };
        let line = program.get_line(place).unwrap_or(0) as u16;
        let [start, ..] = detour.map(|instruction| program.add_with_line(instruction, line));
        program.add(Jump(place + 1));
        *program.get_mut(place).expect("it was just read") = Jump(start);
    }
    program
}
