//! Turns the session's types into responses.

use cellhost_catalog::{Route, ToolKind};
use cellhost_frames::{BUDGETED_ERROR_BYTES, Content, Detail, text::abridge};
use cellhost_sandbox::{Failure, FailureKind};
use prost::Message;

use crate::{
    admission::{AskedLimits, ENVELOPE_BYTES, SessionLimits, copy_limits},
    calls::{Approval, Call, CallRecord, CallState, CallStatus},
    grpc::v1,
    ledger::RunState,
    plumbing::{clock::FOREVER, heavy},
    runs::{Progress, Summary},
    session::{Outcome, State, media},
};

pub fn opened(in_force: &SessionLimits, unavailable_mcp_servers: Vec<String>, session_id: String) -> v1::SessionOpened {
    v1::SessionOpened {
        session_id,
        limits: Some(copy_limits!(AskedLimits::from(in_force) => v1::Limits)),
        message_bytes: in_force.message_bytes as u64,
        unavailable_mcp_servers,
    }
}

fn kind(kind: ToolKind) -> i32 {
    match kind {
        ToolKind::Function => v1::ToolKind::Function.into(),
        ToolKind::Freeform => v1::ToolKind::Freeform.into(),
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
        input_json: call.input().map(Into::into),
        undeclared_keys: call.undeclared_keys.clone(),
        closed: false,
        answered_by_host: call.tool.route == Route::Upstream,
        needs_approval: call.state == CallState::Asking,
        repeated: call.is_repeated,
        approved: call.approval == Approval::Given,
    }
}

pub fn call_records(records: &[CallRecord]) -> Vec<v1::CallRecord> {
    let encoded = records.iter().map(|record| {
        let status = match record.status {
            CallStatus::NotSent => v1::CallStatus::NotSent,
            CallStatus::Unknown => v1::CallStatus::Unknown,
            CallStatus::Failed => v1::CallStatus::Failed,
            CallStatus::Succeeded => v1::CallStatus::Succeeded,
        };
        v1::CallRecord { call: Some(call(&record.call)), status: status.into() }
    });
    encoded.collect()
}

pub fn progress(Progress { outcome: mut last, store, sent }: Progress, limits: &SessionLimits) -> v1::ResumeResponse {
    v1::ResumeResponse {
        store,
        continuation: take_handle(&mut last),
        mcp_calls: sent.iter().map(call).collect(),
        ignored_results: last.ignored.iter().map(ToString::to_string).collect(),
        outcome: Some(heavy::run(last.bytes(), || outcome(cell_id(&last), *last, limits))),
    }
}

pub fn script_result(mut last: Outcome, limits: &SessionLimits) -> v1::ScriptResult {
    let items = std::mem::take(&mut last.output).render(last.budget.take());
    let items: Vec<_> = items.into_iter().map(media::in_base64).collect();
    let mut result = v1::ScriptResult {
        outcome: None,
        // The message also holds the output itself, which may take half of it.
        text: abridge(last.state.text_for_model(&items) + &last.calls_made, limits.message_bytes / 4, "…"),
        calls: call_records(&last.calls),
        continuation: take_handle(&mut last),
        ignored_results: last.ignored.iter().map(ToString::to_string).collect(),
        stored: Default::default(),
    };
    let stored = last.stored.iter().map(|(key, json)| (key.to_string(), json.to_string())).collect();
    last.output = items.into_iter().collect();
    let rest = SessionLimits { message_bytes: limits.message_bytes.saturating_sub(result.encoded_len()), ..*limits };
    result.outcome = Some(outcome(cell_id(&last), last, &rest));
    v1::ScriptResult { stored, ..result }
}

pub fn take_handle(outcome: &mut Outcome) -> Vec<u8> {
    outcome.handle.take().unwrap_or_default().into()
}

pub fn cell_id(outcome: &Outcome) -> String {
    outcome.execution.as_ref().map(|execution| execution.cell.to_string()).unwrap_or_default()
}

pub fn summary(Summary { run, calls }: Summary) -> v1::RunSummary {
    let state = match run.state {
        RunState::Running => v1::RunState::Running,
        RunState::Pending => v1::RunState::Pending,
        RunState::Completed => v1::RunState::Completed,
        RunState::Failed => v1::RunState::Failed,
    };
    let [create_time, update_time] =
        [run.created, run.updated].map(|time| std::time::UNIX_EPOCH.checked_add(time).map(Into::into));
    v1::RunSummary {
        run_id: run.run_id,
        state: state.into(),
        create_time,
        update_time,
        pending_calls: calls.iter().map(call).collect(),
    }
}

pub fn outcome(cell_id: String, outcome: Outcome, limits: &SessionLimits) -> v1::Outcome {
    let Outcome { execution, state, output, budget, duration, usage, next_timer, .. } = outcome;
    let mut encoded = v1::Outcome {
        execution_id: execution.map(|execution| execution.id.to_string()).unwrap_or_default(),
        cell_id,
        content: output.render(budget).into_iter().map(content).collect(),
        duration: duration.try_into().ok(),
        next_timer: next_timer.and_then(|delay| delay.min(FOREVER).try_into().ok()),
        usage: Some(v1::Usage {
            cpu_time: usage.cpu_time.try_into().ok(),
            peak_memory_bytes: usage.peak_memory_bytes as u64,
            tool_calls: usage.calls,
            dropped_notifications: usage.dropped_notifications,
        }),
        ..Default::default()
    };
    let is_suspended = matches!(state, State::Suspended(_));
    let state = match state {
        State::Finished { result, held } => {
            encoded.buffered_for = held.try_into().ok();
            encoded.error = result.err().map(error);
            if encoded.error.is_some() { v1::CellState::Failed } else { v1::CellState::Completed }
        }
        State::Pending(calls) | State::Suspended(calls) => {
            let room = limits.message_bytes.saturating_sub(encoded.encoded_len() + ENVELOPE_BYTES);
            encoded.pending_calls = pending_calls(calls, room);
            if is_suspended { v1::CellState::Suspended } else { v1::CellState::Pending }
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
        let Some(left) = room.checked_sub(input.as_ref().map_or(0, |input| input.len())) else { break };
        (room, call.input_json) = (left, input.map(|input| input.to_string()));
    }
    listed
}

pub fn content(item: Content) -> v1::Content {
    let note = matches!(item, Content::Note(_));
    let item = match item {
        Content::Text(text) | Content::Note(text) => v1::content::Item::Text(text),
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
    v1::Content { item: Some(item), note }
}

fn error(Failure { kind, message, .. }: Failure) -> v1::CellError {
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
        FailureKind::Crashed => v1::CellErrorKind::Crashed,
        FailureKind::Diverged => v1::CellErrorKind::ReplayDiverged,
        FailureKind::Unavailable => v1::CellErrorKind::Unavailable,
        FailureKind::Stopped => v1::CellErrorKind::Stopped,
    };
    v1::CellError { kind: kind.into(), message: abridge(message, BUDGETED_ERROR_BYTES, "…") }
}
