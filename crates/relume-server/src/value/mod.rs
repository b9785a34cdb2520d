//! A request as a tree of bounded size, from JSON or MessagePack.

mod fields;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

pub use self::fields::Fields;
use crate::failure::{Failure, Result, quoted};

/// A value takes many times its bytes on the wire, so a body's size does not bound the tree's.
const MOST_VALUES: usize = 1 << 20;
/// What a map counts for: even one entry takes a whole node.
const MAP_VALUES: usize = 20;
const MOST_DEPTH: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Map(BTreeMap<String, Value>),
}

impl Value {
    pub fn from_json(bytes: &[u8]) -> Result<Self> {
        let mut reader = serde_json::Deserializer::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes));
        let value = Self::read(&mut reader).and_then(|value| reader.end().map(|()| value));
        value.map_err(|error| Failure::invalid(format!("the request cannot be read as JSON: {error}")))
    }

    pub fn from_msgpack(mut bytes: &[u8]) -> Result<Self> {
        use rmp_serde::decode::Error::{InvalidDataRead, InvalidMarkerRead};

        let cause = match Self::read(&mut rmp_serde::Deserializer::new(&mut bytes)) {
            Ok(value) if bytes.is_empty() => return Ok(value),
            Ok(_) => "more follows its first value".into(),
            Err(InvalidDataRead(_) | InvalidMarkerRead(_)) => "it is cut short".into(),
            Err(error) => error.to_string(),
        };
        Err(Failure::invalid(format!("the request cannot be read as MessagePack: {cause}")))
    }

    fn read<'de, D: Deserializer<'de>>(reader: D) -> std::result::Result<Self, D::Error> {
        Reader { left: &Cell::new(MOST_VALUES), depth: 0 }.deserialize(reader)
    }

    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Integer(number) => Some(number as f64),
            Self::Float(number) => Some(number),
            _ => None,
        }
    }

    /// A whole number that fits `T`. Some clients write it as a float.
    pub fn integer<T: TryFrom<i128>>(&self) -> Option<T> {
        match *self {
            Self::Integer(number) => number.try_into().ok(),
            Self::Float(number) if number.fract() == 0.0 => (number as i128).try_into().ok(),
            _ => None,
        }
    }

    pub fn into_text(self) -> Option<String> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn into_list(self) -> Option<Vec<Self>> {
        if let Self::List(items) = self { Some(items) } else { None }
    }

    /// Whether it says no more than its absence would.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Null | Self::Bool(false) => true,
            Self::Text(text) => text.is_empty(),
            Self::List(items) => items.is_empty(),
            Self::Map(entries) => entries.is_empty(),
            _ => false,
        }
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    left: &'a Cell<usize>,
    depth: usize,
}

impl Reader<'_> {
    fn spend<E: de::Error>(self, values: usize) -> std::result::Result<(), E> {
        let left = self
            .left
            .get()
            .checked_sub(values)
            .ok_or_else(|| E::custom("it has too many values (send a large array packed, not as lists)"))?;
        self.left.set(left);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> std::result::Result<Value, D::Error> {
        if self.depth > MOST_DEPTH {
            return Err(de::Error::custom(format!("it is nested more than {MOST_DEPTH} deep")));
        }
        self.spend(1)?;
        reader.deserialize_any(Self { depth: self.depth + 1, ..self })
    }
}

macro_rules! leaves {
    ($($method:ident($type:ty) => $variant:ident,)*) => {
        $(fn $method<E>(self, value: $type) -> std::result::Result<Value, E> {
            Ok(Value::$variant(value.into()))
        })*
    };
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that is no extension type")
    }

    leaves! {
        visit_bool(bool) => Bool,
        visit_i64(i64) => Integer,
        visit_u64(u64) => Integer,
        visit_f64(f64) => Float,
        visit_str(&str) => Text,
        visit_bytes(&[u8]) => Bytes,
    }

    fn visit_unit<E>(self) -> std::result::Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> std::result::Result<Value, A::Error> {
        let read = std::iter::from_fn(|| items.next_element_seed(self).transpose());
        read.collect::<std::result::Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> std::result::Result<Value, A::Error> {
        self.spend(MAP_VALUES)?;
        let mut map = BTreeMap::new();
        while let Some((key, value)) = entries.next_entry_seed(self, self)? {
            let key = match key {
                Value::Text(key) => key,
                Value::Bytes(key) => String::from_utf8_lossy(&key).into_owned(),
                _ => return Err(de::Error::custom("a key is not a string")),
            };
            if map.contains_key(&key) {
                return Err(de::Error::custom(format!("the key {} comes twice", quoted(&key))));
            }
            map.insert(key, value);
        }
        Ok(Value::Map(map))
    }
}
