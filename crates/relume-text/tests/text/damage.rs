use proptest::prelude::*;
use proptest::sample::Index;
use relume_text::{Style, Tokenizer, TokenizerOptions};
use serde_json::{Value, json};

use crate::support::*;

/// The first of the `sound` files is opened. Each case replaces or adds one, and has words of the complaint about it.
#[track_caller]
fn assert_sentences(sound: &[(&str, &[u8])], cases: &[(&str, &[u8], &str)]) {
    let complaint = |name: &str, content: &[u8]| {
        let folder = sound.iter().fold(Folder::with("README", ""), |folder, (name, content)| folder.and(name, content));
        let (folder, options) = (folder.and(name, content), TokenizerOptions::new(Style::Causal));
        Tokenizer::open(&folder.path(sound[0].0), &options).err().map(|error| error.to_string()).unwrap_or_default()
    };
    assert_eq!(complaint("README", b""), "");
    let mismatch = |&(name, content, words): &(&str, &[u8], &str)| {
        let said = complaint(name, content);
        (!said.contains(name) || !said.contains(words)).then(|| format!("{name}: {said:?} does not say {words:?}"))
    };
    let mismatches: Vec<_> = cases.iter().filter_map(mismatch).collect();
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n";

#[test]
fn sentencepiece_and_its_settings() {
    const NAME: &str = "spiece.model";
    let model = unigram_model(&t5_pieces());
    let with = |text: &str, kind| unigram_model(&[t5_pieces(), vec![(text.into(), 0.0, kind)]].concat());
    let cases: &[(&str, &[u8], &str)] = &[
        (NAME, LFS_POINTER, "git lfs pull"),
        (NAME, b"", "neither"),
        (NAME, b"<!doctype html>", "neither"),
        (NAME, &model[..model.len() - 9], "cut short"),
        (NAME, &model[..2 + usize::from(model[1])], "cut short"),
        (NAME, &with("x", 9), "9"),
        (NAME, &with(&"x".repeat(2000), NORMAL), "a piece has 2000 bytes"),
        ("tokenizer_config.json", b"{", "not a valid JSON object"),
        ("tokenizer_config.json", br#"{"added_tokens_decoder": {"x": 1}}"#, "not valid tokenizer settings"),
        ("added_tokens.json", br#"{"<x>": -1}"#, "not valid tokenizer settings"),
        ("special_tokens_map.json", LFS_POINTER, "git lfs pull"),
        ("chat_template.jinja", b"caf\xe9", "save it as UTF-8"),
    ];
    assert_sentences(&[(NAME, &model)], cases);
}

#[cfg(unix)]
#[test]
fn a_dangling_link_does_not_pass_for_no_settings() {
    for name in ["tokenizer_config.json", "chat_template.jinja"] {
        let folder = json_folder(&byte_level_json());
        std::os::unix::fs::symlink("not-fetched", folder.path(name)).unwrap();
        assert_says(folder.causal(), &[name]);
    }
}

#[test]
fn settings_may_hold_pythons_nan_and_infinity() {
    let config = r#"{"model_max_length":Infinity, "other": NaN}"#;
    json_folder(&byte_level_json()).and("tokenizer_config.json", config).causal().unwrap();
}

#[test]
fn tokenizer_json() {
    const NAME: &str = "tokenizer.json";
    let with = |key: &str, value| {
        let mut file = byte_level_json();
        file[key] = value;
        file.to_string().into_bytes()
    };
    let cases: &[(&str, &[u8], &str)] = &[
        (NAME, br#"{"model": {"vocab": "#, "damaged"),
        (NAME, br#"{"d_model": 512}"#, "no vocabulary"),
        (NAME, LFS_POINTER, "git lfs pull"),
        (NAME, &with("model", json!({"type": "WordPiece", "vocab": {"a": 0}})), "WordPiece"),
        (NAME, &with("model", json!({"type": "BPE", "vocab": {"a": 0}})), "do not fit its type"),
        (NAME, &with("model", json!({"vocab": {"a": 4_000_000_000_u32}, "merges": []})), "limit"),
        (NAME, &with("model", json!({"vocab": {"a": 0}, "merges": ["a b"]})), "damaged"),
        (NAME, &with("decoder", json!({"type": "CTC"})), "CTC"),
        (NAME, &with("pre_tokenizer", json!({"type": "Novel"})), "Novel"),
        (NAME, &with("normalizer", json!({"type": "Precompiled", "precompiled_charsmap": "AAE="})), "character map"),
        (NAME, &with("post_processor", json!({"type": "BertProcessing", "cls": ["", 999], "sep": ["", 0]})), "id 999"),
    ];
    assert_sentences(&[(NAME, byte_level_json().to_string().as_bytes())], cases);
}

#[test]
fn vocab_json_with_merges() {
    let cases: &[(&str, &[u8], &str)] = &[
        ("vocab.json", br#"{"a": 0, "b""#, "damaged"),
        ("vocab.json", br#"["a", "b"]"#, "a map from pieces to ids"),
        ("merges.txt", b"ab\n", "damaged"),
        ("merges.txt", b"a c\n", "damaged"),
        ("merges.txt", LFS_POINTER, "git lfs pull"),
    ];
    assert_sentences(&[("vocab.json", br#"{"a": 0, "b": 1, "ab": 2}"#), ("merges.txt", b"a b\n")], cases);
}

#[test]
fn rwkv_list() {
    const NAME: &str = "vocab.txt";
    let cases: &[(&str, &[u8], &str)] = &[
        (NAME, b"1 'a' 1\n2 'b", "line 2 is not an id, a literal and a length"),
        (NAME, b"1 'a' 1\n2 __import__('os') 1", "line 2 is not an id"),
        (NAME, b"1 'a' 2", "counts 2 bytes, and has 1"),
        (NAME, b"1 'a' 1\n1 'b' 1", "repeats the id 1"),
        (NAME, b"4000000000 'a' 1", "limit"),
    ];
    assert_sentences(&[(NAME, b"1 'a' 1\n")], cases);
}

#[test]
fn gguf_header() {
    let sound = json!({"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab"], "merges": ["a b"]});
    let cases = [
        ("model", json!("bert"), "\"bert\" is not supported"),
        ("model", json!("llama"), "tokenizer.ggml.scores is missing"),
        ("pre", json!("unheard"), "\"unheard\""),
        ("pre", json!(null), "names no splitting rule"),
        ("tokens", json!([1]), "tokenizer.ggml.tokens is missing or of the wrong type"),
        ("token_type", json!([1]), "has 1 entries for 3 tokens"),
        ("merges", json!(["b c"]), "damaged"),
        ("eos_token_id", json!(3), "its eos token is 3, of 3 tokens"),
    ];
    for (key, value, words) in &cases {
        let entries = sound.as_object().unwrap().iter().map(|(key, value)| (&**key, value)).chain([(*key, value)]);
        let header = entries.map(|(key, value)| (format!("tokenizer.ggml.{key}"), value.clone())).collect();
        assert_says(Tokenizer::from_gguf(&header, "m.gguf".as_ref()), &["m.gguf", words]);
    }
}

#[test]
fn a_missing_vocabulary_is_named() {
    let folder = Folder::with("README.md", "");
    assert_says(folder.t5(None), &["spiece.model", "`tokenizer`"]);
    let options = TokenizerOptions::new(Style::T5);
    assert_says(Tokenizer::open(&folder.path("gone.model"), &options), &["gone.model", "no such file"]);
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
