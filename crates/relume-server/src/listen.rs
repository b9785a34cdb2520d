//! Takes connections until the server stops.

use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::openai::ConnectionScope;
use crate::shared::{Phase, Shared};
use crate::socket::Socket;

/// Further clients wait to be accepted. A process may usually have 1,024 files open.
const MOST_CONNECTIONS: u32 = 900;
/// Bounds a request's headers.
const BUFFER_BYTES: usize = 64 << 10;

/// Comes with each request of a connection, and is dropped with that.
pub struct Connection {
    pub peer: IpAddr,
    pub scope: ConnectionScope,
}

/// Returns when the last connection has closed.
pub async fn listen(listener: TcpListener, router: Router, shared: Arc<Shared>) {
    let permits = Arc::new(Semaphore::new(MOST_CONNECTIONS as usize));
    let accept = async {
        while let Ok(permit) = permits.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let socket = Socket::new(stream, shared.io_timeout(), permit);
                    let connection = Connection { peer: peer.ip(), scope: ConnectionScope::default() };
                    tokio::spawn(serve(socket, Arc::new(connection), router.clone(), shared.clone()));
                }
                // Most likely there are too many open files, until some close.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    };
    tokio::select! {
        () = accept => {}
        () = shared.reached(Phase::Draining) => {}
    }
    drop(listener);
    let _ = permits.acquire_many(MOST_CONNECTIONS).await;
}

async fn serve(socket: Socket, connection: Arc<Connection>, router: Router, shared: Arc<Shared>) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(connection.clone());
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(shared.io_timeout()).max_buf_size(BUFFER_BYTES);
    let mut serving = pin!(http.serve_connection(TokioIo::new(socket), service).with_upgrades());
    // A connection that fails concerns nobody but its client.
    tokio::select! {
        _ = &mut serving => return,
        () = shared.reached(Phase::Draining) => serving.as_mut().graceful_shutdown(),
    }
    let _ = serving.await;
}
