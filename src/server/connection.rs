//! One connection: gRPC over HTTP/2, and a health probe over HTTP/1.1.

use std::{convert::Infallible, error::Error, time::Duration};

use hyper::{Method, Request, Response, StatusCode, Version, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::{body::Body, service::Routes};
use tower::ServiceExt;

use crate::limits::MIB;

/// Codex keeps two streams open for each of its sessions, all on one connection.
const MAX_STREAMS: u32 = 1 << 18;
const STREAM_WINDOW_BYTES: u32 = MIB as u32;
const CONNECTION_WINDOW_BYTES: u32 = 8 * MIB as u32;
/// A client that interrupts a turn cancels all its calls at once, which is no attack.
const MAX_RESETS: usize = 1 << 16;
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    /// It can vanish without closing its socket, so it is pinged.
    Remote,
    /// It may be suspended at a terminal for any length of time.
    Parent,
}

pub async fn serve(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    routes: Routes,
    peer: Peer,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new());
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_pending_accept_reset_streams(MAX_RESETS)
        .max_local_error_reset_streams(MAX_RESETS)
        .keep_alive_interval((peer == Peer::Remote).then_some(PING_INTERVAL))
        .keep_alive_timeout(PING_TIMEOUT);
    if peer == Peer::Parent {
        builder = builder.http2_only();
    }
    builder.serve_connection(TokioIo::new(io), service_fn(move |request| respond(routes.clone(), request))).await
}

async fn respond(routes: Routes, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
    let status = match (request.method(), request.uri().path(), request.version()) {
        (&Method::GET, "/healthz", _) => StatusCode::OK,
        (_, _, Version::HTTP_2) => return routes.oneshot(request).await,
        _ => StatusCode::HTTP_VERSION_NOT_SUPPORTED,
    };
    let mut response = Response::new(Body::empty());
    *response.status_mut() = status;
    Ok(response)
}
