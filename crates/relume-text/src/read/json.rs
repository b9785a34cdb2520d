//! The long tables of JSON vocabularies, read without a string of their own for each entry.

use std::borrow::Cow;
use std::fmt;

use relume_diagnostic::Result;
use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::error::damaged;
use crate::model::Merges;
use crate::vocabulary::{Kind, Vocabulary};

/// A string that is borrowed unless it has escapes.
#[derive(Deserialize)]
pub(super) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

pub(super) fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json).map_err(damaged)
}

/// Reads `{"piece": id, …}`.
pub(super) fn pieces(json: &str) -> Result<Vocabulary> {
    struct Pieces;

    impl<'de> Visitor<'de> for Pieces {
        type Value = Result<Vocabulary>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a map from pieces to ids")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<Self::Value, A::Error> {
            let mut vocabulary = Vocabulary::default();
            let mut outcome = Ok(());
            while let Some((Text(text), id)) = map.next_entry()? {
                outcome = outcome.and_then(|()| vocabulary.set(id, &text, Kind::Normal));
            }
            Ok(outcome.and_then(|()| vocabulary.index()).map(|()| vocabulary))
        }
    }

    serde_json::Deserializer::from_str(json).deserialize_map(Pieces).map_err(damaged)?
}

/// `"left right"`, or in newer files `["left", "right"]`.
pub(super) enum Merge<'a> {
    Line(Cow<'a, str>),
    Pair(Cow<'a, str>, Cow<'a, str>),
}

impl Merge<'_> {
    pub(super) fn pair(&self) -> Result<(&str, &str)> {
        match self {
            Self::Line(line) => Merges::pair(line),
            Self::Pair(left, right) => Ok((left, right)),
        }
    }
}

impl<'de> Deserialize<'de> for Merge<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a merge of two pieces")
    }

    fn visit_borrowed_str<E>(self, line: &'de str) -> std::result::Result<Self::Value, E> {
        Ok(Merge::Line(line.into()))
    }

    fn visit_str<E>(self, line: &str) -> std::result::Result<Self::Value, E> {
        Ok(Merge::Line(line.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> std::result::Result<Self::Value, A::Error> {
        match (pair.next_element()?, pair.next_element()?) {
            (Some(Text(left)), Some(Text(right))) => Ok(Merge::Pair(left, right)),
            _ => Err(de::Error::invalid_length(1, &self)),
        }
    }
}
