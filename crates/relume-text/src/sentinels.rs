//! T5's `<extra_id_N>`, which some vocabulary files hold and others leave to be appended.

use std::collections::BTreeMap;

use relume_diagnostic::{Diagnostic, Result, config_field, message, setting};

use crate::added_tokens::AddedToken;
use crate::model::SPACE_MARK;
use crate::tokenizer::TokenizerOptions;
use crate::vocabulary::{Kind, Vocabulary};

const OPENING: &str = "<extra_id_";
/// Span corruption uses a few hundred.
const MAX_SENTINELS: usize = 100_000;

/// The first sentinel written in `text`.
pub(crate) fn find(text: &str) -> Option<&str> {
    text.match_indices(OPENING).find_map(|(start, _)| leading(&text[start..]))
}

/// The sentinel that a piece stands for.
pub(crate) fn of_piece(piece: &str) -> Option<&str> {
    let piece = piece.strip_prefix(SPACE_MARK).unwrap_or(piece);
    leading(piece).filter(|sentinel| sentinel.len() == piece.len())
}

fn leading(text: &str) -> Option<&str> {
    let digits = text.strip_prefix(OPENING)?.bytes().take_while(u8::is_ascii_digit).count();
    text.get(..=OPENING.len() + digits).filter(|sentinel| digits > 0 && sentinel.ends_with('>'))
}

/// Leaves exactly one entry in `added_tokens` for each sentinel.
///
/// The vocabulary's own pieces come first, then the count that the model was trained with, then the ids that side
/// files list, then the count that they give (`configured`).
pub(crate) fn place(
    vocabulary: &mut Vocabulary,
    added_tokens: &mut Vec<AddedToken>,
    options: &TokenizerOptions,
    configured: Option<usize>,
) -> Result<()> {
    let (trained, mut placed) = (options.extra_ids, BTreeMap::new());
    let append = |vocabulary: &mut Vocabulary, count| append(vocabulary, count, options.sentinels_ascend);
    for (id, piece, _) in vocabulary.iter() {
        if let Some(sentinel) = of_piece(piece) {
            placed.entry(sentinel.to_owned()).or_insert(id);
        }
    }
    let listed: Vec<_> = added_tokens.extract_if(.., |token| of_piece(&token.content).is_some()).collect();
    match trained.filter(|&count| count > 0) {
        Some(count) if placed.is_empty() => placed = append(vocabulary, count)?,
        Some(count) if count != placed.len() => {
            let cause = format!("the vocabulary holds {} sentinels, but extra_ids is {count}", placed.len());
            return Err(Diagnostic::file(cause).remedy(message!(
                "give the model's own vocabulary with {}, or correct the count with {}",
                setting("tokenizer"),
                config_field("extra_ids", "N")
            )));
        }
        _ if !placed.is_empty() => {}
        _ if listed.is_empty() => placed = append(vocabulary, trained.or(configured).unwrap_or(0))?,
        _ => {
            for token in &listed {
                vocabulary.set(token.id as usize, &token.content, Kind::Added)?;
                placed.extend(of_piece(&token.content).map(|sentinel| (sentinel.to_owned(), token.id)));
            }
        }
    }
    added_tokens.extend(placed.into_iter().map(|(sentinel, id)| {
        let lstrip = listed.iter().any(|token| token.lstrip && token.id == id);
        AddedToken { id, content: sentinel, lstrip, ..AddedToken::default() }
    }));
    Ok(())
}

/// Makes `count` sentinels of the padding after the last piece, unless the vocabulary has some.
pub(crate) fn name_padding(vocabulary: &mut Vocabulary, count: usize) -> Result<()> {
    if vocabulary.iter().any(|(_, piece, _)| of_piece(piece).is_some()) {
        return Ok(());
    }
    let first = (0..vocabulary.len()).rfind(|&id| vocabulary.kind(id as u32) != Kind::Unused).map_or(0, |id| id + 1);
    if count > vocabulary.len() - first {
        let cause = format!("extra_ids is {count}, but only {} ids follow the last piece", vocabulary.len() - first);
        return Err(Diagnostic::file(cause).remedy(message!("correct it with {}", config_field("extra_ids", "N"))));
    }
    (0..count).try_for_each(|at| vocabulary.set(first + at, &format!("{OPENING}{}>", count - 1 - at), Kind::Added))
}

/// Sentinels usually count down, so that the last id is `<extra_id_0>`.
fn append(vocabulary: &mut Vocabulary, count: usize, ascend: bool) -> Result<BTreeMap<String, u32>> {
    if count > MAX_SENTINELS {
        let cause = format!("extra_ids is {count}, above the limit of {MAX_SENTINELS}");
        return Err(Diagnostic::file(cause).remedy(message!("correct it with {}", config_field("extra_ids", "N"))));
    }
    let place = |number| {
        let sentinel = format!("{OPENING}{number}>");
        vocabulary.push(&sentinel, Kind::Added)?;
        Ok((sentinel, vocabulary.len() as u32 - 1))
    };
    (0..count).map(|at| if ascend { at } else { count - 1 - at }).map(place).collect()
}
