//! `/v1/embeddings`.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use relume::Model;
use serde_json::{Value, json};

use super::request::Embedding;
use super::{Language, check_vocabulary, encode_all, field_of_ids};
use crate::failure::{Failure, Result};
use crate::routes::json_reply;

/// Texts run together up to about so many tokens, which bounds the memory of their states.
const BATCH_TOKENS: usize = 2048;
const BATCH_TEXTS: usize = 32;

pub async fn embed(State(language): State<Arc<Language>>, request: Request) -> Result<Response> {
    let Language { shared, model, .. } = &*language;
    let (permit, body) = shared.receive(request).await?;
    // This future is dropped when its client leaves.
    let (waiting, since, name) = (Arc::new(()), permit.since, shared.options.name.clone());
    let (client, clock) = (Arc::downgrade(&waiting), shared.clone());
    let model = model.interruptible(move || client.strong_count() == 0 || clock.check_time(since).is_err());
    let outcome =
        shared.exclusively(since, move || Ok(json_reply(&answer(&model, &name, &Embedding::parse(&body)?)?))).await;
    outcome.or_else(|failure| shared.check_time(since).and(Err(failure)))
}

fn answer(model: &Model, name: &str, asked: &Embedding) -> Result<Value> {
    check_vocabulary(name, &asked.model, field_of_ids(&asked.inputs, "input"))?;
    let inputs = encode_all(model, &asked.inputs, |text| model.encode_for_embedding(text))?;
    let longest = inputs.iter().map(Vec::len).fold(1, usize::max);
    let mut data = Vec::new();
    for batch in inputs.chunks((BATCH_TOKENS / longest).clamp(1, BATCH_TEXTS)) {
        for mut vector in model.embed(&Vec::from_iter(batch.iter().map(Vec::as_slice)), asked.pooling)? {
            if asked.dimensions.is_some_and(|dimensions| dimensions != vector.len()) {
                return Err(Failure::about("dimensions", format!("must be the model's {}, or left out", vector.len())));
            }
            if asked.normalize {
                relume::normalize(&mut vector);
            }
            let bytes = || Vec::from_iter(vector.iter().flat_map(|value| value.to_le_bytes()));
            let embedding =
                if asked.base64 { BASE64_STANDARD.encode(bytes()).into() } else { Value::from(&vector[..]) };
            data.push(json!({ "object": "embedding", "index": data.len(), "embedding": embedding }));
        }
    }
    let tokens: usize = inputs.iter().map(Vec::len).sum();
    let mut reply =
        json!({ "object": "list", "model": name, "usage": { "prompt_tokens": tokens, "total_tokens": tokens } });
    reply["data"] = data.into();
    Ok(reply)
}
