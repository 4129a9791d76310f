//! The gRPC code, stable reason and metadata of each refusal.

use std::collections::HashMap;

use cellhost_frames::Amount;
use cellhost_sandbox::FailureKind;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::v1;
use crate::{admission::Refusal, runs::RunError};

const DOMAIN: &str = "cellhost";

fn classify(refusal: &Refusal) -> (Code, &'static str, HashMap<String, String>) {
    let (code, reason, field, limit) = match refusal {
        Refusal::Invalid { field, .. } => (Code::InvalidArgument, "INVALID_FIELD", Some(field.as_str()), None),
        Refusal::TooLarge { field, limit } => {
            (Code::InvalidArgument, "LIMIT_EXCEEDED", Some(field.as_str()), Some(limit))
        }
        Refusal::Exhausted(limit) => (Code::ResourceExhausted, "LIMIT_EXCEEDED", None, Some(limit)),
        Refusal::IdReused(field) => (Code::AlreadyExists, "ID_REUSED", Some(*field), None),
        Refusal::Unknown(field) => (Code::NotFound, "UNKNOWN_ID", Some(*field), None),
        Refusal::AlreadyObserved => (Code::FailedPrecondition, "ALREADY_OBSERVED", None, None),
        Refusal::Starved(_) => (Code::ResourceExhausted, "NO_PROCESS", None, None),
        Refusal::Draining => (Code::Unavailable, "SHUTTING_DOWN", None, None),
        Refusal::McpDenied(_) => (Code::PermissionDenied, "MCP_NOT_ALLOWED", None, None),
        Refusal::MissingCredential(..) => (Code::FailedPrecondition, "MISSING_CREDENTIAL", Some("credentials"), None),
        Refusal::McpUnavailable(..) => (Code::Unavailable, "MCP_UNAVAILABLE", None, None),
        Refusal::BadContinuation(_) => (Code::InvalidArgument, "BAD_CONTINUATION", Some("continuation"), None),
        Refusal::UnknownCall(_) => (Code::NotFound, "UNKNOWN_ID", Some("invocation_id"), None),
        Refusal::NotSuspendable(_) => (Code::FailedPrecondition, "NOT_SUSPENDABLE", None, None),
        Refusal::UnknownPause(_) => (Code::NotFound, "UNKNOWN_PAUSE", Some("continuation"), None),
        Refusal::StoreChanged(_) => (Code::Aborted, "STORE_CHANGED", None, None),
        Refusal::StoreFull(limit) => (Code::InvalidArgument, "LIMIT_EXCEEDED", Some("store"), Some(limit)),
        Refusal::TooLargeToRecord(limit) => (Code::FailedPrecondition, "LIMIT_EXCEEDED", None, Some(limit)),
        Refusal::BadSeal(_) => (Code::InvalidArgument, "BAD_CONTINUATION", Some("continuation"), None),
        Refusal::Expired => (Code::FailedPrecondition, "CONTINUATION_EXPIRED", Some("continuation"), None),
        Refusal::NoLedger(_) => (Code::FailedPrecondition, "NO_LEDGER", None, None),
        Refusal::LedgerDown => (Code::Unavailable, "LEDGER_UNAVAILABLE", None, None),
        Refusal::CredentialLapsed(_) => (Code::Unauthenticated, "BAD_CREDENTIALS", None, None),
        Refusal::RunBusy => (Code::Aborted, "RUN_BUSY", None, None),
        Refusal::OutOfOrder(_) => (Code::FailedPrecondition, "OUT_OF_ORDER", None, None),
    };
    // Log the reason and not the message, because the message may quote one of the caller's keys.
    tracing::debug!(reason, "refused a request");
    limit.copied().into_iter().for_each(crate::telemetry::count_limit);
    let limit = limit.into_iter().flat_map(|limit| {
        let (key, value) = match limit.amount() {
            Amount::Bytes(bytes) => ("limitBytes", bytes as u128),
            Amount::Count(count) => ("limitCount", count as u128),
            Amount::Time(time) => ("limitMs", time.as_millis()),
        };
        [("limit".into(), limit.label().into()), (key.into(), value.to_string())]
    });
    (code, reason, field.map(|field| ("field".into(), field.into())).into_iter().chain(limit).collect())
}

pub fn status(code: Code, reason: &str, message: impl Into<String>) -> Status {
    Status::with_error_details(code, message, ErrorDetails::with_error_info(reason, DOMAIN, []))
}

/// A refusal's status with another message. The details repeat the message, and grpcurl shows that copy.
pub fn reworded(refusal: &Refusal, message: String) -> Status {
    let (code, reason, metadata) = classify(refusal);
    Status::with_error_details(code, message, ErrorDetails::with_error_info(reason, DOMAIN, metadata))
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        reworded(&refusal, refusal.to_string())
    }
}

fn classify_run_error(error: &RunError) -> (Code, &'static str, HashMap<String, String>) {
    let (code, reason) = match error {
        RunError::Refused(refusal) => return classify(refusal),
        RunError::NoProcess(_) => (Code::ResourceExhausted, "NO_PROCESS"),
        RunError::Interrupted(_) => (Code::Unavailable, "RUN_INTERRUPTED"),
        RunError::Replay(failure) => match failure.kind {
            FailureKind::Diverged => (Code::FailedPrecondition, "REPLAY_DIVERGED"),
            _ => (Code::Aborted, "REPLAY_FAILED"),
        },
    };
    (code, reason, HashMap::new())
}

impl From<RunError> for Status {
    fn from(error: RunError) -> Self {
        let (code, reason, metadata) = classify_run_error(&error);
        Self::with_error_details(code, error.to_string(), ErrorDetails::with_error_info(reason, DOMAIN, metadata))
    }
}

impl From<RunError> for v1::Refused {
    fn from(error: RunError) -> Self {
        let (code, reason, metadata) = classify_run_error(&error);
        let (message, metadata) = (error.to_string(), metadata.into_iter().collect());
        Self { code: code.into(), reason: reason.into(), message, metadata }
    }
}

impl From<Refusal> for v1::Refused {
    fn from(refusal: Refusal) -> Self {
        RunError::from(refusal).into()
    }
}
