//! SentencePiece, `tokenizer.json`, `vocab.json` with `merges.txt`, RWKV's lists, their settings and chat templates.
#![no_main]

use relume_fuzz::{Folder, sections, tokenize};
use relume_text::{Style, Tokenizer, TokenizerOptions};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = Folder::unpack(input);
    // The first section is the text, and its name gives the style.
    let Some((name, text)) = sections(input).next() else { return };
    let style = if name == "t5" { Style::T5 } else { Style::Causal };
    if let Ok(tokenizer) = Tokenizer::open(folder.path(), &TokenizerOptions::new(style)) {
        tokenize(&tokenizer, &String::from_utf8_lossy(text));
        let _ = tokenizer.files();
    }
});
