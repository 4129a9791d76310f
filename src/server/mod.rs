//! Listeners, credentials and the host's life from start to shutdown. It wires the rest together.

mod access;
mod address;
mod connection;
mod credentials;
mod gateway;
mod jwt;
mod listener;
mod services;
mod tls;
mod tokens;
mod turns;
mod unix;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{debug, info, warn};

use self::{
    connection::{Role, Site},
    credentials::{Credentials, Gate},
    listener::Listener,
    services::Services,
};
use crate::{
    admission::{Caller, HostLimits},
    agent::Agent,
    calls::CallPolicy,
    host::Host,
    ledger::{
        LedgerOptions,
        import::{SealOptions, Seals},
    },
    mcp_server::HttpFront,
    runs::Runs,
    upstreams::config::UpstreamsConfig,
};

pub use self::{
    access::Access,
    address::Address,
    gateway::GatewayConfig,
    jwt::JwtOptions,
    tls::TlsFiles,
    turns::{AppServer, TurnsConfig},
};

/// How often a draining host checks whether its work is done.
const DRAIN_POLL: Duration = Duration::from_millis(20);
/// How long each of the final steps of a shutdown may take.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// How long the turns that a shutdown cuts off have to save their endings.
const LAST_SAVES: Duration = Duration::from_secs(3);

pub struct Config {
    pub limits: HostLimits,
    pub allow_no_seccomp: bool,
    /// What every script can import, by name.
    pub modules: BTreeMap<String, String>,
    pub access: Access,
    pub turns: Option<TurnsConfig>,
    pub mcp: UpstreamsConfig,
    pub gateway: Option<GatewayConfig>,
    /// The server stops when this process, its parent, is gone.
    pub parent: Option<u32>,
    pub policy: CallPolicy,
    pub seals: SealOptions,
    pub ledger: LedgerOptions,
    /// The host carries on the runs in its ledger.
    pub carries_runs: bool,
    pub metrics_address: Option<SocketAddr>,
    pub keep_alive: Duration,
    pub shutdown_delay: Duration,
    pub shutdown_grace: Duration,
}

/// A host whose trial cell has run, and whose listeners are accepting.
pub struct Server {
    /// The listeners' URLs: first the main listener, then the listeners for Codex and for metrics, if they exist.
    pub urls: Vec<(&'static str, String)>,
    host: Arc<Host>,
    agent: Option<Arc<Agent>>,
    services: Services,
    _socket_file: Option<unix::SocketFile>,
    main_site: Arc<Site>,
    lifetime: Lifetime,
    shutdown_delay: Duration,
    shutdown_grace: Duration,
}

/// What every listener and connection shares.
#[derive(Clone)]
struct Lifetime {
    connections: TaskTracker,
    /// Cancelled to make the health check report `NOT_SERVING`.
    unready: CancellationToken,
    /// Cancelled to make connections finish their streams and close.
    closing: CancellationToken,
    keep_alive: Duration,
}

impl Server {
    pub async fn start(address: &Address, config: Config) -> anyhow::Result<Self> {
        let access = &config.access;
        let credentials = Arc::new(access.load(address)?);
        access.warn_of_odd_quotas(config.limits.memory_bytes);
        let (main, local) = match address {
            Address::Stdio => (None, None),
            Address::Tcp(address) => (Some(Listener::bind(*address, access.tls.as_ref())?), None),
            Address::Unix(path) => {
                (None, Some((unix::bind(path)?, format!("grpc+unix://{}", std::path::absolute(path)?.display()))))
            }
        };
        let bind = |address| access.check_guarded(address).and_then(|()| Listener::bind(address, access.tls.as_ref()));
        let gateway =
            config.gateway.map(|gateway| bind(gateway.address).map(|listener| (listener, gateway))).transpose()?;
        let code_mode = access.code_mode_address.map(|address| Listener::bind(address, access.code_mode_tls.as_ref()));
        let code_mode = code_mode.transpose()?;
        let metrics = config.metrics_address.map(|address| Listener::bind(address, None)).transpose()?;

        raise_descriptor_limit();
        let host = Host::start(
            config.limits,
            !config.allow_no_seccomp,
            config.mcp,
            config.policy,
            config.ledger,
            config.modules,
        )
        .await?;
        let runs = Arc::new(Runs { host: host.clone(), seals: Seals::load(config.seals)? });
        if config.carries_runs {
            host.ledger.prepare_file()?;
            tokio::spawn(carry_runs_on(runs.clone(), credentials.clone()));
        }
        let (connections, closing) = Default::default();
        let lifetime = Lifetime { connections, unready: host.stopping.clone(), closing, keep_alive: config.keep_alive };
        let site = |front, gate| Arc::new(Site { role: Role::Grpc(front, gate), lifetime: lifetime.clone() });
        let services = Services::new(host.clone());
        let agent = match &config.turns {
            Some(turns) => Some(
                turns
                    .start(
                        host.clone(),
                        services.cell_owners.clone(),
                        site(services.code_mode_alone(), Gate::Open(Caller::own_codex())),
                        credentials.clone(),
                    )
                    .await?,
            ),
            None => None,
        };
        services.announce(agent.clone(), lifetime.unready.clone()).await;

        let main_site =
            site(services.main(runs, agent.clone(), !access.has_credentials()), Gate::Checked(credentials.clone()));
        let gateway = gateway.map(|(listener, GatewayConfig { public_url, http, .. })| {
            let url = public_url.map_or_else(|| format!("{}/mcp", listener.url).parse(), Ok)?;
            let (front, issuer) =
                (HttpFront::new(host.clone(), http)?, access.jwt.as_ref().map(|jwt| jwt.issuer.clone()));
            let role = Role::Mcp(gateway::Gateway { front, credentials, url, issuer });
            anyhow::Ok((listener, Arc::new(Site { role, lifetime: lifetime.clone() })))
        });
        let gauges = services::gauges(host.clone(), agent.clone());
        let metrics_site = Site { role: Role::Metrics(gauges), lifetime: lifetime.clone() };
        let listeners = [
            ("grpc", main.map(|listener| (listener, main_site.clone()))),
            (
                "code-mode",
                code_mode.map(|listener| (listener, site(services.code_mode_alone(), Gate::Open(Caller::default())))),
            ),
            ("mcp", gateway.transpose()?),
            ("metrics", metrics.map(|listener| (listener, Arc::new(metrics_site)))),
        ];
        let (mut urls, mut _socket_file) = (Vec::new(), None);
        if let Some(((listener, file), url)) = local {
            unix::serve(listener, main_site.clone());
            _socket_file = Some(file);
            urls.push(("grpc", url));
        }
        urls.extend(
            listeners
                .into_iter()
                .filter_map(|(name, bound)| bound.map(|(listener, site)| (name, listener.serve(site)))),
        );
        let Config { shutdown_delay, shutdown_grace, .. } = config;
        Ok(Self { urls, host, agent, services, _socket_file, main_site, lifetime, shutdown_delay, shutdown_grace })
    }

