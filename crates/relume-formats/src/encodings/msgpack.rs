//! MessagePack, parsed into values that borrow from the file, so that no array is copied or touched.

use rmp::Marker;

use super::cursor::{Cursor, signed};
use crate::error::Parsed;
use crate::limits;

pub enum Value<'a> {
    Nil,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(&'a str),
    Binary(&'a [u8]),
    List(Vec<Self>),
    Map(Vec<(Self, Self)>),
    Extension(u8, &'a [u8]),
}

impl<'a> Value<'a> {
    /// Parses bytes that hold exactly one value.
    pub fn parse(bytes: &'a [u8]) -> Parsed<Self> {
        let mut parser = Parser { cursor: Cursor(bytes), values: 0 };
        let value = parser.value(0)?;
        if parser.cursor.0.is_empty() { Ok(value) } else { Err("it is not MessagePack, or is damaged".into()) }
    }

    /// A map's entry, or nil.
    pub fn get(&self, key: &str) -> &Self {
        let Self::Map(entries) = self else { return &Self::Nil };
        entries.iter().find(|(name, _)| name.text() == Some(key)).map_or(&Self::Nil, |(_, value)| value)
    }

    pub fn is_nil(&self) -> bool {
        matches!(self, Self::Nil)
    }

    pub fn text(&self) -> Option<&'a str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn size(&self) -> Option<usize> {
        if let &Self::Int(value) = self { value.try_into().ok() } else { None }
    }

    pub fn sizes(&self) -> Option<Vec<usize>> {
        if let Self::List(items) = self { items.iter().map(Self::size).collect() } else { None }
    }
}

struct Parser<'a> {
    cursor: Cursor<'a>,
    values: usize,
}

impl<'a> Parser<'a> {
    fn value(&mut self, depth: usize) -> Parsed<Value<'a>> {
        use Marker::*;
        self.values += 1;
        if depth > limits::DEPTH || self.values > limits::VALUES {
            return Err("its tree is too deep or too large for a checkpoint".into());
        }
        let (marker, width, argument) = head(&mut self.cursor)?;
        Ok(match marker {
            Null => Value::Nil,
            True | False => Value::Bool(marker == True),
            FixNeg(value) => Value::Int(value.into()),
            FixPos(_) | U8 | U16 | U32 | U64 => Value::Int(argument.into()),
            I8 | I16 | I32 | I64 => Value::Int(signed(argument, width).into()),
            F32 => Value::Float(f32::from_bits(argument as u32).into()),
            F64 => Value::Float(f64::from_bits(argument)),
            FixStr(_) | Str8 | Str16 | Str32 => {
                Value::Text(str::from_utf8(self.cursor.take(argument)?).map_err(|_| "a name in it is not UTF-8")?)
            }
            Bin8 | Bin16 | Bin32 => Value::Binary(self.cursor.take(argument)?),
            FixArray(_) | Array16 | Array32 => {
                Value::List((0..argument).map(|_| self.value(depth + 1)).collect::<Parsed<_>>()?)
            }
            FixMap(_) | Map16 | Map32 => {
                let entries = (0..argument).map(|_| Ok((self.value(depth + 1)?, self.value(depth + 1)?)));
                Value::Map(entries.collect::<Parsed<_>>()?)
            }
            FixExt1 | FixExt2 | FixExt4 | FixExt8 | FixExt16 | Ext8 | Ext16 | Ext32 => {
                Value::Extension(self.cursor.byte()?, self.cursor.take(argument)?)
            }
            Reserved => return Err("it is not MessagePack, or is damaged".into()),
        })
    }
}

/// A value's marker, and the width and the value of the argument that follows it.
fn head(cursor: &mut Cursor<'_>) -> Parsed<(Marker, usize, u64)> {
    use Marker::*;
    let marker = Marker::from_u8(cursor.byte()?);
    let width = match marker {
        U8 | I8 | Str8 | Bin8 | Ext8 => 1,
        U16 | I16 | Str16 | Bin16 | Ext16 | Array16 | Map16 => 2,
        U32 | I32 | F32 | Str32 | Bin32 | Ext32 | Array32 | Map32 => 4,
        U64 | I64 | F64 => 8,
        _ => 0,
    };
    // A number's bits, or the length of what follows.
    let argument = match marker {
        FixPos(small) | FixStr(small) | FixArray(small) | FixMap(small) => small.into(),
        FixExt1 => 1,
        FixExt2 => 2,
        FixExt4 => 4,
        FixExt8 => 8,
        FixExt16 => 16,
        _ => cursor.big(width)?,
    };
    Ok((marker, width, argument))
}

/// The length of the value that `bytes` start with, without the members of a list or a map.
pub fn token_length(bytes: &[u8]) -> Parsed<u64> {
    use Marker::*;
    let (marker, width, argument) = head(&mut Cursor(bytes))?;
    let content = match marker {
        FixStr(_) | Str8 | Str16 | Str32 | Bin8 | Bin16 | Bin32 => argument,
        FixExt1 | FixExt2 | FixExt4 | FixExt8 | FixExt16 | Ext8 | Ext16 | Ext32 => 1 + argument,
        _ => 0,
    };
    Ok(1 + width as u64 + content)
}
