//! Checks requests and turns them into the session's types.

use cellhost_catalog::{Catalog, Route, ToolKind};
use cellhost_frames::{CallError, CallResult, Delivery, Marks, ScriptRules};
use uuid::Uuid;

use crate::{
    admission::{
        AskedLimits, Caller, DeclaredTool, Refusal, SharedCatalog, catalogs, check_id, check_json, copy_limits,
    },
    calls::{Answer, CellId},
    grpc::{known, parse_uuid, v1},
    ledger::RunState,
    runs::Plan,
    session::{DEFAULT_BUDGET, TokenBudget, YieldWhen},
};

const REASON_BYTES: usize = 16 << 10;
const ONLY_WITH_ERROR: &str = "can be set only together with error";

pub fn new_execution_id() -> String {
    Uuid::new_v4().to_string()
}

pub fn source(source: Option<String>) -> Result<String, Refusal> {
    source.ok_or_else(|| Refusal::invalid("source", "is required"))
}

pub fn rules(edition: u32) -> Result<ScriptRules, Refusal> {
    ScriptRules::of_edition(edition).map_err(|unknown| Refusal::invalid("edition", unknown))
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
    Ok(YieldWhen { output, pending, asking: false })
}

pub fn run_state(value: i32) -> Result<Option<RunState>, Refusal> {
    Ok(match known("state", value)? {
        v1::RunState::Unspecified => None,
        v1::RunState::Running => Some(RunState::Running),
        v1::RunState::Pending => Some(RunState::Pending),
        v1::RunState::Completed => Some(RunState::Completed),
        v1::RunState::Failed => Some(RunState::Failed),
    })
}

pub fn limits(asked: Option<v1::Limits>) -> AskedLimits {
    copy_limits!(asked.unwrap_or_default() => AskedLimits)
}

pub fn catalog(tools: Vec<v1::Tool>, caller: &Caller) -> Result<SharedCatalog, Refusal> {
    let definitions = catalogs::convert("tools", tools, |tool| declared(tool)?.define(Route::Caller))?;
    Ok(catalogs::share(catalogs::without_collisions(Catalog::new(definitions))?, caller))
}

fn declared(tool: v1::Tool) -> Result<DeclaredTool, Refusal> {
    let v1::Tool {
        name, namespace, description, kind, input_schema_json, output_schema_json, gives_mcp_results, ..
    } = tool;
    let marks = Marks { read_only: tool.read_only, destructive: tool.destructive, idempotent: false, ask: tool.ask };
    let kind = match known("kind", kind)? {
        v1::ToolKind::Unspecified => None,
        v1::ToolKind::Function => Some(ToolKind::Function),
        v1::ToolKind::Freeform => Some(ToolKind::Freeform),
    };
    Ok(DeclaredTool {
        name,
        namespace,
        description,
        kind,
        input_schema_json,
        output_schema_json,
        gives_mcp_results,
        marks,
        ..DeclaredTool::default()
    })
}

/// The plan, and the MCP servers that the request names.
pub fn run(request: v1::RunRequest) -> Result<(Plan, Vec<String>), Refusal> {
    let plan = Plan {
        source: source(request.source)?,
        rules: rules(request.edition)?,
        tools: catalogs::convert("tools", request.tools, declared)?,
        upstream_tools: Vec::new(),
        store: request.store,
        modules: request.modules,
        limits: limits(request.limits),
        max_output_tokens: request.max_output_tokens,
        skip_input_validation: request.skip_input_validation,
        can_approve: request.can_approve,
        session_id: request.session_id,
    };
    Ok((plan, request.mcp_servers))
}

pub fn tool_results(results: Vec<v1::ToolResult>) -> Result<Vec<(Uuid, Answer)>, Refusal> {
    let named =
        |(index, result)| tool_result(result).map_err(|refusal| refusal.within(format_args!("results[{index}]")));
    results.into_iter().enumerate().map(named).collect()
}

pub fn tool_result(result: v1::ToolResult) -> Result<(Uuid, Answer), Refusal> {
    let invocation = parse_uuid("invocation_id", &result.invocation_id)?;
    let format = known("format", result.format)?;
    let answer = match result.result.ok_or_else(|| Refusal::invalid("output_json", "or error is required"))? {
        v1::tool_result::Result::Error(message) => {
            let error =
                CallError { message, fields: error_fields(result.error_json)?, delivery: delivery(result.delivery)? };
            let has_run = result.delivery != 0 && error.delivery != Delivery::NotSent;
            match (has_run, result.decline_rest_of_cell) {
                (true, true) => {
                    return Err(Refusal::invalid("decline_rest_of_cell", "cannot be set for a call that was sent"));
                }
                (true, false) => Answer::Result(error.into()),
                (false, true) => Answer::DeclineRest(error),
                (false, false) => Answer::Rejection(error),
            }
        }
        _ if result.decline_rest_of_cell => return Err(Refusal::invalid("decline_rest_of_cell", ONLY_WITH_ERROR)),
        _ if !result.error_json.is_empty() => return Err(Refusal::invalid("error_json", ONLY_WITH_ERROR)),
        _ if result.delivery != 0 => return Err(Refusal::invalid("delivery", ONLY_WITH_ERROR)),
        v1::tool_result::Result::Approve(v1::Approve { rest_of_cell }) => Answer::Approve { rest_of_cell },
        v1::tool_result::Result::Ask(v1::Ask {}) => Answer::Ask,
        v1::tool_result::Result::OutputJson(output) => {
            check_json("output_json", &output)?;
            let is_mcp = matches!(format, v1::ResultFormat::Mcp);
            Answer::Result(if is_mcp { CallResult::McpJson(output) } else { CallResult::Json(output) })
        }
    };
    Ok((invocation, answer))
}

/// The message is copied for each call that it declines, so it must be short.
pub fn reason(message: String) -> Result<CallError, Refusal> {
    if message.len() > REASON_BYTES {
        return Err(Refusal::invalid("decline_others", format_args!("must have at most {REASON_BYTES} bytes")));
    }
    Ok(CallError::new(Delivery::NotSent, message))
}

fn error_fields(json: String) -> Result<Option<String>, Refusal> {
    if json.is_empty() {
        return Ok(None);
    }
    check_json("error_json", &json)?;
    let is_object = json.trim_start().starts_with('{');
    if is_object { Ok(Some(json)) } else { Err(Refusal::invalid("error_json", "must be a JSON object")) }
}

fn delivery(value: i32) -> Result<Delivery, Refusal> {
    match known("delivery", value)? {
        v1::CallStatus::Unspecified | v1::CallStatus::Failed => Ok(Delivery::Failed),
        v1::CallStatus::NotSent => Ok(Delivery::NotSent),
        v1::CallStatus::Unknown => Ok(Delivery::Unknown),
        v1::CallStatus::Succeeded => Err(Refusal::invalid("delivery", "cannot be SUCCEEDED for an error")),
    }
}
