//! The point in a request after which it must not be sent again.
//!
//! If a replica dies before it has sent a response's headers, a proxy tells the client that the request was never
//! processed, and gRPC clients then send it again by themselves. So a request that acts has its headers sent first. A
//! refusal comes before that, so that the client may still retry it.

use tokio_util::sync::{CancellationToken, DropGuard};

/// The work's side. The default one is of a request that no client waits for.
#[derive(Clone, Debug, Default)]
pub struct Acceptance(Option<Signals>);

#[derive(Clone, Debug, Default)]
struct Signals {
    accepted: CancellationToken,
    announced: CancellationToken,
    goes_on: CancellationToken,
}

/// The transport's side. Dropping it lets the work go on.
pub struct Announcer {
    accepted: CancellationToken,
    _announced: DropGuard,
}

impl Acceptance {
    pub fn new() -> (Self, Announcer) {
        let signals = Signals::default();
        let announcer =
            Announcer { accepted: signals.accepted.clone(), _announced: signals.announced.clone().drop_guard() };
        (Self(Some(signals)), announcer)
    }

    /// Says that the work goes on even if its request ends.
    pub fn note_goes_on(&self) {
        if let Some(signals) = &self.0 {
            signals.goes_on.cancel();
        }
    }

    pub fn goes_on(&self) -> bool {
        self.0.as_ref().is_some_and(|signals| signals.goes_on.is_cancelled())
    }

    /// Call this after the last check, and before the first effect. It returns once the client has been told.
    pub async fn accept(&self) {
        if let Some(Signals { accepted, announced, .. }) = &self.0 {
            accepted.cancel();
            announced.cancelled().await;
        }
    }
}

impl Announcer {
    pub async fn accepted(&self) {
        self.accepted.cancelled().await;
    }
}
