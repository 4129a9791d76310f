//! One thin adapter for each service: wire types to core types, and refusals to statuses.

pub mod admin;
pub mod agent;
pub mod cells;
pub mod code_mode;
mod codec;
mod front;
pub mod health;
mod intake;
mod lists;
mod outflow;
mod replies;
mod status;

pub use self::{front::Front, status::status};
use crate::{
    admission::{Acceptance, Caller, Refusal},
    telemetry::Parent,
};

/// The protos with their comments, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

#[allow(clippy::all, reason = "generated")]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/server/cellhost.v1.rs"));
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

/// Returns the authenticated caller of a request, and the caller's trace span that the request belongs to.
fn origin<T>(request: &tonic::Request<T>) -> (Caller, Parent) {
    (request.extensions().get().cloned().unwrap_or_default(), parent(request.metadata().as_ref()))
}

fn acceptance<T>(request: &tonic::Request<T>) -> Acceptance {
    request.extensions().get().cloned().unwrap_or_default()
}

fn parent(headers: &hyper::HeaderMap) -> Parent {
    Parent::from_headers(|name| headers.get_all(name).iter().filter_map(|value| value.to_str().ok()).collect())
}
