//! Whose earlier prompts a request may reuse. `cached_tokens` and timing tell what the cache holds, so by default a
//! client shares it with no other.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderValue};

use super::request::Generation;
use crate::listen::Connection;
use crate::{ServerOptions, guard};

/// A part of the prefix cache.
pub struct Scope {
    pub name: String,
    /// Whether no request can come back to it once it is dropped, so that its memory can be freed.
    pub is_transient: bool,
}

impl Scope {
    fn lasting(name: String) -> Arc<Self> {
        Arc::new(Self { name, is_transient: false })
    }

    fn transient() -> Arc<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self { name: format!("client {}", COUNT.fetch_add(1, Relaxed)), is_transient: true })
    }

    pub fn of(options: &ServerOptions, connection: &Connection, headers: &HeaderMap, asked: &Generation) -> Arc<Self> {
        match &asked.cache_key {
            _ if options.share_cache => Self::lasting("all".into()),
            Some(key) => Self::lasting(format!("key {key}")),
            // A scope for this request alone, so that its choices still share their prompt.
            None if guard::is_proxied(options, headers) => Self::transient(),
            None => connection.scope.of((headers.get(AUTHORIZATION).cloned(), asked.user.clone())),
        }
    }
}

/// The credentials of a request, and the end user that it names.
type Sender = (Option<HeaderValue>, Vec<String>);

/// An application may ask for many users over one connection, so its scope lasts only while the sender is the same.
#[derive(Default)]
pub struct ConnectionScope(Mutex<Option<(Sender, Arc<Scope>)>>);

impl ConnectionScope {
    fn of(&self, sender: Sender) -> Arc<Scope> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|(earlier, _)| *earlier != sender);
        last.get_or_insert_with(|| (sender, Scope::transient())).1.clone()
    }
}
