//! `relume serve`: OpenAI's routes for a language model, and openpi's and `POST /act` for a robot policy.
//!
//! This is a thin front over the `relume` crate. One thread does all the networking, and the model has its own.

mod body;
mod failure;
#[cfg(feature = "fuzz")]
#[doc(hidden)]
pub mod fuzz;
mod guard;
mod listen;
mod log;
mod metrics;
mod openai;
mod options;
mod page;
mod policy;
mod routes;
mod shared;
mod socket;
mod wording;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;
use tokio::time::timeout;

pub use self::options::{History, LogWriter, PolicyOptions, ServerOptions};
use self::shared::{Phase, Shared};

/// How long the answers under way have to finish, once the server is told to stop.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the answers that did not finish then have to tell their clients.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The threads that parse, tokenise, embed and act. They are few, as each thread keeps memory of its own.
const BLOCKING_THREADS: usize = 3;

/// What a server runs.
pub enum Served {
    /// A language model, which generates and embeds.
    Language(relume::Model),
    /// A robot policy.
    Policy(relume::Policy, PolicyOptions),
}

/// A server that is answering.
pub struct Server {
    runtime: Runtime,
    shared: Arc<Shared>,
    /// Ends with the last connection, after the server has been told to stop.
    listening: JoinHandle<()>,
    address: SocketAddr,
}

impl Server {
    /// Starts to answer on threads of its own.
    pub fn start(listener: TcpListener, served: Served, options: ServerOptions) -> io::Result<Self> {
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).max_blocking_threads(BLOCKING_THREADS).enable_all().build()?;
        let address = listener.local_addr()?;
        let shared = Arc::new(Shared::new(options, address, &served)?);
        let router = routes::router(&shared, served)?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        let listening = runtime.spawn(listen::listen(listener, router, shared.clone()));
        Ok(Self { runtime, shared, listening, address })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Takes no more requests, gives those under way ten seconds, and ends the rest with an error.
    pub fn stop(self) {
        self.shut_down(std::future::pending());
    }

    /// Waits for SIGINT or SIGTERM, and then stops. A second signal cuts the ten seconds short.
    /// `announce` is called once the signals are caught.
    pub fn stop_on_signal(self, announce: impl FnOnce()) -> io::Result<()> {
        let mut signalled = self.runtime.block_on(async { signals() })?;
        announce();
        self.runtime.block_on(signalled());
        self.shut_down(signalled());
        Ok(())
    }

    fn shut_down(self, second_signal: impl Future<Output = ()>) {
        let Self { runtime, shared, mut listening, .. } = self;
        runtime.block_on(async {
            shared.enter(Phase::Draining);
            tokio::select! {
                _ = &mut listening => return,
                _ = timeout(DRAIN_TIMEOUT, second_signal) => shared.enter(Phase::Ending),
            }
            let _ = timeout(CLOSE_TIMEOUT, listening).await;
        });
        shared.enter(Phase::Ending);
        runtime.shutdown_timeout(CLOSE_TIMEOUT);
        shared.log.flush();
    }
}

/// Catches the signals that ask a process to stop, and gives a way to wait for the next.
fn signals() -> io::Result<impl AsyncFnMut()> {
    #[cfg(unix)]
    let (mut interrupt, mut terminate) = {
        use tokio::signal::unix::{SignalKind, signal};
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    #[cfg(windows)]
    let (mut interrupt, mut terminate) = (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?);
    Ok(async move || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
