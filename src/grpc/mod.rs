//! One thin adapter for each service: wire types to core types, and refusals to statuses.

pub mod admin;
pub mod agent;
pub mod cells;
pub mod code_mode;
mod codec;
mod replies;
mod status;

pub use self::status::status;
use crate::{caller::Caller, refusal::Refusal, telemetry::Parent};

/// The protos with their comments, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

#[allow(clippy::all, reason = "generated")]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/server/cellhost.v1.rs"));
}

#[allow(clippy::all, reason = "generated")]
mod continuation {
    pub mod v1 {
        include!(concat!(env!("OUT_DIR"), "/server/cellhost.continuation.v1.rs"));
    }
}

#[allow(clippy::all, reason = "generated")]
pub mod codex {
    include!(concat!(env!("OUT_DIR"), "/server/codex.code_mode.v1.rs"));
}

/// How long an observation lasts if its request does not say.
const DEFAULT_YIELD_MS: u64 = 10_000;

fn parse_uuid(field: &'static str, text: &str) -> Result<uuid::Uuid, Refusal> {
    uuid::Uuid::try_parse(text).map_err(|_| Refusal::invalid(field, "is not a UUID"))
}

fn known<E: TryFrom<i32>>(field: &str, value: i32) -> Result<E, Refusal> {
    E::try_from(value).map_err(|_| Refusal::invalid(field, format_args!("has the unknown value {value}")))
}

/// Who sent a request, as the server has established, and in which of their spans.
fn origin<T>(request: &tonic::Request<T>) -> (Caller, Parent) {
    let traceparent = request.metadata().get("traceparent").and_then(|value| value.to_str().ok());
    (request.extensions().get().cloned().unwrap_or_default(), Parent::from_header(traceparent))
}
