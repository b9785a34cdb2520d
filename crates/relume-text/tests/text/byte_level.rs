use serde_json::json;

use crate::support::*;

#[test]
fn one_file_or_the_old_pair_give_the_same_ids() {
    let pair = Folder::with("vocab.json", ids_by_text(byte_tokens()).to_string())
        .and("merges.txt", format!("#version: 0.2\r\n{}\r\n", MERGES.join("\r\n")));
    let with_bom = Folder::with("tokenizer.json", format!("\u{FEFF}{:#}", byte_level_json()));
    for folder in [pair, with_bom, json_folder(&byte_level_json())] {
        let tokenizer = folder.causal().unwrap();
        let ids = tokenizer.encode("hi hi1234é<|endoftext|>").unwrap();
        assert_eq!(ids, [256, 257, 260, 0xc3, 0xa9, 261]);
        assert_eq!(tokenizer.decode(&ids), "hi hi1234é");
        assert_eq!((tokenizer.len(), tokenizer.end_tokens()), (262, &[261][..]));
    }
}

#[test]
fn side_files_add_tokens_and_name_the_ends() {
    let folder = json_folder(&byte_level_json()).config(json!({
        "add_bos_token": true,
        "bos_token": {"content": "<|endoftext|>"},
        "eos_token": "<end>",
        "added_tokens_decoder": {
            "262": {"content": "<end>", "special": true, "lstrip": true, "rstrip": true},
            "265": {"content": "é", "single_word": true},
        },
    }));
    let tokenizer = folder.causal().unwrap();
    assert_eq!(tokenizer.encode("hi <end>\n hi").unwrap(), [261, 256, 262, 256]);
    assert_eq!(tokenizer.encode_bare("é hié").unwrap(), [265, 257, 0xc3, 0xa9]);
    assert_eq!(tokenizer.decode(&[262, 263, 265]), "é");
    assert_eq!(tokenizer.end_tokens(), [262]);
}

#[test]
fn a_token_can_be_matched_after_normalisation() {
    let mut file = byte_level_json();
    file["normalizer"] = json!({"type": "Lowercase"});
    file["added_tokens"] = json!([{"id": 262, "content": "Yes", "normalized": true}, {"id": 263, "content": "No"}]);
    assert_eq!(json_folder(&file).causal().unwrap().encode("YESNoNO").unwrap(), [262, 263, 110, 111]);
}

#[test]
fn a_very_long_word_is_no_trouble() {
    let tokenizer = json_folder(&byte_level_json()).causal().unwrap();
    assert_eq!(tokenizer.encode(&"hi".repeat(50_000)).unwrap(), [256; 50_000]);
}

#[test]
fn the_config_can_add_a_space_or_split_special_tokens() {
    let with = |config| json_folder(&byte_level_json()).config(config).causal().unwrap();
    assert_eq!(
        with(json!({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true})).encode("hi").unwrap(),
        [257]
    );
    assert_eq!(with(json!({"split_special_tokens": true})).encode("<|endoftext|>").unwrap().len(), 13);
}

#[test]
fn an_end_token_is_added_to_a_whole_text_and_never_to_a_prompt() {
    let original = json_folder(&byte_level_json()).config(json!({"add_eos_token": true})).causal().unwrap();
    let copy = relume_text::Tokenizer::from_gguf(&original.to_gguf(262).unwrap(), "m.gguf".as_ref()).unwrap().unwrap();
    for tokenizer in [original, copy] {
        assert_eq!((tokenizer.encode("hi").unwrap(), tokenizer.as_whole_text(&[256])), (vec![256], vec![256, 261]));
    }
}
