//! `cellhost.v1.CellService`.

mod continuation;
mod decode;
mod encode;
mod run;
mod stream;

use std::{
    sync::{Arc, LazyLock},
    thread,
};

use tokio::sync::Semaphore;
use tonic::{Request, Response, Status, Streaming};

pub(super) use self::decode::tool_result;
use self::run::{Reply, Runs};
use super::{
    origin,
    replies::{self, ReplyStream},
    v1::{self, cell_service_server::CellService},
};
use crate::{
    session::Host,
    tools::{Description, exec_input_schema, mcp::Offer},
};

pub struct Cells {
    host: Arc<Host>,
    runs: Runs,
}

impl Cells {
    pub fn new(host: Arc<Host>) -> Self {
        Self { runs: Runs::new(host.clone()), host }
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
        let Reply { outcome, store, continuation, mcp_calls } =
            self.runs.run(origin(&request), request.into_inner()).await?;
        Ok(Response::new(v1::RunResponse { outcome: Some(outcome), store, continuation, mcp_calls }))
    }

    async fn resume(&self, request: Request<v1::ResumeRequest>) -> Result<Response<v1::ResumeResponse>, Status> {
        let Reply { outcome, store, continuation, mcp_calls } =
            self.runs.resume(origin(&request), request.into_inner()).await?;
        Ok(Response::new(v1::ResumeResponse { outcome: Some(outcome), store, continuation, mcp_calls }))
    }

    async fn describe_tools(
        &self,
        request: Request<v1::DescribeToolsRequest>,
    ) -> Result<Response<v1::DescribeToolsResponse>, Status> {
        let ((caller, _), request) = (origin(&request), request.into_inner());
        self.host.admit_work(&caller)?;
        let own = decode::catalog(request.tools, &caller)?;
        let (toolbox, unavailable_mcp_servers) = self.host.mcp.connect(&caller, &request.mcp_servers).await?;
        let catalog = Offer::new(own, toolbox.as_ref()).catalog(&caller)?;
        let description = off_the_runtime(move || Description::of(&catalog, request.max_tokens)).await??;
        Ok(Response::new(v1::DescribeToolsResponse {
            tokens: description.tokens() as u64,
            description: description.text,
            declarations: description.declarations,
            declares_tools: description.declares_tools,
            input_schema_json: exec_input_schema().to_string(),
            unavailable_mcp_servers,
        }))
    }
}

/// For work that would hold up every session on its thread. Only a few such jobs hold their memory at a time.
async fn off_the_runtime<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Status> {
    static TURNS: LazyLock<Semaphore> =
        LazyLock::new(|| Semaphore::new(thread::available_parallelism().map_or(1, usize::from)));
    let turn = TURNS.acquire().await;
    let done = tokio::task::spawn_blocking(move || (work(), turn).0).await;
    done.map_err(|error| Status::internal(error.to_string()))
}
