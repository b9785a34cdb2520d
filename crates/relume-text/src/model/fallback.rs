//! What becomes of a character that has no piece.

use relume_diagnostic::Result;

use crate::vocabulary::Vocabulary;

#[derive(Clone, Copy, Default)]
pub(crate) struct Fallback {
    pub unknown: Option<u32>,
    /// A run of unknown characters is one token.
    pub fuse: bool,
    /// Spell the character with pieces such as `<0xE2>`.
    pub bytes: bool,
    /// Leave the character out when there is no other way, as byte-level vocabularies that lack rare bytes expect.
    pub skip: bool,
}

impl Fallback {
    pub(super) fn encode(
        &self,
        vocabulary: &Vocabulary,
        text: &str,
        after_unknown: bool,
        ids: &mut Vec<u32>,
    ) -> Result<()> {
        let byte_id = |byte| vocabulary.id(&format!("<0x{byte:02X}>"));
        if self.bytes
            && let Some(bytes) = text.bytes().map(byte_id).collect::<Option<Vec<_>>>()
        {
            ids.extend(bytes);
            return Ok(());
        }
        match self.unknown {
            Some(id) if self.fuse && after_unknown && ids.last() == Some(&id) => {}
            Some(id) => ids.push(id),
            None if self.skip => {}
            None => return Err(format!("the vocabulary has no piece for {text:?}; remove it from the text").into()),
        }
        Ok(())
    }
}
