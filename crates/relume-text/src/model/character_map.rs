//! SentencePiece's compiled normalisation rules: a double-array trie from text to its replacement.

use relume_diagnostic::Result;

use crate::error::damaged;

/// In bytes, and far above any real rule. A damaged trie could otherwise loop along the whole text.
const MAX_RULE: usize = 256;

#[derive(Default)]
pub(crate) struct CharacterMap {
    /// A unit holds its label in bits 0..8, whether a rule ends here in bit 8, and its children's offset above.
    units: Vec<u32>,
    /// Each ends with a zero byte.
    replacements: String,
}

impl CharacterMap {
    /// Reads the trie's size in bytes, the trie, then the replacements. No bytes at all is the identity.
    pub(crate) fn new(bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let parse = || {
            let (size, rest) = bytes.split_first_chunk()?;
            let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
            let replacements = str::from_utf8(replacements).ok()?;
            let units = trie.as_chunks().0.iter().map(|unit| u32::from_le_bytes(*unit)).collect();
            let bounded = replacements.split('\0').all(|replacement| replacement.len() <= MAX_RULE);
            bounded.then(|| Self { units, replacements: replacements.to_owned() })
        };
        parse().ok_or_else(|| damaged("its character map cannot be read"))
    }

    /// As [`Self::new`] reads it.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let size = (!self.units.is_empty()).then_some(4 * self.units.len() as u32);
        size.iter().chain(&self.units).flat_map(|word| word.to_le_bytes()).chain(self.replacements.bytes()).collect()
    }

    /// The normalised text, in runs: each is one rule's replacement or one untouched character.
    pub(super) fn apply<'a>(&'a self, mut text: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::from_fn(move || {
            let first = text.chars().next()?.len_utf8();
            let (used, run) = self.longest_rule(text).unwrap_or((first, &text[..first]));
            text = &text[used..];
            Some(run)
        })
    }

    fn longest_rule(&self, text: &str) -> Option<(usize, &str)> {
        const IS_VALUE: u32 = 1 << 31;
        let offset = |unit: u32| ((unit >> 10) << if unit & 0x200 == 0 { 0 } else { 8 }) as usize;
        let mut node = offset(*self.units.first()?);
        let mut longest = None;
        for (used, byte) in (1..=MAX_RULE).zip(text.bytes()) {
            node ^= usize::from(byte);
            let Some(&unit) = self.units.get(node).filter(|&unit| unit & (IS_VALUE | 0xff) == u32::from(byte)) else {
                break;
            };
            node ^= offset(unit);
            if unit & 0x100 != 0 && text.is_char_boundary(used) {
                longest = Some((used, node));
            }
        }
        let (used, node) = longest?;
        let replacements = self.replacements.get((self.units.get(node)? & !IS_VALUE) as usize..)?;
        Some((used, replacements.split('\0').next()?))
    }
}
