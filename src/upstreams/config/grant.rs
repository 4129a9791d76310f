//! The names in `allow_mcp`.

use std::str::FromStr;

use anyhow::Context;
use cellhost_catalog::{Definition, identifier};
use tracing::warn;

use super::ALL_SERVERS;
use crate::plumbing::wildcard::is_match;

/// `*`, `SERVER` or `SERVER/TOOL`.
#[derive(Clone, Debug)]
pub struct Grant {
    server: String,
    tool: Option<String>,
}

impl Grant {
    pub fn everything() -> Self {
        Self { server: ALL_SERVERS.into(), tool: None }
    }

    /// Decides where the server's name ends, since names of servers and of tools may both hold `/`. It fails if no
    /// server fits, because a misspelt name would otherwise show only as a refusal to some caller.
    pub fn resolve(&mut self, listed: &[String]) -> anyhow::Result<()> {
        let written = std::mem::take(&mut self.server);
        let fits =
            |name: &&str| written.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        let server = listed.iter().map(String::as_str).chain([ALL_SERVERS]).filter(fits).max_by_key(|name| name.len());
        let server = server.with_context(|| {
            format!("the MCP server {:?} is allowed, but not listed", written.split('/').next().unwrap_or_default())
        })?;
        *self = Self { server: server.into(), tool: written.get(server.len() + 1..).map(Into::into) };
        Ok(())
    }

    pub(in crate::upstreams) fn reaches(&self, server: &str) -> bool {
        self.server == ALL_SERVERS || self.server == server
    }

    pub fn warn_if_idle(&self, server: &str, listed: &[Definition]) {
        if let Some(tool) = self.tool.as_ref().filter(|_| self.server == server)
            && !listed.iter().any(|listed| self.covers(server, &listed.tool.name))
        {
            warn!(
                "allow_mcp has {:?}, which has no effect: that server lists no such tool",
                format!("{server}/{tool}")
            );
        }
    }

    pub fn covers(&self, server: &str, tool: &str) -> bool {
        self.reaches(server) && self.tool.as_ref().is_none_or(|allowed| is_match(allowed, tool))
    }
}

impl FromStr for Grant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.starts_with('/') || text.ends_with('/') {
            return Err("expected *, SERVER or SERVER/TOOL".into());
        }
        Ok(Self { server: text.into(), tool: None })
    }
}

/// Whether a pattern names a tool, as it is listed or as scripts spell it.
pub fn names_tool(pattern: &str, tool: &str) -> bool {
    is_match(pattern, tool) || is_match(pattern, &identifier(tool).collect::<String>())
}
