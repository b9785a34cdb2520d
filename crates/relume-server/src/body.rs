//! Reads a request's bytes into any type of serde's, after a first pass that holds them to the limits.

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt;

use relume::{Diagnostic, message};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::failure::{Failure, Result, quoted};

/// A value takes many times its bytes on the wire, so a body's size does not bound the memory of what is read.
const MOST_VALUES: usize = 1 << 20;
/// What a map counts for: even one entry takes a whole node.
const MAP_VALUES: usize = 20;
const MOST_DEPTH: usize = 32;

pub fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let reader = || serde_json::Deserializer::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes));
    let unreadable = |error| Failure::invalid(format!("the request cannot be read as JSON: {error}"));
    let mut first = reader();
    check_limits(&mut first).and_then(|()| first.end()).map_err(unreadable)?;
    serde_path_to_error::deserialize(&mut reader()).map_err(|error| {
        // serde quotes what it was given.
        let cause = Diagnostic::input(error.inner().to_string()).sanitised();
        match error.path().iter().next() {
            Some(_) => Failure::about(&error.path().to_string(), message!("cannot be read: {}", cause)),
            None => Failure::invalid(message!("the request cannot be read: {}", cause)),
        }
    })
}

pub fn from_msgpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    use rmp_serde::decode::Error::{InvalidDataRead, InvalidMarkerRead};

    let mut rest = bytes;
    let checked = check_limits(&mut rmp_serde::Deserializer::new(&mut rest));
    let cause = match checked.and_then(|()| rmp_serde::from_slice(bytes)) {
        Ok(value) if rest.is_empty() => return Ok(value),
        Ok(_) => "more follows its first value".into(),
        Err(InvalidDataRead(_) | InvalidMarkerRead(_)) => "it is cut short".into(),
        Err(error) => error.to_string(),
    };
    Err(Failure::invalid(format!("the request cannot be read as MessagePack: {cause}")))
}

fn check_limits<'de, D: Deserializer<'de>>(reader: D) -> std::result::Result<(), D::Error> {
    Limits { left: &Cell::new(MOST_VALUES), depth: 0 }.deserialize(reader).map(drop)
}

/// Walks a value, and keeps only the keys of the maps that it is within.
#[derive(Clone, Copy)]
struct Limits<'a> {
    left: &'a Cell<usize>,
    depth: usize,
}

/// The start of a text or of bytes, which may be a key. Other values have none.
type Key = Option<String>;

impl Limits<'_> {
    fn spend<E: de::Error>(self, values: usize) -> std::result::Result<(), E> {
        let left = self.left.get().checked_sub(values);
        self.left
            .set(left.ok_or_else(|| E::custom("it has too many values (send a large array packed, not as lists)"))?);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Limits<'_> {
    type Value = Key;

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> std::result::Result<Key, D::Error> {
        if self.depth > MOST_DEPTH {
            return Err(de::Error::custom(format!("it is nested more than {MOST_DEPTH} deep")));
        }
        self.spend(1)?;
        reader.deserialize_any(Self { depth: self.depth + 1, ..self })
    }
}

macro_rules! scalars {
    ($($method:ident($($type:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $type)?) -> std::result::Result<Key, E> {
            Ok(None)
        })*
    };
}

impl<'de> Visitor<'de> for Limits<'_> {
    type Value = Key;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that is no extension type")
    }

    scalars!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E: de::Error>(self, text: &str) -> std::result::Result<Key, E> {
        self.visit_bytes(text.as_bytes())
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> std::result::Result<Key, E> {
        Ok(Some(String::from_utf8_lossy(&bytes[..bytes.len().min(1024)]).into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> std::result::Result<Key, A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(None)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> std::result::Result<Key, A::Error> {
        self.spend(MAP_VALUES)?;
        let mut keys = HashSet::new();
        while let Some((key, _)) = entries.next_entry_seed(self, self)? {
            let key = key.ok_or_else(|| de::Error::custom("a key is not a string"))?;
            if let Some(key) = keys.replace(key) {
                return Err(de::Error::custom(format!("the key {} comes twice", quoted(&key))));
            }
        }
        Ok(None)
    }
}
