//! `cellhost.v1.CellService`.

mod decode;
mod encode;
mod stream;

use std::sync::Arc;

use cellhost_catalog::exec_input_schema;
use tonic::{Request, Response, Status};

use super::{
    acceptance, origin,
    v1::{self, cell_service_server::CellService},
};
use crate::{
    admission::Refusal,
    runs::{Answers, Requester, Runs},
    upstreams::{Credentials, SessionCatalog},
};

pub(super) use self::{decode::tool_result, stream::open_session};

const PAGE_SIZE: u32 = 100;

type Reply<T> = Result<Response<T>, Status>;

pub struct Cells(pub Arc<Runs>);

fn requester<T>(
    request: &mut Request<T>,
    credentials: fn(&mut T) -> &mut std::collections::BTreeMap<String, String>,
) -> Result<Requester, Refusal> {
    let ((caller, parent), credentials) =
        (origin(request), Credentials::new(std::mem::take(credentials(request.get_mut())))?);
    let charge = request.extensions().get().cloned().unwrap_or_default();
    Ok(Requester { caller, parent, credentials, charge, acceptance: acceptance(request) })
}

#[tonic::async_trait]
impl CellService for Cells {
    async fn run(&self, mut request: Request<v1::RunRequest>) -> Reply<v1::RunResponse> {
        let (requester, run_id) =
            (requester(&mut request, |run| &mut run.credentials)?, std::mem::take(&mut request.get_mut().run_id));
        let (plan, mcp_servers) = decode::run(request.into_inner())?;
        let progress = match &*run_id {
            "" => self.0.run(requester, plan, &mcp_servers).await?,
            _ => self.0.run_durably(requester, run_id, plan, mcp_servers).await?,
        };
        Ok(Response::new(encode::progress(progress, &self.0.host.limits.session)))
    }

    async fn resume(&self, mut request: Request<v1::ResumeRequest>) -> Reply<v1::ResumeResponse> {
        let requester = requester(&mut request, |resume| &mut resume.credentials)?;
        let waits_for_credentials = request.get_ref().hold_calls_without_credentials;
        let v1::ResumeRequest { continuation, results, max_output_tokens, hold_timers, run_id, .. } =
            request.into_inner();
        let answers = Answers {
            answers: decode::tool_results(results)?,
            max_output_tokens,
            holds_timers: hold_timers,
            waits_for_credentials,
        };
        let progress = match (&*run_id, &continuation[..]) {
            ("", _) => self.0.resume(requester, continuation, answers).await?,
            (_, []) => self.0.resume_durably(requester, run_id, answers).await?,
            _ => return Err(Refusal::invalid("run_id", "cannot be set together with continuation").into()),
        };
        let ignored_results = progress.ignored.iter().map(ToString::to_string).collect();
        let v1::RunResponse { outcome, store, continuation, mcp_calls } =
            encode::progress(progress, &self.0.host.limits.session);
        Ok(Response::new(v1::ResumeResponse { outcome, store, continuation, mcp_calls, ignored_results }))
    }

    async fn get_run(&self, request: Request<v1::GetRunRequest>) -> Reply<v1::GetRunResponse> {
        let (summary, progress) = self.0.get(&origin(&request).0, request.into_inner().run_id).await?;
        let v1::RunResponse { outcome, store, .. } = encode::progress(progress, &self.0.host.limits.session);
        Ok(Response::new(v1::GetRunResponse { run: Some(encode::summary(summary)), outcome, store }))
    }

    async fn list_runs(&self, request: Request<v1::ListRunsRequest>) -> Reply<v1::ListRunsResponse> {
        let ((caller, _), v1::ListRunsRequest { state, page_size, page_token }) =
            (origin(&request), request.into_inner());
        let size = if page_size == 0 { PAGE_SIZE } else { page_size.min(PAGE_SIZE) };
        let mut runs = self.0.list(&caller, decode::run_state(state)?, &page_token, size + 1).await?;
        let has_more = runs.drain(runs.len().min(size as usize)..).count() > 0;
        let next_page_token = runs.last().filter(|_| has_more).map(|last| last.run_id.clone()).unwrap_or_default();
        Ok(Response::new(v1::ListRunsResponse {
            runs: runs.into_iter().map(encode::summary).collect(),
            next_page_token,
        }))
    }

    async fn delete_run(&self, request: Request<v1::DeleteRunRequest>) -> Reply<v1::DeleteRunResponse> {
        self.0.delete(&origin(&request).0, &acceptance(&request), request.into_inner().run_id).await?;
        Ok(Response::new(v1::DeleteRunResponse {}))
    }

    async fn describe_tools(&self, request: Request<v1::DescribeToolsRequest>) -> Reply<v1::DescribeToolsResponse> {
        let ((caller, _), request, host) = (origin(&request), request.into_inner(), &self.0.host);
        host.admit_work(&caller)?;
        let (rules, own) = (decode::rules(request.edition)?, decode::catalog(request.tools, &caller)?);
        let (toolbox, unavailable_mcp_servers) =
            host.connect_upstreams(&caller, &Credentials::new(request.credentials)?, &request.mcp_servers).await?;
        let catalog = SessionCatalog::new(own, toolbox.as_ref()).catalog(&caller)?;
        let description = host.describe(&caller, catalog, rules, request.max_tokens).await?;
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
