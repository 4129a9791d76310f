//! Listeners, credentials and the host's life from start to shutdown. It wires the rest together.

mod address;
mod connection;
mod credentials;
mod listener;
mod reloading;
mod services;
mod tls;
mod tokens;
mod turns;

use std::{collections::HashMap, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{debug, info, warn};

pub use self::{
    address::Address,
    tls::TlsFiles,
    turns::{AppServer, TurnsConfig},
};
use self::{
    connection::Site,
    credentials::{Credentials, Gate},
    listener::Listener,
    services::Services,
};
use crate::{
    agent::Agent,
    caller::{Caller, Callers, Quotas},
    limits::HostLimits,
    session::Host,
    tools::mcp,
};

/// How often a draining host looks whether its work is done.
const DRAIN_POLL: Duration = Duration::from_millis(20);
/// How long each last step of a shutdown may take.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub struct Config {
    pub limits: HostLimits,
    pub allow_no_seccomp: bool,
    pub access: Access,
    pub turns: Option<TurnsConfig>,
    pub mcp: mcp::Config,
    pub metrics_address: Option<SocketAddr>,
    pub keep_alive: Duration,
    pub shutdown_delay: Duration,
    pub shutdown_grace: Duration,
}

/// Who may call, and how much each may use.
#[derive(Default)]
pub struct Access {
    pub allow_unauthenticated: bool,
    pub tls: Option<TlsFiles>,
    pub token_file: Option<PathBuf>,
    pub admin_token_file: Option<PathBuf>,
    pub code_mode_address: Option<SocketAddr>,
    pub code_mode_tls: Option<TlsFiles>,
    pub quotas: Quotas,
    pub quotas_by_caller: HashMap<String, Quotas>,
}

impl Access {
    pub fn has_credentials(&self) -> bool {
        self.token_file.is_some() || self.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some())
    }

    fn check_exposure(&self, address: SocketAddr, is_guarded: bool, remedy: &str) -> anyhow::Result<()> {
        ensure!(
            is_guarded || self.allow_unauthenticated || address.ip().to_canonical().is_loopback(),
            "{address} is not a loopback address, and whoever reaches it could run code here; \
             {remedy}pass --allow-unauthenticated if the network keeps strangers out"
        );
        Ok(())
    }
}

/// A host whose trial cell has run, and whose listeners are accepting.
pub struct Server {
    /// The main listener's, then that of Codex's own listener and of the metrics, where they exist.
    pub urls: Vec<(&'static str, String)>,
    host: Arc<Host>,
    agent: Option<Arc<Agent>>,
    services: Services,
    main_site: Arc<Site>,
    lifetime: Lifetime,
    shutdown_delay: Duration,
    shutdown_grace: Duration,
}

/// What every listener and connection shares.
#[derive(Clone)]
struct Lifetime {
    connections: TaskTracker,
    /// Health says "not serving".
    unready: CancellationToken,
    /// Connections finish their streams and close.
    closing: CancellationToken,
    keep_alive: Duration,
}

impl Server {
    pub async fn start(address: Address, config: Config) -> anyhow::Result<Self> {
        let access = &config.access;
        let main = match address {
            Address::Stdio => None,
            Address::Tcp(address) => {
                access.check_exposure(
                    address,
                    access.has_credentials(),
                    "give --token-file or --tls-client-ca, or ",
                )?;
                Some(Listener::bind(address, access.tls.as_ref())?)
            }
        };
        let code_mode = access.code_mode_address.map(|address| {
            access.check_exposure(address, false, "Codex cannot send credentials, so ")?;
            Listener::bind(address, access.code_mode_tls.as_ref())
        });
        let code_mode = code_mode.transpose()?;
        let metrics = config.metrics_address.map(|address| Listener::bind(address, None)).transpose()?;
        let credentials = Credentials::load(access, Callers::new(access.quotas, access.quotas_by_caller.clone()))?;

        raise_descriptor_limit();
        let host =
            Host::start(config.limits, !config.allow_no_seccomp, config.mcp).await.context("starting the sandbox")?;
        let (connections, unready, closing) = Default::default();
        let lifetime = Lifetime { connections, unready, closing, keep_alive: config.keep_alive };
        let site = |routes, gate| Arc::new(Site { routes, gate, metrics: None, lifetime: lifetime.clone() });
        let services = Services::new(host.clone());
        let agent = match &config.turns {
            Some(turns) => Some(turns.start(site(services.code_mode_alone(), Gate::Open(Caller::own_codex()))).await?),
            None => None,
        };
        services.announce(agent.clone(), lifetime.unready.clone()).await;

        let main_site = site(services.main(agent.clone(), !access.has_credentials()), Gate::Checked(credentials));
        let gauges = services::gauges(host.clone(), agent.clone());
        let metrics_site = Site {
            routes: Default::default(),
            gate: Gate::Open(Caller::default()),
            metrics: Some(gauges),
            lifetime: lifetime.clone(),
        };
        let listeners = [
            ("grpc", main.map(|listener| (listener, main_site.clone()))),
            (
                "code-mode",
                code_mode.map(|listener| (listener, site(services.code_mode_alone(), Gate::Open(Caller::default())))),
            ),
            ("metrics", metrics.map(|listener| (listener, Arc::new(metrics_site)))),
        ];
        let urls = listeners
            .into_iter()
            .filter_map(|(name, bound)| bound.map(|(listener, site)| (name, listener.serve(site))))
            .collect();
        let Config { shutdown_delay, shutdown_grace, .. } = config;
        Ok(Self { urls, host, agent, services, main_site, lifetime, shutdown_delay, shutdown_grace })
    }

