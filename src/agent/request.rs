//! A request for a turn, checked and in the forms that Codex takes.

use std::collections::{BTreeMap, HashSet};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{
    digest,
    error::{ErrorKind, TurnError},
    events::{Status, TurnResult},
    policy::Wishes,
};
use crate::{
    limits::{Limit, MIB},
    refusal::Refusal,
    telemetry::Parent,
};

const PROMPT_CHARACTERS: usize = 1 << 20;
/// In base64 they must still fit one of Codex's messages.
const IMAGE_BYTES: usize = 40 * MIB;
const SCHEMA_BYTES: usize = MIB;
const MEDIA_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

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

pub struct TurnRequest {
    pub request_id: String,
    pub input: Input,
    pub wishes: Wishes,
    pub tools: Tools,
    pub output_schema: Option<OutputSchema>,
    pub steers: bool,
    pub detach: bool,
    pub parent: Parent,
}

#[derive(Clone, Debug)]
pub struct Input(pub(super) Value);

impl Input {
    /// Each image is its media type and its bytes.
    pub fn new(prompt: String, images: Vec<(String, Vec<u8>)>) -> Result<Self, Refusal> {
        if prompt.trim().is_empty() && images.is_empty() {
            return Err(Refusal::invalid("prompt", "is required"));
        }
        if prompt.chars().nth(PROMPT_CHARACTERS).is_some() {
            return Err(Refusal::TooLarge {
                field: "prompt".into(),
                limit: Limit::Count("character", PROMPT_CHARACTERS),
            });
        }
        if images.iter().map(|(_, data)| data.len() + 1024).sum::<usize>() > IMAGE_BYTES {
            return Err(Refusal::TooLarge { field: "images".into(), limit: Limit::Bytes("image", IMAGE_BYTES) });
        }
        let text = (!prompt.is_empty()).then(|| Ok(json!({ "type": "text", "text": prompt })));
        let images = images.into_iter().enumerate().map(|(index, (media_type, data))| {
            if data.is_empty() || !MEDIA_TYPES.contains(&&*media_type) {
                let problem = format!("needs data, and one of these as its media_type: {}", MEDIA_TYPES.join(", "));
                return Err(Refusal::invalid(format!("images[{index}]"), problem));
            }
            Ok(json!({ "type": "image", "url": format!("data:{media_type};base64,{}", STANDARD.encode(data)) }))
        });
        text.into_iter().chain(images).collect::<Result<_, _>>().map(Self)
    }
}

pub struct ToolSpec {
    pub name: String,
    pub namespace: String,
    pub description: String,
    pub input_schema_json: String,
}

/// Codex's `dynamicTools`, sorted, so that the order in a request does not count as a change.
#[derive(Default)]
pub struct Tools(pub(super) Vec<Value>);

impl Tools {
    pub fn new(specs: Vec<ToolSpec>) -> Result<Self, Refusal> {
        let (mut by_namespace, mut script_names) = (BTreeMap::<_, BTreeMap<_, _>>::new(), HashSet::new());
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
        Ok(Self(declarations.collect()))
    }

    /// Stored with a conversation, to notice a change.
    pub(super) fn fingerprint(&self) -> String {
        let mut canonical = Value::from(&self.0[..]);
        canonical.sort_all_objects();
        hex::encode(digest(&[&canonical.to_string()]))
    }
}

impl ToolSpec {
    fn declare(&self, script_names: &mut HashSet<String>) -> Result<Value, Refusal> {
        crate::refusal::check_id("name", &self.name)?;
        for (field, name) in [("name", &self.name), ("namespace", &self.namespace)] {
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'));
            if !is_plain || name == "mcp" || name.starts_with("mcp__") {
                return Err(Refusal::invalid(field, "must be in [A-Za-z0-9_-] and not start with mcp__"));
            }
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

fn read_schema(field: &str, text: &str) -> Result<Value, Refusal> {
    if text.len() > SCHEMA_BYTES {
        return Err(Refusal::TooLarge { field: field.into(), limit: Limit::Bytes("schema", SCHEMA_BYTES) });
    }
    serde_json::from_str(text).map_err(|error| Refusal::invalid(field, format_args!("is not JSON: {error}")))
}

#[derive(Clone, Debug)]
pub struct OutputSchema {
    pub(super) json: Value,
    validator: jsonschema::Validator,
}

impl OutputSchema {
    pub fn new(text: &str) -> Result<Self, Refusal> {
        const FIELD: &str = "output_schema_json";
        let json = read_schema(FIELD, text)?;
        let validator = jsonschema::validator_for(&json);
        let validator = validator
            .map_err(|error| Refusal::invalid(FIELD, format_args!("is not a usable schema: {}", error.masked())))?;
        Ok(Self { json, validator })
    }

    /// Codex hands the schema to the model, but does not check the answer.
    pub(super) fn apply(&self, result: &mut TurnResult) {
        if result.status != Status::Completed {
            return;
        }
        let checked =
            serde_json::from_str(&result.text).map_err(|error| format!("is not JSON: {error}")).and_then(|output| {
                let mismatch = |error: jsonschema::ValidationError<'_>| {
                    format!("breaks the schema at \"{}\": {}", error.instance_path(), error.masked())
                };
                self.validator.validate(&output).map_err(mismatch)
            });
        match checked {
            Ok(()) => result.output_json = Some(result.text.trim().into()),
            Err(problem) => {
                let error = TurnError::new(ErrorKind::InvalidOutput, format!("the final text {problem}"));
                result.status = Status::Failed(TurnError { retryable: true, ..error });
            }
        }
    }
}
