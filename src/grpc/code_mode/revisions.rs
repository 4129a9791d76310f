//! A session's cached catalog, which lets Codex send a list of tools once and its revision thereafter.

use crate::admission::{Refusal, SharedCatalog};

#[derive(Default)]
pub struct Revisions {
    highest: Option<(u64, SharedCatalog)>,
}

impl Revisions {
    /// The catalog of a cell whose request gave this revision and these tools.
    pub fn resolve(&mut self, revision: Option<u64>, given: SharedCatalog) -> Result<SharedCatalog, Refusal> {
        let Some(revision) = revision else { return Ok(given) };
        match &self.highest {
            _ if revision == 0 => Err(Refusal::OutOfOrder("catalog_revision must be above 0")),
            Some((highest, cached)) if revision == *highest && (given.is_empty() || **given == ***cached) => {
                Ok(cached.clone())
            }
            Some((highest, _)) if revision == *highest => {
                Err(Refusal::OutOfOrder("this catalog_revision already names other tools"))
            }
            _ if given.is_empty() => {
                Err(Refusal::OutOfOrder("this catalog_revision is not cached; send its enabled_tools"))
            }
            Some((highest, _)) if revision < *highest => Ok(given),
            _ => Ok(self.highest.insert((revision, given)).1.clone()),
        }
    }
}
