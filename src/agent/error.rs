//! Why a request was not carried out, and why a turn failed.

use super::codex::Failure;
use crate::{
    app_server::{Rejection, RpcError},
    refusal::Refusal,
};

/// A code is passed on only if it is too short to be anything else.
const LONGEST_CODE: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the conversation has a running turn; wait for it, steer it or interrupt it")]
    Busy,
    #[error("the operator does not allow {0}")]
    Denied(String),
    #[error("{0} cannot change after a conversation's first turn; start a new conversation")]
    Fixed(&'static str),
    #[error("the conversation was stored in a format that this release cannot read")]
    UnknownFormat,
    #[error("the link to Codex is down; try again")]
    Unavailable,
    #[error(transparent)]
    Rpc(#[from] RpcError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    SafetyRefusal,
    RateLimit,
    UsageLimit,
    ContextWindow,
    ModelNotFound,
    Unauthorized,
    Upstream,
    InvalidOutput,
    Stalled,
    LinkLost,
    Rejected,
    Protocol,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TurnError {
    pub kind: ErrorKind,
    pub code: String,
    pub retryable: bool,
    pub outcome_unknown: bool,
    pub message: String,
}

impl TurnError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, code: String::new(), retryable: false, outcome_unknown: false, message: message.into() }
    }

    /// For a turn that may have had effects which nobody saw.
    pub fn unknown(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { outcome_unknown: true, ..Self::new(kind, message) }
    }

    pub(super) fn of_start(error: &RpcError, shows_text: bool) -> Self {
        match error {
            RpcError::Unknown(_) => Self::unknown(ErrorKind::LinkLost, error.to_string()),
            RpcError::NotSent(_) => Self { retryable: true, ..Self::new(ErrorKind::LinkLost, error.to_string()) },
            RpcError::Rejected(rejection) => Self {
                code: rejection.code.to_string(),
                retryable: is_passing(rejection),
                ..Self::new(ErrorKind::Rejected, if shows_text { rejection.message.clone() } else { error.to_string() })
            },
        }
    }

    pub(super) fn of_upstream(failure: &Failure, shows_text: bool) -> Self {
        let info = &failure.codex_error_info;
        let (name, details) =
            info.as_object().and_then(|object| object.iter().next()).map(|(name, details)| (&**name, details)).unzip();
        let code = info
            .as_str()
            .or(name)
            .or(failure.code.as_str())
            .filter(|code| code.len() <= LONGEST_CODE)
            .unwrap_or_default();
        let words = code.to_lowercase().replace(['_', '-', ' '], "");
        let mentions = |parts: &[&str]| parts.iter().any(|part| words.contains(part));
        let http_status = details.and_then(|details| details["httpStatusCode"].as_u64());
        let (kind, retryable, summary) = match (code, http_status) {
            ("cyberPolicy" | "bioPolicy" | "misalignmentPolicyViolation", _) => {
                (ErrorKind::SafetyRefusal, false, "refused on grounds of policy")
            }
            _ if mentions(&["safety", "contentpolicy", "moderation", "refusal"]) => {
                (ErrorKind::SafetyRefusal, false, "refused on grounds of policy")
            }
            ("rateLimitExceeded", _) | (_, Some(429)) => {
                (ErrorKind::RateLimit, true, "is limiting the rate of requests")
            }
            _ if mentions(&["usagelimit", "spendlimit", "budgetexceeded"]) => {
                (ErrorKind::UsageLimit, false, "says that a quota is used up")
            }
            ("contextWindowExceeded", _) => (ErrorKind::ContextWindow, false, "says that the conversation is too long"),
            ("modelNotFound", _) => (ErrorKind::ModelNotFound, false, "has no such model"),
            ("unauthorized", _) | (_, Some(401 | 403)) => {
                (ErrorKind::Unauthorized, false, "does not accept Codex's credentials")
            }
            (_, Some(400..500)) => (ErrorKind::Upstream, false, "failed"),
            _ => (
                ErrorKind::Upstream,
                mentions(&["overloaded", "unavailable", "internalserver", "connection", "stream", "attempts"]),
                "failed",
            ),
        };
        let message =
            failure.message.clone().filter(|_| shows_text).unwrap_or_else(|| format!("the model's provider {summary}"));
        Self { code: code.into(), retryable, ..Self::new(kind, message) }
    }
}

/// Whether Codex's refusal may pass. Nearly all share one code, so only the text tells.
pub fn is_passing(rejection: &Rejection) -> bool {
    ["overloaded", "draining", "active writer", "ActiveTurn"].iter().any(|words| rejection.message.contains(words))
}
