//! What a conversation needs in order to serve the tool calls of its turns.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use cellhost_sandbox::Held;

use crate::{
    agent::{hosted::HostedTools, script_tools::ScriptTools, tools::ToolName},
    upstreams::Toolbox,
};

/// Each request that starts a turn renews it. A turn that Codex begins by itself uses the latest.
#[derive(Clone, Default)]
pub struct TurnTools {
    /// Holds the request's credentials. It also keeps the servers running between turns.
    pub toolbox: Option<Toolbox>,
    pub hosted: Arc<HostedTools>,
    pub can_approve: bool,
    /// Codex runs its scripts on this host.
    pub runs_scripts_here: bool,
    /// The input schemas of the caller's own tools.
    pub schemas: Arc<Held<HashMap<ToolName, String>>>,
    /// The fingerprint of the tools that `schemas` describes.
    pub schemas_of: String,
    /// The caller's own tools that the request marks as read-only.
    pub read_only: Arc<HashSet<ToolName>>,
}

impl TurnTools {
    pub fn for_scripts(&self) -> ScriptTools {
        let credentials = self.toolbox.iter().flat_map(Toolbox::credentials).collect();
        ScriptTools {
            schemas: self.schemas.clone(),
            hosted: self.hosted.clone(),
            credentials,
            read_only: self.read_only.clone(),
        }
    }
}
