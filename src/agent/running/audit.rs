//! Puts a turn on record, in the audit log and in the metrics.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use uuid::Uuid;

use crate::{
    admission::Caller,
    agent::events::{Status, TurnResult},
    calls::{Entry, Gate, Scope},
    host::Host,
    telemetry,
};

/// The kinds of items that stand for a use of one of Codex's own tools.
pub const OWN_TOOLS: [&str; 6] =
    ["commandExecution", "fileChange", "imageGeneration", "imageView", "mcpToolCall", "webSearch"];

pub fn gate(host: &Host, caller: &Caller, turn: Uuid) -> Gate {
    Gate::new(host.policy.clone(), caller.clone(), Scope::Turn(turn.to_string()))
}

/// Returns the word for the turn's outcome. `conversation` is its id in the ledger.
pub fn note_ending(gate: &Gate, conversation: &str, took: Duration, result: &TurnResult) -> &'static str {
    let (outcome, error) = match &result.status {
        Status::Completed => ("completed", None),
        Status::Failed(error) => ("failed", Some(error.kind)),
        Status::Canceled => ("cancelled", None),
    };
    telemetry::count_callers_turn(gate.caller.name(), outcome);
    let usage = result.usage.unwrap_or_default();
    let tokens = [
        ("input", usage.input_tokens),
        ("cached_input", usage.cached_input_tokens),
        ("output", usage.output_tokens),
        ("reasoning_output", usage.reasoning_output_tokens),
    ];
    for (kind, count) in tokens {
        telemetry::count_tokens(kind, count);
        telemetry::count_callers_tokens(gate.caller.name(), kind, count);
    }
    if let Some(audit) = &gate.policy.audit {
        let tokens =
            tokens.into_iter().chain([("total", usage.total_tokens)]).map(|(kind, count)| (kind.into(), count.into()));
        let more = [
            ("conversation_sha256", json!(conversation.split_once('/').map(|(_, digest)| digest))),
            ("model", json!(Some(&result.model).filter(|model| !model.is_empty()))),
            ("error", json!(error)),
            ("tokens", Value::Object(tokens.collect())),
        ];
        let entry = Entry {
            event: "turn",
            scope: Some(&gate.scope),
            outcome,
            duration_ms: Some(took.as_micros() as f64 / 1000.0),
            more: more
                .into_iter()
                .filter(|(_, value)| !value.is_null())
                .map(|(name, value)| (name.into(), value))
                .collect(),
            ..Entry::default()
        };
        audit.note(&gate.caller, &entry);
    }
    outcome
}

/// Notes a completed item, if it stands for a use of one of Codex's own tools.
pub fn note_item(gate: &Gate, id: &str, kind: &str, json: &str) {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Use {
        status: Value,
        server: Value,
        tool: Value,
        duration_ms: Value,
        #[serde(alias = "changes", alias = "arguments", alias = "query", alias = "path")]
        command: Option<Box<RawValue>>,
    }
    if !OWN_TOOLS.contains(&kind) {
        return;
    }
    let used: Use = serde_json::from_str(json).unwrap_or_default();
    let tool = match used.server.as_str().zip(used.tool.as_str()) {
        Some((server, tool)) => format!("codex:{server}/{tool}"),
        None => format!("codex:{kind}"),
    };
    let outcome = ["failed", "declined"].into_iter().find(|&status| used.status == status).unwrap_or("completed");
    telemetry::count_callers_call(gate.caller.name(), &tool, outcome);
    let (input, duration_ms) = (used.command.as_deref().map(RawValue::get), used.duration_ms.as_f64());
    note(
        gate,
        Entry { event: "call", execution: Some(id), tool: Some(tool), outcome, duration_ms, input, ..Entry::default() },
    );
}

/// Notes the answer to one of Codex's own approval requests. `item` also names the line of the action itself.
pub fn note_decision(gate: &Gate, approval: Uuid, item: Option<&str>, outcome: &'static str) {
    let invocation = Some(approval.to_string());
    note(gate, Entry { event: "decision", execution: item, invocation, outcome, ..Entry::default() });
}

fn note(gate: &Gate, entry: Entry<'_>) {
    if let Some(audit) = &gate.policy.audit {
        audit.note(&gate.caller, &Entry { scope: Some(&gate.scope), ..entry });
    }
}
