//! openpi's protocol: over a WebSocket, the server describes itself, and then answers each observation in MessagePack.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::http::Uri;
use axum::response::Response;
use relume::{message, setting};
use serde::Serialize;
use serde_json::json;
use tokio::time::timeout;

use super::PolicyState;
use super::array::Floats;
use super::query::flatten;
use crate::body::from_msgpack;
use crate::failure::{Failure, Result};
use crate::listen::Connection;
use crate::page;
use crate::routes::not_found;
use crate::shared::{Phase, blocking};

/// A robot that is silent for so long is pinged, and is gone if it stays silent for as long again.
const PING_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Serialize)]
struct Reply {
    actions: Floats,
    policy_timing: serde_json::Value,
    server_timing: serde_json::Value,
    #[serde(skip_serializing_if = "String::is_empty")]
    unused_keys: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
}

fn packed(value: &impl Serialize) -> Message {
    Message::binary(rmp_serde::to_vec_named(value).expect("a vector takes any value"))
}

pub(super) async fn connect(
    State(state): State<Arc<PolicyState>>,
    Extension(connection): Extension<Arc<Connection>>,
    uri: Uri,
    upgrade: std::result::Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    let upgrade = match upgrade {
        Ok(upgrade) => upgrade.max_message_size(state.shared.max_body).max_frame_size(state.shared.max_body),
        Err(_) if uri.path() == "/" => return Ok(page::page()),
        Err(_) => return Err(not_found(&uri, "a robot policy has POST /act, POST /reset and openpi's WebSocket")),
    };
    Ok(upgrade.on_upgrade(async move |socket| {
        let mut session = Session { state, connection, socket };
        if let Some(code) = session.serve().await {
            let _ = session.socket.send(Message::Close(Some(CloseFrame { code, reason: "".into() }))).await;
        }
    }))
}

struct Session {
    state: Arc<PolicyState>,
    connection: Arc<Connection>,
    socket: WebSocket,
}

type Received = Option<std::result::Result<Message, axum::Error>>;

impl Session {
    /// Returns the code to close with, unless the robot has gone.
    async fn serve(&mut self) -> Option<u16> {
        self.socket.send(packed(&self.state.description)).await.ok()?;
        let (shared, mut early, mut previous) = (self.state.shared.clone(), None, None);
        loop {
            let received = tokio::select! {
                biased;
                () = shared.reached(Phase::Draining) => return Some(close_code::AWAY),
                received = self.listen(early.take()) => received?,
            };
            let start = Instant::now();
            let reply = match received {
                Ok(Message::Binary(bytes)) => self.answer(bytes, previous, &mut early).await?,
                Ok(Message::Text(_)) => {
                    Err(Failure::invalid("an observation must be a binary message, in MessagePack"))
                }
                // Reading on sends the answer to a ping or a close.
                Ok(_) => continue,
                Err(error) => {
                    let (most, flag) = (shared.max_body, setting("max_body"));
                    let fault =
                        message!("the connection cannot go on: {error}; a message may have {most} bytes ({})", flag);
                    self.socket.send(Message::text(Failure::invalid(fault).message)).await.ok()?;
                    return Some(close_code::POLICY);
                }
            };
            self.socket.send(reply.unwrap_or_else(|failure| Message::text(failure.message))).await.ok()?;
            previous = Some(start.elapsed());
        }
    }

    async fn listen(&mut self, early: Received) -> Received {
        if early.is_some() {
            return early;
        }
        if let Ok(received) = timeout(PING_INTERVAL, self.socket.recv()).await {
            return received;
        }
        self.socket.send(Message::Ping(Bytes::new())).await.ok()?;
        timeout(PING_INTERVAL, self.socket.recv()).await.ok()?
    }

    /// Goes on reading meanwhile, to answer pings and to notice a robot that leaves. Another message is kept as `early`.
    async fn answer(
        &mut self,
        bytes: Bytes,
        previous: Option<Duration>,
        early: &mut Received,
    ) -> Option<Result<Message>> {
        let mut work = pin!(infer(self.state.clone(), self.connection.clone(), bytes, previous));
        loop {
            tokio::select! {
                reply = &mut work => return Some(reply),
                received = self.socket.recv(), if early.is_none() => match received? {
                    Ok(Message::Ping(_) | Message::Pong(_) | Message::Close(_)) => {}
                    other => *early = Some(other),
                },
            }
        }
    }
}

async fn infer(
    state: Arc<PolicyState>,
    from: Arc<Connection>,
    bytes: Bytes,
    previous: Option<Duration>,
) -> Result<Message> {
    let (permit, reader) = (state.shared.admit()?, state.clone());
    let (permit, mut query) =
        blocking(move || Ok((permit, reader.keys.read(flatten(from_msgpack(&bytes)?)?)?))).await?;
    let (since, unused_keys) = (permit.since, std::mem::take(&mut query.unused));
    let (mut actions, computing) = state.act(permit, &from, query).await?;
    // With an ensemble, the action for now is the average.
    actions.chunk[0] = actions.next;
    let milliseconds = |time: Duration| 1e3 * time.as_secs_f64();
    let mut server_timing = json!({ "infer_ms": milliseconds(since.elapsed()) });
    previous.into_iter().for_each(|total| server_timing["prev_total_ms"] = milliseconds(total).into());
    let policy_timing = json!({ "infer_ms": milliseconds(computing) });
    Ok(packed(&Reply {
        actions: Floats::table(&actions.chunk),
        policy_timing,
        server_timing,
        unused_keys,
        warning: actions.warning,
    }))
}
