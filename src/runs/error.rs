//! Why a step of a run was not taken.

use cellhost_sandbox::Failure;

use crate::admission::Refusal;

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{0}")]
    NoProcess(String),
    #[error("the run could not be replayed, and nothing was called: {}", .0.message)]
    Replay(Failure),
    #[error("the run was interrupted and has not ended, so send the same request again: {}", .0.message)]
    Interrupted(Failure),
}
