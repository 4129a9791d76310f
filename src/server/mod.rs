//! Listeners and the services on them. It knows nothing of cells.

mod address;
mod connection;
mod turns;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use tokio::net::{TcpListener, TcpSocket};
use tonic::service::Routes;
use tracing::{debug, warn};

pub use self::{
    address::Address,
    turns::{AppServer, TurnsConfig},
};
use crate::{
    grpc::{
        self,
        agent::Agents,
        cells::Cells,
        code_mode::CodeMode,
        codex::code_mode_host_server::CodeModeHostServer,
        v1::{agent_service_server::AgentServiceServer, cell_service_server::CellServiceServer},
    },
    limits::HostLimits,
    session::Host,
};

const LISTEN_BACKLOG: u32 = 4096;
/// How long to leave the listener alone after an error, which as a rule is a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Config {
    pub limits: HostLimits,
    pub allow_unauthenticated: bool,
    pub allow_no_seccomp: bool,
    pub turns: Option<TurnsConfig>,
}

/// A host whose trial cell has run, with all its services.
pub struct Server {
    routes: Routes,
}

impl Config {
    pub fn bind(&self, address: SocketAddr) -> anyhow::Result<TcpListener> {
        ensure!(
            address.ip().to_canonical().is_loopback() || self.allow_unauthenticated,
            "{address} is not a loopback address, and whoever reaches it could run code here; \
             pass --allow-unauthenticated if the network keeps strangers out"
        );
        listen(address)
    }
}

fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(LISTEN_BACKLOG)
    };
    bind().with_context(|| format!("listening on {address}"))
}

impl Server {
    pub async fn start(config: &Config) -> anyhow::Result<Self> {
        raise_descriptor_limit();
        let host = Host::start(config.limits, !config.allow_no_seccomp).await.context("starting the sandbox")?;
        Ok(Self { routes: routes(host, config).await? })
    }

    pub async fn serve_tcp(self, listener: TcpListener) {
        accept(listener, self.routes).await;
    }

    /// Serves one HTTP/2 connection on standard input and output, until it ends in any way.
    pub async fn serve_stdio(self) {
        let io = tokio::io::join(tokio::io::stdin(), tokio::io::stdout());
        if let Err(error) = connection::serve(io, self.routes, connection::Peer::Parent).await {
            debug!("connection lost: {error}");
        }
    }
}

async fn routes(host: Arc<Host>, config: &Config) -> anyhow::Result<Routes> {
    let message_bytes = host.limits.session.message_bytes;
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<CellServiceServer<Cells>>().await;
    health.set_serving::<CodeModeHostServer<CodeMode>>().await;
    let code_mode = CodeModeHostServer::new(CodeMode::new(host.clone())).max_decoding_message_size(message_bytes);
    let agent = match &config.turns {
        Some(turns) => Some(turns.start(Routes::new(code_mode.clone())).await?),
        None => None,
    };
    health.set_not_serving::<AgentServiceServer<Agents>>().await;
    if let Some(mut link) = agent.as_ref().map(|agent| agent.link.watch()) {
        tokio::spawn(async move {
            loop {
                let is_up = link.borrow_and_update().is_some();
                if is_up {
                    health.set_serving::<AgentServiceServer<Agents>>().await
                } else {
                    health.set_not_serving::<AgentServiceServer<Agents>>().await
                }
                if link.changed().await.is_err() {
                    return;
                }
            }
        });
    }
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(grpc::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(CellServiceServer::new(Cells::new(host.clone())).max_decoding_message_size(message_bytes))
        .add_service(AgentServiceServer::new(Agents::new(agent)).max_decoding_message_size(message_bytes))
        .add_service(code_mode);
    Ok(routes.prepare())
}

/// Each cell takes a descriptor, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        warn!("cannot raise the limit on open files: {error}");
    }
}

async fn accept(listener: TcpListener, routes: Routes) {
    loop {
        match listener.accept().await {
            Ok((socket, peer)) => {
                // A socket that refuses the option is already broken, which serving it will show.
                _ = socket.set_nodelay(true);
                let served = connection::serve(socket, routes.clone(), connection::Peer::Remote);
                tokio::spawn(
                    async move { served.await.inspect_err(|error| debug!(%peer, "connection lost: {error}")) },
                );
            }
            Err(error) => {
                warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
