//! The keys with which MCP clients turn a server's tools off.

use cellhost_catalog::Definition;
use serde_json::Value;
use tracing::warn;

use super::{fields::Fields, grant::names_tool};

const DENYING: [&str; 4] = ["disabledTools", "excludeTools", "blockedTools", "deniedTools"];
const ALLOWING: [&str; 4] = ["enabledTools", "includeTools", "allowedTools", "tools"];

#[derive(Default)]
pub struct Guard {
    denied: Vec<String>,
    /// Names that the file denies for all its servers, so they need not match a tool of this one.
    denied_by_file: Vec<String>,
    /// A tool must be in each of these lists.
    allowed: Vec<Vec<String>>,
}

impl Guard {
    /// A guard that cannot be read is an error, since to ignore it would turn its tools on.
    pub(super) fn read(fields: &mut Fields, denied_by_file: Vec<String>) -> anyhow::Result<Self> {
        let mut guard = Self { denied_by_file, ..Self::default() };
        // Codex has a table with the settings of each tool.
        if let Some(Value::Object(tools)) = fields.take_if("tools", Value::is_object) {
            for (tool, settings) in tools {
                if settings == false || settings["enabled"] == false || settings["disabled"] == true {
                    guard.denied.push(tool);
                } else if settings.as_object().is_some_and(|settings| settings.keys().any(|key| key != "enabled")) {
                    fields.warn(format_args!(
                        "its settings for the tool {tool:?} have no effect; use --ask for approvals"
                    ));
                }
            }
        }
        // Gemini CLI allows a name such as `read(path)`.
        let bare = |names: Vec<String>| -> Vec<_> {
            names.iter().map(|name| name.split('(').next().unwrap_or(name).trim().into()).collect()
        };
        for key in DENYING {
            while let Some(names) = fields.names(key)? {
                guard.denied.extend(bare(names));
            }
        }
        for key in ALLOWING {
            while let Some(names) = fields.names(key)? {
                guard.allowed.push(bare(names));
            }
        }
        Ok(guard)
    }

    pub fn admits(&self, tool: &str) -> bool {
        let has_tool = |list: &Vec<String>| list.iter().any(|pattern| names_tool(pattern, tool));
        !has_tool(&self.denied) && !has_tool(&self.denied_by_file) && self.allowed.iter().all(has_tool)
    }

    pub fn warn_if_idle(&self, server: &str, listed: &[Definition]) {
        for pattern in self.denied.iter().chain(self.allowed.iter().flatten()).filter(|pattern| *pattern != "*") {
            if !listed.iter().any(|listed| names_tool(pattern, &listed.tool.name)) {
                warn!(
                    server,
                    "its entry names the tool {pattern:?}, which has no effect: the server lists no such tool"
                );
            }
        }
    }
}
