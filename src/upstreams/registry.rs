//! The servers that the operator lists, and each caller's connections to them.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use cellhost_frames::Limit;
use parking_lot::Mutex;

use super::{
    config::{ALL_SERVERS, Kind, Spec, UpstreamsConfig},
    credentials::{Credentials, FilledHeaders},
    mcp::{Lifetime, Peer},
    openapi::{ApiUpstream, SharedApi},
    toolbox::Toolbox,
    upstream::{ToolFilter, Upstream},
    view::View,
};
use crate::admission::{Caller, Quota, Refusal, Slot};

/// No two callers, and no two values of a credential, share a process, a connection or a list of tools.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    caller: String,
    server: String,
    /// Of the credentials that the server's headers name, or else the name of the one that is missing.
    identity: Result<Option<[u8; 32]>, String>,
}

struct Connected {
    upstream: Arc<dyn Upstream>,
    last_used: Instant,
    _slot: Slot,
}

type Table = HashMap<Key, Connected>;

pub struct Upstreams {
    config: Arc<UpstreamsConfig>,
    apis: HashMap<String, Arc<SharedApi>>,
    connected: Arc<Mutex<Table>>,
    connections: Quota,
    lifetime: Lifetime,
    filter: Arc<dyn ToolFilter>,
}

impl Upstreams {
    pub fn new(config: UpstreamsConfig, filter: Arc<dyn ToolFilter>) -> Self {
        let apis = config
            .servers
            .iter()
            .filter_map(|(name, spec)| Some((name.clone(), SharedApi::start(name, spec, &config)?)));
        let connected = Arc::default();
        if !config.servers.is_empty() {
            tokio::spawn(close_idle(Arc::downgrade(&connected), config.timeouts.idle));
        }
        Self {
            apis: apis.collect(),
            connections: Quota::new(Limit::McpConnections, config.connections),
            config: Arc::new(config),
            connected,
            lifetime: Lifetime::default(),
            filter,
        }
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
        Ok(Some(self.granted(caller, credentials, wanted)?).filter(|toolbox| !toolbox.is_empty()))
    }

    /// Selects among the servers that the caller may use. `wanted` returns `None` to skip a server, and otherwise
    /// whether the server is required.
    pub fn granted(
        &self,
        caller: &Caller,
        credentials: &Credentials,
        wanted: impl Fn(&str) -> Option<bool>,
    ) -> Result<Toolbox, Refusal> {
        let granted = self.config.servers.iter().filter(|(name, _)| self.is_granted(caller, name));
        let chosen = granted.filter_map(|(name, spec)| Some((name, spec, wanted(name)?)));
        let upstreams =
            chosen.map(|(name, spec, is_required)| Ok((self.upstream(caller, credentials, name, spec)?, is_required)));
        upstreams.collect::<Result<_, _>>().map(Toolbox::new)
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

    fn upstream(
        &self,
        caller: &Caller,
        credentials: &Credentials,
        name: &str,
        spec: &Arc<Spec>,
    ) -> Result<Arc<dyn Upstream>, Refusal> {
        let headers = match &spec.kind {
            Kind::Stdio(_) => Ok(FilledHeaders::default()),
            Kind::Http(_, access) | Kind::Api(_, access) => access.headers.fill(credentials),
        };
        let identity = headers.as_ref().map(|headers| headers.identity).map_err(Clone::clone);
        let (mut table, key) =
            (self.connected.lock(), Key { caller: caller.name().into(), server: name.into(), identity });
        if let Some(connected) = table.get_mut(&key) {
            connected.last_used = Instant::now();
            return Ok(connected.upstream.clone());
        }
        let slot = self.make_room(&mut table, &key)?;
        let grants = self.config.grants_of(caller.name()).to_vec();
        let view = View {
            server: name.into(),
            spec: spec.clone(),
            caller: key.caller.clone(),
            grants,
            filter: self.filter.clone(),
            headers,
        };
        let config = self.config.clone();
        let upstream: Arc<dyn Upstream> = match self.apis.get(name) {
            Some(api) => ApiUpstream::new(api.clone(), view, config),
            None => Peer::new(view, config, self.lifetime.clone()),
        };
        table.insert(key, Connected { upstream: upstream.clone(), last_used: Instant::now(), _slot: slot });
        Ok(upstream)
    }

    /// At a limit, closes an idle connection to make room for the new one.
    fn make_room(&self, table: &mut Table, new: &Key) -> Result<Slot, Refusal> {
        // A caller can make up any number of credentials, and must not take every connection with them.
        let is_rival =
            |key: &Key| !key.caller.is_empty() && key.caller == new.caller && matches!(key.identity, Ok(Some(_)));
        let share = self.config.connections.div_ceil(2);
        if is_rival(new) && table.keys().filter(|key| is_rival(key)).count() >= share && !close_oldest(table, is_rival)
        {
            return Err(Refusal::Exhausted(Limit::CallerConnections(share)));
        }
        self.connections.take().or_else(|_| {
            close_oldest(table, |_| true);
            self.connections.take()
        })
    }
}

fn close_oldest(table: &mut Table, among: impl Fn(&Key) -> bool) -> bool {
    let unused = table.iter().filter(|(key, connected)| among(key) && Arc::strong_count(&connected.upstream) == 1);
    let oldest = unused.min_by_key(|(_, connected)| connected.last_used).map(|(key, _)| key.clone());
    oldest.and_then(|key| table.remove(&key)).is_some()
}

async fn close_idle(table: Weak<Mutex<Table>>, idle: Duration) {
    loop {
        tokio::time::sleep(idle / 4).await;
        let Some(table) = table.upgrade() else { return };
        table.lock().retain(|_, connected| {
            if Arc::strong_count(&connected.upstream) > 1 {
                connected.last_used = Instant::now();
            }
            connected.last_used.elapsed() < idle
        });
    }
}
