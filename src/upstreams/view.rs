//! The part of a server's tools that one caller gets.

use std::sync::Arc;

use cellhost_catalog::Definition;

use super::{
    config::{Grant, Spec},
    credentials::Filled,
    upstream::{Listed, ToolFilter, Unavailable},
};

pub struct View {
    pub server: String,
    pub spec: Arc<Spec>,
    pub caller: String,
    pub grants: Vec<Grant>,
    pub filter: Arc<dyn ToolFilter>,
    /// What the entry adds to requests, with the caller's credentials in it, or the name of a credential that is missing.
    pub filled: Result<Filled, String>,
}

impl View {
    pub fn allows(&self, tool: &str) -> bool {
        self.spec.guard.admits(tool) && self.grants.iter().any(|grant| grant.covers(&self.server, tool))
    }

    /// The name of a credential that the upstream's calls need, and that its request did not bring.
    pub fn missing_credential(&self) -> Option<&str> {
        self.filled.as_ref().err().map(String::as_str)
    }

    pub fn filled(&self) -> Result<Filled, Unavailable> {
        self.filled.clone().map_err(|name| Unavailable::for_want_of(&name))
    }

    /// The caller's name, if it has one and has brought credentials for this upstream.
    pub fn caller_with_credentials(&self) -> Option<&str> {
        let has_credentials = self.filled.as_ref().is_ok_and(|filled| filled.identity.is_some());
        (has_credentials && !self.caller.is_empty()).then_some(&self.caller)
    }

    /// Takes all that a server has listed, and picks what the caller is offered.
    pub fn narrow(&self, all: Arc<[Definition]>, instructions: String) -> Listed {
        self.filter.note_listed(&self.server, &all);
        self.spec.guard.warn_if_idle(&self.server, &all);
        self.grants.iter().for_each(|grant| grant.warn_if_idle(&self.server, &all));
        let is_offered =
            |listed: &&Definition| self.allows(&listed.tool.name) && !self.filter.hides(&self.caller, listed);
        let offered = if all.iter().all(|listed| is_offered(&listed)) {
            all.clone()
        } else {
            all.iter().filter(is_offered).cloned().collect()
        };
        Listed { all, offered, instructions, ..Listed::default() }
    }
}