    /// Serves one HTTP/2 connection on standard input and output, until it ends in any way.
    pub async fn serve_stdio(&self) {
        let io = tokio::io::join(tokio::io::stdin(), tokio::io::stdout());
        if let Err(error) = connection::serve(io, self.main_site.clone(), connection::Peer::Local).await {
            debug!("connection lost: {error}");
        }
    }

    /// Ends all work at once.
    pub async fn stop(self) {
        self.host.stop().await;
    }

    /// Lets running work finish until the grace period ends or `hurry` resolves, and then ends what is left.
    pub async fn shut_down(self, hurry: impl Future<Output = ()>) {
        info!("shutting down");
        self.lifetime.unready.cancel();
        self.services.withdraw().await;
        let drain = async {
            // A load balancer needs time to notice the failing health check, and keeps sending work until it does.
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
        self.until(LAST_WORDS, || self.host.callers_cells() == 0).await;
        self.until(LAST_SAVES, || self.turns() == 0).await;
        self.host.stop().await;
        if let Some(agent) = &self.agent {
            agent.stop().await;
        }
        self.lifetime.closing.cancel();
        self.lifetime.connections.close();
        // A caller that does not read cannot hold the shutdown up.
        _ = tokio::time::timeout(LAST_WORDS, self.lifetime.connections.wait()).await;
    }

    fn turns(&self) -> usize {
        self.agent.as_ref().map_or(0, |agent| agent.unfinished_turns())
    }

    async fn until(&self, patience: Duration, is_done: impl Fn() -> bool) {
        let deadline = tokio::time::Instant::now() + patience;
        while !is_done() && tokio::time::Instant::now() < deadline {
            tokio::time::sleep(DRAIN_POLL).await;
        }
    }
}

async fn carry_runs_on(runs: Arc<Runs>, credentials: Arc<Credentials>) {
    let ledger = &runs.host.ledger;
    if let Some(refusal) = ledger.why_there_is_none() {
        return info!("scripts cannot pause or use a named session: {refusal}");
    }
    if ledger.options.location.is_given()
        && let Err(error) = ledger.check().await
    {
        warn!("the ledger is not available yet: {error:#}");
    }
    runs.carry_on(|name| credentials.still_allowed(name)).await;
}

/// Each cell takes a descriptor, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        warn!("cannot raise the limit on open files: {error}");
    }
}
