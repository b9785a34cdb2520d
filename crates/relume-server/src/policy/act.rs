//! `POST /act` and `POST /reset`, with arrays as json-numpy writes them.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::PolicyState;
use super::array::Floats;
use super::fields::text_of;
use super::query::{Keys, Query, episode, flatten};
use crate::body::from_json;
use crate::failure::Result;
use crate::listen::Connection;
use crate::routes::json_reply;
use crate::shared::blocking;

pub struct Asked {
    query: Query,
    wants_chunk: bool,
    /// Whether the request came as JSON within a string, as the reply then goes.
    is_encoded: bool,
}

pub fn parse(keys: &Keys, body: &[u8]) -> Result<Asked> {
    let mut fields = flatten(from_json(body)?)?;
    let encoded =
        if fields.entries.keys().eq(["encoded"]) { fields.read("encoded", "a string", text_of)? } else { None };
    if let Some(inner) = &encoded {
        fields = flatten(from_json(inner.as_bytes())?)?;
    }
    let wants_chunk = fields.flag("chunk")?;
    Ok(Asked { query: keys.read(fields)?, wants_chunk, is_encoded: encoded.is_some() })
}

pub(super) async fn act(
    State(state): State<Arc<PolicyState>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
) -> Result<Response> {
    let ((permit, body), reader) = (state.shared.receive(request).await?, state.clone());
    let (permit, asked) = blocking(move || Ok((permit, parse(&reader.keys, &body)?))).await?;
    let unused = HeaderValue::try_from(&asked.query.unused).ok().filter(|keys| !keys.is_empty());
    let (actions, _) = state.act(permit, &connection, asked.query).await?;
    let array =
        if asked.wants_chunk { Floats::table(&actions.chunk) } else { Floats::list(&actions.next) }.for_json_numpy();
    let reply = json_reply(&if asked.is_encoded { array.to_string().into() } else { array });
    let warning = actions.warning.and_then(|text| HeaderValue::try_from(text).ok());
    Ok((unused.map(|keys| [("x-unused-keys", keys)]), warning.map(|text| [("x-warning", text)]), reply).into_response())
}

/// Starts afresh the episode that the body names, or else the one that the client would be in without a name.
pub(super) async fn reset(
    State(state): State<Arc<PolicyState>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
) -> Result<Response> {
    let (_permit, body) = state.shared.receive(request).await?;
    let name = if body.is_empty() { None } else { blocking(move || episode(&mut flatten(from_json(&body)?)?)).await? };
    state.robots.find(&connection, name.as_deref(), true)?.lock().await.reset();
    Ok(json_reply(&json!({ "status": "reset successful" })))
}
