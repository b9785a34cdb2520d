//! What all requests share, and the bounds that each must keep.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::extract::Request;
use axum::http::StatusCode;
use futures_util::StreamExt;
use relume::{message, setting};
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore, watch};

use crate::failure::{Failure, Result};
use crate::log::Log;
use crate::metrics::Metrics;
use crate::{Served, ServerOptions};

/// The longest that a client may take to send a request, or may leave a reply unread.
const IO_TIMEOUT: Duration = Duration::from_secs(30);
/// So much of a body is always read, however many others are arriving.
const SMALL_BODY: usize = 64 << 10;
/// Keys and values get at least this much, even where the system says that nothing is free.
const LEAST_CACHE_BYTES: u64 = 256_000_000;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Phase {
    Serving,
    /// No request is taken, and those under way may finish.
    Draining,
    /// The requests under way are ended with an error.
    Ending,
}

pub struct Shared {
    pub options: ServerOptions,
    pub is_policy: bool,
    pub is_loopback: bool,
    pub max_body: usize,
    pub metrics: Metrics,
    pub log: Log,
    /// When the server started, in seconds since 1970.
    pub started: u64,
    permits: Arc<Semaphore>,
    /// The bytes that the bodies which are still arriving may take, beyond [`SMALL_BODY`] each.
    uploads: Semaphore,
    /// Held by work that is not batched, which thus runs in the order of arrival.
    lock: Arc<Mutex<()>>,
    phase: watch::Sender<Phase>,
}

/// A request's slot in the queue, and when it arrived.
pub struct Permit {
    _permit: OwnedSemaphorePermit,
    pub since: Instant,
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// A number that differs on each call.
pub fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)
}

/// Half of what is free, to this container if it has a limit. The rest is for the passes, and for other programs.
fn default_cache_bytes() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let in_container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    (system.available_memory().min(in_container) / 2).max(LEAST_CACHE_BYTES).try_into().unwrap_or(usize::MAX)
}

/// Runs work that would hold up the networking.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(Failure::internal()))
}

/// Holds the lock for as long as the work runs, even if nobody waits for that any more.
async fn holding<T: Send + 'static>(
    lock: OwnedMutexGuard<()>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    blocking(move || {
        let _lock = lock;
        work()
    })
    .await
}

impl Shared {
    pub fn new(mut options: ServerOptions, address: SocketAddr, served: &Served) -> std::io::Result<Self> {
        options.scheduling.cache_bytes.get_or_insert_with(default_cache_bytes);
        let is_policy = matches!(served, Served::Policy(..));
        let permits = options.scheduling.batch.get().saturating_add(options.queue).min(Semaphore::MAX_PERMITS);
        let max_body = options.max_body.unwrap_or(if is_policy { 32 << 20 } else { 4 << 20 });
        Ok(Self {
            is_policy,
            is_loopback: address.ip().is_loopback(),
            max_body,
            log: Log::start(options.log.clone())?,
            uploads: Semaphore::new(permits.saturating_mul(max_body).min(Semaphore::MAX_PERMITS)),
            metrics: Metrics::new(),
            started: unix_time(),
            permits: Arc::new(Semaphore::new(permits)),
            lock: Arc::default(),
            phase: watch::Sender::new(Phase::Serving),
            options,
        })
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.send_replace(phase);
    }

    pub async fn reached(&self, phase: Phase) {
        let _ = self.phase.subscribe().wait_for(|&now| now >= phase).await;
    }

    pub fn io_timeout(&self) -> Duration {
        IO_TIMEOUT.min(self.options.timeout)
    }

    pub fn admit(&self) -> Result<Permit> {
        let permit = self.permits.clone().try_acquire_owned().map_err(|_| Failure::busy("the queue is full"))?;
        Ok(Permit { _permit: permit, since: Instant::now() })
    }

    /// Reads a request's body, and only then admits it, so that an upload which stalls takes no place in the queue.
    pub async fn receive(&self, request: Request) -> Result<(Permit, Vec<u8>)> {
        let (since, mut chunks, mut body) = (Instant::now(), request.into_body().into_data_stream(), Vec::new());
        let read = async {
            let busy = || Failure::busy("too many large requests are arriving");
            let mut memory = self.uploads.try_acquire_many(0).map_err(|_| busy())?;
            if axum::body::HttpBody::size_hint(&chunks).lower() > self.max_body as u64 {
                return Err(self.too_large());
            }
            while let Some(chunk) = chunks.next().await {
                body.extend_from_slice(&chunk.map_err(|_| Failure::invalid("the body is cut short"))?);
                if body.len() > self.max_body {
                    return Err(self.too_large());
                }
                let more = u32::try_from(body.len().saturating_sub(SMALL_BODY) - memory.num_permits()).ok();
                memory.merge(more.and_then(|more| self.uploads.try_acquire_many(more).ok()).ok_or_else(busy)?);
            }
            Ok(())
        };
        let late = |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time");
        tokio::time::timeout(self.io_timeout(), read).await.map_err(late)??;
        Ok((Permit { since, ..self.admit()? }, body))
    }

    fn too_large(&self) -> Failure {
        let most = self.max_body;
        let message = message!("the request has more than {most} bytes; send less, or raise {}", setting("max_body"));
        Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    /// Fails once a request that came at `since` may not go on.
    pub fn check_time(&self, since: Instant) -> Result<()> {
        if *self.phase.borrow() == Phase::Ending {
            return Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down"));
        }
        if since.elapsed() > self.options.timeout {
            let seconds = self.options.timeout.as_secs_f64();
            let message =
                message!("the request took more than {seconds} s; ask for less, or raise {}", setting("timeout"));
            return Err(Failure::new(StatusCode::GATEWAY_TIMEOUT, message));
        }
        Ok(())
    }

    /// Starts work that is only worth doing if no request waits for its turn.
    pub fn if_idle(&self, work: impl FnOnce() + Send + 'static) {
        if let Ok(lock) = self.lock.clone().try_lock_owned() {
            tokio::spawn(holding(lock, move || {
                work();
                Ok(())
            }));
        }
    }

    /// Runs the model outside the batch. A request that is dropped before its turn costs nothing.
    pub async fn exclusively<T: Send + 'static>(
        &self,
        since: Instant,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let lock = self.lock.clone().lock_owned().await;
        self.check_time(since)?;
        holding(lock, work).await
    }
}
