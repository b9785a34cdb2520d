//! T5's `<extra_id_N>`, which some vocabulary files hold and others leave to be appended.

use std::collections::BTreeMap;

use crate::error::Checked;
use crate::literals::Literal;
use crate::model::SPACE_MARK;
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

/// Leaves exactly one entry in `literals` for each sentinel.
///
/// The vocabulary's own pieces come first, then the count that the model was `trained` with, then the ids that side
/// files list, then the count that they give (`configured`).
pub(crate) fn place(
    vocabulary: &mut Vocabulary,
    literals: &mut Vec<Literal>,
    trained: Option<usize>,
    configured: Option<usize>,
) -> Checked<()> {
    let mut placed = BTreeMap::new();
    for (id, piece, _) in vocabulary.iter() {
        if let Some(sentinel) = of_piece(piece) {
            placed.entry(sentinel.to_owned()).or_insert(id);
        }
    }
    let listed: Vec<_> = literals.extract_if(.., |literal| of_piece(&literal.content).is_some()).collect();
    match trained.filter(|&count| count > 0) {
        Some(count) if placed.is_empty() => placed = append(vocabulary, count)?,
        Some(count) if count != placed.len() => {
            return Err(format!(
                "the vocabulary holds {} sentinels, but extra_ids is {count}; give the model's own vocabulary with \
                 --tokenizer, or correct the count with --set extra_ids=N",
                placed.len()
            ));
        }
        _ if !placed.is_empty() => {}
        _ if listed.is_empty() => placed = append(vocabulary, trained.or(configured).unwrap_or(0))?,
        _ => {
            for literal in &listed {
                vocabulary.set(literal.id as usize, &literal.content, Kind::Added)?;
                placed.extend(of_piece(&literal.content).map(|sentinel| (sentinel.to_owned(), literal.id)));
            }
        }
    }
    literals.extend(placed.into_iter().map(|(sentinel, id)| {
        let lstrip = listed.iter().any(|literal| literal.lstrip && literal.id == id);
        Literal { id, content: sentinel, lstrip, ..Literal::default() }
    }));
    Ok(())
}

/// Sentinels count down, so the last id is `<extra_id_0>`.
fn append(vocabulary: &mut Vocabulary, count: usize) -> Checked<BTreeMap<String, u32>> {
    if count > MAX_SENTINELS {
        return Err(format!(
            "extra_ids is {count}, above the limit of {MAX_SENTINELS}; correct it with --set extra_ids=N"
        ));
    }
    let place = |number| {
        let sentinel = format!("{OPENING}{number}>");
        vocabulary.push(&sentinel, Kind::Added)?;
        Ok((sentinel, vocabulary.len() as u32 - 1))
    };
    (0..count).rev().map(place).collect()
}
