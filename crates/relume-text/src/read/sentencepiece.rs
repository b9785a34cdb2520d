//! SentencePiece's `.model` files.

use super::Parts;
use super::protobuf::{Field, each_field};
use super::settings::Settings;
use crate::error::{Checked, damaged, unsupported};
use crate::literals::{Literal, Literals};
use crate::model::{Algorithm, CharacterMap, Cutter, Fallback, Model, ScoredBpe, SentencePiece, Spacing, Unigram};
use crate::stream::Spelling;
use crate::tokenizer::Style;
use crate::vocabulary::{Kind, Vocabulary};

/// Whether a file opens with a piece, which opens with its text.
pub(super) fn starts(bytes: &[u8]) -> bool {
    matches!(bytes, [0x0a, len, 0x0a, ..] if *len != b'{')
}

/// A SentencePiece model, from its own file or from GGUF.
pub(super) struct Description {
    pub vocabulary: Vocabulary,
    pub scores: Vec<f32>,
    pub is_bpe: bool,
    pub map: CharacterMap,
    pub spacing: Spacing,
}

impl Description {
    pub(super) fn into_parts(self, style: Style) -> Checked<Parts> {
        let Self { mut vocabulary, scores, is_bpe, map, spacing } = self;
        vocabulary.index()?;
        if scores.iter().any(|score| score.is_nan()) {
            return Err(damaged("a score is not a number"));
        }
        let (mut special, mut user_defined) = (Vec::new(), Vec::new());
        let mut fallback = Fallback { fuse: true, ..Fallback::default() };
        for (id, text, kind) in vocabulary.iter() {
            match kind {
                Kind::Control | Kind::Unknown => special.push(Literal::new(id, text, true)),
                Kind::Added => user_defined.push(Literal::new(id, text, false)),
                Kind::Byte => fallback.bytes = true,
                Kind::Normal | Kind::Unused => {}
            }
            fallback.unknown = fallback.unknown.or((kind == Kind::Unknown).then_some(id));
        }
        let algorithm = if is_bpe {
            Algorithm::ScoredBpe(ScoredBpe { scores })
        } else {
            Algorithm::Unigram(Unigram::new(&vocabulary, scores)?)
        };
        let (user_defined, cutter) = (Literals::new(user_defined)?, Cutter { algorithm, fallback });
        let model = Model::SentencePiece(SentencePiece { map, spacing, user_defined, cutter });
        let spelling = Spelling::Marked { prefixed: spacing.prefix };
        Ok(Parts { literals: special, ..Parts::new(style, vocabulary, model, spelling) })
    }
}

pub(super) fn read(bytes: &[u8], style: Style, settings: &Settings) -> Checked<Parts> {
    let (mut vocabulary, mut scores) = (Vocabulary::default(), Vec::new());
    let (mut trainer, mut normalizer) = (None, None);
    each_field(bytes, |number, field| {
        match (number, field) {
            (1, Field::Bytes(piece)) => scores.push(read_piece(piece, &mut vocabulary)?),
            (2, Field::Bytes(spec)) => trainer = Some(spec),
            (3, Field::Bytes(spec)) => normalizer = Some(spec),
            _ => {}
        }
        Ok(())
    })?;
    // They follow the pieces, so a file that was cut between two pieces lacks them.
    let (trainer, normalizer) = trainer.zip(normalizer).ok_or_else(|| damaged("it is cut short"))?;
    let (map, mut spacing) = read_normalizer(normalizer)?;
    if style == Style::Causal {
        spacing.prefix &= settings.flag("add_prefix_space") != Some(false);
        spacing.prefix_after_token = settings.flag("legacy") != Some(false);
    }
    let mut parts = Description { vocabulary, scores, is_bpe: is_bpe(trainer)?, map, spacing }.into_parts(style)?;
    if style == Style::Causal {
        parts.before.extend(parts.id("<s>").or_else(|| parts.id("<bos>")));
    }
    Ok(parts)
}

/// Adds the piece, and returns its score.
fn read_piece(piece: &[u8], vocabulary: &mut Vocabulary) -> Checked<f32> {
    let (mut text, mut score, mut kind) = ("", 0.0, Kind::Normal);
    each_field(piece, |number, field| {
        match (number, field) {
            (1, Field::Bytes(bytes)) => text = str::from_utf8(bytes).map_err(|_| damaged("a piece is not UTF-8"))?,
            (2, Field::Float(value)) => score = value,
            (3, Field::Integer(value)) => kind = Kind::from_number(value)?,
            _ => {}
        }
        Ok(())
    })?;
    vocabulary.push(text, kind)?;
    Ok(score)
}

fn is_bpe(trainer: &[u8]) -> Checked<bool> {
    let mut is_bpe = false;
    each_field(trainer, |number, field| {
        match (number, field) {
            (3, Field::Integer(model_type @ (1 | 2))) => is_bpe = model_type == 2,
            (3, _) => return Err(unsupported("a SentencePiece model of type word or char")),
            (24, Field::Integer(1..)) => return Err(unsupported("SentencePiece's treat_whitespace_as_suffix")),
            _ => {}
        }
        Ok(())
    })?;
    Ok(is_bpe)
}

fn read_normalizer(normalizer: &[u8]) -> Checked<(CharacterMap, Spacing)> {
    let mut map = CharacterMap::default();
    let mut spacing = Spacing { prefix: true, prefix_after_token: true, collapse: true };
    each_field(normalizer, |number, field| {
        match (number, field) {
            (2, Field::Bytes(bytes)) => map = CharacterMap::new(bytes)?,
            (3, Field::Integer(add_dummy_prefix)) => spacing.prefix = add_dummy_prefix != 0,
            (4, Field::Integer(remove_extra_whitespaces)) => spacing.collapse = remove_extra_whitespaces != 0,
            (5, Field::Integer(0)) => return Err(unsupported("SentencePiece without escape_whitespaces")),
            _ => {}
        }
        Ok(())
    })?;
    Ok((map, spacing))
}
