//! What a turn reports.

use crate::client::pb;

/// Something that happened in a turn. Tool calls and approvals go to their handlers instead.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum TurnEvent {
    /// More of a message. After a retry the text starts again, under a new item id.
    #[non_exhaustive]
    TextDelta {
        /// The message's item.
        item_id: String,
        /// The new text.
        text: String,
    },
    /// More of a summary of the model's reasoning.
    #[non_exhaustive]
    ReasoningDelta {
        /// The summary's item.
        item_id: String,
        /// The new text.
        text: String,
    },
    /// The model started a script.
    #[non_exhaustive]
    Script {
        /// Names the script in later events.
        id: String,
        /// The JavaScript.
        source: String,
    },
    /// The model was given output of a script.
    #[non_exhaustive]
    ScriptOutput {
        /// The script.
        id: String,
        /// What it has printed since its last output.
        text: String,
        /// False if the script is still running.
        finished: bool,
        /// Set if the script failed.
        error: Option<String>,
    },
    /// Something that the agent did or said.
    #[non_exhaustive]
    Item {
        /// Codex's type, such as `webSearch`.
        kind: String,
        /// False when the item begins.
        completed: bool,
        /// The whole item.
        json: String,
    },
    /// The provider failed, and Codex is trying again.
    Retrying(TurnError),
    /// The provider switched to another model.
    #[non_exhaustive]
    Rerouted {
        /// The model that answers.
        to_model: String,
    },
    /// The last event.
    Ended(TurnResult),
}

/// How a turn ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TurnResult {
    /// The ending.
    pub status: TurnStatus,
    /// The agent's last complete message.
    pub text: String,
    /// With an output schema, the text as checked JSON.
    pub output: Option<serde_json::Value>,
    /// This turn's tokens, if they are known.
    pub usage: Option<TokenUsage>,
    /// The model that really answered.
    pub model: String,
}

/// The endings of a turn.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TurnStatus {
    /// The agent finished.
    Completed,
    /// The turn failed.
    Failed(TurnError),
    /// The turn was interrupted.
    Canceled,
}

/// The tokens of one turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TokenUsage {
    /// All input.
    pub input: u64,
    /// The input that was read from a cache.
    pub cached_input: u64,
    /// All output.
    pub output: u64,
    /// The output that was reasoning.
    pub reasoning_output: u64,
}

/// Why a turn failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct TurnError {
    /// The cause, for programs.
    pub kind: TurnErrorKind,
    /// Codex's own code, if it gave one.
    pub code: String,
    /// A new turn with the same input may succeed later.
    pub retryable: bool,
    /// The turn may have run in part or in whole.
    pub outcome_unknown: bool,
    /// The cause, for people.
    pub message: String,
}

/// The causes of a turn's failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TurnErrorKind {
    /// The provider refused on grounds of policy.
    SafetyRefusal,
    /// Too many requests for now.
    RateLimit,
    /// A quota is used up.
    UsageLimit,
    /// The conversation no longer fits the model.
    ContextWindow,
    /// The provider has no such model.
    ModelNotFound,
    /// The provider does not accept Codex's credentials.
    Unauthorized,
    /// Any other failure of the provider or of Codex.
    Upstream,
    /// The final text does not match the output schema.
    InvalidOutput,
    /// Codex was silent for too long.
    Stalled,
    /// Codex died or could not be reached.
    LinkLost,
    /// Codex refused to start the turn.
    Rejected,
    /// Codex sent a message that breaks its protocol.
    Protocol,
    /// A cause that this client does not know.
    Other,
}

impl TurnEvent {
    /// `None` for an event that is not only for reading.
    pub(super) fn from_wire(event: pb::run_turn_response::Event) -> Option<Self> {
        use pb::run_turn_response::Event;
        Some(match event {
            Event::TextDelta(pb::TextDelta { item_id, text }) => Self::TextDelta { item_id, text },
            Event::ReasoningDelta(pb::TextDelta { item_id, text }) => Self::ReasoningDelta { item_id, text },
            Event::Script(pb::Script { id, source }) => Self::Script { id, source },
            Event::ScriptOutput(pb::ScriptOutput { id, text, finished, error }) => {
                Self::ScriptOutput { id, text, finished, error: super::conversation::unless_empty(error) }
            }
            Event::Item(pb::TurnItem { kind, completed, json, .. }) => Self::Item { kind, completed, json },
            Event::Retrying(error) => Self::Retrying(TurnError::from_wire(error)),
            Event::Rerouted(rerouted) => Self::Rerouted { to_model: rerouted.to_model },
            _ => return None,
        })
    }
}

impl TokenUsage {
    pub(super) fn from_wire(usage: pb::TokenUsage) -> Self {
        Self {
            input: usage.input_tokens,
            cached_input: usage.cached_input_tokens,
            output: usage.output_tokens,
            reasoning_output: usage.reasoning_output_tokens,
        }
    }
}

impl TurnResult {
    pub(super) fn from_wire(result: pb::TurnResult) -> Self {
        let status = match result.status() {
            pb::TurnStatus::Completed => TurnStatus::Completed,
            pb::TurnStatus::Canceled => TurnStatus::Canceled,
            pb::TurnStatus::Failed | pb::TurnStatus::Unspecified => {
                TurnStatus::Failed(TurnError::from_wire(result.error.unwrap_or_default()))
            }
        };
        let usage = result.usage.map(TokenUsage::from_wire);
        Self {
            status,
            text: result.text,
            output: serde_json::from_str(&result.output_json).ok(),
            usage,
            model: result.model,
        }
    }
}

impl TurnError {
    pub(super) fn from_wire(error: pb::TurnError) -> Self {
        use pb::TurnErrorKind as Wire;
        let kind = match error.kind() {
            Wire::Unspecified => TurnErrorKind::Other,
            Wire::SafetyRefusal => TurnErrorKind::SafetyRefusal,
            Wire::RateLimit => TurnErrorKind::RateLimit,
            Wire::UsageLimit => TurnErrorKind::UsageLimit,
            Wire::ContextWindow => TurnErrorKind::ContextWindow,
            Wire::ModelNotFound => TurnErrorKind::ModelNotFound,
            Wire::Unauthorized => TurnErrorKind::Unauthorized,
            Wire::Upstream => TurnErrorKind::Upstream,
            Wire::InvalidOutput => TurnErrorKind::InvalidOutput,
            Wire::Stalled => TurnErrorKind::Stalled,
            Wire::LinkLost => TurnErrorKind::LinkLost,
            Wire::Rejected => TurnErrorKind::Rejected,
            Wire::Protocol => TurnErrorKind::Protocol,
        };
        Self {
            kind,
            code: error.code,
            retryable: error.retryable,
            outcome_unknown: error.outcome_unknown,
            message: error.message,
        }
    }
}
