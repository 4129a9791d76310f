//! The reasons for which a request is not carried out.

use crate::limits::{Limit, MAX_ID_BYTES};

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
    #[error("the MCP server {0:?} is not available; the host's log has the cause")]
    McpUnavailable(String),
    #[error("continuation {0}")]
    BadContinuation(String),
    #[error("results[{0}].invocation_id names no call that this continuation has made")]
    UnknownCall(usize),
}

impl Refusal {
    pub fn invalid(field: impl Into<String>, problem: impl ToString) -> Self {
        Self::Invalid { field: field.into(), problem: problem.to_string() }
    }

    /// Names the message that holds the refused field.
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
        return Err(Refusal::TooLarge { field: field.into(), limit: Limit::Bytes("id", MAX_ID_BYTES) });
    }
    Ok(())
}
