//! ByT5's vocabulary, which has no file: three special ids, then the bytes.

use std::path::{Path, PathBuf};

use relume_diagnostic::Result;

use super::Parts;
use super::settings::Settings;
use crate::added_tokens::AddedToken;
use crate::model::{LongestMatch, Model};
use crate::stream::Decoder;
use crate::tokenizer::Style;
use crate::vocabulary::{Kind, Vocabulary};

/// The file in which transformers names it.
pub(crate) const CONFIG: &str = "tokenizer_config.json";
const SPECIAL: [&str; 3] = ["<pad>", "</s>", "<unk>"];
const END: u32 = 1;
/// The ids of the special tokens and the bytes. Any further ones are sentinels.
pub(crate) const IDS: usize = SPECIAL.len() + 256;

pub(super) fn find(folder: &Path) -> Option<PathBuf> {
    let names_it = |path: &PathBuf| Settings::beside(path).is_ok_and(|settings| settings.class() == Some("ByT5"));
    Some(folder.join(CONFIG)).filter(names_it)
}

pub(super) fn parts() -> Result<Parts> {
    let mut vocabulary = Vocabulary::default();
    for byte in 0..=u8::MAX {
        vocabulary.set(SPECIAL.len() + usize::from(byte), &char::from(byte).to_string(), Kind::Normal)?;
    }
    vocabulary.index()?;
    let model = Model::LongestMatch(LongestMatch::new(&vocabulary));
    let added_tokens = (0..).zip(SPECIAL).map(|(id, text)| AddedToken::new(id, text, true)).collect();
    Ok(Parts { added_tokens, ..Parts::new(Style::T5, vocabulary, model, Decoder::Latin1) })
}

/// As SeqIO's `ByteVocabulary` has it, without sentinels.
pub(crate) fn bare() -> Result<Parts> {
    Ok(Parts { after: vec![END], end_tokens: vec![END], ..parts()? })
}
