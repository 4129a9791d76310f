//! Checks requests and turns them into the session's types.

use std::{sync::Arc, time::Duration};

use uuid::Uuid;

use crate::{
    caller::Caller,
    grpc::{known, parse_uuid, v1},
    json,
    limits::{HostLimits, SessionLimits},
    refusal::{Refusal, check_id, check_optional_id},
    sandbox::frame::{CallResult, Schemas},
    session::{CellId, DEFAULT_BUDGET, TokenBudget, YieldWhen},
    tools::{Catalog, Definition, Tool, ToolKind},
};

pub fn new_execution_id() -> String {
    Uuid::new_v4().to_string()
}

pub fn source(source: Option<String>) -> Result<String, Refusal> {
    source.ok_or_else(|| Refusal::invalid("source", "is required"))
}

pub fn budget(tokens: Option<u64>) -> TokenBudget {
    tokens.map_or(DEFAULT_BUDGET, Into::into)
}

pub fn cell_id(text: &str) -> Result<CellId, Refusal> {
    check_id("cell_id", text).map(|()| CellId::parse(text))
}

pub fn yield_when(value: i32) -> Result<YieldWhen, Refusal> {
    let (output, pending) = match known("yield_when", value)? {
        v1::YieldWhen::Unspecified => (false, false),
        v1::YieldWhen::Output => (true, false),
        v1::YieldWhen::Pending => (false, true),
        v1::YieldWhen::OutputOrPending => (true, true),
    };
    Ok(YieldWhen { output, pending })
}

pub fn limits(asked: Option<v1::Limits>, host: &HostLimits) -> Result<SessionLimits, Refusal> {
    let (asked, most) = (asked.unwrap_or_default(), host.session);
    let positive = |field: &str, value: Option<u64>| match value {
        Some(0) => Err(Refusal::invalid(format!("limits.{field}"), "must be above 0; leave it unset for the default")),
        value => Ok(value),
    };
    let size = |field, value, most: usize| {
        Ok::<_, Refusal>(positive(field, value)?.map_or(most, |value| value.min(most as u64) as usize))
    };
    let time = |field, value, most: Duration| {
        Ok::<_, Refusal>(positive(field, value)?.map_or(most, |millis| Duration::from_millis(millis).min(most)))
    };
    let pending_calls = asked.pending_calls.map_or(most.pending_calls as u64, u64::from);
    Ok(SessionLimits {
        memory_bytes: size("memory_bytes", asked.memory_bytes, most.memory_bytes)?,
        cpu_time: time("cpu_time_ms", asked.cpu_time_ms, most.cpu_time)?,
        wall_time: time("wall_time_ms", asked.wall_time_ms, most.wall_time)?,
        output_bytes: size("output_bytes", asked.output_bytes, most.output_bytes)?,
        pending_calls: size("pending_calls", Some(pending_calls), host.pending_calls_ceiling)?,
        pending_bytes: size("pending_bytes", asked.pending_bytes, most.pending_bytes)?,
        store_bytes: size("store_bytes", asked.store_bytes, most.store_bytes)?,
        open_cells: size("open_cells", asked.open_cells.map(u64::from), most.open_cells)?,
        ..most
    })
}

pub fn catalog(tools: Vec<v1::Tool>, caller: &Caller) -> Result<Arc<Catalog>, Refusal> {
    Ok(Catalog::build("tools", tools, |tool| definition(tool, false))?.without_collisions()?.shared(caller))
}

pub fn definition(tool: v1::Tool, is_mcp: bool) -> Result<Definition, Refusal> {
    check_id("name", &tool.name)?;
    check_optional_id("namespace", &tool.namespace)?;
    for (field, schema) in
        [("input_schema_json", &tool.input_schema_json), ("output_schema_json", &tool.output_schema_json)]
    {
        if !schema.is_empty() {
            json::check_field(field, schema)?;
        }
    }
    let kind = match known("kind", tool.kind)? {
        v1::ToolKind::Unspecified | v1::ToolKind::Function => ToolKind::Function,
        v1::ToolKind::Freeform => ToolKind::Freeform,
    };
    let namespace = Some(tool.namespace).filter(|namespace| !namespace.is_empty());
    let (input, output) = (tool.input_schema_json, tool.output_schema_json);
    let schemas = Schemas {
        input,
        output,
        takes_text: kind == ToolKind::Freeform,
        gives_mcp_result: is_mcp || tool.gives_mcp_results,
    };
    Ok(Definition::new(Tool { name: tool.name, namespace, kind, is_mcp }, tool.description, schemas))
}

pub fn tool_result(result: v1::ToolResult) -> Result<(Uuid, CallResult), Refusal> {
    let invocation = parse_uuid("invocation_id", &result.invocation_id)?;
    let format = known("format", result.format)?;
    let result = match result.result.ok_or_else(|| Refusal::invalid("output_json", "or error is required"))? {
        v1::tool_result::Result::Error(message) => CallResult::Error(message),
        v1::tool_result::Result::OutputJson(output) => {
            json::check_field("output_json", &output)?;
            if let v1::ResultFormat::Mcp = format { CallResult::McpJson(output) } else { CallResult::Json(output) }
        }
    };
    Ok((invocation, result))
}
