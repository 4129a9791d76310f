//! Why a request was not carried out, and why a turn failed.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::codex::Failure;
use crate::{
    admission::Refusal,
    app_server::{Rejection, RpcError},
    rollout::HistoryError,
};

/// An error code is passed on only up to this length, because a longer string might be free text rather than a code.
const LONGEST_CODE: usize = 64;

pub const BUDGET_CODE: &str = "tokenBudget";

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the conversation has a running turn; wait for it, steer it, queue behind it or interrupt it")]
    Busy,
    #[error(
        "another conversation is loaded with a writable cwd above or below this one, and the outer one has a shell; \
         close it first, or use folders that are not nested"
    )]
    FolderInUse,
    #[error("the operator does not allow {0}")]
    Denied(String),
    #[error("{0} cannot change after a conversation's first turn, unless if_changed is IF_CHANGED_UPDATE")]
    Fixed(&'static str),
    #[error(
        "the caller's budget of {tokens} tokens is used up; it renews at {}",
        humantime::format_rfc3339_seconds(*.renews)
    )]
    BudgetSpent { tokens: usize, renews: SystemTime },
    #[error("the conversation is as it was, but Codex's file of its history {0}")]
    History(&'static str),
    #[error("the conversation was stored in a format that this release cannot read")]
    UnknownFormat,
    #[error("the link to Codex is down; try again")]
    Unavailable,
    #[error("the host has not yet imported the conversations of an earlier release; its log has the cause")]
    NotImported,
    #[error(transparent)]
    Rpc(#[from] RpcError),
}

impl From<HistoryError> for AgentError {
    fn from(error: HistoryError) -> Self {
        match error {
            HistoryError::Unusable(problem) => Self::History(problem),
            HistoryError::Refused(refusal) => refusal.into(),
            HistoryError::Rpc(error) => error.into(),
        }
    }
}

/// Blames the tools if Codex has refused one. Its words then quote only what the tool's declaration says.
pub(super) fn explain_tools(error: RpcError) -> AgentError {
    match error {
        RpcError::Rejected(rejection) if rejection.message.contains("dynamic tool") => {
            Refusal::invalid("tools", format_args!("has one that Codex refuses: {:.400}", rejection.message)).into()
        }
        error => error.into(),
    }
}

/// The audit log and the ledger have these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

    /// For a turn that was accepted, and that the host then refused to start or to carry on.
    pub(super) fn of_refusal(error: &AgentError, shows_text: bool) -> Self {
        let rejected = |retryable| Self { retryable, ..Self::new(ErrorKind::Rejected, error.to_string()) };
        match error {
            AgentError::BudgetSpent { .. } => {
                Self { code: BUDGET_CODE.into(), ..Self::new(ErrorKind::UsageLimit, error.to_string()) }
            }
            AgentError::Rpc(error) => Self::of_start(error, shows_text),
            AgentError::Refused(Refusal::Draining) => Self { kind: ErrorKind::LinkLost, ..rejected(true) },
            AgentError::Refused(Refusal::Exhausted(_) | Refusal::McpUnavailable(..) | Refusal::LedgerDown)
            | AgentError::Busy
            | AgentError::FolderInUse
            | AgentError::Unavailable => rejected(true),
            _ => rejected(false),
        }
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

    pub fn of_upstream(failure: &Failure, shows_text: bool) -> Self {
        let info = &failure.codex_error_info;
        let (name, details) =
            info.as_object().and_then(|object| object.iter().next()).map(|(name, details)| (&**name, details)).unzip();
        let code = info.as_str().or(name).filter(|code| code.len() <= LONGEST_CODE).unwrap_or_default();
        let words = code.to_lowercase().replace(['_', '-', ' '], "");
        let mentions = |parts: &[&str]| parts.iter().any(|part| words.contains(part));
        let http_status = details.and_then(|details| details["httpStatusCode"].as_u64());
        let (kind, retryable, summary) = match (code, http_status) {
            _ if failure.missing_variable().is_some() => {
                (ErrorKind::Unauthorized, false, "needs a key, and Codex has none; the host's log names the variable")
            }
            ("cyberPolicy" | "bioPolicy" | "misalignmentPolicyViolation", _) => {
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

/// Whether Codex's refusal may be temporary. Nearly all refusals share one code, so only the text distinguishes them.
pub fn is_passing(rejection: &Rejection) -> bool {
    let says = |words: &&str| rejection.message.contains(words);
    // Another host may have a config that works.
    ["overloaded", "draining", "active writer", "ActiveTurn"].iter().any(says) || rejection.config_problem().is_some()
}
