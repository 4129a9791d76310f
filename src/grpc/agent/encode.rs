//! Turns the agent's types into responses and statuses.

use std::sync::Arc;

use cellhost_frames::Limit;
use tonic::Code;

use crate::{
    admission::Refusal,
    agent::{
        AgentError, ApprovalKind, Approvals, Arrival, Description, Entry, ErrorKind, Event, Feature, Model, PastTurn,
        SandboxMode, Status, TurnError, TurnResult, is_passing,
    },
    app_server::{RpcError, Usage},
    grpc::{
        status::{reworded, status},
        v1,
    },
    ledger::turns::ListedConversation,
    rollout::{ItemKind, TranscriptItem},
};

const BROKEN_CONFIG: &str = "Codex cannot use its config on this host; the host's log has the cause";

pub fn error_status(error: AgentError, shows_text: bool) -> tonic::Status {
    let mut message = error.to_string();
    let (code, reason) = match error {
        AgentError::Refused(refusal @ Refusal::LedgerDown) => {
            return reworded(&refusal, "the ledger is not available; send the same request again".into());
        }
        AgentError::Refused(refusal @ Refusal::IdReused("request_id")) => {
            return reworded(&refusal, "this request_id has been used for another prompt; choose a new one".into());
        }
        AgentError::Refused(refusal) => return refusal.into(),
        AgentError::BudgetSpent { tokens, .. } => {
            // The details are those of any limit, but only this message can say when the budget renews.
            return reworded(&Refusal::Exhausted(Limit::CallerTokens(tokens)), message);
        }
        AgentError::History(_) => (Code::FailedPrecondition, "HISTORY_UNUSABLE"),
        AgentError::Busy => (Code::Aborted, "CONVERSATION_BUSY"),
        AgentError::FolderInUse => (Code::Aborted, "FOLDER_IN_USE"),
        AgentError::Denied(_) => (Code::PermissionDenied, "NOT_ALLOWED"),
        AgentError::Fixed(_) => (Code::FailedPrecondition, "CONVERSATION_FIXED"),
        AgentError::UnknownFormat => (Code::FailedPrecondition, "UNKNOWN_FORMAT"),
        AgentError::NotImported => (Code::Unavailable, "NOT_IMPORTED"),
        AgentError::Unavailable | AgentError::Rpc(RpcError::NotSent(_)) => (Code::Unavailable, "LINK_DOWN"),
        AgentError::Rpc(RpcError::Unknown(_)) => (Code::Unknown, "OUTCOME_UNKNOWN"),
        AgentError::Rpc(RpcError::Rejected(rejection)) => {
            if rejection.config_problem().is_some() {
                message = BROKEN_CONFIG.into();
            }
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
        Event::Started { turn, arrival: Arrival { steered, repeated, queued } } => {
            Wire::Started(v1::TurnStarted { turn_id: turn.to_string(), steered, repeated, queued })
        }
        Event::ReasoningDelta { item, text } => Wire::ReasoningDelta(v1::TextDelta { item_id: item, text }),
        Event::Script { id, source } => Wire::Script(v1::Script { id, source }),
        Event::ScriptOutput { id, text, finished, error } => {
            Wire::ScriptOutput(v1::ScriptOutput { id, text, finished, error })
        }
        Event::ToolApproval { id, item, tool, input, undeclared_keys } => Wire::ApprovalRequest(v1::ApprovalRequest {
            approval_id: id.to_string(),
            kind: v1::ApprovalKind::ToolCall.into(),
            item_id: item,
            tool,
            input_json: input,
            undeclared_keys,
            closed,
            ..Default::default()
        }),
        Event::TextDelta { item, text } => Wire::TextDelta(v1::TextDelta { item_id: item, text }),
        Event::Item { id, kind, completed, json } => Wire::Item(v1::TurnItem { id, kind, completed, json }),
        Event::ToolCall { id, sequence, name, namespace, input, .. } => Wire::ToolCall(v1::ToolCall {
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
                ..Default::default()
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
    Description { thread, settings, running_turn, queued_turns, is_loaded }: Description,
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
        base_instructions: settings.base_instructions.unwrap_or_default(),
        mcp_servers: settings.mcp_servers.into_iter().collect(),
    };
    let running_turn_id = running_turn.map(|id| id.to_string()).unwrap_or_default();
    v1::GetConversationResponse {
        thread_id: thread,
        settings: Some(settings),
        running_turn_id,
        loaded: is_loaded,
        queued_turn_ids: queued_turns.iter().map(ToString::to_string).collect(),
    }
}

pub fn page((turns, next_page_token): (Vec<PastTurn>, String)) -> v1::ListTurnsResponse {
    let turns = turns.into_iter().map(|turn| v1::PastTurn {
        turn_id: turn.id.map(|id| id.to_string()).unwrap_or_default(),
        prompt: turn.prompt,
        result: Some(turn.result.map(result).unwrap_or_default()),
        start_time: turn.began.map(Into::into),
        end_time: turn.ended.map(Into::into),
    });
    v1::ListTurnsResponse { turns: turns.collect(), next_page_token }
}

pub fn conversations((listed, next_page_token): (Vec<ListedConversation>, String)) -> v1::ListConversationsResponse {
    let conversations =
        listed.into_iter().map(|ListedConversation { name, created, updated, .. }| v1::ListedConversation {
            conversation: name,
            create_time: Some(created.into()),
            update_time: Some(updated.into()),
        });
    v1::ListConversationsResponse { conversations: conversations.collect(), next_page_token }
}

pub fn transcript((items, next_page_token): (Vec<TranscriptItem>, String)) -> v1::ListItemsResponse {
    v1::ListItemsResponse { items: items.into_iter().map(transcript_item).collect(), next_page_token }
}

fn transcript_item(item: TranscriptItem) -> v1::TranscriptItem {
    let kind = match item.kind {
        ItemKind::Prompt => v1::ItemKind::Prompt,
        ItemKind::Steer => v1::ItemKind::Steer,
        ItemKind::Message => v1::ItemKind::Message,
        ItemKind::Reasoning => v1::ItemKind::Reasoning,
        ItemKind::Script => v1::ItemKind::Script,
        ItemKind::ToolCall => v1::ItemKind::ToolCall,
        ItemKind::Usage => v1::ItemKind::Usage,
        ItemKind::Other => v1::ItemKind::Other,
    };
    v1::TranscriptItem {
        turn_id: item.turn.map(|id| id.to_string()).unwrap_or_default(),
        kind: kind.into(),
        id: item.id,
        text: item.text,
        tool: item.tool,
        input_json: item.input,
        output: item.output,
        error: item.error,
        start_time: item.began.map(Into::into),
        end_time: item.ended.map(Into::into),
        usage: item.usage.map(usage),
        model: item.model,
        json: item.json,
    }
}

pub fn models(models: Vec<Model>) -> v1::ListModelsResponse {
    let models = models.into_iter().map(|model| v1::Model {
        id: model.model,
        display_name: model.display_name,
        description: model.description,
        efforts: model.supported_reasoning_efforts.into_iter().map(|effort| effort.reasoning_effort).collect(),
        default_effort: model.default_reasoning_effort,
        is_default: model.is_default,
    });
    v1::ListModelsResponse { models: models.collect() }
}
