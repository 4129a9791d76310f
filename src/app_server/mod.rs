//! Bounded JSON-RPC to a Codex app-server, and keeping that link up. It knows nothing of conversations.

pub mod checkup;
mod connection;
pub mod git_guard;
pub mod home;
mod message;
pub mod release;
mod transport;
mod usage;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::json;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::{info, warn};

pub use self::{
    connection::{Connection, Incoming, Responder, RpcError},
    home::CodexHome,
    message::{Listed, Rejection, lenient},
    transport::Target,
    usage::Usage,
};

const BACKOFF: std::ops::RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(10);
/// After a connection has lasted this long, the reconnection backoff is reset.
const STEADY: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct LinkOptions {
    pub target: Target,
    pub request_timeout: Duration,
    /// Whether Codex's own words may reach callers and logs.
    pub shows_upstream_text: bool,
    /// The notifications that are of use. The reader drops the rest.
    pub notifications: &'static [&'static str],
}

/// The link to Codex. Dropping it ends the process that it started.
pub struct CodexLink {
    current: watch::Receiver<Option<Arc<Connection>>>,
    pub is_attached: bool,
    stop: CancellationToken,
    _keeper: AbortOnDropHandle<()>,
}

impl CodexLink {
    /// Returns after the first attempt to connect. A Codex that this host spawns must start at once. An attached
    /// app-server may become reachable later.
    pub async fn start(settings: LinkOptions) -> anyhow::Result<Self> {
        let is_attached = !matches!(settings.target, Target::Spawn { .. });
        let first = match connect(&settings).await {
            Err(error) if !is_attached => return Err(error),
            first => first,
        };
        let (publish, current) = watch::channel(first.as_ref().ok().map(|(connection, _)| connection.clone()));
        let stop = CancellationToken::new();
        let keeper = AbortOnDropHandle::new(tokio::spawn(keep_up(settings, first, publish, stop.clone())));
        Ok(Self { current, is_attached, stop, _keeper: keeper })
    }

    pub fn connection(&self) -> Option<Arc<Connection>> {
        self.current.borrow().clone().filter(|connection| !connection.is_broken())
    }

    /// Changes whenever the link goes up or down.
    pub fn watch(&self) -> watch::Receiver<Option<Arc<Connection>>> {
        self.current.clone()
    }

    pub async fn until_up(&self) {
        let is_up =
            |current: &Option<Arc<Connection>>| current.as_ref().is_some_and(|connection| !connection.is_broken());
        if self.watch().wait_for(is_up).await.is_err() {
            std::future::pending().await
        }
    }

    /// Ends the link for good, and returns when a Codex of our own is gone.
    pub async fn stop(&self) {
        self.stop.cancel();
        let mut current = self.watch();
        while current.changed().await.is_ok() {}
    }
}

/// A connection, and the task that moves its messages and returns why it ended.
type Pumped = (Arc<Connection>, AbortOnDropHandle<anyhow::Error>);

/// Connects once, and returns Codex's version and the problems that it has.
pub async fn probe(settings: &LinkOptions, scope: checkup::Scope) -> anyhow::Result<(String, Vec<String>)> {
    let ((connection, _pump), release) = greet(settings).await?;
    Ok((release, checkup::problems(&connection, scope).await))
}

async fn connect(settings: &LinkOptions) -> anyhow::Result<Pumped> {
    let (pumped, release) = greet(settings).await?;
    release::check(&release)?.inspect(|warning| warn!("{warning}"));
    Ok(pumped)
}

async fn greet(settings: &LinkOptions) -> anyhow::Result<(Pumped, String)> {
    let mut transport =
        tokio::time::timeout(settings.request_timeout, settings.target.open(settings.shows_upstream_text)).await??;
    let first_words = std::mem::take(&mut transport.first_words);
    let (connection, pump) = Connection::new(transport, settings);
    let pump = AbortOnDropHandle::new(tokio::spawn(pump));
    let hello = json!({
        "clientInfo": { "name": "cellhost", "version": env!("CARGO_PKG_VERSION") },
        "capabilities": { "experimentalApi": true, "optOutNotificationMethods": message::NOISE },
    });
    let reply = match connection.request::<serde_json::Value>("initialize", hello).await {
        Ok(reply) => reply,
        Err(error) => {
            let cause = if connection.is_broken() { pump.await? } else { error.into() };
            let words = first_words.read().await.map(|words| format!("; it said {words:?}")).unwrap_or_default();
            anyhow::bail!("greeting Codex: {cause:#}{words}");
        }
    };
    if let Some(home) = reply["codexHome"].as_str() {
        connection.home.get_or_init(|| CodexHome(home.into())).make_private();
    }
    connection.notify("initialized");
    let release = reply["userAgent"].as_str().and_then(|agent| agent.split(' ').next()?.rsplit('/').next());
    Ok(((connection, pump), release.unwrap_or("an unknown release").into()))
}

async fn keep_up(
    settings: LinkOptions,
    mut attempt: anyhow::Result<Pumped>,
    publish: watch::Sender<Option<Arc<Connection>>>,
    stop: CancellationToken,
) {
    let mut backoff = *BACKOFF.start();
    loop {
        match attempt {
            Err(error) => warn!("cannot reach Codex: {error:#}"),
            Ok((connection, mut pump)) => {
                info!("the link to Codex is up");
                publish.send_replace(Some(connection.clone()));
                let since = Instant::now();
                let Some(cause) = stop.run_until_cancelled(&mut pump).await else {
                    connection.sever();
                    return drop(pump.await);
                };
                publish.send_replace(None);
                warn!("the link to Codex is down: {:#}", cause.unwrap_or_else(Into::into));
                if since.elapsed() >= STEADY {
                    backoff = *BACKOFF.start();
                }
            }
        }
        let retry = async {
            tokio::time::sleep(backoff).await;
            connect(&settings).await
        };
        let Some(next) = stop.run_until_cancelled(retry).await else { return };
        (attempt, backoff) = (next, (2 * backoff).min(*BACKOFF.end()));
    }
}
