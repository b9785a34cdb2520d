//! GGUF with its splits, its families and its vocabulary.
#![no_main]

use relume_fuzz::{Folder, inspect, tokenize};
use relume_text::{Tokenizer, files_of_gguf};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = Folder::unpack(input);
    let path = folder.path();
    inspect(path);
    let Some(header) = relume_formats::open(path, &Default::default()).ok().and_then(|it| it.settings.header) else {
        return;
    };
    if let Ok(Some(tokenizer)) = Tokenizer::from_gguf(&header, path) {
        tokenize(&tokenizer, " ab c\té日</s>");
        let _ = files_of_gguf(&header, path);
    }
});
