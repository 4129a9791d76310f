//! Turns the session's types into responses.

use std::time::Duration;

use prost::Message;

use crate::{
    content::{BUDGETED_ERROR_BYTES, Content, Detail, abridge},
    grpc::v1,
    limits::{ENVELOPE_BYTES, SessionLimits},
    sandbox::frame::{Failure, FailureKind},
    session::{Call, Outcome, State},
    tools::{Definition, ToolKind},
};

pub fn opened(in_force: &SessionLimits, unavailable_mcp_servers: Vec<String>) -> v1::SessionOpened {
    v1::SessionOpened {
        limits: Some(limits(in_force)),
        message_bytes: in_force.message_bytes as u64,
        unavailable_mcp_servers,
    }
}

pub fn limits(limits: &SessionLimits) -> v1::Limits {
    let (bytes, count) = (|bytes| Some(bytes as u64), |count| Some(u32::try_from(count).unwrap_or(u32::MAX)));
    let millis = |time: Duration| Some(time.as_millis().try_into().unwrap_or(u64::MAX));
    v1::Limits {
        memory_bytes: bytes(limits.memory_bytes),
        cpu_time_ms: millis(limits.cpu_time),
        wall_time_ms: millis(limits.wall_time),
        output_bytes: bytes(limits.output_bytes),
        pending_calls: count(limits.pending_calls),
        pending_bytes: bytes(limits.pending_bytes),
        store_bytes: bytes(limits.store_bytes),
        open_cells: count(limits.open_cells),
    }
}

fn kind(kind: ToolKind) -> i32 {
    match kind {
        ToolKind::Function => v1::ToolKind::Function.into(),
        ToolKind::Freeform => v1::ToolKind::Freeform.into(),
    }
}

pub fn tool(Definition { tool, listing, schemas, .. }: Definition) -> v1::Tool {
    let schemas = schemas.unwrap_or_default();
    v1::Tool {
        name: tool.name,
        namespace: tool.namespace.unwrap_or_default(),
        description: listing.description,
        kind: kind(tool.kind),
        input_schema_json: schemas.input.clone(),
        output_schema_json: schemas.output.clone(),
        gives_mcp_results: schemas.gives_mcp_result,
    }
}

pub fn call(call: &Call) -> v1::ToolCall {
    v1::ToolCall {
        invocation_id: call.invocation.to_string(),
        execution_id: call.execution.id.to_string(),
        cell_id: call.execution.cell.to_string(),
        sequence: call.sequence,
        name: call.tool.name.clone(),
        namespace: call.tool.namespace.clone().unwrap_or_default(),
        kind: kind(call.tool.kind),
        input_json: call.input.as_deref().map(Into::into),
        closed: false,
        answered_by_host: call.tool.is_mcp,
    }
}

pub fn outcome(cell_id: String, outcome: Outcome, limits: &SessionLimits) -> v1::Outcome {
    let Outcome { execution, state, output, budget, duration, usage } = outcome;
    let mut encoded = v1::Outcome {
        execution_id: execution.map(|execution| execution.id.to_string()).unwrap_or_default(),
        cell_id,
        content: output.render(budget).into_iter().map(content).collect(),
        duration: duration.try_into().ok(),
        usage: Some(v1::Usage {
            cpu_time: usage.cpu_time.try_into().ok(),
            peak_memory_bytes: usage.peak_memory_bytes as u64,
            tool_calls: usage.calls,
            dropped_notifications: usage.dropped_notifications,
        }),
        ..Default::default()
    };
    let state = match state {
        State::Finished { result, held } => {
            encoded.buffered_for = held.try_into().ok();
            encoded.error = result.err().map(error);
            if encoded.error.is_some() { v1::CellState::Failed } else { v1::CellState::Completed }
        }
        State::Pending(calls) => {
            let room = limits.message_bytes.saturating_sub(encoded.encoded_len() + ENVELOPE_BYTES);
            encoded.pending_calls = pending_calls(calls, room);
            v1::CellState::Pending
        }
        State::Yielded => v1::CellState::Yielded,
        State::Terminated => v1::CellState::Terminated,
        State::Missing => v1::CellState::Missing,
    };
    encoded.set_state(state);
    encoded
}

/// Lists every call, and as many of their inputs as there is room for.
fn pending_calls(mut calls: Vec<Call>, room: usize) -> Vec<v1::ToolCall> {
    const FRAMING_BYTES: usize = 16;
    let inputs: Vec<_> = calls.iter_mut().map(|call| call.input.take()).collect();
    let mut listed: Vec<_> = calls.iter().map(call).collect();
    let mut room = room.saturating_sub(listed.iter().map(|call| call.encoded_len() + FRAMING_BYTES).sum());
    for (call, input) in listed.iter_mut().zip(inputs) {
        let Some(left) = room.checked_sub(input.as_deref().map_or(0, str::len)) else { break };
        (room, call.input_json) = (left, input.as_deref().map(Into::into));
    }
    listed
}

fn content(item: Content) -> v1::Content {
    let item = match item {
        Content::Text(text) => v1::content::Item::Text(text),
        Content::Audio { url } => v1::content::Item::Audio(v1::Audio { url }),
        Content::Image { url, detail } => {
            let detail = match detail {
                Detail::Auto => v1::ImageDetail::Auto,
                Detail::Low => v1::ImageDetail::Low,
                Detail::High => v1::ImageDetail::High,
                Detail::Original => v1::ImageDetail::Original,
            };
            v1::content::Item::Image(v1::Image { url, detail: detail.into() })
        }
    };
    v1::Content { item: Some(item) }
}

fn error(Failure { kind, message }: Failure) -> v1::CellError {
    let kind = match kind {
        FailureKind::Syntax => v1::CellErrorKind::Syntax,
        FailureKind::Exception => v1::CellErrorKind::Exception,
        FailureKind::Memory => v1::CellErrorKind::MemoryLimit,
        FailureKind::Cpu => v1::CellErrorKind::CpuLimit,
        FailureKind::WallTime => v1::CellErrorKind::WallTimeLimit,
        FailureKind::Output => v1::CellErrorKind::OutputLimit,
        FailureKind::Store => v1::CellErrorKind::StoreLimit,
        FailureKind::Stalled => v1::CellErrorKind::Stalled,
        FailureKind::Continuation => v1::CellErrorKind::ContinuationLimit,
        // A real divergence is a status, so this one is a lie of the process.
        FailureKind::Crashed | FailureKind::Diverged => v1::CellErrorKind::Crashed,
        FailureKind::Unavailable => v1::CellErrorKind::Unavailable,
        FailureKind::Stopped => v1::CellErrorKind::Stopped,
    };
    v1::CellError { kind: kind.into(), message: abridge(message, BUDGETED_ERROR_BYTES, "…") }
}
