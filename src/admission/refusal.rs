//! The reasons for which a request is not carried out.

use cellhost_catalog::BudgetTooSmall;
use cellhost_frames::Limit;

use crate::plumbing::json;

/// The longest id or name that a caller may choose.
pub const MAX_ID_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("{field} {problem}")]
    Invalid { field: String, problem: String },
    #[error("{field} is larger than {limit}")]
    TooLarge { field: String, limit: Limit },
    #[error("{0} has been reached; end some work or raise the limit")]
    Exhausted(Limit),
    #[error("this {0} has been used before; choose a new one")]
    IdReused(&'static str),
    #[error("this {0} is unknown")]
    Unknown(&'static str),
    #[error("the cell already has an observer; wait for that outcome first")]
    AlreadyObserved,
    #[error("the host cannot make a process for a cell: {0}")]
    Starved(String),
    #[error("the host is shutting down; try another replica")]
    Draining,
    #[error("{0}")]
    OutOfOrder(&'static str),
    #[error("{0:?} is not an MCP server that this caller may use")]
    McpDenied(String),
    #[error("the MCP server {0:?} is not available: {1}")]
    McpUnavailable(String, String),
    #[error("the MCP server {0:?} needs the credential {1:?}, which this request does not bring")]
    MissingCredential(String, String),
    #[error("continuation {0}")]
    BadContinuation(String),
    #[error("results[{0}].invocation_id names no call that the run had made by this pause")]
    UnknownCall(usize),
    #[error("the cell cannot be suspended: {0}")]
    NotSuspendable(&'static str),
    #[error("the script's source, tools, store and results so far pass {0}")]
    TooLargeToRecord(Limit),
    #[error("with what the session has stored already, it would pass {0}")]
    StoreFull(Limit),
    #[error("another script has changed keys of the store since this one loaded them")]
    StoreChanged(Vec<String>),
    #[error("this pause is unknown: {0}")]
    UnknownPause(&'static str),
    #[error("continuation {0}")]
    BadSeal(&'static str),
    #[error("continuation has expired")]
    Expired,
    #[error("this host has no ledger, because {0}; give it an SQLite file or a postgres:// URL with --ledger")]
    NoLedger(String),
    #[error("the ledger is not available, so no further call was sent; send the same request again")]
    LedgerDown,
    #[error("another request is driving this run, or has ended it; send the same request again")]
    RunBusy,
    #[error("the credential of this request {0}; send a new request with a valid one")]
    CredentialLapsed(&'static str),
}

impl Refusal {
    pub fn invalid(field: impl Into<String>, problem: impl ToString) -> Self {
        Self::Invalid { field: field.into(), problem: problem.to_string() }
    }

    pub fn bad_page_token() -> Self {
        Self::invalid("page_token", "is not one that this list gave out")
    }

    /// The cause, for a script's failure. Its reader has no request to send again.
    pub fn cause(&self) -> String {
        match self {
            Self::LedgerDown => "the ledger is not available".into(),
            other => other.to_string(),
        }
    }

    /// Adds the name of the enclosing protobuf message to the name of the refused field.
    pub fn within(mut self, parent: impl std::fmt::Display) -> Self {
        if let Self::Invalid { field, .. } | Self::TooLarge { field, .. } = &mut self {
            *field = format!("{parent}.{field}");
        }
        self
    }
}

pub fn check_id(field: &'static str, id: &str) -> Result<(), Refusal> {
    if id.is_empty() {
        return Err(Refusal::invalid(field, "is required"));
    }
    check_optional_id(field, id)
}

pub fn check_optional_id(field: &'static str, id: &str) -> Result<(), Refusal> {
    if id.len() > MAX_ID_BYTES {
        return Err(Refusal::TooLarge { field: field.into(), limit: Limit::Id(MAX_ID_BYTES) });
    }
    Ok(())
}

pub fn check_json(field: &str, text: &str) -> Result<(), Refusal> {
    json::check(text).map_err(|error| Refusal::invalid(field, format_args!("is not JSON: {error}")))
}

impl From<BudgetTooSmall> for Refusal {
    fn from(problem: BudgetTooSmall) -> Self {
        Self::invalid("max_tokens", problem)
    }
}
