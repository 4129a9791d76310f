//! The servers that the operator lists, and each caller's upstreams for them.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    config::{ALL_SERVERS, Kind, Spec, UpstreamsConfig},
    connections::Connections,
    credentials::{Credentials, Filled},
    mcp::{Lifetime, Peer},
    oauth::Site,
    openapi::{ApiUpstream, SharedApi},
    toolbox::Toolbox,
    upstream::{ToolFilter, Upstream},
    view::View,
};
use crate::admission::{Caller, Refusal};

/// No two callers, and no two values of a credential, share a process, a connection or a list of tools.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    caller: String,
    server: String,
    /// Of the credentials that the server's entry names, or else the name of the one that is missing.
    identity: Result<Option<[u8; 32]>, String>,
}

struct Known {
    upstream: Arc<dyn Upstream>,
    last_used: Instant,
}

type Table = HashMap<Key, Known>;

pub struct Upstreams {
    config: Arc<UpstreamsConfig>,
    apis: HashMap<String, Arc<SharedApi>>,
    /// Those that sessions and runs hold, and as many others as the host may have connections.
    known: Arc<Mutex<Table>>,
    connections: Arc<Connections>,
    lifetime: Lifetime,
    filter: Arc<dyn ToolFilter>,
}

impl Upstreams {
    pub fn new(config: UpstreamsConfig, filter: Arc<dyn ToolFilter>) -> Self {
        let mut apis = HashMap::new();
        for (name, spec) in &config.servers {
            if let Some(api) = SharedApi::new(name, spec, &config) {
                // Loading it now lets the operator hear of any problem at the start.
                tokio::spawn(api.clone().get());
                apis.insert(name.clone(), api);
            }
        }
        let known = Arc::default();
        let connections = Connections::new(config.connections);
        if !config.servers.is_empty() {
            tokio::spawn(close_idle(Arc::downgrade(&known), connections.clone(), config.timeouts.idle));
        }
        Self { apis, connections, config: Arc::new(config), known, lifetime: Lifetime::default(), filter }
    }

    /// The servers that a request names, which are not started yet. `None` if it names none.
    pub fn toolbox(
        &self,
        caller: &Caller,
        credentials: &Credentials,
        names: &[String],
    ) -> Result<Option<Toolbox>, Refusal> {
        if let Some(name) = names.iter().find(|name| *name != ALL_SERVERS && !self.is_granted(caller, name)) {
            return Err(Refusal::McpDenied(format!("{name:.100}")));
        }
        let is_named = |name: &str| names.iter().any(|named| named == name);
        let wanted = |name: &str| (is_named(name) || is_named(ALL_SERVERS)).then(|| is_named(name));
        Ok(Some(self.granted(caller, credentials, wanted)).filter(|toolbox| !toolbox.is_empty()))
    }

    /// Selects among the servers that the caller may use. `wanted` returns `None` to skip a server, and otherwise
    /// whether the server is required.
    pub fn granted(
        &self,
        caller: &Caller,
        credentials: &Credentials,
        wanted: impl Fn(&str) -> Option<bool>,
    ) -> Toolbox {
        let granted = self.config.servers.iter().filter(|(name, _)| self.is_granted(caller, name));
        let chosen = granted.filter_map(|(name, spec)| Some((name, spec, wanted(name)?)));
        let upstreams =
            chosen.map(|(name, spec, is_required)| (self.upstream(caller, credentials, name, spec), is_required));
        Toolbox::new(upstreams.collect())
    }

    /// The digest of the server that has this name here.
    pub fn digest_of(&self, name: &str) -> Option<String> {
        self.config.servers.get(name).map(|spec| spec.digest())
    }

    /// Gives each server time to exit by itself, and then kills it.
    pub async fn stop(&self) {
        self.lifetime.stopping.cancel();
        self.lifetime.farewells.close();
        self.lifetime.farewells.wait().await;
    }

    fn is_granted(&self, caller: &Caller, server: &str) -> bool {
        self.config.servers.contains_key(server)
            && self.config.grants_of(caller.name()).iter().any(|grant| grant.reaches(server))
    }

    fn upstream(&self, caller: &Caller, credentials: &Credentials, name: &str, spec: &Arc<Spec>) -> Arc<dyn Upstream> {
        let filled = match &spec.kind {
            Kind::Stdio(_) => Ok(Filled::default()),
            Kind::Http(_, access) | Kind::Api(_, access) => access.templates.fill(credentials),
        };
        let identity = filled.as_ref().map(|filled| filled.identity).map_err(Clone::clone);
        let key = Key { caller: caller.name().into(), server: name.into(), identity };
        let mut table = self.known.lock();
        if let Some(known) = table.get_mut(&key) {
            known.last_used = Instant::now();
            return known.upstream.clone();
        }
        forget_one_if_full(&mut table, &key.caller, self.config.connections);
        let view = View {
            server: name.into(),
            spec: spec.clone(),
            caller: key.caller.clone(),
            grants: self.config.grants_of(caller.name()).to_vec(),
            filter: self.filter.clone(),
            filled,
        };
        let (config, connections) = (self.config.clone(), self.connections.clone());
        let upstream: Arc<dyn Upstream> = match self.apis.get(name) {
            Some(api) => ApiUpstream::new(api.clone(), view, config, connections),
            None => Peer::new(view, config, connections, self.lifetime.clone()),
        };
        table.insert(key, Known { upstream: upstream.clone(), last_used: Instant::now() });
        upstream
    }
}

impl Known {
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.upstream) > 1
    }
}

/// Bounds the upstreams that nothing holds. A caller that has half of them loses one of its own, so that it cannot
/// push out the others with credentials that it makes up.
fn forget_one_if_full(table: &mut Table, caller: &str, most: usize) {
    let mut spare: Vec<_> = table.iter().filter(|(_, known)| !known.is_held()).collect();
    if spare.len() < most {
        return;
    }
    if spare.iter().filter(|(key, _)| key.caller == caller).count() >= most.div_ceil(2) {
        spare.retain(|(key, _)| key.caller == caller);
    }
    if let Some(oldest) = spare.iter().min_by_key(|(_, known)| known.last_used).map(|(key, _)| Key::clone(key)) {
        table.remove(&oldest);
    }
}

async fn close_idle(table: Weak<Mutex<Table>>, connections: Arc<Connections>, idle: Duration) {
    loop {
        tokio::time::sleep(idle / 4).await;
        let Some(table) = table.upgrade() else { return };
        table.lock().retain(|_, known| {
            if known.is_held() {
                known.last_used = Instant::now();
            }
            known.last_used.elapsed() < idle
        });
        connections.close_unused(idle);
    }
}

/// What a login to this server is for. An API's description is read for it.
pub async fn login_site(config: &UpstreamsConfig, name: &str) -> anyhow::Result<Site> {
    let Some(spec) = config.servers.get(name) else {
        anyhow::bail!("no server {name:?} is listed; give the --mcp-config or --config that the host has");
    };
    match (&spec.kind, SharedApi::new(name, spec, config)) {
        (Kind::Http(url, access), _) => Ok(Site::of_mcp_server(url, access.oauth.clone())),
        (_, Some(api)) => Ok(api.get().await.map_err(|failure| anyhow::anyhow!(failure.cause))?.site.clone()),
        _ => anyhow::bail!("{name:?} is a program, and only a server with a url has a login"),
    }
}
