//! The pieces, by id and by text, in a few flat allocations.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use relume_diagnostic::Result;

use crate::error::damaged;

/// Sixteen times the largest vocabulary in use.
const MAX_IDS: usize = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Normal = 1,
    Unknown,
    /// Marks structure, and is left out of decoded text.
    Control,
    /// Added by the model's author, and stored as it is written.
    Added,
    /// Padding, or a gap in the ids.
    Unused,
    /// One byte, spelled `<0x0A>`.
    Byte,
}

impl Kind {
    pub(crate) fn number(self) -> u64 {
        self as u64
    }

    /// SentencePiece and GGUF number the kinds alike.
    pub(crate) fn from_number(number: u64) -> Result<Self> {
        Ok(match number {
            1 => Self::Normal,
            2 => Self::Unknown,
            3 => Self::Control,
            4 => Self::Added,
            0 | 5 => Self::Unused,
            6 => Self::Byte,
            _ => return Err(damaged(format_args!("{number} is no type of token"))),
        })
    }
}

#[derive(Clone, Copy)]
struct Entry {
    start: u32,
    len: u16,
    kind: Kind,
}

impl Entry {
    const GAP: Self = Self { start: 0, len: 0, kind: Kind::Unused };

    fn text(self, arena: &str) -> &str {
        &arena[self.start as usize..][..usize::from(self.len)]
    }
}

#[derive(Default)]
pub(crate) struct Vocabulary {
    arena: String,
    entries: Vec<Entry>,
    ids: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl Vocabulary {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Gives `id` a piece, in place of any it had. [`Self::id`] finds it after the next [`Self::index`].
    pub(crate) fn set(&mut self, id: usize, text: &str, kind: Kind) -> Result<()> {
        if id >= MAX_IDS {
            return Err(damaged(format_args!("id {id} is beyond the limit of {MAX_IDS}")));
        }
        let (Ok(start), Ok(len)) = (u32::try_from(self.arena.len()), u16::try_from(text.len())) else {
            return Err(damaged(format_args!("piece {id} is too long")));
        };
        if id >= self.entries.len() {
            self.entries.resize(id + 1, Entry::GAP);
        }
        self.arena.push_str(text);
        self.entries[id] = Entry { start, len, kind };
        Ok(())
    }

    pub(crate) fn push(&mut self, text: &str, kind: Kind) -> Result<()> {
        self.set(self.len(), text, kind)
    }

    pub(crate) fn set_kind(&mut self, id: u32, kind: Kind) {
        if let Some(entry) = self.entries.get_mut(id as usize) {
            entry.kind = kind;
        }
    }

    /// Makes the pieces so far findable by their text. Of two equal pieces, the first is found.
    pub(crate) fn index(&mut self) -> Result<()> {
        let mut ids = HashTable::with_capacity(self.len());
        for (id, text, _) in self.iter().filter(|(_, text, _)| !text.is_empty()) {
            let rehash = |&other: &u32| self.hasher.hash_one(self.text(other));
            ids.entry(self.hasher.hash_one(text), |&other| self.text(other) == text, rehash).or_insert(id);
        }
        self.ids = ids;
        if self.ids.is_empty() { Err(damaged("it has no pieces")) } else { Ok(()) }
    }

    pub(crate) fn id(&self, text: &str) -> Option<u32> {
        self.ids.find(self.hasher.hash_one(text), |&id| self.text(id) == text).copied()
    }

    /// Empty for an id without a piece.
    pub(crate) fn text(&self, id: u32) -> &str {
        self.entry(id).text(&self.arena)
    }

    pub(crate) fn kind(&self, id: u32) -> Kind {
        self.entry(id).kind
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &str, Kind)> {
        (0..).zip(&self.entries).map(|(id, entry)| (id, entry.text(&self.arena), entry.kind))
    }

    fn entry(&self, id: u32) -> Entry {
        self.entries.get(id as usize).copied().unwrap_or(Entry::GAP)
    }
}

/// The value of a piece such as `<0x0A>`.
pub(crate) fn spelled_byte(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
