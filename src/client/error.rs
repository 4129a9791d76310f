//! What can go wrong between a client and its host. A script's failure is an outcome instead.

use tonic_types::StatusExt;

use super::pb;

/// A request that did not succeed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The server could not be reached.
    #[error("cannot connect to {url}")]
    #[non_exhaustive]
    Connect {
        /// The URL as it was given.
        url: String,
        /// The cause.
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    /// The request was not carried out. A session goes on after this.
    #[error("{0}")]
    Refused(Refusal),
    /// The stream has ended, and with it the session or turn.
    #[error("the stream ended: {0}")]
    Ended(Refusal),
    /// The host broke the protocol, so the session was given up.
    #[error("the host broke the protocol: {0}")]
    Protocol(String),
}

/// A gRPC status, or the like of one inside a session.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Refusal {
    /// The general kind of trouble.
    pub code: Code,
    /// A stable name for the cause, such as `LIMIT_EXCEEDED`. Empty if the transport failed.
    pub reason: String,
    /// What was wrong, naming the field or limit.
    pub message: String,
}

/// A gRPC status code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Code(i32);

#[expect(missing_docs, reason = "gRPC's names say it all")]
impl Code {
    pub const CANCELLED: Self = Self(1);
    pub const INVALID_ARGUMENT: Self = Self(3);
    pub const NOT_FOUND: Self = Self(5);
    pub const ALREADY_EXISTS: Self = Self(6);
    pub const PERMISSION_DENIED: Self = Self(7);
    pub const RESOURCE_EXHAUSTED: Self = Self(8);
    pub const FAILED_PRECONDITION: Self = Self(9);
    pub const ABORTED: Self = Self(10);
    pub const OUT_OF_RANGE: Self = Self(11);
    pub const UNAVAILABLE: Self = Self(14);
    pub const UNAUTHENTICATED: Self = Self(16);

    /// The code's number.
    pub fn number(self) -> i32 {
        self.0
    }
}

impl Refusal {
    pub(super) fn local(code: Code, reason: &str, message: impl Into<String>) -> Self {
        Self { code, reason: reason.into(), message: message.into() }
    }

    pub(super) fn from_status(status: &tonic::Status) -> Self {
        let reason = status.get_details_error_info().map(|info| info.reason).unwrap_or_default();
        Self { code: Code(status.code().into()), reason, message: status.message().into() }
    }

    pub(super) fn from_wire(refused: pb::Refused) -> Self {
        Self { code: Code(refused.code), reason: refused.reason, message: refused.message }
    }
}

/// Why a session is over. Every later request gets it as its error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Status(Refusal),
    Protocol(String),
}

impl Ending {
    pub(super) fn closed() -> Self {
        Self::Status(Refusal::local(Code::CANCELLED, "SESSION_CLOSED", "the session is closed"))
    }
}

impl From<Ending> for Error {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Status(status) => Self::Ended(status),
            Ending::Protocol(fault) => Self::Protocol(fault),
        }
    }
}

pub(super) fn refused(status: tonic::Status) -> Error {
    Error::Refused(Refusal::from_status(&status))
}
