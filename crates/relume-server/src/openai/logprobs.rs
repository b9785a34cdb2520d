//! The two shapes in which OpenAI gives log-probabilities.

use relume::{Logprob, Model};
use serde_json::{Map, Value, json};

/// A token's text. One that is part of a character is spelled as bytes, and without a tokenizer it is its id.
fn token_text(model: &Model, id: u32) -> String {
    match model.token_bytes(id).map(String::from_utf8) {
        Ok(Ok(text)) => text,
        Ok(Err(part)) => part.as_bytes().iter().fold("bytes:".into(), |text, byte| format!("{text}\\x{byte:02x}")),
        Err(_) => format!("token_id:{id}"),
    }
}

/// The tokens of `text`, whose `bytes` spell it. `offset` counts on.
pub fn for_chat(model: &Model, logprobs: &[Logprob], text: &str, offset: &mut usize) -> Value {
    let content = logprobs.iter().map(|chosen| {
        let lost_space = *offset == 0 && !text.starts_with(' ');
        let entry = |id, logprob: f32| json!({ "token": token_text(model, id), "logprob": logprob, "bytes": shown(model, id, lost_space) });
        let mut chosen_entry = entry(chosen.id, chosen.logprob);
        chosen_entry["top_logprobs"] = chosen.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
        *offset += characters(&shown(model, chosen.id, lost_space));
        chosen_entry
    });
    json!({ "content": Value::from_iter(content) })
}

/// The tokens of `text`: an echo's `first`, which has no probability, and then the `scored` ones. `offset` counts on.
pub fn for_completion<'a>(
    model: &Model,
    first: Option<u32>,
    scored: impl Iterator<Item = &'a Logprob>,
    text: &str,
    offset: &mut usize,
) -> Value {
    let (mut tokens, mut logprobs, mut tops, mut offsets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (id, entry) in first.map(|id| (id, None)).into_iter().chain(scored.map(|entry| (entry.id, Some(entry)))) {
        tokens.push(token_text(model, id));
        logprobs.push(entry.map(|entry| entry.logprob));
        tops.push(entry.map(|entry| {
            let mut top = Map::new();
            for &(id, logprob) in entry.top.iter().chain([&(id, entry.logprob)]) {
                top.entry(token_text(model, id)).or_insert(logprob.into());
            }
            top
        }));
        offsets.push(*offset);
        *offset += characters(&shown(model, id, *offset == 0 && !text.starts_with(' ')));
    }
    json!({ "tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets })
}

/// What a token adds to a text. A special token adds nothing, and the first may have lost its space.
fn shown(model: &Model, id: u32, lost_space: bool) -> Vec<u8> {
    let bytes = model.token_bytes(id).unwrap_or_default();
    if bytes != b" " && model.decode(&[id]).is_ok_and(|text| text.is_empty()) {
        return Vec::new();
    }
    bytes.strip_prefix(b" ").filter(|_| lost_space).unwrap_or(&bytes).to_vec()
}

/// How many start within these bytes.
fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}
