//! The upstreams of one session or run.

use std::sync::Arc;

use cellhost_catalog::{Definition, Tool, identifier};
use futures_util::future::join_all;

use super::config::Kind;
use super::upstream::Upstream;
use crate::admission::Refusal;

/// Each upstream, and whether the request asked for it by name rather than with `*`.
#[derive(Clone)]
pub struct Toolbox(Arc<[(Arc<dyn Upstream>, bool)]>);

impl Toolbox {
    pub(super) fn new(upstreams: Vec<(Arc<dyn Upstream>, bool)>) -> Self {
        Self(upstreams.into())
    }

    /// Starts the upstreams, and returns the names of those that failed. It is an error if an upstream that was asked for by
    /// name fails.
    pub async fn connect(&self) -> Result<Vec<String>, Refusal> {
        let connected = join_all(self.0.iter().map(|(upstream, is_required)| upstream.connect(*is_required))).await;
        let failed = self.0.iter().zip(connected).filter_map(|((upstream, is_required), connected)| {
            let (failure, name) = (connected.err()?, upstream.name().to_owned());
            Some(match (upstream.view().missing_credential(), failure.limit) {
                _ if !is_required => Ok(name),
                (Some(credential), _) => Err(Refusal::MissingCredential(name, credential.into())),
                (None, Some(limit)) => Err(Refusal::Exhausted(limit)),
                (None, None) => Err(Refusal::McpUnavailable(name, failure.for_callers().into())),
            })
        });
        failed.collect()
    }

    /// Takes out the MCP servers that cannot list their tools for want of a credential, and returns their names.
    pub fn take_unlisted(&mut self) -> Vec<String> {
        let (unlisted, others): (Vec<_>, Vec<_>) = self.0.iter().cloned().partition(|(upstream, _)| {
            let view = upstream.view();
            view.missing_credential().is_some() && !matches!(view.spec.kind, Kind::Api(..))
        });
        self.0 = others.into();
        unlisted.iter().map(|(upstream, _)| upstream.name().into()).collect()
    }

    /// Waits for the upstreams whose tools a script names, unless they are down.
    pub async fn connect_those_named_in(&self, script: &str) {
        let is_named = |upstream: &dyn Upstream| {
            script.contains(&identifier(upstream.name()).chain("__".chars()).collect::<String>())
        };
        let is_down = |upstream: &dyn Upstream| {
            let listed = upstream.listed().borrow().clone();
            listed.trouble.is_some() && !listed.is_starting
        };
        let needed = self.upstreams().filter(|upstream| is_named(*upstream) && !is_down(*upstream));
        let attempts: Vec<_> = needed.map(|upstream| upstream.connect(true)).collect();
        join_all(attempts).await;
    }

    /// `None` if the caller may not use the tool on this host.
    pub fn upstream_of(&self, tool: &Tool) -> Option<Arc<dyn Upstream>> {
        let (upstream, _) = self.0.iter().find(|(upstream, _)| tool.namespace.as_deref() == Some(upstream.name()))?;
        upstream.view().allows(&tool.name).then(|| upstream.clone())
    }

    /// The tools that the caller is offered now.
    pub fn offered(&self) -> Vec<Arc<[Definition]>> {
        self.upstreams().map(|upstream| upstream.listed().borrow().offered.clone()).collect()
    }

    /// For each upstream that has the request's credentials: its name, and what tells those from others.
    pub fn credentials(&self) -> impl Iterator<Item = (String, [u8; 32])> {
        self.upstreams().filter_map(|upstream| {
            let identity = upstream.view().filled.as_ref().ok()?.identity?;
            Some((upstream.name().into(), identity))
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn upstreams(&self) -> impl Iterator<Item = &(dyn Upstream + 'static)> {
        self.0.iter().map(|(upstream, _)| &**upstream)
    }
}
