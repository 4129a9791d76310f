//! What a turn's scripts must know of the turn's tools. Codex passes on only their names and descriptions.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use cellhost_catalog::{Catalog, Definition};
use cellhost_frames::Schemas;
use cellhost_sandbox::Held;

use super::{hosted::HostedTools, tools::ToolName};

#[derive(Clone, Default)]
pub struct ScriptTools {
    /// The input schemas of the caller's own tools.
    pub schemas: Arc<Held<HashMap<ToolName, String>>>,
    pub hosted: Arc<HostedTools>,
    /// By server.
    pub credentials: Vec<(String, [u8; 32])>,
    /// The caller's own tools that the request marks as read-only.
    pub read_only: Arc<HashSet<ToolName>>,
}

impl ScriptTools {
    pub fn has_same_schemas(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.schemas, &other.schemas) && Arc::ptr_eq(&self.hosted, &other.hosted)
    }

    /// Whether it is one of the turn's tools, and the request does not mark it as read-only.
    pub fn may_write(&self, name: &ToolName) -> bool {
        (self.schemas.contains_key(name) || self.hosted.place(name).is_some()) && !self.read_only.contains(name)
    }

    /// Codex's tools, with the schemas and marks of those that are the turn's.
    pub fn complete(&self, of_codex: &Catalog) -> Catalog {
        let hosted: Vec<_> = self.hosted.catalog.definitions().collect();
        let complete = |mut definition: Definition| {
            let name = (definition.tool.namespace.clone().unwrap_or_default(), definition.tool.name.clone());
            if let Some(known) = self.hosted.place(&name).and_then(|place| hosted.get(place)) {
                (definition.schemas, definition.pooled) = (known.schemas.clone(), known.pooled.clone());
            } else if let Some(input) = self.schemas.get(&name) {
                definition.schemas = Some(Arc::new(Schemas { input: input.clone(), ..Schemas::default() }));
            }
            definition
        };
        Catalog::new(of_codex.definitions().map(complete).collect()).with_declaring_descriptions()
    }

    /// By the namespace that Codex knows each server as.
    pub fn credentials_by_namespace(&self) -> Vec<(String, [u8; 32])> {
        let renamed =
            |(server, credential): &(String, _)| Some((self.hosted.namespace_of(server)?.to_owned(), *credential));
        self.credentials.iter().filter_map(renamed).collect()
    }
}
