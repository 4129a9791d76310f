//! The parts of a run as stored records.

use cellhost_catalog::ToolKind;
use cellhost_frames::{CallResult, Fact};

use super::{
    STORED_RULES,
    stored::{self, record::Kind, settled},
};
use crate::{
    admission::{DeclaredTool, copy_limits},
    runs::plan::Plan,
    session::{CallState, Journal, MadeCall, Release, Step},
};

/// The records of what the run began with.
pub fn beginning(plan: &Plan, Journal { run, origin, .. }: &Journal) -> impl Iterator<Item = Kind> {
    let start = stored::Start {
        run_id: run.as_bytes().into(),
        source: plan.source.clone(),
        limits: Some(copy_limits!(plan.limits => stored::Limits)),
        max_output_tokens: plan.max_output_tokens,
        skip_input_validation: plan.skip_input_validation,
        began_unix_micros: origin.began.as_micros() as u64,
        seed: origin.seed.into(),
        zone: origin.place.zone.clone(),
        locale: origin.place.locale.clone(),
        rules: STORED_RULES.iter().find(|(_, rules)| *rules == plan.rules).map_or(0, |(number, _)| *number),
        can_approve: plan.can_approve,
    };
    let entries = plan.store.iter().map(|(key, json)| stored::StoreEntry { key: key.clone(), json: json.clone() });
    (std::iter::once(Kind::Start(start)))
        .chain(plan.tools.iter().map(tool).map(Kind::Tool))
        .chain(plan.upstream_tools.iter().map(tool).map(Kind::McpTool))
        .chain(entries.map(Kind::StoreEntry))
}

fn tool(tool: &DeclaredTool) -> stored::Tool {
    let DeclaredTool { name, namespace, description, kind, input_schema_json, output_schema_json, .. } = tool.clone();
    let kind = match kind {
        None => stored::ToolKind::Unspecified,
        Some(ToolKind::Function) => stored::ToolKind::Function,
        Some(ToolKind::Freeform) => stored::ToolKind::Freeform,
    };
    stored::Tool {
        name,
        namespace,
        description,
        kind: kind.into(),
        input_schema_json,
        output_schema_json,
        gives_mcp_results: tool.gives_mcp_results,
        script_name: tool.script_name.clone(),
        is_operation: tool.is_operation,
        read_only: tool.marks.read_only,
        destructive: tool.marks.destructive,
    }
}

pub fn call(call: &MadeCall) -> Kind {
    Kind::Call(stored::Call {
        invocation_id: call.invocation.as_bytes().into(),
        refused: call.state == CallState::Refused,
        needs_approval: call.state == CallState::Asking,
        deferred: call.state == CallState::Deferred,
    })
}

pub fn release(&Release { call, is_sent, is_approved, rest_of_cell }: &Release) -> Kind {
    Kind::Release(stored::Release { call, approved: is_approved, rest_of_cell, still_held: !is_sent })
}

pub fn step(step: &Step) -> Kind {
    match step.clone() {
        Step::Wake { timer } => Kind::Timer(timer),
        Step::Hold { time } => Kind::HeldMicros(time.as_micros() as u64),
        Step::Settle { call, result } => Kind::Settled(settled(call, result)),
    }
}

pub fn settled(call: u64, result: CallResult) -> stored::Settled {
    let (result, error_fields) = match result {
        CallResult::Json(json) => (settled::Result::Json(json), String::new()),
        CallResult::McpJson(json) => (settled::Result::McpJson(json), String::new()),
        CallResult::Error(message) => (settled::Result::Error(message), String::new()),
        CallResult::DetailedError { message, fields } => (settled::Result::Error(message), fields),
        CallResult::TooManyPending => (settled::Result::TooManyPending(true), String::new()),
    };
    stored::Settled { call, result: Some(result), error_fields }
}

pub fn fact(fact: &Fact) -> Kind {
    match fact.clone() {
        Fact::Clock(readings) => Kind::Clock(readings),
        Fact::Lookup(answer) => Kind::Lookup(answer),
    }
}
