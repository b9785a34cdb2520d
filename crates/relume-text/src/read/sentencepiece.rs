//! SentencePiece's `.model` files.

use prost::Message;
use relume_diagnostic::Result;

use super::Parts;
use super::settings::Settings;
use crate::added_tokens::{AddedToken, AddedTokens};
use crate::error::{damaged, unsupported};
use crate::model::{
    Algorithm, CharacterMap, Fallback, Model, ScoredBpe, Segmenter, SentencePiece, Unigram, Whitespace,
};
use crate::proto::{BPE, ModelProto, UNIGRAM};
use crate::stream::Decoder;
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
    pub whitespace: Whitespace,
}

impl Description {
    pub(super) fn into_parts(self, style: Style) -> Result<Parts> {
        let Self { mut vocabulary, scores, is_bpe, map, whitespace } = self;
        vocabulary.index()?;
        if scores.iter().any(|score| score.is_nan()) {
            return Err(damaged("a score is not a number"));
        }
        let (mut special, mut user_defined) = (Vec::new(), Vec::new());
        let mut fallback = Fallback { fuse: true, ..Fallback::default() };
        for (id, text, kind) in vocabulary.iter() {
            match kind {
                Kind::Control | Kind::Unknown => special.push(AddedToken::new(id, text, true)),
                Kind::Added => user_defined.push(AddedToken::new(id, text, false)),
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
        let (user_defined, segmenter) = (AddedTokens::new(user_defined)?, Segmenter { algorithm, fallback });
        let model = Model::SentencePiece(SentencePiece { map, whitespace, user_defined, segmenter });
        let decoder = Decoder::Metaspace { prefixed: whitespace.prefix };
        Ok(Parts { added_tokens: special, ..Parts::new(style, vocabulary, model, decoder) })
    }
}

pub(super) fn read(bytes: &[u8], style: Style, settings: &Settings) -> Result<Parts> {
    let model = ModelProto::decode(bytes).map_err(|_| damaged("it is cut short or garbled"))?;
    // The two specs follow the pieces, so a file that was cut between two pieces lacks them.
    let specs = model.trainer_spec.zip(model.normalizer_spec);
    let (trainer, normalizer) = specs.ok_or_else(|| damaged("it is cut short"))?;
    if ![UNIGRAM, BPE].contains(&trainer.model_type()) {
        return Err(unsupported("a SentencePiece model of type word or char"));
    } else if trainer.treat_whitespace_as_suffix {
        return Err(unsupported("SentencePiece's treat_whitespace_as_suffix"));
    } else if !normalizer.escape_whitespaces() {
        return Err(unsupported("SentencePiece without escape_whitespaces"));
    }
    let mut vocabulary = Vocabulary::default();
    model.pieces.iter().try_for_each(|piece| vocabulary.push(&piece.piece, Kind::from_number(piece.kind())?))?;
    let scores = model.pieces.into_iter().map(|piece| piece.score).collect();
    let map = CharacterMap::new(&normalizer.precompiled_charsmap)?;
    let mut whitespace = Whitespace {
        prefix: normalizer.add_dummy_prefix(),
        prefix_after_token: true,
        collapse: normalizer.remove_extra_whitespaces(),
    };
    if style == Style::Causal {
        whitespace.prefix &= settings.flag("add_prefix_space") != Some(false);
        whitespace.prefix_after_token = settings.flag("legacy") != Some(false);
    }
    let mut parts =
        Description { vocabulary, scores, is_bpe: trainer.model_type() == BPE, map, whitespace }.into_parts(style)?;
    if style == Style::Causal {
        // Gemma has `<s>` too, as an HTML tag.
        parts.before.extend(parts.special("<bos>").or_else(|| parts.id("<s>")));
    }
    Ok(parts)
}
