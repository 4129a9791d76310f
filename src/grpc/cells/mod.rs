//! `cellhost.v1.CellService`.

mod decode;
mod encode;
mod stream;

use std::{sync::Arc, time::Instant};

use tonic::{Code, Request, Response, Status, Streaming};

pub(super) use self::decode::tool_result;
use super::{
    origin,
    replies::{self, ReplyStream},
    status,
    v1::{self, cell_service_server::CellService},
};
use crate::{
    limits::ENVELOPE_BYTES,
    sandbox::frame::{Failure, FailureKind},
    session::{Driver, Execute, Host, Settings, State, Store},
};

pub struct Cells {
    host: Arc<Host>,
}

impl Cells {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host }
    }
}

#[tonic::async_trait]
impl CellService for Cells {
    type SessionStream = ReplyStream<v1::SessionResponse>;

    async fn session(
        &self,
        request: Request<Streaming<v1::SessionRequest>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let (caller, parent) = origin(&request);
        let slot = self.host.admit_session(&caller)?;
        let (replies, responses) = replies::channel();
        tokio::spawn(stream::serve(self.host.clone(), (caller, parent), slot, request.into_inner(), replies));
        Ok(Response::new(responses))
    }

    async fn run(&self, request: Request<v1::RunRequest>) -> Result<Response<v1::RunResponse>, Status> {
        let (caller, parent) = origin(&request);
        let (arrived, request) = (Instant::now(), request.into_inner());
        let mut limits = decode::limits(request.limits, &self.host.limits)?;
        // The output shares its message with the store.
        let room = limits.message_bytes.saturating_sub(limits.store_bytes + ENVELOPE_BYTES);
        limits.output_bytes = limits.output_bytes.min(room);
        let execute = Execute {
            execution_id: decode::new_execution_id(),
            tool_call_id: String::new(),
            source: decode::source(request.source)?,
            catalog: Arc::default(),
            slot: self.host.admit_cell(&caller)?,
            parent: Some(parent),
        };
        let store = Store::import(request.store, limits.store_bytes)?;

        let mut driver = Driver::<()>::new(self.host.clone(), caller, Settings::new(limits), store);
        let cell = driver.session.execute(arrived, execute)?.cell;
        driver.session.drain(arrived, Some(decode::budget(request.max_output_tokens)));
        let outcome = driver.next_outcome().await;
        if let State::Finished { result: Err(Failure { kind: FailureKind::Unavailable, message }), .. } = &outcome.state
        {
            return Err(status(Code::ResourceExhausted, "NO_PROCESS", message));
        }
        let outcome = encode::outcome(cell.to_string(), *outcome, &limits);
        Ok(Response::new(v1::RunResponse { outcome: Some(outcome), store: driver.session.store().export().collect() }))
    }
}
