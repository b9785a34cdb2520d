//! Each protocol's parser, without a model or a socket. An error is the message that a client would get.

use crate::openai::request::{Embedding, Generation};
use crate::policy::query::{Keys, flatten};

fn keys() -> Keys {
    let cameras = [("primary", false), ("wrist", false), ("depth_primary", true)];
    Keys::new(cameras.into_iter(), vec![("joints".into(), 7), ("proprio".into(), 1)], &[])
}

/// A binary message of openpi's WebSocket.
pub fn openpi(bytes: &[u8]) -> Result<(), String> {
    let query = crate::body::from_msgpack(bytes).and_then(flatten).and_then(|fields| keys().read(fields));
    query.map(drop).map_err(|failure| failure.message)
}

/// The body of `POST /act`.
pub fn act(bytes: &[u8]) -> Result<(), String> {
    crate::policy::act::parse(&keys(), bytes).map(drop).map_err(|failure| failure.message)
}

/// The body of a completion, a chat completion or an embedding.
pub fn openai(bytes: &[u8]) -> Result<(), String> {
    let generation = Generation::completion(bytes).or_else(|_| Generation::chat(bytes));
    generation.map(drop).or_else(|_| Embedding::parse(bytes).map(drop)).map_err(|failure| failure.message)
}
