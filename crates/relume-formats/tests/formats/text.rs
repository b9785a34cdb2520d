use relume_formats::read_text;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn encodings_and_line_ends_make_no_difference() {
    let marked = "\u{feff}é\r\n😀\r\n";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
    let folder = Scratch::new();
    for bytes in [marked.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), Vec::from("é\n😀\n")] {
        assert_eq!(read_text(&folder.write("text", bytes)).unwrap(), "é\n😀\n");
    }
    assert_says(read_text(&folder.write("text", b"caf\xe9")).unwrap_err(), "save it as UTF-8");
    assert_says(read_text(&folder.write("text", LFS_POINTER)).unwrap_err(), "git lfs pull");
    std::fs::File::create(folder.path("huge")).unwrap().set_len(1 << 28).unwrap();
    assert_says(read_text(&folder.path("huge")).unwrap_err(), "limit");
}

#[test]
fn a_config_may_hold_pythons_non_finite_numbers() {
    let folder = Scratch::copy_of("t5-hf-umt5-bf16");
    folder.write("config.json", r#"{"a": [NaN, -Infinity], "b": "NaN \" NaN \\", "c": Infinity}"#);
    let config = Value::Object(open(folder.root()).settings.config.unwrap());
    assert_eq!(config, json!({"a": ["NaN", "-Infinity"], "b": "NaN \" NaN \\", "c": "Infinity"}));
}
