use proptest::prelude::*;
use proptest::sample::Index;
use relume_text::{Style, Tokenizer, TokenizerOptions};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_wrong_file_is_named_with_its_cause() {
    let model = unigram_model(&t5_pieces());
    let cases: [(&str, &[u8], &str); 7] = [
        ("spiece.model", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("spiece.model", b"", "neither"),
        ("spiece.model", b"<!doctype html>", "neither"),
        ("spiece.model", &model[..model.len() - 9], "cut short"),
        ("spiece.model", &model[..2 + usize::from(model[1])], "cut short"),
        ("tokenizer.json", br#"{"model": {"vocab": "#, "damaged"),
        ("tokenizer.json", br#"{"d_model": 512}"#, "no vocabulary"),
    ];
    for (name, content, cause) in cases {
        assert_says(Folder::with(name, content).t5(None), &[name, cause]);
    }
    assert_says(Folder::with("spiece.model", &model).and("tokenizer_config.json", "{").t5(None), &["tokenizer_config"]);
    let folder = Folder::with("README.md", "");
    assert_says(folder.t5(None), &["spiece.model", "--tokenizer"]);
    let options = TokenizerOptions { style: Style::T5, extra_ids: None };
    assert_says(Tokenizer::open(&folder.path("gone.model"), &options), &["gone.model", "cannot be read"]);
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let doubling = json!({"type": "Replace", "pattern": {"String": "h"}, "content": "hh"});
    for (key, value, word) in [
        ("model", json!({"type": "WordPiece", "vocab": {"a": 0}}), "WordPiece"),
        ("model", json!({"vocab": {"a": 4_000_000_000_u32}, "merges": []}), "limit"),
        ("decoder", json!({"type": "CTC"}), "CTC"),
        ("pre_tokenizer", json!({"type": "Novel"}), "Novel"),
        ("normalizer", json!({"type": "Precompiled", "precompiled_charsmap": "AAE="}), "character map"),
        ("normalizer", json!({"type": "Sequence", "normalizers": vec![doubling; 60]}), "inflate"),
    ] {
        let mut file = byte_level_json();
        file[key] = value;
        assert_says(
            json_folder(&file).causal().and_then(|tokenizer| tokenizer.encode("hi")),
            &["tokenizer.json", word],
        );
    }
}

fn exercise(folder: &Folder) {
    for tokenizer in [folder.t5(None), folder.causal()].into_iter().flatten() {
        let ids = tokenizer.encode(" Abc\thi é日</s><extra_id_0>").unwrap_or_default();
        tokenizer.decode(&[ids, (0..300).collect()].concat());
    }
}

/// The JSON pointer of every value, with long tables cut short.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect(),
        Value::Object(entries) => entries.iter().map(|(key, item)| (key.replace('/', "~1"), item)).collect(),
        _ => Vec::new(),
    };
    let below = children.into_iter().take(7).flat_map(|(key, child)| pointers(child, &format!("{at}/{key}")));
    below.chain([at.to_owned()]).collect()
}

#[test]
fn no_wrong_value_in_a_json_file_panics() {
    for file in [t5_json(), byte_level_json()] {
        for pointer in pointers(&file, "") {
            for wrong in [json!(null), json!(""), json!("é"), json!(300), json!(-1e300), json!([]), json!({})] {
                let mut file = file.clone();
                *file.pointer_mut(&pointer).unwrap() = wrong;
                exercise(&json_folder(&file));
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_wrong_byte_in_a_model_panics(bpe: bool, edits in prop::collection::vec(any::<(Index, u8)>(), 1..4)) {
        let mut model = if bpe { bpe_model(&llama_pieces()[..14]) } else { unigram_model(&t5_pieces()) };
        // Most of the character map is zeros that nothing reads.
        let places: Vec<_> = (0..model.len()).filter(|&at| model[at] != 0).collect();
        for (place, byte) in edits {
            model[*place.get(&places)] = byte;
        }
        exercise(&Folder::with("spiece.model", model));
    }
}
