//! The layer in front of the gRPC services. It decompresses each request, charges it to its caller's quota, and ends it
//! at its deadline or with its credential.
//!
//! tonic keeps a stream's buffers at the size of its largest message. A session can be open for days, so its messages
//! are read and written here, without tonic.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use http_body_util::Full;
use hyper::{Request, Response, body::Incoming};
use tokio::time::Instant;
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;

use super::{
    cells,
    intake::{Intake, Received},
    outflow::{self, Outflow},
};
use crate::{
    admission::{Acceptance, Announcer, Caller, Validity},
    host::Host,
    plumbing::heavy,
    runs::Runs,
};

const SESSION: &str = "/cellhost.v1.CellService/Session";
const STREAMS: [&str; 3] = [SESSION, "/cellhost.v1.AgentService/RunTurn", "/cellhost.v1.AgentService/WatchTurn"];
/// Health and reflection take only tiny messages, and tonic reads those.
const OWN_PACKAGES: [&str; 2] = ["/cellhost.v1.", "/codex.code_mode.v1."];

pub struct Front {
    pub routes: Routes,
    pub host: Arc<Host>,
    /// Set if the listener serves sessions.
    pub runs: Option<Arc<Runs>>,
}

impl Front {
    pub async fn serve(&self, caller: Caller, validity: Validity, request: Request<Incoming>) -> Response<Body> {
        let (deadline, payer) = (outflow::deadline(request.headers()), caller.memory());
        let is_stream = STREAMS.contains(&request.uri().path());
        let (acceptance, announcer) = Acceptance::new();
        let mut end = (deadline.is_some() || validity.can_lapse())
            .then(|| Box::pin(end_of_request(deadline, validity.clone(), is_stream, acceptance.clone())));
        // The future is boxed, so that the task of a long-lived stream does not keep memory reserved for it.
        let response = tokio::select! {
            biased;
            response = Box::pin(self.route(caller, validity, (acceptance, announcer), request)) => response,
            Some(status) = OptionFuture::from(end.as_mut()) => Err(status),
        };
        response.map_or_else(Status::into_http, |response| response.map(|body| Outflow::wrap(body, end, payer)))
    }

    async fn route(
        &self,
        caller: Caller,
        validity: Validity,
        (acceptance, announcer): (Acceptance, Announcer),
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Status> {
        if !OWN_PACKAGES.iter().any(|package| request.uri().path().starts_with(package)) {
            let Ok(response) = self.routes.clone().oneshot(request).await;
            return Ok(response);
        }
        let (mut head, body) = request.into_parts();
        let mut intake = Intake::new(&head, body, self.host.clone(), caller.clone(), validity.clone())?;
        if head.uri.path() == SESSION {
            let runs = self.runs.clone().ok_or_else(|| Status::unimplemented(""))?;
            return cells::open_session(runs, (caller, super::parent(&head.headers)), intake);
        }
        let (message, charge) = match intake.next().await? {
            Some(Received::Message(message)) => message.into_parts(),
            Some(Received::Refused { refusal, .. }) => return Err(refusal.into()),
            None => Default::default(),
        };
        intake.finish().await;
        // The request stays charged until the response begins, unless the service releases the charge sooner.
        let charge = Arc::new(charge);
        head.headers.remove("grpc-encoding");
        head.extensions.insert(caller);
        head.extensions.insert(validity);
        head.extensions.insert(charge.clone());
        head.extensions.insert(acceptance);
        let served = self.routes.clone().oneshot(Request::from_parts(head, Full::new(message)));
        let mut served = Box::pin(async move {
            let Ok(response) = heavy::drive(charge.get(), served).await;
            response
        });
        tokio::select! {
            biased;
            response = &mut served => return Ok(response),
            () = announcer.accepted() => {}
        }
        Ok(outflow::early_response(served, announcer))
    }
}

/// Resolves when a request must end. One with a single answer is let finish though its credential expires meanwhile.
async fn end_of_request(
    deadline: Option<Instant>,
    validity: Validity,
    is_stream: bool,
    acceptance: Acceptance,
) -> Status {
    let lapse = async { if is_stream { validity.lapse().await } else { validity.withdrawal().await } };
    match deadline {
        Some(at) => tokio::time::timeout_at(at, lapse)
            .await
            .map_or_else(|_| outflow::deadline_exceeded(acceptance.goes_on()), Into::into),
        None => lapse.await.into(),
    }
}
