//! A TCP listener, with or without TLS.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    time::timeout,
};
use tokio_rustls::rustls;
use tracing::{debug, warn};

use super::{
    connection::{self, Peer, Site},
    tls::{ClientCertificate, Tls, TlsFiles},
};
use crate::plumbing::reloading::{self, Reloading};

pub const BACKLOG: u32 = 4096;
/// How long to pause after `accept` fails. The usual cause is a lack of file descriptors.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How long a peer has to send its first bytes, and to finish a TLS handshake.
const GREETING_TIME: Duration = Duration::from_secs(20);

pub struct Listener {
    socket: TcpListener,
    pub url: String,
    tls: Option<Reloading<Tls>>,
}

impl Listener {
    pub fn bind(address: SocketAddr, tls: Option<&TlsFiles>) -> anyhow::Result<Self> {
        let tls = tls.map(TlsFiles::watch).transpose()?;
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let socket = bind().with_context(|| format!("listening on {address}"))?;
        Ok(Self {
            url: format!("{}://{}", if tls.is_some() { "https" } else { "http" }, socket.local_addr()?),
            socket,
            tls,
        })
    }

    /// Starts to accept, and returns the URL.
    pub fn serve(self, site: Arc<Site>) -> String {
        let url = self.url.clone();
        tokio::spawn(site.lifetime.closing.clone().run_until_cancelled_owned(self.accept(site)));
        url
    }

    async fn accept(self, site: Arc<Site>) {
        loop {
            match self.socket.accept().await {
                Ok((socket, peer)) => {
                    let served = greet(socket, peer, self.tls.clone(), site.clone());
                    site.lifetime.connections.spawn(async move {
                        served.await.inspect_err(|error| debug!(%peer, "connection lost: {error}"))
                    });
                }
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}

async fn greet(
    socket: TcpStream,
    peer: SocketAddr,
    tls: Option<Reloading<Tls>>,
    site: Arc<Site>,
) -> anyhow::Result<()> {
    socket.set_nodelay(true)?;
    let Some(tls) = tls else {
        timeout(GREETING_TIME, socket.readable()).await??;
        return connection::serve(socket, site, Peer::Remote { certificate: None }).await;
    };
    let reloads = reloading::reloads();
    let socket = Box::pin(timeout(GREETING_TIME, tls.current().acceptor.accept(socket))).await?.inspect_err(
        |error| match error.get_ref().and_then(|error| error.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(why)) => {
                warn_of(peer, &format!("refused a client certificate: {why}"))
            }
            Some(rustls::Error::AlertReceived(alert)) => {
                warn_of(peer, &format!("a client broke off TLS with {alert:?}"))
            }
            _ => {}
        },
    )?;
    let certificate = socket.get_ref().1.peer_certificates().and_then(|chain| {
        ClientCertificate::new(chain, tls, reloads).or_else(|| {
            warn_of(peer, "a client certificate names no caller: it has no common name, URI or DNS name");
            None
        })
    });
    Box::pin(connection::serve(socket, site, Peer::Remote { certificate })).await
}

/// Anyone can cause these problems, so at most one per second is logged as a warning.
fn warn_of(peer: SocketAddr, problem: &str) {
    static LATEST: Mutex<Option<Instant>> = Mutex::new(None);
    let mut latest = LATEST.lock();
    if latest.is_none_or(|at| at.elapsed() >= Duration::from_secs(1)) {
        *latest = Some(Instant::now());
        warn!(%peer, "{}", problem.escape_debug());
    }
}
