//! `cellhost.v1.AdminService`.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::{
    cells,
    v1::{self, admin_service_server::AdminService},
};
use crate::{
    admission::Refusal,
    agent::{Agent, LiveTurn},
    runs::Runs,
};

pub struct Admin {
    pub runs: Arc<Runs>,
    pub agent: Option<Arc<Agent>>,
}

#[tonic::async_trait]
impl AdminService for Admin {
    async fn list_cells(&self, _: Request<v1::ListCellsRequest>) -> Result<Response<v1::ListCellsResponse>, Status> {
        let cells = self.runs.host.sandbox.census().into_iter().map(|cell| v1::LiveCell {
            id: cell.id,
            caller: cell.label.caller,
            execution_id: cell.label.execution.to_string(),
            age: cell.age.try_into().ok(),
            cpu_time: cell.cpu_time.try_into().ok(),
            memory_bytes: cell.memory_bytes as u64,
            waits_for: cell.label.waits_for.unwrap_or_else(|| "running".into()),
        });
        Ok(Response::new(v1::ListCellsResponse { cells: cells.collect() }))
    }

    async fn kill_cell(&self, request: Request<v1::KillCellRequest>) -> Result<Response<v1::KillCellResponse>, Status> {
        let id = request.get_ref().id;
        let sandbox = &self.runs.host.sandbox;
        let cell = sandbox.census().into_iter().find(|cell| cell.id == id).ok_or(Refusal::Unknown("id"))?;
        // The process of a paused run is only a cache, and the run would go on without it.
        if let Some(run) = cell.label.execution.parse().ok().filter(|run| self.runs.host.kept_runs.has(*run)) {
            self.runs.kill(run).await?;
        }
        sandbox.stop_cells(Some(id), "the cell was stopped by the host's operator");
        tracing::info!(id, "the operator ended a cell");
        Ok(Response::new(v1::KillCellResponse {}))
    }

    async fn list_all_runs(
        &self,
        request: Request<v1::ListAllRunsRequest>,
    ) -> Result<Response<v1::ListAllRunsResponse>, Status> {
        let v1::ListAllRunsRequest { state, page_size, page_token } = request.into_inner();
        let request = v1::ListRunsRequest { state, page_size, page_token };
        let (page, next_page_token) = cells::list_page(&self.runs, None, request).await?;
        let runs = page.into_iter().map(|mut summary| {
            summary.calls.iter_mut().for_each(|call| call.input = None);
            let (id, caller) = (summary.run.id.to_string(), summary.run.owner.caller.clone());
            v1::CallersRun { id, caller, run: Some(cells::summary(summary)) }
        });
        Ok(Response::new(v1::ListAllRunsResponse { runs: runs.collect(), next_page_token }))
    }

    async fn kill_run(&self, request: Request<v1::KillRunRequest>) -> Result<Response<v1::KillRunResponse>, Status> {
        let run = super::parse_uuid("id", &request.get_ref().id)?;
        if !self.runs.kill(run).await? {
            return Err(Refusal::Unknown("id").into());
        }
        tracing::info!(%run, "the operator ended a run");
        Ok(Response::new(v1::KillRunResponse {}))
    }

    async fn list_live_turns(
        &self,
        _: Request<v1::ListLiveTurnsRequest>,
    ) -> Result<Response<v1::ListLiveTurnsResponse>, Status> {
        let turns = self.agent.iter().flat_map(|agent| agent.live_turns());
        let turns = turns.map(|LiveTurn { id, caller, age, model, tokens, waits_for }| v1::LiveTurn {
            turn_id: id.to_string(),
            caller,
            age: age.try_into().ok(),
            model,
            total_tokens: tokens,
            waits_for: waits_for.into(),
        });
        Ok(Response::new(v1::ListLiveTurnsResponse { turns: turns.collect() }))
    }

    async fn kill_turn(&self, request: Request<v1::KillTurnRequest>) -> Result<Response<v1::KillTurnResponse>, Status> {
        let turn = super::parse_uuid("turn_id", &request.get_ref().turn_id)?;
        self.agent.as_ref().ok_or(Refusal::Unknown("turn_id"))?.kill_turn(turn)?;
        tracing::info!(%turn, "the operator interrupted a turn");
        Ok(Response::new(v1::KillTurnResponse {}))
    }
}
