//! The arguments of `exec` and `wait`.

use cellhost_catalog::exec_input_schema;
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use serde::Deserialize;
use serde_json::{Value, json};

/// Half of the timeout after which a typical MCP client gives up on a call.
pub const DEFAULT_YIELD_MS: u64 = 30_000;
const WAIT: &str = "Returns the new output of a script that exec left running, and its result once it has ended.";

#[derive(Deserialize)]
pub struct Exec {
    pub source: String,
}

#[derive(Deserialize)]
pub struct Wait {
    /// Any JSON value, because models send the id as a number as well as a string.
    pub cell_id: Value,
    pub terminate: Option<bool>,
}

/// The fields are floats, because JSON Schema accepts `1000.0` as an integer.
#[derive(Clone, Copy, Deserialize)]
pub struct WaitOptions {
    pub yield_time_ms: Option<f64>,
    pub max_output_tokens: Option<f64>,
}

pub fn tools(description: String, only_reads: bool, takes_session: bool) -> Vec<Tool> {
    let mut exec = exec_input_schema();
    if takes_session {
        let description = "The id that an earlier exec returned, to load() what its scripts stored";
        exec["properties"]["session"] = json!({ "type": "string", "description": description });
    }
    let wait = json!({
        "type": "object",
        "properties": {
            "cell_id": { "type": "string" },
            "terminate": { "type": "boolean", "description": "Stop the script instead" },
        },
        "required": ["cell_id"],
    });
    let mut tools = vec![Tool::new("exec", description, with_terms(exec)), Tool::new("wait", WAIT, with_terms(wait))];
    tools.iter_mut().for_each(|tool| tool.annotations = only_reads.then(|| ToolAnnotations::new().read_only(true)));
    tools
}

fn with_terms(mut schema: Value) -> JsonObject {
    let yield_time = format!("Return after this long if the script is still running (default {DEFAULT_YIELD_MS})");
    schema["properties"]["yield_time_ms"] = json!({ "type": "integer", "description": yield_time });
    schema["properties"]["max_output_tokens"] = json!({ "type": "integer", "description": "Default 10000" });
    schema.as_object_mut().map(std::mem::take).unwrap_or_default()
}
