use relume_text::{Style, Tokenizer, TokenizerOptions};
use serde_json::json;

use crate::support::*;

fn spiece() -> Folder {
    Folder::with("spiece.model", unigram_model(&t5_pieces()))
}

fn both_files() -> [Tokenizer; 2] {
    [spiece().t5(Some(2)).unwrap(), json_folder(&t5_json()).t5(None).unwrap()]
}

#[test]
fn both_files_give_the_ids_of_training() {
    let cases: [(&str, &[u32]); 9] = [
        ("ab", &[6, 1]),
        ("abc", &[4, 7, 1]), // The longest first piece is not the likeliest cut.
        ("  A\t\n ab \n", &[4, 6, 1]),
        ("a <extra_id_0> b <extra_id_1> ", &[4, 11, 3, 5, 10, 1]),
        ("a<extra_id_0>a", &[4, 11, 4, 1]),
        ("a日本b", &[4, 2, 5, 1]),
        ("a </s>", &[4, 1, 1]),
        (" \n", &[1]),
        ("", &[1]),
    ];
    for tokenizer in both_files() {
        for (text, ids) in cases {
            assert_eq!(tokenizer.encode(text).unwrap(), ids, "{text:?} with {tokenizer:?}");
        }
        assert_eq!(tokenizer.encode_bare("ab").unwrap(), [6]);
        assert_eq!((tokenizer.len(), tokenizer.end_tokens()), (12, &[1][..]));
    }
}

#[test]
fn decoding_shows_sentinels_and_no_other_special_token() {
    for tokenizer in both_files() {
        assert_eq!(tokenizer.decode(&[0, 4, 11, 6, 2, 10, 12, u32::MAX, 1]), "a<extra_id_0> ab<extra_id_1>");
    }
}

#[test]
fn a_sentinel_that_the_vocabulary_lacks_is_an_error() {
    let bare = spiece().t5(None).unwrap();
    assert_says(bare.encode("a <extra_id_0>"), &["spiece.model", "<extra_id_0>", "extra_ids=N"]);
    assert!(bare.encode("<extra_id_> <extra_id_1").is_ok());
    for tokenizer in both_files() {
        assert_says(tokenizer.encode_bare("<extra_id_2>"), &["<extra_id_0> to <extra_id_1>"]);
    }
}

#[test]
fn the_count_of_sentinels_comes_from_training_then_from_side_files() {
    let first = |folder: &Folder, extra_ids| folder.t5(extra_ids).unwrap().encode_bare("<extra_id_0>").unwrap()[0];
    let counted = spiece().config(json!({"extra_ids": 5}));
    assert_eq!([first(&counted, None), first(&counted, Some(3))], [14, 12]);
    assert!(counted.t5(Some(0)).unwrap().encode("<extra_id_0>").is_err());
    assert_eq!(first(&spiece().config(json!({"tokenizer_class": "T5Tokenizer"})), None), 109);
    let listed = spiece().and("tokenizer.json", t5_json().to_string());
    assert_eq!([first(&listed, None), first(&listed, Some(3))], [11, 12]);
    assert_says(spiece().t5(Some(usize::MAX)), &["extra_ids", "limit"]);
}

#[test]
fn sentinels_among_the_pieces_are_not_appended_again() {
    let mut pieces = t5_pieces();
    pieces.extend(["▁<extra_id_1>", "▁<extra_id_0>"].map(|text| (text.to_owned(), 0.0, USER_DEFINED)));
    let folder = Folder::with("spiece.model", unigram_model(&pieces)).config(json!({"extra_ids": 100}));
    for extra_ids in [None, Some(0), Some(2)] {
        let tokenizer = folder.t5(extra_ids).unwrap();
        assert_eq!(tokenizer.encode("a <extra_id_0>").unwrap(), [4, 11, 1]);
        assert_eq!((tokenizer.len(), &*tokenizer.decode(&[4, 11])), (12, "a <extra_id_0>"));
    }
    assert_says(folder.t5(Some(100)), &["holds 2 sentinels", "100"]);
}

#[test]
fn tokens_added_by_fine_tuning_count() {
    let tokenizer = spiece().and("added_tokens.json", r#"{"{": 12}"#).config(json!({"extra_ids": 2})).t5(None).unwrap();
    assert_eq!(tokenizer.encode("a{<extra_id_0>").unwrap(), [4, 12, 11, 1]);
    assert_eq!(tokenizer.decode(&[4, 12]), "a{");
}

#[test]
fn each_style_finds_its_own_file() {
    let folder = spiece().and("tokenizer.json", "{}");
    assert_eq!(Tokenizer::find(folder.0.path(), Style::T5), Some(folder.path("spiece.model")));
    assert_eq!(Tokenizer::find(folder.0.path(), Style::Causal), Some(folder.path("tokenizer.json")));
    let folder = folder.and("spiece.model", "version https://git-lfs.github.com/spec/v1\n");
    assert_eq!(Tokenizer::find(folder.0.path(), Style::T5), Some(folder.path("tokenizer.json")));
    assert_eq!(Tokenizer::find(Folder::with("vocab.json", "{}").0.path(), Style::Causal), None);
}

#[test]
fn sentinels_that_ascend_still_do_in_a_copy() {
    let options = TokenizerOptions { style: Style::T5, extra_ids: Some(2), sentinels_ascend: true };
    let folder = spiece();
    let original = Tokenizer::open(folder.0.path(), &options).unwrap();
    let files = original.files().unwrap().files;
    let copy = Folder::with(&files[0].0, &files[0].1).and(&files[1].0, &files[1].1).t5(None).unwrap();
    for tokenizer in [original, copy] {
        assert_eq!(tokenizer.encode("<extra_id_0> a <extra_id_1>").unwrap(), [10, 4, 11, 1]);
    }
}

#[test]
fn byt5_decodes_an_added_token_as_it_is_written() {
    let config = json!({"tokenizer_class": "ByT5Tokenizer", "extra_ids": 0});
    let folder = Folder::with("added_tokens.json", r#"{"你好": 259}"#).config(config);
    assert_eq!(folder.t5(None).unwrap().decode(&[100, 259, 101]), "a你好b");
}
