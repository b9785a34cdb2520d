use serde_json::json;

use crate::support::*;

fn llama() -> Folder {
    Folder::with("tokenizer.model", bpe_model(&llama_pieces()))
}

#[test]
fn bpe_joins_the_best_score_first_and_falls_back_on_bytes() {
    let tokenizer = llama().causal().unwrap();
    assert_eq!(tokenizer.encode("abc ab").unwrap(), [1, 4, 3, 5]);
    assert_eq!(tokenizer.encode_bare(" aé\n").unwrap(), [6, 4, 10 + 0xc3, 10 + 0xa9, 10 + 0x0a]);
    assert_eq!(tokenizer.encode("").unwrap(), [1]);
    assert_eq!(tokenizer.end_tokens(), [2]);
}

#[test]
fn the_config_decides_the_start_token_and_the_space_after_special_tokens() {
    assert_eq!(llama().causal().unwrap().encode("a</s>a").unwrap(), [1, 4, 2, 4]);
    let tokenizer = llama().config(json!({"legacy": false, "add_bos_token": false})).causal().unwrap();
    assert_eq!(tokenizer.encode("a</s>a").unwrap(), [4, 2, 7]);
}

#[test]
fn user_defined_pieces_stay_whole() {
    let mut pieces = llama_pieces();
    pieces.push(("<b>".into(), 0.0, USER_DEFINED));
    let tokenizer = Folder::with("tokenizer.model", bpe_model(&pieces)).causal().unwrap();
    assert_eq!(tokenizer.encode_bare("a<b>a").unwrap(), [4, 266, 7]);
}

#[test]
fn the_same_vocabulary_reads_from_json() {
    let mut file = json!({
        "added_tokens": [{"id": 1, "content": "<s>", "special": true}, {"id": 2, "content": "</s>", "special": true}],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
            "special_tokens": {"<s>": {"ids": [1]}},
        },
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {
            "type": "BPE",
            "byte_fallback": true,
            "unk_token": "<unk>",
            "vocab": ids_by_text(llama_pieces().into_iter().map(|piece| piece.0)),
            "merges": [["b", "c"], ["▁", "a"], ["▁a", "b"]],
        },
    });
    let tokenizer = json_folder(&file).causal().unwrap();
    let ids = tokenizer.encode("abc é</s>a").unwrap();
    assert_eq!(ids, [1, 4, 3, 6, 10 + 0xc3, 10 + 0xa9, 2, 7]);
    assert_eq!(tokenizer.decode(&ids), "abc éa");

    file["pre_tokenizer"] = json!(null);
    file["normalizer"] = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]});
    assert_eq!(json_folder(&file).causal().unwrap().encode("ab</s>a").unwrap(), [1, 5, 2, 4]);

    // The ids are those of transformers 5.
    let encode = |model_type: &str, mut settings: serde_json::Value| {
        settings["tokenizer_class"] = "LlamaTokenizer".into();
        let folder =
            json_folder(&file).config(settings).and("config.json", json!({"model_type": model_type}).to_string());
        folder.causal().unwrap().encode_bare("a</s>a</s> a").unwrap()
    };
    assert_eq!(encode("llama", json!({"legacy": false})), [4, 2, 7, 2, 4]);
    assert_eq!(encode("llama", json!({"legacy": true})), [4, 2, 4, 2, 4]);
    assert_eq!(encode("llama", json!({"add_prefix_space": false})), [7, 2, 7, 2, 4]);
    assert_eq!(encode("phi3", json!({"legacy": false})), [4, 2, 4, 2, 6, 4]);
}
