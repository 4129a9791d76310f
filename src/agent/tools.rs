//! The caller's own tools, checked and in the form that Codex takes.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::schema_text::read_schema;
use crate::{admission::Refusal, plumbing::digest::digest};

pub(super) const NAME_CHARACTERS: usize = 128;
pub(super) const NAMESPACE_CHARACTERS: usize = 64;

/// Codex accepts a tool with one of these names, and then runs its own instead.
const BUILT_IN_TOOLS: [&str; 21] = [
    "apply_patch",
    "close_agent",
    "create_goal",
    "exec",
    "exec_command",
    "get_goal",
    "list_mcp_resource_templates",
    "list_mcp_resources",
    "read_mcp_resource",
    "request_permissions",
    "request_user_input",
    "shell",
    "shell_command",
    "spawn_agent",
    "tool_search",
    "update_goal",
    "update_plan",
    "view_image",
    "wait",
    "web_search",
    "write_stdin",
];

/// The provider's API keeps these namespaces for its own tools, so Codex refuses them.
const RESERVED_NAMESPACES: [&str; 14] = [
    "api_tool",
    "browser",
    "computer",
    "container",
    "file_search",
    "functions",
    "image_gen",
    "multi_tool_use",
    "python",
    "python_user_visible",
    "submodel_delegator",
    "terminal",
    "tool_search",
    "web",
];

pub struct ToolSpec {
    pub name: String,
    pub namespace: String,
    pub description: String,
    pub input_schema_json: String,
    pub read_only: bool,
}

/// A tool's namespace, which may be empty, and its name.
pub(super) type ToolName = (String, String);

#[derive(Clone, Serialize, Deserialize)]
pub struct Tools {
    /// Codex's `dynamicTools`, sorted, so that the order in a request does not count as a change.
    pub(super) declared: Vec<Value>,
    /// Stored with a conversation, to notice a change.
    fingerprint: String,
    /// Codex is not told of this, so it is no part of the fingerprint.
    pub(super) read_only: HashSet<ToolName>,
}

impl Default for Tools {
    fn default() -> Self {
        Self::of(Vec::new())
    }
}

impl Tools {
    pub fn new(specs: Vec<ToolSpec>) -> Result<Self, Refusal> {
        let (mut by_namespace, mut script_names) = (BTreeMap::<_, BTreeMap<_, _>>::new(), HashSet::new());
        let read_only = specs
            .iter()
            .filter(|spec| spec.read_only)
            .map(|spec| (spec.namespace.clone(), spec.name.clone()))
            .collect();
        for (index, spec) in specs.into_iter().enumerate() {
            let tool =
                spec.declare(&mut script_names).map_err(|refusal| refusal.within(format_args!("tools[{index}]")))?;
            by_namespace.entry(spec.namespace).or_default().insert(spec.name, tool);
        }
        let declarations = by_namespace.into_iter().flat_map(|(namespace, tools)| {
            let tools: Vec<_> = tools.into_values().collect();
            if namespace.is_empty() {
                return tools;
            }
            vec![json!({ "type": "namespace", "name": namespace, "description": namespace, "tools": tools })]
        });
        Ok(Self { read_only, ..Self::of(declarations.collect()) })
    }

    pub(super) fn of(declared: Vec<Value>) -> Self {
        let mut canonical = Value::from(&declared[..]);
        canonical.sort_all_objects();
        Self { declared, fingerprint: hex::encode(digest(&[&canonical.to_string()])), read_only: HashSet::new() }
    }

    pub(super) fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    pub(super) fn has_namespace(&self, name: &str) -> bool {
        self.declared.iter().any(|declared| namespace_of(declared) == Some(name))
    }

    pub(super) fn without(mut self, namespaces: &[String]) -> Self {
        self.declared.retain(|declared| !namespaces.iter().any(|name| namespace_of(declared) == Some(name)));
        self
    }

    /// Each tool's input schema, as text.
    pub(super) fn schemas(&self) -> HashMap<ToolName, String> {
        let entries = self.declared.iter().flat_map(|declared| {
            let tools = declared["tools"].as_array().map_or(std::slice::from_ref(declared), Vec::as_slice);
            let namespace = namespace_of(declared).unwrap_or_default();
            let name = move |tool: &Value| (namespace.into(), tool["name"].as_str().unwrap_or_default().into());
            tools.iter().map(move |tool| (name(tool), tool["inputSchema"].to_string()))
        });
        entries.collect()
    }
}

fn namespace_of(declared: &Value) -> Option<&str> {
    declared["name"].as_str().filter(|_| declared["tools"].is_array())
}

/// Codex keeps such names for the tools of its own MCP servers.
pub(super) fn is_like_mcp(name: &str) -> bool {
    name == "mcp" || name.starts_with("mcp__")
}

pub(super) fn is_reserved_namespace(name: &str) -> bool {
    RESERVED_NAMESPACES.contains(&name)
}

impl ToolSpec {
    fn declare(&self, script_names: &mut HashSet<String>) -> Result<Value, Refusal> {
        crate::admission::check_id("name", &self.name)?;
        for (field, name, longest) in
            [("name", &self.name, NAME_CHARACTERS), ("namespace", &self.namespace, NAMESPACE_CHARACTERS)]
        {
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'));
            if !is_plain || is_like_mcp(name) {
                return Err(Refusal::invalid(field, "must be in [A-Za-z0-9_-] and not start with mcp__"));
            } else if name.len() > longest {
                return Err(Refusal::invalid(field, format_args!("must have at most {longest} characters in a turn")));
            }
        }
        if is_reserved_namespace(&self.namespace) {
            return Err(Refusal::invalid("namespace", "is reserved by the model's provider; choose another"));
        }
        let script_name = format!("{}__{}", self.namespace, self.name).replace('-', "_");
        let script_name = script_name.strip_prefix("__").unwrap_or(&script_name);
        if BUILT_IN_TOOLS.contains(&script_name) || !script_names.insert(script_name.into()) {
            return Err(Refusal::invalid(
                "name",
                "is taken by another tool or one of Codex's own; rename it or give it a namespace",
            ));
        }
        let schema = match &*self.input_schema_json {
            "" => json!({ "type": "object" }),
            text => read_schema("input_schema_json", text)?,
        };
        Ok(json!({ "type": "function", "name": self.name, "description": self.description, "inputSchema": schema }))
    }
}
