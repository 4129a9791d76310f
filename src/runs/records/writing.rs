//! The parts of a run as stored records.

use cellhost_catalog::ToolKind;
use cellhost_frames::{CallResult, Fact};

use super::{
    STORED_DELIVERIES, STORED_RULES,
    stored::{self, record::Kind, settled},
};
use crate::{
    admission::{DeclaredTool, copy_limits},
    calls::CallState,
    runs::plan::Plan,
    session::{Journal, Load, MadeCall, Release, Step},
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
        session_id: plan.session_id.clone(),
    };
    let entries = plan.store.iter().map(|(key, json)| stored::StoreEntry { key: key.clone(), json: json.clone() });
    let modules =
        plan.modules.iter().map(|(name, source)| stored::Module { name: name.clone(), source: source.clone() });
    (std::iter::once(Kind::Start(start)))
        .chain(plan.tools.iter().map(tool).map(Kind::Tool))
        .chain(plan.upstream_tools.iter().map(tool).map(Kind::McpTool))
        .chain(entries.map(Kind::StoreEntry))
        .chain(modules.map(Kind::Module))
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
        ask: tool.marks.ask,
    }
}

pub fn call(call: &MadeCall) -> Kind {
    Kind::Call(stored::Call {
        invocation_id: call.invocation.as_bytes().into(),
        refused: call.state == CallState::Refused,
        needs_approval: call.state == CallState::Asking,
        deferred: matches!(call.state, CallState::Deferred | CallState::Queued),
        reused: call.reused.map(|place| place as u32),
    })
}

pub fn release(&Release { call, state, is_approved, rest_of_cell }: &Release) -> Kind {
    let (still_held, needs_approval) = (state != CallState::Sent, state == CallState::Asking);
    Kind::Release(stored::Release { call, approved: is_approved, rest_of_cell, still_held, needs_approval })
}

pub fn load(Load { key, json }: &Load) -> Kind {
    Kind::Load(stored::Load { key: key.to_string(), json: json.as_deref().map(Into::into) })
}

pub fn step(step: &Step) -> Kind {
    match step.clone() {
        Step::Wake { timer } => Kind::Timer(timer),
        Step::Hold { time } => Kind::HeldMicros(time.as_micros() as u64),
        Step::Settle { call, result } => Kind::Settled(settled(call, result)),
    }
}

pub fn settled(call: u64, result: CallResult) -> stored::Settled {
    let mut stored = stored::Settled { call, ..Default::default() };
    stored.result = Some(match result {
        CallResult::Json(json) => settled::Result::Json(json),
        CallResult::McpJson(json) => settled::Result::McpJson(json),
        CallResult::Http(json, head) => {
            stored.http_head = serde_json::to_string(&head).unwrap_or_default();
            settled::Result::Json(json)
        }
        CallResult::Failed(error) => {
            let delivery = STORED_DELIVERIES.into_iter().find(|(_, known)| *known == error.delivery);
            stored.delivery = delivery.map_or(0, |(stored, _)| stored.into());
            stored.error_fields = error.fields.unwrap_or_default();
            settled::Result::Error(error.message)
        }
    });
    stored
}

pub fn fact(fact: &Fact) -> Kind {
    match fact.clone() {
        Fact::Clock(readings) => Kind::Clock(readings),
        Fact::Lookup(answer) => Kind::Lookup(answer),
    }
}
