//! RWKV's vocabulary files: on each line an id, a Python literal, and its length in bytes.

use std::path::{Path, PathBuf};

use relume_diagnostic::Result;

use super::Parts;
use crate::error::damaged;
use crate::model::{LongestMatch, Model};
use crate::stream::Decoder;
use crate::tokenizer::Style;
use crate::vocabulary::{Kind, Vocabulary};

/// The one `*vocab*.txt` of this kind in a folder. Among several, none is guessed.
pub(super) fn find(folder: &Path) -> Option<PathBuf> {
    let is_named_so = |name: &str| name.contains("vocab") && name.ends_with(".txt");
    let named = folder.read_dir().ok()?.flatten().filter(|entry| is_named_so(&entry.file_name().to_string_lossy()));
    let mut found =
        named.map(|entry| entry.path()).filter(|path| super::head(path, 64).is_ok_and(|head| starts(&head)));
    found.next().filter(|_| found.next().is_none())
}

/// Whether a file opens with an id and a literal.
pub(super) fn starts(head: &[u8]) -> bool {
    super::head_as_text(head).trim_start().split_once(' ').is_some_and(|(id, literal)| {
        id.parse::<u32>().is_ok() && literal.trim_start_matches('b').starts_with(['\'', '"'])
    })
}

pub(super) fn read(text: &str, style: Style) -> Result<Parts> {
    let mut vocabulary = Vocabulary::default();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let fault = |cause: &str| damaged(format_args!("line {number} {cause}"));
        let (id, bytes, length) = entry(line.trim()).ok_or_else(|| fault("is not an id, a literal and a length"))?;
        if bytes.len() != length {
            return Err(fault(&format!("counts {length} bytes, and has {}", bytes.len())));
        } else if vocabulary.kind(id) != Kind::Unused {
            return Err(fault(&format!("repeats the id {id}")));
        }
        vocabulary.set(id as usize, &bytes.into_iter().map(char::from).collect::<String>(), Kind::Normal)?;
    }
    vocabulary.index()?;
    let model = Model::LongestMatch(LongestMatch::new(&vocabulary));
    Ok(Parts::new(style, vocabulary, model, Decoder::Latin1))
}

fn entry(line: &str) -> Option<(u32, Vec<u8>, usize)> {
    let (id, rest) = line.split_once(' ')?;
    let (literal, length) = rest.rsplit_once(' ')?;
    Some((id.parse().ok()?, unquote(literal)?, length.parse().ok()?))
}

/// `\xHH` is a code point in text, and a byte in `b'…'`.
fn unquote(literal: &str) -> Option<Vec<u8>> {
    let quoted = literal.strip_prefix('b').unwrap_or(literal);
    let quote = quoted.chars().next().filter(|quote| ['\'', '"'].contains(quote))?;
    let (mut rest, mut text) = (quoted[1..].strip_suffix(quote)?.chars(), String::new());
    while let Some(c) = rest.next() {
        text.push(match (c, (c == '\\').then(|| rest.next())) {
            (_, None) => c,
            (_, Some(Some('t'))) => '\t',
            (_, Some(Some('n'))) => '\n',
            (_, Some(Some('r'))) => '\r',
            (_, Some(Some('x'))) => code_point(&mut rest, 2)?,
            (_, Some(Some('u'))) => code_point(&mut rest, 4)?,
            (_, Some(Some('U'))) => code_point(&mut rest, 8)?,
            (_, Some(escaped)) => escaped.filter(|escaped| ['\\', '\'', '"'].contains(escaped))?,
        });
    }
    if quoted.len() == literal.len() {
        Some(text.into_bytes())
    } else {
        text.chars().map(|c| c.try_into().ok()).collect()
    }
}

fn code_point(text: &mut impl Iterator<Item = char>, digits: usize) -> Option<char> {
    char::from_u32((0..digits).try_fold(0, |value, _| Some(value << 4 | text.next()?.to_digit(16)?))?)
}
