//! The MCP servers of one session or run, and its catalog as their tools change.

use std::{collections::HashSet, sync::Arc};

use futures_util::future::{join_all, select_all};
use tokio::sync::watch;
use tracing::warn;
use uuid::Uuid;

use super::peer::Peer;
use crate::{
    caller::Caller,
    refusal::Refusal,
    sandbox::frame::CallResult,
    tools::{Catalog, Definition, Tool},
};

/// Each server, and whether it was asked for by name.
#[derive(Clone)]
pub struct Toolbox(Arc<[(Arc<Peer>, bool)]>);

impl Toolbox {
    pub(super) fn new(servers: Vec<(Arc<Peer>, bool)>) -> Self {
        Self(servers.into())
    }

    /// Starts the servers, and returns those that are unavailable. One that was asked for by name must not be.
    pub async fn connect(&self) -> Result<Vec<String>, Refusal> {
        let connected = join_all(self.0.iter().map(|(peer, is_required)| peer.connect(*is_required))).await;
        let failed = self.0.iter().zip(connected).filter(|(_, connected)| connected.is_err());
        failed
            .map(
                |((peer, is_required), _)| {
                    if *is_required { Err(Refusal::McpUnavailable(peer.name.clone())) } else { Ok(peer.name.clone()) }
                },
            )
            .collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub async fn call(&self, tool: &Tool, input: Option<&str>, invocation: Uuid) -> CallResult {
        let Some(peer) = self.peer_for(tool) else {
            return CallResult::Error("this caller may not use that MCP tool on this host".into());
        };
        peer.call(&tool.name, input, invocation).await.map_or_else(CallResult::Error, CallResult::McpJson)
    }

    fn peer_for(&self, tool: &Tool) -> Option<&Peer> {
        let mut peers = self.0.iter().map(|(peer, _)| &**peer);
        peers.find(|peer| tool.namespace.as_ref() == Some(&peer.name)).filter(|peer| peer.allows(&tool.name))
    }
}

/// A caller's own tools, followed by those of its MCP servers.
#[derive(Default)]
pub struct Offer {
    own: Arc<Catalog>,
    toolbox: Option<Toolbox>,
    lists: Vec<watch::Receiver<Arc<[Definition]>>>,
    merged: Option<Arc<Catalog>>,
}

impl Offer {
    pub fn new(own: Arc<Catalog>, toolbox: Option<&Toolbox>) -> Self {
        let lists = toolbox.into_iter().flat_map(|toolbox| &*toolbox.0).map(|(peer, _)| peer.tools.subscribe());
        Self { own, toolbox: toolbox.cloned(), lists: lists.collect(), merged: None }
    }

    /// The tools of those servers that start. The failures of the others are logged.
    pub async fn of_started(toolbox: Option<&Toolbox>) -> Self {
        if let Some(toolbox) = toolbox {
            _ = toolbox.connect().await;
        }
        Self::new(Arc::default(), toolbox)
    }

    /// Refuses a tool of the caller's that has the script name of an MCP tool.
    pub fn catalog(&mut self, caller: &Caller) -> Result<Arc<Catalog>, Refusal> {
        let Some(toolbox) = &self.toolbox else { return Ok(self.own.clone()) };
        toolbox.0.iter().for_each(|(peer, _)| peer.retry_if_failed());
        let is_stale = self.lists.iter().any(|list| list.has_changed().unwrap_or_default());
        if let Some(merged) = self.merged.take().filter(|_| !is_stale) {
            return Ok(self.merged.insert(merged).clone());
        }
        let (mut definitions, mut names) = (self.own.definitions().collect::<Vec<_>>(), HashSet::new());
        for list in &mut self.lists {
            for definition in list.borrow_and_update().iter() {
                // The caller could not mend this, so it is no reason to refuse.
                if names.insert(definition.identifier()) {
                    definitions.push(definition.clone());
                } else {
                    warn!("leaving out an MCP tool: an earlier one is also tools.{}", definition.identifier());
                }
            }
        }
        Ok(self.merged.insert(Catalog::new(definitions).without_collisions()?.shared(caller)).clone())
    }

    /// Waits for the next change to the tools. `false` if there can be none.
    pub async fn changed(&mut self) -> bool {
        self.merged = None;
        let changes: Vec<_> = self.lists.iter_mut().map(|list| Box::pin(list.changed())).collect();
        !changes.is_empty() && select_all(changes).await.0.is_ok()
    }
}
