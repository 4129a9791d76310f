//! Why a step of a run was not taken.

use cellhost_sandbox::{Failure, FailureKind};

use crate::admission::Refusal;

#[derive(Clone, Debug, thiserror::Error)]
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

impl RunError {
    /// The same, for a cell whose caller is told of it in an outcome.
    pub fn to_failure(&self) -> Failure {
        let (kind, message) = match self {
            Self::Replay(failure) => return failure.clone(),
            Self::NoProcess(message) => (FailureKind::Unavailable, message.clone()),
            Self::Refused(_) | Self::Interrupted(_) => (FailureKind::Stopped, self.to_string()),
        };
        Failure::new(kind, message)
    }
}
