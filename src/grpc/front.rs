//! The layer in front of the gRPC services. It applies each request's deadline, decompresses the request and charges it
//! to its caller's quota.
//!
//! tonic keeps a stream's buffers at the size of its largest message. A session can be open for days, so its messages
//! are read and written here, without tonic.

use std::sync::Arc;

use http_body_util::Full;
use hyper::{Request, Response, body::Incoming};
use tonic::{Status, body::Body, service::Routes};
use tower::ServiceExt;

use super::{
    cells,
    intake::{Intake, Received},
    outflow::{self, Outflow},
};
use crate::{admission::Caller, host::Host, plumbing::heavy, runs::Runs};

const SESSION: &str = "/cellhost.v1.CellService/Session";
/// Health and reflection take only tiny messages, and tonic reads those.
const OWN_PACKAGES: [&str; 2] = ["/cellhost.v1.", "/codex.code_mode.v1."];

pub struct Front {
    pub routes: Routes,
    pub host: Arc<Host>,
    /// Set if the listener serves sessions.
    pub runs: Option<Arc<Runs>>,
}

impl Front {
    pub async fn serve(&self, caller: Caller, request: Request<Incoming>) -> Response<Body> {
        let (deadline, payer) = (outflow::deadline(request.headers()), caller.memory());
        // The future is boxed, so that the task of a long-lived stream does not keep memory reserved for it.
        let routed = Box::pin(self.route(caller, request));
        let response = match deadline {
            None => routed.await,
            Some(at) => tokio::time::timeout_at(at, routed).await.unwrap_or_else(|_| Err(outflow::deadline_exceeded())),
        };
        response.map_or_else(Status::into_http, |response| response.map(|body| Outflow::wrap(body, deadline, payer)))
    }

    async fn route(&self, caller: Caller, request: Request<Incoming>) -> Result<Response<Body>, Status> {
        if !OWN_PACKAGES.iter().any(|package| request.uri().path().starts_with(package)) {
            let Ok(response) = self.routes.clone().oneshot(request).await;
            return Ok(response);
        }
        let (mut head, body) = request.into_parts();
        let mut intake = Intake::new(&head, body, self.host.clone(), caller.clone())?;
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
        head.extensions.insert(charge.clone());
        let served = self.routes.clone().oneshot(Request::from_parts(head, Full::new(message)));
        let Ok(response) = heavy::drive(charge.get(), served).await;
        Ok(response)
    }
}
