//! A TCP stream that a client can neither hold by not reading, nor lose its reply on by still writing.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Sleep, sleep};

/// Closing with bytes unread resets a connection, and the client may then miss why it was refused. So what still comes
/// is dropped, until so long a silence.
const LINGER_SILENCE: Duration = Duration::from_millis(200);
/// A client that never falls silent is cut off after so long.
const LINGER_LIMIT: Duration = Duration::from_secs(5);

pub struct Socket {
    stream: TcpStream,
    io_timeout: Duration,
    /// Runs while a write waits.
    stall: Option<Pin<Box<Sleep>>>,
    /// The silence, and when lingering ends regardless.
    linger: Option<(Pin<Box<Sleep>>, Instant)>,
    _permit: OwnedSemaphorePermit,
}

impl Socket {
    pub fn new(stream: TcpStream, io_timeout: Duration, permit: OwnedSemaphorePermit) -> Self {
        // Only a hint: a token or an action should not wait for a fuller packet.
        let _ = stream.set_nodelay(true);
        Self { stream, io_timeout, stall: None, linger: None, _permit: permit }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, into)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { stream, io_timeout, stall, .. } = self.get_mut();
        let written = Pin::new(stream).poll_write(context, bytes);
        if written.is_ready() {
            *stall = None;
            return written;
        }
        ready!(stall.get_or_insert_with(|| Box::pin(sleep(*io_timeout))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { stream, linger, .. } = self.get_mut();
        if linger.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(context))?;
        }
        let (silence, end) =
            linger.get_or_insert_with(|| (Box::pin(sleep(LINGER_SILENCE)), Instant::now() + LINGER_LIMIT));
        let mut bytes = [0; 16 << 10];
        loop {
            let mut dropped = ReadBuf::new(&mut bytes);
            match Pin::new(&mut *stream).poll_read(context, &mut dropped) {
                Poll::Pending => return silence.as_mut().poll(context).map(Ok),
                Poll::Ready(Ok(())) if !dropped.filled().is_empty() && Instant::now() < *end => {
                    silence.as_mut().reset(Instant::now() + LINGER_SILENCE);
                }
                Poll::Ready(_) => return Poll::Ready(Ok(())),
            }
        }
    }
}
