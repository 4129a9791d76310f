//! Why a history could not be read, copied or written.

use crate::{admission::Refusal, app_server::RpcError};

pub const MISSING: HistoryError = HistoryError::Unusable("does not exist");
pub const UNKNOWN_FORM: HistoryError =
    HistoryError::Unusable("has a form that this release does not know; use the Codex release that it was tested with");

#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    #[error("Codex's file of its history {0}")]
    Unusable(&'static str),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Rpc(#[from] RpcError),
}
