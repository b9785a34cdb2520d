use std::path::Path;

use relume_diagnostic::Result;
use relume_text::Tokenizer;
use serde_json::{Map, Value, json};

use crate::support::*;

fn open(architecture: &str, keys: &Value) -> Result<Option<Tokenizer>> {
    let prefixed = |(key, value): (&String, &Value)| (format!("tokenizer.ggml.{key}"), value.clone());
    let mut header: Map<_, _> = keys.as_object().unwrap().iter().map(prefixed).collect();
    header.insert("general.architecture".into(), architecture.into());
    header.insert("tokenizer.chat_template".into(), "{{ eos_token }}".into());
    Tokenizer::from_gguf(&header, Path::new("model.gguf"))
}

fn byte_level(pre: Value) -> Value {
    let kinds = [vec![NORMAL; 261], vec![CONTROL]].concat();
    json!({
        "model": "gpt2", "pre": pre, "tokens": byte_tokens(), "token_type": kinds, "merges": MERGES,
        "bos_token_id": 261, "eos_token_id": 261, "eot_token_id": 10, "padding_token_id": u32::MAX,
    })
}

fn sentencepiece(model: &str, pieces: &[Piece]) -> Value {
    let column = |cell: fn(&Piece) -> Value| pieces.iter().map(cell).collect::<Value>();
    json!({
        "model": model,
        "tokens": column(|piece| json!(piece.0)),
        "scores": column(|piece| json!(piece.1)),
        "token_type": column(|piece| json!(piece.2)),
    })
}

#[test]
fn each_splitting_rule_cuts_numbers_its_own_way() {
    let rules: [(&str, &[u32]); 11] = [
        ("gpt-2", &[260]),
        ("phi-2", &[260]),
        ("smollm", &[49, 50, 51, 52]),
        ("qwen2", &[49, 50, 51, 52]),
        ("llama-bpe", &[261, 259, 52]),
        ("falcon3", &[261, 259, 52]),
        ("dbrx", &[259, 52]),
        ("smaug-bpe", &[259, 52]),
        ("gpt-4o", &[259, 52]),
        ("tekken", &[261, 49, 50, 51, 52]),
        ("deepseek-coder", &[49, 50, 51, 52]),
    ];
    for (pre, ids) in rules {
        let tokenizer = open("llama", &byte_level(pre.into())).unwrap().unwrap();
        assert_eq!(tokenizer.encode("1234").unwrap(), ids, "{pre}");
        assert_eq!(tokenizer.encode_bare("hi hi<|endoftext|>").unwrap(), [256, 257, 261], "{pre}");
        assert_eq!(tokenizer.end_tokens(), [261, 10]);
        assert_eq!(tokenizer.chat_template().unwrap().render(&[], false).unwrap(), "<|endoftext|>");
    }
}

#[test]
fn sentencepiece_vocabularies_agree_with_their_own_files() {
    let llama = sentencepiece("llama", &llama_pieces());
    assert_eq!(open("llama", &llama).unwrap().unwrap().encode("abc</s> a").unwrap(), [1, 4, 3, 2, 6, 4]);
    assert_eq!(open("phi3", &llama).unwrap().unwrap().encode("abc</s> a").unwrap(), [1, 4, 3, 2, 4]);
    let mut t5 = sentencepiece("t5", &t5_pieces());
    t5["precompiled_charsmap"] = character_map().into();
    assert_eq!(open("t5", &t5).unwrap().unwrap().encode(" Abc\t").unwrap(), [4, 7, 1]);
}

#[test]
fn a_file_may_have_no_tokenizer() {
    for keys in [json!({}), json!({"model": "none"}), json!({"model": "no_vocab"})] {
        assert!(open("llama", &keys).unwrap().is_none());
    }
}

#[test]
fn what_is_unknown_or_inconsistent_is_refused_by_name() {
    assert_says(open("llama", &json!({"model": "bert"})), &["model.gguf", "bert", "`tokenizer`"]);
    assert_says(open("llama", &byte_level("unheard".into())), &["unheard"]);
    assert_says(open("llama", &byte_level(Value::Null)), &["tokenizer.ggml.pre"]);
    assert!(open("phi2", &byte_level(Value::Null)).is_ok());
    for (key, value, word) in [
        ("token_type", json!([1]), "token_type"),
        ("merges", json!(["h zz"]), "zz"),
        ("tokens", json!([1]), "tokens"),
        ("eos_token_id", json!(262), "eos"),
    ] {
        let mut keys = byte_level("gpt-2".into());
        keys[key] = value;
        assert_says(open("llama", &keys), &["damaged", word]);
    }
}

#[test]
fn an_answer_ends_wherever_llama_cpp_ends_it() {
    let ends = |extra: &[&str], declared: Value| {
        let tokens = [byte_tokens(), extra.iter().map(|&text| text.into()).collect()].concat();
        let mut keys = json!({"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": MERGES, "eos_token_id": 10});
        keys["fim_sep_token_id"] = declared;
        let mut ends = open("qwen2", &keys).unwrap().unwrap().end_tokens().to_vec();
        ends.sort_unstable();
        ends
    };
    let qwen = ["<|im_start|>", "<|im_end|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"];
    assert_eq!(ends(&qwen, Value::Null), [10, 261, 263, 264, 265, 266]);
    assert_eq!(ends(&["<end_of_turn>", "<|eom_id|>", "<|end|>"], 7.into()), [7, 10, 261, 262, 263, 264]);
    assert_eq!(ends(&["<|end|>", "<|return|>", "<|call|>"], Value::Null), [10, 261, 263, 264]);
}
