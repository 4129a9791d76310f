//! What callers are told of a turn.

use uuid::Uuid;

use super::{
    codex::{TurnInfo, Usage},
    error::{ErrorKind, TurnError},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Started {
        turn: Uuid,
        steered: bool,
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
    /// A tool call or approval that needs no answer any more.
    Withdrawn(Uuid),
    Retrying(TurnError),
    Rerouted {
        from: String,
        to: String,
    },
    Result(TurnResult),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApprovalKind {
    Command,
    FileChange,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Status {
    Completed,
    Failed(TurnError),
    Canceled,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TurnResult {
    pub status: Status,
    pub text: String,
    pub output_json: Option<String>,
    pub usage: Option<Usage>,
    pub model: String,
}

impl Event {
    pub(super) fn bytes(&self) -> usize {
        const OVERHEAD: usize = 256;
        OVERHEAD
            + match self {
                Self::TextDelta { text, .. }
                | Self::Item { json: text, .. }
                | Self::ToolCall { input: Some(text), .. } => text.len(),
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
            Some("interrupted" | "canceled") => Self::Canceled,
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
    pub(super) fn bare(status: Status) -> Self {
        Self { status, text: String::new(), output_json: None, usage: None, model: String::new() }
    }

    pub(super) fn from_history(turn: &TurnInfo, shows_text: bool) -> Self {
        let status = match Status::of(turn, None, shows_text) {
            // That is how a turn reads whose Codex was killed.
            Status::Canceled if turn.completed_at.is_null() => {
                Status::Failed(TurnError::unknown(ErrorKind::LinkLost, "Codex stopped during the turn"))
            }
            status => status,
        };
        Self { text: turn.final_text().unwrap_or_default(), ..Self::bare(status) }
    }
}
