//! `cellhost.v1.CellService`.

mod decode;
mod describe;
mod encode;
mod stream;

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::{
    acceptance, origin,
    v1::{self, cell_service_server::CellService},
};
use crate::{
    admission::{Caller, Refusal, check_id},
    ledger::SessionKey,
    runs::{Answers, Requester, Runs, Summary},
    upstreams::Credentials,
};

pub(super) use self::{decode::tool_result, encode::summary, stream::open_session};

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
    Ok(Requester { caller, parent, credentials, charge, acceptance: acceptance(request), ..Requester::default() })
}

#[tonic::async_trait]
impl CellService for Cells {
    async fn run(&self, mut request: Request<v1::RunRequest>) -> Reply<v1::RunResponse> {
        let (requester, run_id) =
            (requester(&mut request, |run| &mut run.credentials)?, std::mem::take(&mut request.get_mut().run_id));
        let (plan, mcp_servers) = decode::run(request.into_inner())?;
        let progress = match &*run_id {
            "" => self.0.run(requester, plan, &mcp_servers).await?,
            _ => self.0.clone().run_named(requester, run_id, plan, mcp_servers).await?,
        };
        let v1::ResumeResponse { outcome, store, continuation, mcp_calls, .. } =
            encode::progress(progress, &self.0.host.limits.session);
        Ok(Response::new(v1::RunResponse { outcome, store, continuation, mcp_calls }))
    }

    async fn resume(&self, mut request: Request<v1::ResumeRequest>) -> Reply<v1::ResumeResponse> {
        let requester = requester(&mut request, |resume| &mut resume.credentials)?;
        let request = request.into_inner();
        let answers = Answers {
            answers: decode::tool_results(request.results)?,
            decline_others: None,
            budget: request.max_output_tokens.map(Into::into),
            holds_timers: request.hold_timers,
            waits_for_credentials: request.hold_calls_without_credentials,
        };
        let progress = self.0.clone().resume(requester, request.continuation, request.run_id, answers).await?;
        Ok(Response::new(encode::progress(progress, &self.0.host.limits.session)))
    }

    async fn get_run(&self, request: Request<v1::GetRunRequest>) -> Reply<v1::GetRunResponse> {
        let (summary, progress) = self.0.get(&origin(&request).0, &request.get_ref().run_id).await?;
        let calls = encode::call_records(&progress.outcome.calls);
        let v1::ResumeResponse { outcome, store, continuation, .. } =
            encode::progress(progress, &self.0.host.limits.session);
        let run = Some(encode::summary(summary));
        Ok(Response::new(v1::GetRunResponse { run, outcome, store, continuation, calls }))
    }

    async fn list_runs(&self, request: Request<v1::ListRunsRequest>) -> Reply<v1::ListRunsResponse> {
        let (runs, next_page_token) = list_page(&self.0, Some(&origin(&request).0), request.into_inner()).await?;
        let runs = runs.into_iter().map(encode::summary).collect();
        Ok(Response::new(v1::ListRunsResponse { runs, next_page_token }))
    }

    async fn delete_run(&self, request: Request<v1::DeleteRunRequest>) -> Reply<v1::DeleteRunResponse> {
        self.0.delete(&origin(&request).0, &acceptance(&request), &request.get_ref().run_id).await?;
        Ok(Response::new(v1::DeleteRunResponse {}))
    }

    async fn delete_session(&self, request: Request<v1::DeleteSessionRequest>) -> Reply<v1::DeleteSessionResponse> {
        let (ledger, session_id) = (&self.0.host.ledger, &request.get_ref().session_id);
        check_id("session_id", session_id)?;
        acceptance(&request).accept().await;
        match ledger.delete_session(&SessionKey::chosen(ledger.owner(&origin(&request).0), session_id)).await? {
            true => Ok(Response::new(v1::DeleteSessionResponse {})),
            false => Err(Refusal::Unknown("session_id").into()),
        }
    }

    async fn describe_tools(&self, request: Request<v1::DescribeToolsRequest>) -> Reply<v1::DescribeToolsResponse> {
        Ok(Response::new(describe::describe(&self.0.host, origin(&request).0, request.into_inner()).await?))
    }
}

/// A page of one caller's runs or of all, and the token of the next page.
pub(super) async fn list_page(
    runs: &Runs,
    caller: Option<&Caller>,
    v1::ListRunsRequest { state, page_size, page_token }: v1::ListRunsRequest,
) -> Result<(Vec<Summary>, String), Refusal> {
    let size = if page_size == 0 { PAGE_SIZE } else { page_size.min(PAGE_SIZE) };
    let mut page = runs.list(caller, decode::run_state(state)?, &page_token, size + 1).await?;
    let has_more = page.len() > size as usize;
    page.truncate(size as usize);
    let token_of = |last: &Summary| if caller.is_some() { last.run.run_id.clone() } else { last.run.id.to_string() };
    let next_page_token = page.last().filter(|_| has_more).map(token_of).unwrap_or_default();
    Ok((page, next_page_token))
}
