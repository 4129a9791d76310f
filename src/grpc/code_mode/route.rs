//! The header by which a proxy keeps a session's requests on the replica that holds it.

use std::sync::LazyLock;

use tonic::{Code, Request, Response, Status, metadata::AsciiMetadataValue};
use uuid::Uuid;

use crate::grpc::status;

const ROUTE: &str = "x-code-mode-route";
const ROUTE_LOST: &str = "x-code-mode-route-lost";

/// This replica's route id. It changes at each start, because a restarted replica has none of its earlier sessions.
static OURS: LazyLock<AsciiMetadataValue> = LazyLock::new(|| Uuid::new_v4().as_u64_pair().1.into());

pub fn hand_out<T>(mut lease: Response<T>) -> Response<T> {
    lease.metadata_mut().insert(ROUTE, OURS.clone());
    lease
}

/// Refuses a request that was meant for another replica. A proxy misroutes a request only when that replica is gone,
/// and Codex expects exactly this status and header in that case.
pub fn check_route(request: Request<()>) -> Result<Request<()>, Status> {
    if request.metadata().get(ROUTE).is_none_or(|route| *route == *OURS) {
        return Ok(request);
    }
    let mut lost = status(Code::Unavailable, "ROUTE_LOST", "the replica that held this session is gone");
    lost.metadata_mut().insert(ROUTE_LOST, AsciiMetadataValue::from_static("true"));
    Err(lost)
}
