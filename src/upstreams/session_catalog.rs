//! The tools that a session offers to its cells, as the lists of its upstreams change.

use std::{collections::HashSet, sync::Arc};

use cellhost_catalog::{Catalog, Definition, ServerNote};
use futures_util::future::select_all;
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use super::{
    toolbox::Toolbox,
    upstream::{Listed, Upstream},
};
use crate::admission::{Caller, Refusal, SharedCatalog, catalogs};

/// A caller's own tools, followed by those of its upstreams.
#[derive(Default)]
pub struct SessionCatalog {
    own: SharedCatalog,
    toolbox: Option<Toolbox>,
    lists: Vec<watch::Receiver<Arc<Listed>>>,
    merged: Option<SharedCatalog>,
}

impl SessionCatalog {
    pub fn new(own: SharedCatalog, toolbox: Option<&Toolbox>) -> Self {
        let lists = toolbox.into_iter().flat_map(Toolbox::upstreams).map(Upstream::listed);
        Self { own, toolbox: toolbox.cloned(), lists: lists.collect(), merged: None }
    }

    /// Refuses a tool of the caller's that has the script name of an MCP tool.
    pub fn catalog(&mut self, caller: &Caller) -> Result<SharedCatalog, Refusal> {
        let Some(toolbox) = &self.toolbox else { return Ok(self.own.clone()) };
        toolbox.upstreams().for_each(Upstream::refresh);
        let is_stale = self.lists.iter().any(|list| list.has_changed().unwrap_or_default());
        if let Some(merged) = self.merged.take().filter(|_| !is_stale) {
            return Ok(self.merged.insert(merged).clone());
        }
        let lists: Vec<_> = self.lists.iter_mut().map(|list| list.borrow_and_update().clone()).collect();
        let remembered = lists.first().filter(|_| self.own.is_empty()).map(|first| &first.merged);
        let known = remembered.and_then(|remembered| remembered.lock().clone());
        let merged = match known
            .filter(|(parts, _)| parts.iter().map(|part| part.as_ptr()).eq(lists.iter().map(Arc::as_ptr)))
        {
            Some((_, merged)) => merged,
            None => {
                let merged = catalogs::share(catalogs::without_collisions(merge(&self.own, toolbox, &lists))?, caller);
                remembered.inspect(|remembered| {
                    *remembered.lock() = Some((lists.iter().map(Arc::downgrade).collect(), merged.clone()))
                });
                merged
            }
        };
        Ok(self.merged.insert(merged).clone())
    }

    /// Waits for the next change to the tools. `false` if there can be none.
    pub async fn changed(&mut self) -> bool {
        self.merged = None;
        let changes: Vec<_> = self.lists.iter_mut().map(|list| Box::pin(list.changed())).collect();
        !changes.is_empty() && select_all(changes).await.0.is_ok()
    }
}

fn merge(own: &Catalog, toolbox: &Toolbox, lists: &[Arc<Listed>]) -> Catalog {
    let mut tools: Vec<_> = lists.iter().flat_map(|list| list.offered.iter().cloned()).collect();
    // A server whose tools are not known yet may turn out to have the same names, and would then take them over.
    let (mut reserved, mut yielding) = (HashSet::new(), HashSet::new());
    for (upstream, list) in toolbox.upstreams().zip(lists) {
        let spelled: String = cellhost_catalog::identifier(upstream.name()).collect();
        if reserved.contains(&spelled) {
            yielding.insert(upstream.name());
        } else if list.trouble.is_some() && list.all.is_empty() {
            reserved.insert(spelled);
        }
    }
    give_names(&mut tools, &yielding);
    let mut catalog = Catalog::new(own.definitions().chain(tools).collect());
    let noted = toolbox
        .upstreams()
        .zip(lists)
        .filter(|(_, list)| list.trouble.is_some() || !(list.instructions.is_empty() || list.offered.is_empty()));
    let note = |(upstream, list): (&(dyn Upstream + 'static), &Arc<Listed>)| ServerNote {
        name: upstream.name().into(),
        instructions: list.instructions.clone(),
        trouble: list.trouble.clone(),
    };
    catalog.notes = noted.map(note).collect();
    catalog
}

/// The first tool with a name keeps it. Each later one gets an ending that depends only on its own listed name.
/// So does every tool of a server in `yielding`.
fn give_names(tools: &mut [Definition], yielding: &HashSet<&str>) {
    let usual: Vec<_> = tools.iter().map(Definition::identifier).collect();
    let (mut taken, mut seen): (HashSet<_>, HashSet<_>) = (usual.iter().cloned().collect(), HashSet::new());
    for (definition, usual) in tools.iter_mut().zip(&usual) {
        let listed = format!("{}/{}", definition.tool.namespace.as_deref().unwrap_or_default(), definition.tool.name);
        let is_later =
            !seen.insert(usual) || definition.tool.namespace.as_deref().is_some_and(|server| yielding.contains(server));
        if is_later {
            let mut name = format!("{usual}_{}", hex::encode(&Sha256::digest(&listed)[..3]));
            while !taken.insert(name.clone()) {
                name.push('_');
            }
            definition.script_name = name;
        }
        // The script's name does not tell a model which tool this is.
        if is_later || !listed.is_ascii() {
            definition.listing.description.insert_str(0, &format!("{listed}: "));
        }
    }
}
