//! One tool, and the name by which scripts call it.

use std::sync::Arc;

use cellhost_frames::{Listing, Marks, Schemas};

use crate::pool::PoolUses;

/// Who answers a tool's calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The caller that declared the tool.
    Caller,
    /// The host, which asks the upstream that the tool's namespace names, such as an MCP server.
    Upstream,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolKind {
    Function,
    Freeform,
}

/// What a call says about its tool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    pub name: String,
    pub namespace: Option<String>,
    pub kind: ToolKind,
    pub route: Route,
}

impl Tool {
    /// The name that rules and the audit log use.
    pub fn listed_name(&self) -> String {
        let separator = if self.route == Route::Upstream { "/" } else { "__" };
        self.namespace
            .as_ref()
            .map_or_else(|| self.name.clone(), |namespace| format!("{namespace}{separator}{}", self.name))
    }
}

#[derive(Clone, PartialEq)]
pub struct Definition {
    /// The script's name for the tool, which need not be an identifier yet.
    pub script_name: String,
    pub tool: Tool,
    pub listing: Listing,
    /// `None` on Codex's wire, where nothing reads them.
    pub schemas: Option<Arc<Schemas>>,
    /// Set if the schemas refer to others that they do not contain.
    pub pooled: Option<Arc<PoolUses>>,
}

impl Definition {
    pub fn new(tool: Tool, description: String, schemas: Schemas) -> Self {
        let script_name = tool
            .namespace
            .as_ref()
            .map_or_else(|| tool.name.clone(), |namespace| format!("{namespace}__{}", tool.name));
        Self {
            script_name,
            tool,
            listing: Listing { description, signature: None },
            schemas: Some(Arc::new(schemas)),
            pooled: None,
        }
    }

    pub fn marks(&self) -> Marks {
        self.schemas.as_ref().map(|schemas| schemas.marks).unwrap_or_default()
    }

    pub fn identifier(&self) -> String {
        identifier(&self.script_name).collect()
    }
}

pub fn is_identifier(name: &str) -> bool {
    !name.is_empty() && identifier(name).eq(name.chars())
}

/// A name as scripts spell it.
pub fn identifier(name: &str) -> impl Iterator<Item = char> {
    name.char_indices().map(|(at, c)| {
        let allowed = c.is_ascii_alphabetic() || c == '$' || (at > 0 && c.is_ascii_digit());
        if allowed { c } else { '_' }
    })
}
