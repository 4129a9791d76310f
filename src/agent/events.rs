//! What callers are told of a turn. The ledger holds these types as JSON, so their names must stay.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    codex::TurnInfo,
    error::{ErrorKind, TurnError},
};
use crate::app_server::Usage;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Started {
        turn: Uuid,
        arrival: Arrival,
    },
    ReasoningDelta {
        item: String,
        text: String,
    },
    Script {
        id: String,
        source: String,
    },
    ScriptOutput {
        id: String,
        text: String,
        finished: bool,
        error: String,
    },
    TextDelta {
        item: String,
        text: String,
    },
    Item {
        id: String,
        kind: String,
        completed: bool,
        json: String,
    },
    ToolCall {
        id: Uuid,
        item: String,
        sequence: u64,
        name: String,
        namespace: String,
        input: Option<String>,
    },
    Approval {
        id: Uuid,
        kind: ApprovalKind,
        item: String,
        command: String,
        reason: String,
        json: String,
    },
    /// The operator's rules require an approval for a call that the host would send.
    ToolApproval {
        id: Uuid,
        item: String,
        tool: String,
        input: String,
        undeclared_keys: Vec<String>,
    },
    /// A tool call or approval that needs no answer any more.
    Withdrawn(Uuid),
    Retrying(TurnError),
    Rerouted {
        from: String,
        to: String,
    },
    Result(TurnResult),
}

/// How a request came to its turn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arrival {
    pub steered: bool,
    pub repeated: bool,
    pub queued: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalKind {
    Command,
    FileChange,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Completed,
    Failed(TurnError),
    Canceled,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TurnResult {
    pub status: Status,
    pub text: String,
    pub output_json: Option<String>,
    pub usage: Option<Usage>,
    pub model: String,
}

impl Event {
    /// The id of the tool call or approval that the event asks the caller to answer.
    pub(super) fn question(&self) -> Option<Uuid> {
        match *self {
            Self::ToolCall { id, .. } | Self::Approval { id, .. } | Self::ToolApproval { id, .. } => Some(id),
            _ => None,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        const OVERHEAD: usize = 256;
        OVERHEAD
            + match self {
                Self::TextDelta { text, .. }
                | Self::ReasoningDelta { text, .. }
                | Self::Script { source: text, .. }
                | Self::ToolApproval { input: text, .. }
                | Self::Item { json: text, .. }
                | Self::ToolCall { input: Some(text), .. } => text.len(),
                Self::ScriptOutput { text, error, .. } => text.len() + error.len(),
                Self::Approval { json, .. } => 2 * json.len(),
                Self::Retrying(error) => error.message.len(),
                Self::Result(result) => 2 * result.text.len(),
                Self::Started { .. } | Self::ToolCall { .. } | Self::Withdrawn(_) | Self::Rerouted { .. } => 0,
            }
    }
}

impl Status {
    /// The status of a turn that Codex says has ended. `cause` is the error that preceded that, if any.
    pub(super) fn of(turn: &TurnInfo, cause: Option<TurnError>, shows_text: bool) -> Self {
        match turn.status.as_str() {
            Some("completed") => Self::Completed,
            Some("interrupted") => Self::Canceled,
            Some("failed") => Self::Failed(match (&turn.error, cause) {
                (Some(failure), None) => TurnError::of_upstream(failure, shows_text),
                (Some(failure), Some(_)) if !failure.codex_error_info.is_null() => {
                    TurnError::of_upstream(failure, shows_text)
                }
                (_, cause) => {
                    cause.unwrap_or_else(|| TurnError::new(ErrorKind::Upstream, "the turn failed without a reason"))
                }
            }),
            _ => Self::Failed(TurnError::unknown(
                ErrorKind::Protocol,
                "Codex ended the turn with a status that is unknown here",
            )),
        }
    }
}

impl TurnResult {
    pub fn bare(status: Status) -> Self {
        Self { status, text: String::new(), output_json: None, usage: None, model: String::new() }
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        matches!(&self.status, Status::Failed(error) if error.outcome_unknown)
    }

    pub(super) fn from_history(turn: &TurnInfo, shows_text: bool) -> Self {
        let status = match Status::of(turn, None, shows_text) {
            // In history, a turn whose Codex was killed appears as canceled, with no completion time.
            Status::Canceled if turn.completed_at.is_null() => {
                Status::Failed(TurnError::unknown(ErrorKind::LinkLost, "Codex stopped during the turn"))
            }
            status => status,
        };
        Self { text: turn.final_text().unwrap_or_default(), ..Self::bare(status) }
    }
}
