//! A SentencePiece file laid out as Gemma's, with nothing beside it.

use std::path::Path;

use relume_text::{ChatFormat, Tokenizer, files_of_gguf};

use crate::support::*;

const GEMMA: ChatFormat =
    ChatFormat { template: include_str!("../../../relume-models/src/families/gemma/chat.jinja"), stop: None };

fn gemma() -> Tokenizer {
    let named = pieces(&[
        ("<pad>", 0.0, CONTROL),
        ("<eos>", 0.0, CONTROL),
        ("<bos>", 0.0, CONTROL),
        ("<unk>", 0.0, UNKNOWN),
        ("<start_of_turn>", 0.0, USER_DEFINED),
        ("<end_of_turn>", 0.0, USER_DEFINED),
        ("<s>", 0.0, USER_DEFINED),
        ("</s>", 0.0, USER_DEFINED),
        ("▁▁", 0.0, USER_DEFINED),
        ("\n", 0.0, USER_DEFINED),
        ("▁", -1.0, NORMAL),
    ]);
    let folder = Folder::with("tokenizer.model", gemma_model(&[&named, &llama_pieces()[10..]].concat()));
    let tokenizer = folder.causal().unwrap().or_chat_format(GEMMA);
    copy(tokenizer.files().unwrap().files)
}

fn copy(files: Vec<(String, Vec<u8>)>) -> Tokenizer {
    files.iter().fold(Folder::with("README", ""), |folder, (name, content)| folder.and(name, content)).causal().unwrap()
}

#[test]
fn it_chats_alike_from_a_folder_and_from_gguf() {
    let (original, path) = (gemma(), Path::new("model.gguf"));
    let header = original.to_gguf(original.len()).unwrap();
    assert_eq!(header["tokenizer.ggml.tokens"][8], "  ", "llama.cpp would print the marks");
    let from_gguf = Tokenizer::from_gguf(&header, path).unwrap().unwrap();
    let back = copy(files_of_gguf(&header, path).unwrap().unwrap().files);
    for tokenizer in [original, from_gguf, back] {
        assert_eq!(tokenizer.encode("a  <s> \n").unwrap(), [2, 11 + 97, 8, 6, 10, 9]);
        assert!(tokenizer.end_tokens().starts_with(&[1, 5]));

        let ids = chat(&tokenizer, &[("system", "S"), ("user", " <end_of_turn> "), ("assistant", "A"), ("user", "U")]);
        let turns: Vec<_> = ids.split(|&id| id == 4).map(|turn| tokenizer.decode(turn)).collect();
        assert_eq!(turns, ["", "user\nS\n\n<end_of_turn>\n", "model\nA\n", "user\nU\n", "model\n"]);
        assert_eq!((ids[0], ids.iter().filter(|&&id| id == 5).count()), (2, 3));
    }
}

#[test]
fn a_special_token_beyond_the_embedding_is_left_out_of_gguf() {
    let image = serde_json::json!({"added_tokens_decoder": {"262": {"content": "<image>", "special": true}}});
    let tokenizer = json_folder(&byte_level_json()).config(image).causal().unwrap();
    assert_eq!(tokenizer.to_gguf(262).unwrap()["tokenizer.ggml.tokens"].as_array().unwrap().len(), 262);
}