    /// Serves one HTTP/2 connection on standard input and output, until it ends in any way.
    pub async fn serve_stdio(&self) {
        let io = tokio::io::join(tokio::io::stdin(), tokio::io::stdout());
        if let Err(error) = connection::serve(io, self.main_site.clone(), connection::Peer::Parent).await {
            debug!("connection lost: {error}");
        }
    }

    /// Lets running work finish within the grace period, or until `hurry`, and ends the rest.
    pub async fn shut_down(self, hurry: impl Future<Output = ()>) {
        info!("shutting down");
        self.lifetime.unready.cancel();
        self.services.withdraw().await;
        let drain = async {
            // A balancer needs time to notice, and sends work meanwhile.
            tokio::time::sleep(self.shutdown_delay).await;
            self.host.draining.cancel();
            self.agent.as_ref().inspect(|agent| agent.draining.cancel());
            self.until(self.shutdown_grace, || self.turns() == 0 && self.host.callers_cells() == 0).await;
        };
        tokio::select! {
            () = drain => {}
            () = hurry => self.host.draining.cancel(),
        }

        self.agent.as_ref().inspect(|agent| agent.closing.cancel());
        let cells = self.host.sandbox.stop_cells(None, "the cell was stopped: the host is shutting down");
        if cells + self.turns() > 0 {
            warn!(cells, turns = self.turns(), "ending the work that outlasted the grace period");
        }
        self.until(LAST_WORDS, || self.turns() == 0 && self.host.callers_cells() == 0).await;
        self.host.closing.cancel();
        self.host.mcp.stop().await;
        if let Some(agent) = &self.agent {
            agent.link.stop().await;
        }
        self.lifetime.closing.cancel();
        self.lifetime.connections.close();
        // A caller that does not read cannot hold the shutdown up.
        _ = tokio::time::timeout(LAST_WORDS, self.lifetime.connections.wait()).await;
    }

    fn turns(&self) -> usize {
        self.agent.as_ref().map_or(0, |agent| agent.running_turns())
    }

    async fn until(&self, patience: Duration, is_done: impl Fn() -> bool) {
        let deadline = tokio::time::Instant::now() + patience;
        while !is_done() && tokio::time::Instant::now() < deadline {
            tokio::time::sleep(DRAIN_POLL).await;
        }
    }
}

/// Each cell takes a descriptor, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        warn!("cannot raise the limit on open files: {error}");
    }
}
