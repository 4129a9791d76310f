//! The gRPC code, stable reason and metadata of each refusal.

use std::collections::HashMap;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::v1;
use crate::{limits::Limit, refusal::Refusal};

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
        Refusal::McpUnavailable(_) => (Code::Unavailable, "MCP_UNAVAILABLE", None, None),
        Refusal::BadContinuation(_) => (Code::InvalidArgument, "BAD_CONTINUATION", Some("continuation"), None),
        Refusal::UnknownCall(_) => (Code::NotFound, "UNKNOWN_ID", Some("invocation_id"), None),
        Refusal::OutOfOrder(_) => (Code::FailedPrecondition, "OUT_OF_ORDER", None, None),
    };
    // Not the message, which may quote a key of the caller's.
    tracing::debug!(reason, "refused a request");
    limit.copied().into_iter().for_each(crate::telemetry::count_limit);
    let limit = limit.into_iter().flat_map(|limit| {
        let (name, key, value) = match *limit {
            Limit::Bytes(name, bytes) => (name, "limitBytes", bytes as u128),
            Limit::Count(name, count) => (name, "limitCount", count as u128),
            Limit::Time(name, time) => (name, "limitMs", time.as_millis()),
        };
        [("limit".into(), name.into()), (key.into(), value.to_string())]
    });
    (code, reason, field.map(|field| ("field".into(), field.into())).into_iter().chain(limit).collect())
}

pub fn status(code: Code, reason: &str, message: impl Into<String>) -> Status {
    Status::with_error_details(code, message, ErrorDetails::with_error_info(reason, DOMAIN, []))
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let (code, reason, metadata) = classify(&refusal);
        Self::with_error_details(code, refusal.to_string(), ErrorDetails::with_error_info(reason, DOMAIN, metadata))
    }
}

impl From<Refusal> for v1::Refused {
    fn from(refusal: Refusal) -> Self {
        let (code, reason, metadata) = classify(&refusal);
        let (message, metadata) = (refusal.to_string(), metadata.into_iter().collect());
        Self { code: code.into(), reason: reason.into(), message, metadata }
    }
}
