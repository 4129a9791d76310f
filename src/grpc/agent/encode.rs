//! Turns the agent's types into responses and statuses.

use std::sync::Arc;

use tonic::Code;

use crate::{
    agent::{
        AgentError, ApprovalKind, Approvals, Description, Entry, ErrorKind, Event, Feature, Page, SandboxMode, Status,
        TurnError, TurnResult, Usage, is_passing,
    },
    app_server::RpcError,
    grpc::{status::status, v1},
};

pub fn error_status(error: AgentError, shows_text: bool) -> tonic::Status {
    let mut message = error.to_string();
    let (code, reason) = match error {
        AgentError::Refused(refusal) => return refusal.into(),
        AgentError::Busy => (Code::Aborted, "CONVERSATION_BUSY"),
        AgentError::Denied(_) => (Code::PermissionDenied, "NOT_ALLOWED"),
        AgentError::Fixed(_) => (Code::FailedPrecondition, "CONVERSATION_FIXED"),
        AgentError::UnknownFormat => (Code::FailedPrecondition, "UNKNOWN_FORMAT"),
        AgentError::Unavailable | AgentError::Rpc(RpcError::NotSent(_)) => (Code::Unavailable, "LINK_DOWN"),
        AgentError::Rpc(RpcError::Unknown(_)) => (Code::Unknown, "OUTCOME_UNKNOWN"),
        AgentError::Rpc(RpcError::Rejected(rejection)) => {
            if shows_text {
                message = format!("{message}: {:.2000}", rejection.message);
            }
            (if is_passing(&rejection) { Code::Unavailable } else { Code::FailedPrecondition }, "CODEX_REFUSED")
        }
    };
    status(code, reason, message)
}

pub fn entry(Entry { sequence, event, closed }: Entry) -> v1::RunTurnResponse {
    use v1::run_turn_response::Event as Wire;
    let event = match Arc::unwrap_or_clone(event) {
        Event::Started { turn, steered } => Wire::Started(v1::TurnStarted { turn_id: turn.to_string(), steered }),
        Event::TextDelta { item, text } => Wire::TextDelta(v1::TextDelta { item_id: item, text }),
        Event::Item { id, kind, completed, json } => Wire::Item(v1::TurnItem { id, kind, completed, json }),
        Event::ToolCall { id, sequence, name, namespace, input } => Wire::ToolCall(v1::ToolCall {
            invocation_id: id.to_string(),
            sequence,
            name,
            namespace,
            kind: v1::ToolKind::Function.into(),
            input_json: input,
            closed,
            ..Default::default()
        }),
        Event::Approval { id, kind, item, command, reason, json } => {
            let kind = match kind {
                ApprovalKind::Command => v1::ApprovalKind::Command,
                ApprovalKind::FileChange => v1::ApprovalKind::FileChange,
            };
            let approval_id = id.to_string();
            Wire::ApprovalRequest(v1::ApprovalRequest {
                approval_id,
                kind: kind.into(),
                item_id: item,
                command,
                reason,
                json,
                closed,
            })
        }
        Event::Withdrawn(id) => {
            Wire::ToolCallCancelled(v1::ToolCallCancelled { invocation_id: id.to_string(), ..Default::default() })
        }
        Event::Retrying(cause) => Wire::Retrying(error(cause)),
        Event::Rerouted { from, to } => Wire::Rerouted(v1::Rerouted { from_model: from, to_model: to }),
        Event::Result(ending) => Wire::Result(result(ending)),
    };
    v1::RunTurnResponse { sequence, event: Some(event) }
}

pub fn result(TurnResult { status, text, output_json, usage: used, model }: TurnResult) -> v1::TurnResult {
    let (status, cause) = match status {
        Status::Completed => (v1::TurnStatus::Completed, None),
        Status::Failed(cause) => (v1::TurnStatus::Failed, Some(error(cause))),
        Status::Canceled => (v1::TurnStatus::Canceled, None),
    };
    v1::TurnResult {
        status: status.into(),
        text,
        output_json: output_json.unwrap_or_default(),
        usage: used.map(usage),
        model,
        error: cause,
    }
}

fn usage(usage: Usage) -> v1::TokenUsage {
    v1::TokenUsage {
        input_tokens: usage.input_tokens,
        cached_input_tokens: usage.cached_input_tokens,
        cache_write_input_tokens: usage.cache_write_input_tokens,
        output_tokens: usage.output_tokens,
        reasoning_output_tokens: usage.reasoning_output_tokens,
        total_tokens: usage.total_tokens,
    }
}

fn error(TurnError { kind, code, retryable, outcome_unknown, message }: TurnError) -> v1::TurnError {
    use v1::TurnErrorKind as Wire;
    let kind = match kind {
        ErrorKind::SafetyRefusal => Wire::SafetyRefusal,
        ErrorKind::RateLimit => Wire::RateLimit,
        ErrorKind::UsageLimit => Wire::UsageLimit,
        ErrorKind::ContextWindow => Wire::ContextWindow,
        ErrorKind::ModelNotFound => Wire::ModelNotFound,
        ErrorKind::Unauthorized => Wire::Unauthorized,
        ErrorKind::Upstream => Wire::Upstream,
        ErrorKind::InvalidOutput => Wire::InvalidOutput,
        ErrorKind::Stalled => Wire::Stalled,
        ErrorKind::LinkLost => Wire::LinkLost,
        ErrorKind::Rejected => Wire::Rejected,
        ErrorKind::Protocol => Wire::Protocol,
    };
    v1::TurnError { kind: kind.into(), code, retryable, outcome_unknown, message }
}

pub fn description(
    Description { thread, settings, running_turn, is_loaded }: Description,
) -> v1::GetConversationResponse {
    let has = |feature| Some(settings.features.contains(&feature));
    let sandbox = match settings.sandbox {
        SandboxMode::ReadOnly => v1::SandboxMode::ReadOnly,
        SandboxMode::WorkspaceWrite => v1::SandboxMode::WorkspaceWrite,
        SandboxMode::DangerFullAccess => v1::SandboxMode::DangerFullAccess,
    };
    let approvals = match settings.approvals {
        Approvals::Never => v1::ApprovalPolicy::Never,
        Approvals::OnRequest => v1::ApprovalPolicy::OnRequest,
        Approvals::Untrusted => v1::ApprovalPolicy::Untrusted,
    };
    let settings = v1::TurnSettings {
        shell: has(Feature::Shell),
        web_search: has(Feature::WebSearch),
        goals: has(Feature::Goals),
        view_image: has(Feature::ViewImage),
        model: settings.model.unwrap_or_default(),
        effort: settings.effort.unwrap_or_default(),
        cwd: settings.cwd.unwrap_or_default().to_string_lossy().into(),
        instructions: settings.instructions.unwrap_or_default(),
        sandbox: sandbox.into(),
        approvals: approvals.into(),
    };
    let running_turn_id = running_turn.map(|id| id.to_string()).unwrap_or_default();
    v1::GetConversationResponse { thread_id: thread, settings: Some(settings), running_turn_id, loaded: is_loaded }
}

pub fn page(page: Page) -> v1::ListTurnsResponse {
    let turns = page.turns.into_iter().map(|turn| v1::PastTurn {
        turn_id: turn.id.map(|id| id.to_string()).unwrap_or_default(),
        prompt: turn.prompt,
        result: Some(turn.result.map(result).unwrap_or_default()),
    });
    v1::ListTurnsResponse { turns: turns.collect(), next_page_token: page.next_token }
}
