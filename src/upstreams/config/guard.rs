//! The keys with which MCP clients turn a server's tools off, and say which of them need an approval.

use cellhost_catalog::Definition;
use serde_json::Value;
use tracing::warn;

use super::{
    fields::{Fields, scalar},
    grant::names_tool,
};

const DENYING: [&str; 4] = ["disabledTools", "excludeTools", "blockedTools", "deniedTools"];
const ALLOWING: [&str; 4] = ["enabledTools", "includeTools", "allowedTools", "tools"];
const APPROVING: [&str; 2] = ["alwaysAllow", "autoApprove"];

/// The names of tools that a file lists outside its servers' entries. A bare name need not match a tool of each server.
#[derive(Clone, Default)]
pub struct FileLists {
    pub denied: Vec<String>,
    pub asked: Vec<String>,
    pub approved: Vec<String>,
    /// Those of `denied` and `asked` that were written with this server's name.
    pub expected: Vec<String>,
}

/// What a client's file says about approvals for a tool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ClientChoice {
    Ask,
    AskIfItWrites,
    Approve,
}

#[derive(Default)]
pub struct Guard {
    denied: Vec<String>,
    of_file: FileLists,
    /// The first whose pattern names a tool counts.
    choices: Vec<(String, ClientChoice)>,
    /// A tool must be in each of these lists.
    allowed: Vec<Vec<String>>,
}

impl Guard {
    /// A guard that cannot be read is an error, since to ignore it would turn its tools on.
    pub(super) fn read(fields: &mut Fields, of_file: FileLists) -> anyhow::Result<Self> {
        let mut guard = Self { of_file, ..Self::default() };
        // Codex has a table with the settings of each tool.
        if let Some(Value::Object(tools)) = fields.take_if("tools", Value::is_object) {
            for (tool, settings) in tools {
                if settings == false || settings["enabled"] == false || settings["disabled"] == true {
                    guard.denied.push(tool);
                    continue;
                }
                let mut keys = settings.as_object().into_iter().flat_map(|settings| settings.keys());
                if let Some(key) = keys.find(|key| !matches!(key.as_str(), "enabled" | "approval_mode")) {
                    fields.warn(format_args!("the key {key:?} of the tool {tool:?} has no effect"));
                }
                if let Some(mode) = scalar(&settings["approval_mode"]) {
                    guard.choices.extend(codex_mode(&mode)?.map(|choice| (tool, choice)));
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
        for key in APPROVING {
            if fields.take_if(key, Value::is_boolean) == Some(Value::Bool(true)) {
                guard.choices.push(("*".into(), ClientChoice::Approve));
            }
            let names = fields.names(key)?.into_iter().flatten();
            guard.choices.extend(names.map(|name| (name, ClientChoice::Approve)));
        }
        if let Some(mode) = fields.text("default_tools_approval_mode")? {
            guard.choices.extend(codex_mode(&mode)?.map(|choice| ("*".into(), choice)));
        }
        if fields.flag("trust")? == Some(true) {
            guard.choices.push(("*".into(), ClientChoice::Approve));
        }
        Ok(guard)
    }

    /// Whether the client's file wants a call to this tool asked about. `None` if it leaves that open.
    pub fn asks_about(&self, tool: &str, is_read_only: bool) -> Option<bool> {
        match self.choice_for(tool)? {
            ClientChoice::Ask => Some(true),
            ClientChoice::AskIfItWrites => (!is_read_only).then_some(true),
            ClientChoice::Approve => Some(false),
        }
    }

    /// As in Claude Code, a file's list of tools to ask about comes before its list of approved ones.
    fn choice_for(&self, tool: &str) -> Option<ClientChoice> {
        let has_tool = |list: &[String]| list.iter().any(|pattern| names_tool(pattern, tool));
        if has_tool(&self.of_file.asked) {
            return Some(ClientChoice::Ask);
        }
        let in_entry = self.choices.iter().find(|(pattern, _)| names_tool(pattern, tool)).map(|(_, choice)| *choice);
        in_entry.or(has_tool(&self.of_file.approved).then_some(ClientChoice::Approve))
    }

    pub fn admits(&self, tool: &str) -> bool {
        let has_tool = |list: &Vec<String>| list.iter().any(|pattern| names_tool(pattern, tool));
        !has_tool(&self.denied) && !has_tool(&self.of_file.denied) && self.allowed.iter().all(has_tool)
    }

    /// The names that are meant to turn a tool off, on or into a question, and that fit none of the server's tools.
    pub fn unmatched<'a>(&'a self, listed: &'a [Definition]) -> impl Iterator<Item = &'a String> {
        let asked = self.choices.iter().filter(|(_, choice)| *choice != ClientChoice::Approve);
        let named = self.denied.iter().chain(self.allowed.iter().flatten()).chain(asked.map(|(pattern, _)| pattern));
        let named = named.chain(&self.of_file.expected);
        named.filter(|pattern| *pattern != "*" && !listed.iter().any(|listed| names_tool(pattern, &listed.tool.name)))
    }

    pub fn warn_if_idle(&self, server: &str, listed: &[Definition]) {
        for pattern in self.unmatched(listed) {
            warn!(server, "its config names the tool {pattern:?}, which has no effect: the server lists no such tool");
        }
    }
}

/// Codex's `approval_mode`. `auto` leaves the choice to cellhost.
fn codex_mode(mode: &str) -> anyhow::Result<Option<ClientChoice>> {
    match mode {
        "auto" => Ok(None),
        "prompt" => Ok(Some(ClientChoice::Ask)),
        "writes" => Ok(Some(ClientChoice::AskIfItWrites)),
        "approve" => Ok(Some(ClientChoice::Approve)),
        _ => anyhow::bail!("its approval mode {mode:?} must be auto, prompt, writes or approve"),
    }
}
