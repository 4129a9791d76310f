//! The MCP servers that the operator lists, whose tools the host calls itself.

mod config;
mod connection;
mod peer;
mod process;
mod stdio;
mod toolbox;

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::peer::Peer;
pub use self::{
    config::{Config, Entry, Grant, Spec, Timeouts},
    stdio::well_formed,
    toolbox::{Offer, Toolbox},
};
use crate::{caller::Caller, quota::Quota, refusal::Refusal};

/// Asks for every server that the caller may use.
pub const ALL_SERVERS: &str = "*";

/// By caller and server: no two callers share a process or an HTTP session.
type Peers = Mutex<HashMap<(String, String), Arc<Peer>>>;

pub struct Hub {
    config: Config,
    peers: Arc<Peers>,
    connections: Quota,
    lifetime: Lifetime,
}

/// What every connection shares.
#[derive(Clone, Default)]
struct Lifetime {
    stopping: CancellationToken,
    /// Each task ends when its process group has been killed.
    processes: TaskTracker,
}

impl Hub {
    pub fn new(config: Config) -> Self {
        Self {
            connections: Quota::new("MCP connections", config.connections),
            config,
            peers: Arc::default(),
            lifetime: Lifetime::default(),
        }
    }

    /// Starts the servers that a request names. With them come the names of those behind `*` that failed.
    pub async fn connect(&self, caller: &Caller, names: &[String]) -> Result<(Option<Toolbox>, Vec<String>), Refusal> {
        let Some(toolbox) = self.toolbox(caller, names)? else { return Ok((None, Vec::new())) };
        // Boxed, since its callers would otherwise be as large for every session.
        let unavailable = Box::pin(toolbox.connect()).await?;
        Ok((Some(toolbox), unavailable))
    }

    /// The servers that a request names, which are not started yet. `None` if it names none.
    pub fn toolbox(&self, caller: &Caller, names: &[String]) -> Result<Option<Toolbox>, Refusal> {
        if let Some(name) = names.iter().find(|name| *name != ALL_SERVERS && !self.is_granted(caller, name)) {
            return Err(Refusal::McpDenied(format!("{name:.100}")));
        }
        let is_named = |name: &str| names.iter().any(|named| named == name);
        let wanted = |name: &str| (is_named(name) || is_named(ALL_SERVERS)).then(|| is_named(name));
        Ok(Some(self.granted(caller, wanted)?).filter(|toolbox| !toolbox.is_empty()))
    }

    /// Of the servers that a caller may use, those that are `wanted`, which also says whether each is required.
    pub fn granted(&self, caller: &Caller, wanted: impl Fn(&str) -> Option<bool>) -> Result<Toolbox, Refusal> {
        let granted = self.config.servers.iter().filter(|(name, _)| self.is_granted(caller, name));
        let chosen = granted.filter_map(|(name, spec)| Some((name, spec, wanted(name)?)));
        let peers = chosen.map(|(name, spec, is_required)| Ok((self.peer(caller, name, spec)?, is_required)));
        peers.collect::<Result<_, _>>().map(Toolbox::new)
    }

    /// Gives each server the chance to leave by itself, and then ends it.
    pub async fn stop(&self) {
        self.lifetime.stopping.cancel();
        self.lifetime.processes.close();
        self.lifetime.processes.wait().await;
    }

    fn is_granted(&self, caller: &Caller, server: &str) -> bool {
        self.config.servers.contains_key(server)
            && self.config.grants_of(caller.name()).iter().any(|grant| grant.reaches(server))
    }

    fn peer(&self, caller: &Caller, name: &str, spec: &Arc<Spec>) -> Result<Arc<Peer>, Refusal> {
        let (mut peers, key) = (self.peers.lock(), (caller.name().to_owned(), name.to_owned()));
        if let Some(peer) = peers.get(&key) {
            peer.touch();
            return Ok(peer.clone());
        }
        let slot = self.connections.take().or_else(|_| {
            let unused = peers.iter().filter(|(_, peer)| Arc::strong_count(peer) == 1);
            let oldest = unused.min_by_key(|(_, peer)| peer.last_used()).map(|(key, _)| key.clone());
            drop(oldest.map(|key| peers.remove(&key)));
            self.connections.take()
        })?;
        let peer = Peer::new(
            name,
            spec.clone(),
            self.config.grants_of(caller.name()).to_vec(),
            self.config.timeouts,
            self.lifetime.clone(),
            slot,
        );
        tokio::spawn(retire_when_idle(
            Arc::downgrade(&self.peers),
            key.clone(),
            Arc::downgrade(&peer),
            self.config.timeouts,
        ));
        Ok(peers.entry(key).or_insert(peer).clone())
    }
}

async fn retire_when_idle(peers: Weak<Peers>, key: (String, String), peer: Weak<Peer>, timeouts: Timeouts) {
    while peer.strong_count() > 0 {
        tokio::time::sleep(timeouts.idle / 4).await;
        let Some(peers) = peers.upgrade() else { return };
        let mut peers = peers.lock();
        match peers.get(&key).filter(|current| Arc::as_ptr(current) == peer.as_ptr()) {
            Some(peer) if Arc::strong_count(peer) > 1 => peer.touch(),
            Some(peer) if peer.last_used().elapsed() >= timeouts.idle => drop(peers.remove(&key)),
            _ => {}
        }
    }
}
