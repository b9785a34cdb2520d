use std::path::PathBuf;

use proptest::test_runner::{Config, RngSeed};
use relume_diagnostic::Result;
use relume_text::{Message, Style, Tokenizer, TokenizerOptions};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const NORMAL: u8 = 1;
pub const UNKNOWN: u8 = 2;
pub const CONTROL: u8 = 3;
pub const USER_DEFINED: u8 = 4;
pub const BYTE: u8 = 6;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

#[track_caller]
pub fn assert_says<T: std::fmt::Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

pub struct Folder(pub TempDir);

impl Folder {
    pub fn with(name: &str, content: impl AsRef<[u8]>) -> Self {
        Self(TempDir::new().unwrap()).and(name, content)
    }

    pub fn and(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.path(name), content).unwrap();
        self
    }

    pub fn config(self, config: Value) -> Self {
        self.and("tokenizer_config.json", config.to_string())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn t5(&self, extra_ids: Option<usize>) -> Result<Tokenizer> {
        Tokenizer::open(self.0.path(), &TokenizerOptions { extra_ids, ..TokenizerOptions::new(Style::T5) })
    }

    pub fn causal(&self) -> Result<Tokenizer> {
        Tokenizer::open(self.0.path(), &TokenizerOptions::new(Style::Causal))
    }
}

/// A piece's text, score and type.
pub type Piece = (String, f32, u8);

pub fn pieces(list: &[(&str, f32, u8)]) -> Vec<Piece> {
    list.iter().map(|&(text, score, kind)| (text.to_owned(), score, kind)).collect()
}

fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    let mut encoded = vec![number << 3 | 2];
    let mut len = bytes.len();
    while len >= 0x80 {
        encoded.push(len as u8 | 0x80);
        len >>= 7;
    }
    [&encoded, &[len as u8][..], bytes].concat()
}

fn sentencepiece(pieces: &[Piece], model_type: u8, normalizer: &[u8]) -> Vec<u8> {
    let piece = |(text, score, kind): &Piece| {
        field(1, &[&field(1, text.as_bytes()), &[2 << 3 | 5][..], &score.to_le_bytes(), &[3 << 3, *kind]].concat())
    };
    pieces.iter().flat_map(piece).chain(field(2, &[3 << 3, model_type])).chain(field(3, normalizer)).collect()
}

/// Turns a tab and a line feed into a space, and `A` into `a`.
pub fn character_map() -> Vec<u8> {
    let mut units = vec![0_u32; 1024];
    units[0] = 256 << 10;
    for (byte, replacement) in [(b'\t', 0), (b'\n', 0), (b'A', 2)] {
        let node = 256 ^ usize::from(byte);
        units[node] = 512 << 10 | 0x100 | u32::from(byte);
        units[node ^ 512] = 1 << 31 | replacement;
    }
    [4096].iter().chain(&units).flat_map(|unit| unit.to_le_bytes()).chain(*b" \0a\0").collect()
}

pub fn t5_pieces() -> Vec<Piece> {
    pieces(&[
        ("<pad>", 0.0, CONTROL),
        ("</s>", 0.0, CONTROL),
        ("<unk>", 0.0, UNKNOWN),
        ("▁", -2.0, NORMAL),
        ("▁a", -3.0, NORMAL),
        ("b", -4.0, NORMAL),
        ("▁ab", -5.0, NORMAL),
        ("bc", -3.0, NORMAL),
        ("c", -6.0, NORMAL),
        ("a", -4.0, NORMAL),
    ])
}

pub fn unigram_model(pieces: &[Piece]) -> Vec<u8> {
    sentencepiece(pieces, 1, &field(2, &character_map()))
}

/// [`t5_pieces`] and two sentinels, laid out as Flan-T5's file is.
pub fn t5_json() -> Value {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let sentinels = pieces(&[("<extra_id_1>", 0.0, CONTROL), ("<extra_id_0>", 0.0, CONTROL)]);
    let all = [t5_pieces(), sentinels].concat();
    let special = all.iter().enumerate().filter(|(_, piece)| piece.2 != NORMAL);
    let added: Value = special.map(|(id, piece)| json!({"id": id, "content": piece.0, "special": true})).collect();
    let vocab: Value = all.iter().map(|piece| json!([piece.0, piece.1])).collect();
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "add_prefix_space": true});
    json!({
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(character_map())},
            {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
        ]},
        "pre_tokenizer": metaspace,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "</s>"}}],
            "special_tokens": {"</s>": {"ids": [1]}},
        },
        "decoder": metaspace,
        "model": {"type": "Unigram", "unk_id": 2, "vocab": vocab},
    })
}

/// Ids 0 to 9, then byte B at 10 + B.
pub fn llama_pieces() -> Vec<Piece> {
    let words = pieces(&[
        ("<unk>", 0.0, UNKNOWN),
        ("<s>", 0.0, CONTROL),
        ("</s>", 0.0, CONTROL),
        ("bc", 0.0, NORMAL),
        ("▁a", -1.0, NORMAL),
        ("▁ab", -2.0, NORMAL),
        ("▁", -3.0, NORMAL),
        ("a", -4.0, NORMAL),
        ("b", -5.0, NORMAL),
        ("c", -6.0, NORMAL),
    ]);
    words.into_iter().chain((0..=255).map(|byte| (format!("<0x{byte:02X}>"), 0.0, BYTE))).collect()
}

pub fn bpe_model(pieces: &[Piece]) -> Vec<u8> {
    const KEEP_WHITESPACE: [u8; 2] = [4 << 3, 0];
    sentencepiece(pieces, 2, &KEEP_WHITESPACE)
}

/// Puts no space before the text.
pub fn gemma_model(pieces: &[Piece]) -> Vec<u8> {
    sentencepiece(pieces, 2, &[3 << 3, 0, 4 << 3, 0])
}

pub const MERGES: [&str; 5] = ["h i", "Ġ hi", "1 2", "12 3", "123 4"];

/// Byte B at id B, the results of [`MERGES`] from 256, and `<|endoftext|>` at 261.
pub fn byte_tokens() -> Vec<String> {
    let mut spare = '\u{100}'..;
    let spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte).to_string(),
        _ => spare.next().unwrap().to_string(),
    };
    (0..=255).map(spell).chain(MERGES.map(|merge| merge.replace(' ', ""))).chain(["<|endoftext|>".into()]).collect()
}

pub fn ids_by_text(tokens: impl IntoIterator<Item = String>) -> Value {
    tokens.into_iter().zip(0..).collect()
}

pub fn byte_level_json() -> Value {
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    json!({
        "added_tokens": [{"id": 261, "content": "<|endoftext|>", "special": true}],
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": ids_by_text(byte_tokens()), "merges": MERGES},
    })
}

pub fn json_folder(tokenizer: &Value) -> Folder {
    Folder::with("tokenizer.json", tokenizer.to_string())
}

/// The ids that ask for the turn after these roles and contents.
pub fn chat(tokenizer: &Tokenizer, turns: &[(&str, &str)]) -> Vec<u32> {
    let messages =
        Vec::from_iter(turns.iter().map(|&(role, content)| Message { role: role.into(), content: content.into() }));
    let template = tokenizer.chat_template().unwrap();
    tokenizer.encode_conversation(&messages, 4096, |messages| template.render(messages, true)).unwrap()
}
