use std::sync::LazyLock;

use proptest::prelude::*;
use relume_text::Tokenizer;

use crate::support::*;

static BYTES: LazyLock<Tokenizer> = LazyLock::new(|| json_folder(&byte_level_json()).causal().unwrap());
static LLAMA: LazyLock<Tokenizer> =
    LazyLock::new(|| Folder::with("tokenizer.model", bpe_model(&llama_pieces())).causal().unwrap());

fn streamed(tokenizer: &Tokenizer, context: &[u32], ids: &[u32]) -> Vec<String> {
    let mut stream = tokenizer.stream(context);
    let mut parts: Vec<_> = ids.iter().map(|&id| stream.push(id).to_owned()).collect();
    parts.push(stream.finish().to_owned());
    parts
}

#[test]
fn a_character_comes_whole() {
    assert_eq!(streamed(&BYTES, &[], &[0xe2, 0x82, 0xac, 0xe2]), ["", "", "€", "", "\u{FFFD}"]);
    assert_eq!(streamed(&BYTES, &[256, 0xe2, 0x82], &[0xac]), ["€", ""]);
}

#[test]
fn a_continuation_keeps_its_leading_space() {
    assert_eq!(streamed(&LLAMA, &[], &[1, 4, 4]).concat(), "a a");
    assert_eq!(streamed(&LLAMA, &[1, 5], &[4, 4]).concat(), " a a");
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn streaming_agrees_with_decoding(ids in prop::collection::vec(0..270_u32, 0..40)) {
        for tokenizer in [&*BYTES, &*LLAMA] {
            prop_assert_eq!(streamed(tokenizer, &[], &ids).concat(), tokenizer.decode(&ids));
        }
    }

    #[test]
    fn bytes_decode_as_lossy_utf8(bytes: Vec<u8>) {
        let ids: Vec<_> = bytes.iter().map(|&byte| u32::from(byte)).collect();
        prop_assert_eq!(BYTES.decode(&ids), String::from_utf8_lossy(&bytes));
    }

    #[test]
    fn text_comes_back(text in "([abchi1-4 \t\n]|[^▁]){0,40}") {
        for tokenizer in [&*BYTES, &*LLAMA] {
            prop_assert_eq!(&tokenizer.decode(&tokenizer.encode(&text).unwrap()), &text);
        }
    }
}
