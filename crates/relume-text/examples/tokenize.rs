//! `tokenize t5|causal VOCABULARY`: for each JSON string on standard input, prints its ids and their decoded text.
//! The time to load goes to standard error.

use std::io::{self, BufRead};
use std::path::Path;
use std::time::Instant;

use relume_text::{Style, Tokenizer, TokenizerOptions};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (style, path) = match &arguments[..] {
        [style, path] if style == "t5" => (Style::T5, path),
        [style, path] if style == "causal" => (Style::Causal, path),
        _ => return Err("usage: tokenize t5|causal VOCABULARY".into()),
    };
    let start = Instant::now();
    let tokenizer = if path.ends_with(".gguf") {
        let header = relume_formats::open(Path::new(path), &Default::default())?.settings.header.unwrap_or_default();
        Tokenizer::from_gguf(&header, Path::new(path))?.ok_or("the file has no vocabulary")?
    } else {
        Tokenizer::open(Path::new(path), &TokenizerOptions::new(style))?
    };
    tokenizer.encode("How old are you?")?;
    eprintln!("opened and encoded a first prompt in {:.1?}", start.elapsed());

    for line in io::stdin().lock().lines() {
        let ids = tokenizer.encode(&serde_json::from_str::<String>(&line?)?)?;
        println!("{}", serde_json::json!({ "ids": ids, "text": tokenizer.decode(&ids) }));
    }
    Ok(())
}
