//! The numbered options of a layer.

use std::fmt;

use crate::error::Parsed;

/// A list's key is this, less its id.
pub(super) const LIST_KEY: i32 = -23300;
const IDS: u8 = 32;

/// The value of a parameter, as it was written.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Value {
    Int(i32),
    Float(f32),
    Ints(Vec<i32>),
    Floats(Vec<f32>),
    Text(String),
}

/// Values by id. They are written in the order they were set, and compared whatever their order.
///
/// Each typed getter fails, with a sentence, on a value of another type.
#[derive(Clone, Debug, Default)]
pub struct Parameters(Vec<(u8, Value)>);

impl Parameters {
    /// Adds a value, or replaces it.
    pub fn set(&mut self, id: u8, value: Value) {
        self.remove(id);
        self.0.push((id, value));
    }

    /// Takes a value out.
    pub fn remove(&mut self, id: u8) {
        self.0.retain(|(own, _)| *own != id);
    }

    /// The value, if it is given.
    pub fn get(&self, id: u8) -> Option<&Value> {
        self.0.iter().find(|(own, _)| *own == id).map(|(_, value)| value)
    }

    /// A whole number.
    pub fn int(&self, id: u8, default: i32) -> Result<i32, String> {
        match self.get(id) {
            None => Ok(default),
            Some(&Value::Int(value)) => Ok(value),
            Some(&Value::Float(value)) if value as i32 as f32 == value => Ok(value as i32),
            Some(other) => Err(mismatch(id, other, "a whole number")),
        }
    }

    /// Whether a whole number is not zero.
    pub fn flag(&self, id: u8, default: bool) -> Result<bool, String> {
        Ok(self.int(id, default.into())? != 0)
    }

    /// A whole number from 0 up.
    pub fn size(&self, id: u8, default: usize) -> Result<usize, String> {
        let Some(value) = self.get(id) else { return Ok(default) };
        self.int(id, 0)?.try_into().map_err(|_| mismatch(id, value, "0 or more"))
    }

    /// A whole number from 1 up. With a default of 0, it must be given.
    pub fn count(&self, id: u8, default: usize) -> Result<usize, String> {
        match (self.size(id, default), self.get(id)) {
            (Ok(count @ 1..), _) => Ok(count),
            (_, Some(value)) => Err(mismatch(id, value, "1 or more")),
            (_, None) => Err(format!("parameter {id} is missing")),
        }
    }

    /// A number.
    pub fn float(&self, id: u8, default: f32) -> Result<f32, String> {
        match self.get(id) {
            None => Ok(default),
            Some(&Value::Int(value)) => Ok(value as f32),
            Some(&Value::Float(value)) => Ok(value),
            Some(other) => Err(mismatch(id, other, "a number")),
        }
    }

    /// A list of whole numbers, empty if it is not given.
    pub fn ints(&self, id: u8) -> Result<&[i32], String> {
        match self.get(id) {
            None => Ok(&[]),
            Some(Value::Ints(values)) => Ok(values),
            Some(other) => Err(mismatch(id, other, "a list of whole numbers")),
        }
    }

    /// A list of numbers, empty if it is not given.
    pub fn floats(&self, id: u8) -> Result<Vec<f32>, String> {
        match self.get(id) {
            None => Ok(Vec::new()),
            Some(Value::Ints(values)) => Ok(values.iter().map(|&value| value as f32).collect()),
            Some(Value::Floats(values)) => Ok(values.clone()),
            Some(other) => Err(mismatch(id, other, "a list of numbers")),
        }
    }

    /// A string, unless it is empty or not given.
    pub fn text(&self, id: u8) -> Result<Option<&str>, String> {
        match self.get(id) {
            None => Ok(None),
            Some(Value::Text(text)) => Ok(Some(text.as_str()).filter(|text| !text.is_empty())),
            Some(other) => Err(mismatch(id, other, "a string")),
        }
    }
}

fn mismatch(id: u8, value: &Value, wanted: &str) -> String {
    format!("parameter {id} is {value}, and must be {wanted}")
}

/// Checks an id that a key stands for.
pub(super) fn id(number: i32) -> Parsed<u8> {
    u8::try_from(number).ok().filter(|&id| id < IDS).ok_or_else(|| format!("there is no parameter {number}"))
}

impl PartialEq for Parameters {
    fn eq(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.0.iter().all(|(id, value)| other.get(*id) == Some(value))
    }
}

/// Each is written after a space.
impl fmt::Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(id, value)| match value {
            Value::Ints(_) | Value::Floats(_) => write!(f, " {}={value}", LIST_KEY - i32::from(*id)),
            _ => write!(f, " {id}={value}"),
        })
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => write!(f, "{value}"),
            // ncnn reads 15 characters of a number, and knows a float by its point or its exponent.
            Self::Float(value) => match value.to_string() {
                long if long.len() > 13 => write!(f, "{value:e}"),
                whole if !whole.contains('.') => write!(f, "{whole}.0"),
                plain => f.write_str(&plain),
            },
            Self::Ints(values) => {
                write!(f, "{}", values.len())?;
                values.iter().try_for_each(|value| write!(f, ",{value}"))
            }
            Self::Floats(values) => {
                write!(f, "{}", values.len())?;
                values.iter().try_for_each(|&value| write!(f, ",{}", Self::Float(value)))
            }
            Self::Text(text) => write!(f, "\"{text}\""),
        }
    }
}
