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
    /// The request failed, but its session, if any, is still usable. The request was not carried out, unless
    /// [`Error::is_outcome_unknown`] says that it may have been.
    #[error("{0}")]
    Refused(Refusal),
    /// The stream has ended, and with it the session or turn.
    #[error("the stream ended: {0}")]
    Ended(Refusal),
    /// The host broke the protocol, so the session was given up.
    #[error("the host broke the protocol: {0}")]
    Protocol(String),
}

impl Error {
    /// Whether the server could not be reached, or the connection to it broke.
    pub fn is_connection_lost(&self) -> bool {
        match self {
            Self::Connect { .. } => true,
            Self::Refused(refusal) | Self::Ended(refusal) => refusal.is_connection_lost(),
            Self::Protocol(_) => false,
        }
    }

    /// Whether the request may have been carried out, in part or in whole. Check before you send it again.
    pub fn is_outcome_unknown(&self) -> bool {
        match self {
            Self::Connect { .. } => false,
            Self::Refused(refusal) => refusal.is_outcome_unknown(),
            Self::Ended(_) | Self::Protocol(_) => true,
        }
    }
}

/// A gRPC status, or a refusal inside a session.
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
    pub const UNKNOWN: Self = Self(2);
    pub const INVALID_ARGUMENT: Self = Self(3);
    pub const DEADLINE_EXCEEDED: Self = Self(4);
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
    /// Whether this comes from the connection or a proxy, and not from cellhost.
    pub fn is_connection_lost(&self) -> bool {
        use tonic::Code::{Cancelled, Internal, Unavailable, Unknown};
        // cellhost gives every refusal a reason, so a status with no reason and one of these codes comes from a broken
        // transport.
        self.reason.is_empty() && matches!(self.code.0.into(), Cancelled | Internal | Unavailable | Unknown)
    }

    /// Whether the request may have been carried out all the same: the connection broke, a deadline passed, or
    /// Codex did not answer the server.
    pub fn is_outcome_unknown(&self) -> bool {
        self.is_connection_lost() || self.reason == "OUTCOME_UNKNOWN" || self.code == Code::DEADLINE_EXCEEDED
    }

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
