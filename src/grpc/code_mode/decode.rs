//! Checks Codex's requests and turns them into the session's types.

use std::time::{Duration, Instant};

use cellhost_catalog::{Catalog, Definition, Route, Tool, ToolKind};
use cellhost_frames::{CallError, CallResult, Delivery, Listing, ScriptRules};

use crate::{
    admission::{Caller, HostLimits, Refusal, catalogs, check_id, check_json, check_optional_id},
    grpc::{DEFAULT_YIELD_MS, codex as pb},
    host::Host,
    session::{DEFAULT_BUDGET, Execute, Observation, Overflow, SessionOptions, TokenBudget, YieldWhen},
    telemetry::Parent,
};

/// A yield time of at least this value is extended by one second. A tool that was given the same timeout then answers
/// before the cell yields.
const GRACE_FROM_MS: u64 = 10_000;
const GRACE_MS: u64 = 1000;

/// What `OpenSession` asked for.
#[derive(Clone, Copy)]
pub struct Options {
    pub settings: SessionOptions,
    pub truncates: bool,
    max_yield_time_ms: u64,
}

/// What one request asks of its outcome.
#[derive(Clone, Copy)]
pub struct Terms {
    pub arrived: Instant,
    pub yield_time_ms: u64,
    pub max_output_tokens: Option<u64>,
}

impl Options {
    /// A turn's cells follow cellhost's own rules.
    pub fn for_turns(&self) -> SessionOptions {
        let SessionOptions { limits, overflow, reports_memory, .. } = self.settings;
        SessionOptions { overflow, reports_memory, ..SessionOptions::new(limits) }
    }

    pub fn budget(&self, terms: Terms) -> Option<TokenBudget> {
        self.truncates.then(|| terms.max_output_tokens.map_or(DEFAULT_BUDGET, Into::into))
    }

    pub fn observation<O>(&self, observer: O, terms: Terms) -> Observation<O> {
        let grace = if terms.yield_time_ms >= GRACE_FROM_MS { GRACE_MS } else { 0 };
        let yield_after = Duration::from_millis(terms.yield_time_ms.saturating_add(grace).min(self.max_yield_time_ms));
        Observation {
            observer,
            arrived: terms.arrived,
            yield_after,
            yield_when: YieldWhen::default(),
            budget: self.budget(terms),
        }
    }
}

pub fn options(request: &pb::OpenSessionRequest, host: &HostLimits) -> Result<Options, Refusal> {
    let truncation = pb::OutputTruncation::try_from(request.output_truncation.unwrap_or_default());
    let truncates = truncation.map_err(|_| Refusal::invalid("output_truncation", "has an unknown value"))?
        == pb::OutputTruncation::Server;
    let (asked, mut limits) = (request.cell_execution_limits.unwrap_or_default(), host.session);
    match request.max_pending_delegate_calls {
        Some(0) => return Err(Refusal::invalid("max_pending_delegate_calls", "must be above 0")),
        Some(calls) => limits.pending_calls = host.pending_calls_ceiling.min(calls as usize),
        None => {}
    }
    if let Some(bytes @ 1..) = asked.max_heap_size_bytes {
        limits.memory_bytes = bytes.min(limits.memory_bytes as u64) as usize;
    }
    let overflow = if truncates { Overflow::DropMiddle } else { Overflow::EndCell };
    let settings =
        SessionOptions { overflow, reports_memory: false, ..SessionOptions::under(ScriptRules::Codex, limits) };
    Ok(Options { settings, truncates, max_yield_time_ms: asked.max_yield_time_ms.unwrap_or(u64::MAX) })
}

pub fn execute(
    request: pb::ExecuteRequest,
    (caller, parent): (Caller, Parent),
    arrived: Instant,
    host: &Host,
) -> Result<(Execute, Option<u64>, Terms), Refusal> {
    check_id("execution_id", &request.execution_id)?;
    check_id("tool_call_id", &request.tool_call_id)?;
    let execute = Execute {
        execution_id: request.execution_id,
        tool_call_id: request.tool_call_id,
        source: request.source,
        catalog: catalogs::share(
            Catalog::new(catalogs::convert("enabled_tools", request.enabled_tools, definition)?),
            &caller,
        ),
        slot: host.admit_cell(&caller)?,
        parent: Some(parent),
        ..Execute::default()
    };
    let yield_time_ms = request.yield_time_ms.unwrap_or(DEFAULT_YIELD_MS);
    Ok((
        execute,
        request.catalog_revision,
        Terms { arrived, yield_time_ms, max_output_tokens: request.max_output_tokens },
    ))
}

pub fn check_tool_name(name: &pb::ToolName) -> Result<(), Refusal> {
    check_id("name", &name.name)?;
    check_optional_id("namespace", name.namespace())
}

fn definition(tool: pb::ToolDefinition) -> Result<Definition, Refusal> {
    check_id("name", &tool.name)?;
    let kind = match tool.kind() {
        pb::ToolKind::Function => ToolKind::Function,
        pb::ToolKind::Freeform => ToolKind::Freeform,
        pb::ToolKind::Unspecified => return Err(Refusal::invalid("kind", "must be FUNCTION or FREEFORM")),
    };
    let name = tool.tool_name.unwrap_or_default();
    check_tool_name(&name).map_err(|refusal| refusal.within("tool_name"))?;
    for (field, schema) in
        [("input_schema_json", tool.input_schema_json), ("output_schema_json", tool.output_schema_json)]
    {
        schema.map(|schema| json_text(field, schema)).transpose()?;
    }
    Ok(Definition {
        script_name: tool.name,
        tool: Tool { name: name.name, namespace: name.namespace, kind, route: Route::Caller },
        listing: Listing { description: tool.description, signature: tool.signature },
        schemas: None,
        pooled: None,
    })
}

pub fn call_result(outcome: Option<pb::complete_tool_call_request::Outcome>) -> Result<CallResult, Refusal> {
    use pb::complete_tool_call_request::Outcome;
    Ok(match outcome.ok_or_else(|| Refusal::invalid("succeeded", "or failed is required"))? {
        Outcome::Failed(failed) => CallError::new(Delivery::Failed, failed.message).into(),
        Outcome::Succeeded(succeeded) => {
            match (succeeded.result_format(), json_text("output_json", succeeded.output_json)?) {
                (pb::ToolResultFormat::Json, json) => CallResult::Json(json),
                (pb::ToolResultFormat::McpCallToolResult, json) => CallResult::McpJson(json),
            }
        }
    })
}

fn json_text(field: &str, bytes: Vec<u8>) -> Result<String, Refusal> {
    let text = String::from_utf8(bytes).map_err(|_| Refusal::invalid(field, "is not UTF-8"))?;
    check_json(field, &text).map(|()| text)
}
