//! The sources of one session or run.

use std::sync::Arc;

use cellhost_catalog::{Definition, Tool, identifier};
use futures_util::future::join_all;

use super::source::Source;
use crate::admission::Refusal;

/// Each source, and whether the request asked for it by name rather than with `*`.
#[derive(Clone)]
pub struct Toolbox(Arc<[(Arc<dyn Source>, bool)]>);

impl Toolbox {
    pub(super) fn new(sources: Vec<(Arc<dyn Source>, bool)>) -> Self {
        Self(sources.into())
    }

    /// Starts the sources, and returns the names of those that failed. It is an error if a source that was asked for by
    /// name fails.
    pub async fn connect(&self) -> Result<Vec<String>, Refusal> {
        let connected = join_all(self.0.iter().map(|(source, is_required)| source.connect(*is_required))).await;
        let failed = self.0.iter().zip(connected).filter_map(|((source, is_required), connected)| {
            let (failure, name) = (connected.err()?, source.name().to_owned());
            Some(match source.missing_credential() {
                _ if !is_required => Ok(name),
                Some(credential) => Err(Refusal::MissingCredential(name, credential.into())),
                None => Err(Refusal::McpUnavailable(name, failure.for_callers().into())),
            })
        });
        failed.collect()
    }

    /// Waits for the sources that are still starting and whose tools a script names.
    pub async fn connect_those_named_in(&self, script: &str) {
        let is_named =
            |source: &dyn Source| script.contains(&identifier(source.name()).chain("__".chars()).collect::<String>());
        let needed = self.sources().filter(|source| source.listed().borrow().is_starting && is_named(*source));
        let attempts: Vec<_> = needed.map(|source| source.connect(false)).collect();
        join_all(attempts).await;
    }

    /// `None` if the caller may not use the tool on this host.
    pub fn source_of(&self, tool: &Tool) -> Option<Arc<dyn Source>> {
        let (source, _) = self.0.iter().find(|(source, _)| tool.namespace.as_deref() == Some(source.name()))?;
        source.allows(&tool.name).then(|| source.clone())
    }

    /// The tools that the caller is offered now.
    pub fn offered(&self) -> Vec<Arc<[Definition]>> {
        self.sources().map(|source| source.listed().borrow().offered.clone()).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn sources(&self) -> impl Iterator<Item = &(dyn Source + 'static)> {
        self.0.iter().map(|(source, _)| &**source)
    }
}
