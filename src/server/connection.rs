//! One connection: gRPC over HTTP/2, and probes over HTTP/1.1 too.

use std::{convert::Infallible, pin::pin, sync::Arc};

use cellhost_frames::MIB;
use hyper::{Method, Request, Response, StatusCode, Version, body::Incoming, header, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::body::Body;

use super::{Lifetime, credentials::Gate, tls::ClientCertificate};
use crate::{
    grpc::Front,
    telemetry::{self, Gauges},
};

/// Codex keeps two streams open for each of its sessions, all on one connection.
const MAX_STREAMS: u32 = 1 << 18;
const STREAM_WINDOW_BYTES: u32 = MIB as u32;
const CONNECTION_WINDOW_BYTES: u32 = 8 * MIB as u32;
/// A client that interrupts a turn cancels all its calls at once. This limit is high so that HTTP/2 does not take those
/// stream resets for an attack.
const MAX_RESETS: usize = 1 << 16;
const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What one listener serves, and to whom.
pub struct Site {
    pub role: Role,
    pub(super) lifetime: Lifetime,
}

pub enum Role {
    Grpc(Front, Gate),
    Mcp(super::gateway::Gateway),
    Metrics(Box<dyn Fn() -> Gauges + Send + Sync>),
}

pub enum Peer {
    /// A peer on the network. It can vanish without closing its socket, so it is pinged.
    Remote { certificate: Option<ClientCertificate> },
    /// A process on this machine, on standard input and output or on a Unix socket. It is not pinged, because it may be
    /// suspended at a terminal for any length of time.
    Local,
}

pub async fn serve(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    site: Arc<Site>,
    peer: Peer,
) -> anyhow::Result<()> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new());
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_pending_accept_reset_streams(MAX_RESETS)
        .max_local_error_reset_streams(MAX_RESETS);
    let certificate = match peer {
        Peer::Remote { certificate } => {
            builder.http2().keep_alive_interval(site.lifetime.keep_alive).keep_alive_timeout(site.lifetime.keep_alive);
            certificate
        }
        Peer::Local => {
            builder = builder.http2_only();
            None
        }
    };
    let closing = site.lifetime.closing.child_token();
    let service = service_fn(move |request| respond(site.clone(), certificate.clone(), request));
    let mut connection = pin!(builder.serve_connection(TokioIo::new(io), service));
    let served = match closing.run_until_cancelled(connection.as_mut()).await {
        Some(served) => served,
        None => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    served.map_err(anyhow::Error::from_boxed)
}

async fn respond(
    site: Arc<Site>,
    certificate: Option<ClientCertificate>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Infallible> {
    let mut response = Response::new(Body::empty());
    match (request.method(), request.uri().path(), request.version(), &site.role) {
        (&Method::GET, "/healthz", ..) if site.lifetime.unready.is_cancelled() => {
            *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE
        }
        (&Method::GET, "/healthz", ..) => {}
        (&Method::GET, "/metrics", _, Role::Metrics(gauges)) => {
            *response.body_mut() = Body::new(telemetry::render(gauges()));
            response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(METRICS_TYPE));
        }
        (.., Role::Metrics(_)) => *response.status_mut() = StatusCode::NOT_FOUND,
        (.., Role::Mcp(gateway)) => return Ok(Box::pin(gateway.serve(certificate.as_ref(), request)).await),
        (_, path, Version::HTTP_2, Role::Grpc(front, gate)) => {
            return Ok(match gate.admit(path, request.headers(), certificate.as_ref()).await {
                Ok((caller, validity)) => front.serve(caller, validity, request).await,
                Err(status) => status.into_http(),
            });
        }
        _ => *response.status_mut() = StatusCode::HTTP_VERSION_NOT_SUPPORTED,
    }
    Ok(response)
}
