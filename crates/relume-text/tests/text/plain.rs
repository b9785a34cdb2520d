//! RWKV's vocabulary files.

use std::fs;

use relume_diagnostic::Result;
use relume_text::{Style, Tokenizer, TokenizerOptions};

use crate::support::assert_says;

fn open(content: impl AsRef<[u8]>) -> Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("small_vocab.txt"), content).unwrap();
    Tokenizer::open(folder.path(), &TokenizerOptions::new(Style::Causal))
}

const WORLD: &str = r#"1 ' ' 1
2 'a' 1
3 'ab c' 4
4 'ab' 2
5 b'\xe2' 1
6 b'\x82\xac' 2
7 '\xe2' 2
8 "'\\\t\n" 4
10 '\u4e2d\U0001f600' 7
"#;

#[test]
fn the_longest_piece_wins_and_may_end_inside_a_character() {
    let utf16: Vec<u8> = format!("\u{feff}{WORLD}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [WORLD.into(), format!("\u{feff}{}", WORLD.replace('\n', "\r\n")).into_bytes(), utf16] {
        let (tokenizer, text) = (open(content).unwrap(), "ab cab a€â'\\\t\n中😀");
        let ids = tokenizer.encode(text).unwrap();
        assert_eq!(ids, [3, 4, 1, 2, 5, 6, 7, 8, 10]);
        assert_eq!(tokenizer.decode(&[&[0, 9, 99], &ids[..]].concat()), text);
    }
}

#[test]
fn text_that_is_not_covered_is_shown() {
    assert_says(open(WORLD).unwrap().encode("a aé b"), &["small_vocab.txt", "\"é b\""]);
}

#[test]
fn a_damaged_line_is_named() {
    assert_says(open("1 'a' 1\n2 '\\xe2' 1\n"), &["line 2", "counts 1 bytes, and has 2"]);
    assert_says(open("1 'a' 1\n1 'b' 1\n"), &["line 2", "repeats"]);
    assert_says(open("1 'a' 1\n2 open('x') 1\n"), &["line 2", "literal"]);
}
