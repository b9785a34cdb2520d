//! A tokenizer goes into a GGUF header and back to files, and gives the same ids all the way.

use std::path::Path;

use relume_text::{Style, Tokenizer, TokenizerOptions, files_of_gguf};
use serde_json::{Map, Value, json};

use crate::support::*;

fn round_trip(original: &Tokenizer, text: &str) -> Map<String, Value> {
    let (header, path) = (original.to_gguf(original.len() + 3).unwrap(), Path::new("model.gguf"));
    let files = files_of_gguf(&header, path).unwrap().unwrap().files;
    let folder =
        files[1..].iter().fold(Folder::with(&files[0].0, &files[0].1), |folder, file| folder.and(&file.0, &file.1));
    for copy in [Tokenizer::from_gguf(&header, path).unwrap().unwrap(), folder.causal().unwrap()] {
        assert_eq!(copy.encode(text).unwrap(), original.encode(text).unwrap());
        assert_eq!(copy.end_tokens(), original.end_tokens());
        assert!(original.agrees_with(&copy));
    }
    header
}

#[test]
fn a_byte_level_rule_is_named_by_what_it_does() {
    let mut file = byte_level_json();
    let config = json!({"chat_template": "{{ bos_token }}", "bos_token": "<|endoftext|>", "add_bos_token": true});
    let plain = json_folder(&file).config(config).causal().unwrap();
    let header = round_trip(&plain, "hi hi1234<|endoftext|>");
    assert_eq!([&header["tokenizer.ggml.pre"], &header["tokenizer.chat_template"]], ["gpt-2", "{{ bos_token }}"]);

    let with = |step: Value| json!({"type": "Sequence", "pretokenizers": [step, byte_level_json()["pre_tokenizer"]]});
    file["pre_tokenizer"] = with(json!({"type": "Digits", "individual_digits": true}));
    let digits = json_folder(&file).causal().unwrap();
    assert_eq!(round_trip(&digits, "hi1234")["tokenizer.ggml.pre"], "smollm");
    assert!(!plain.agrees_with(&digits));

    file["pre_tokenizer"] = with(json!({"type": "WhitespaceSplit"}));
    assert_says(json_folder(&file).causal().unwrap().to_gguf(300), &["splits text"]);
    assert_says(plain.to_gguf(100), &["100 tokens"]);
}

#[test]
fn a_gguf_file_is_known_under_any_name() {
    let folder = json_folder(&byte_level_json());
    let (original, blob) = (folder.causal().unwrap(), folder.path("sha256-ab"));
    relume_formats::write::gguf(&blob, &original.to_gguf(300).unwrap(), &[], &mut |_| unreachable!()).unwrap();
    assert!(original.agrees_with(&Tokenizer::open(&blob, &TokenizerOptions::new(Style::Causal)).unwrap()));
}

#[test]
fn sentencepiece_keeps_its_scores() {
    round_trip(&Folder::with("tokenizer.model", bpe_model(&llama_pieces())).causal().unwrap(), "abc</s> a é");
}

#[test]
fn a_t5_vocabulary_gets_its_usual_name_and_its_count_of_sentinels() {
    let folder = Folder::with("sentencepiece.model", unigram_model(&t5_pieces()));
    let written = folder.t5(Some(7)).unwrap().files().unwrap();
    let names: Vec<_> = written.files.iter().map(|(name, _)| &**name).collect();
    assert_eq!((names, written.extra_ids), (vec!["spiece.model", "tokenizer_config.json"], 7));
}
