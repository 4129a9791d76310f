//! The admin service, for a client whose bearer token is the admin token.

use std::time::Duration;

use super::{
    Client, Error,
    error::refused,
    outcome::duration,
    pb::{self, admin_service_client::AdminServiceClient},
    session::LARGEST_MESSAGE_BYTES,
};

/// A cell that has a process.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LiveCell {
    /// What [`Client::kill_cell`] takes.
    pub id: u64,
    /// The caller's name. Empty without credentials.
    pub caller: String,
    /// The caller's id for the cell.
    pub execution_id: String,
    /// The time since it started.
    pub age: Duration,
    /// The CPU time that it has used.
    pub cpu_time: Duration,
    /// Its private memory, and what the host holds for it.
    pub memory_bytes: u64,
    /// For people: what it is doing.
    pub waits_for: String,
}

/// A turn that is running or queued.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LiveTurn {
    /// What [`Client::kill_turn`] takes.
    pub id: String,
    /// The caller's name. Empty without credentials.
    pub caller: String,
    /// The time since it was accepted.
    pub age: Duration,
    /// Empty while the turn is queued.
    pub model: String,
    /// The tokens that it has used so far.
    pub total_tokens: u64,
    /// For people: what it is waiting for.
    pub waits_for: String,
}

/// A run in the ledger, as its operator sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CallersRun {
    /// For [`Client::kill_run`].
    pub id: String,
    /// The caller's name. Empty without credentials.
    pub caller: String,
    /// Its calls lack their inputs.
    pub run: super::RunSummary,
}

impl Client {
    /// A page of all callers' runs, and the token of the next page if there is one. This needs the admin token.
    pub async fn list_all_runs(
        &self,
        state: Option<super::RunState>,
        page_token: Option<&str>,
    ) -> Result<(Vec<CallersRun>, Option<String>), Error> {
        let (state, page_token) = (super::RunState::to_wire(state), page_token.unwrap_or_default().into());
        let request = pb::ListAllRunsRequest { state, page_size: 0, page_token };
        let mut service =
            AdminServiceClient::new(self.transport.clone()).max_decoding_message_size(LARGEST_MESSAGE_BYTES);
        let page = service.list_all_runs(request).await.map_err(refused)?.into_inner();
        let runs = page.runs.into_iter().map(|pb::CallersRun { id, caller, run }| CallersRun {
            id,
            caller,
            run: super::RunSummary::from_wire(run.unwrap_or_default()),
        });
        Ok((runs.collect(), Some(page.next_page_token).filter(|token| !token.is_empty())))
    }

    /// Ends a run of any caller for good. This needs the admin token.
    pub async fn kill_run(&self, id: impl Into<String>) -> Result<(), Error> {
        let request = pb::KillRunRequest { id: id.into() };
        AdminServiceClient::new(self.transport.clone()).kill_run(request).await.map(drop).map_err(refused)
    }

    /// The server's live turns, oldest first. This needs the admin token. A server too old to list them gives none.
    pub async fn list_live_turns(&self) -> Result<Vec<LiveTurn>, Error> {
        let mut service =
            AdminServiceClient::new(self.transport.clone()).max_decoding_message_size(LARGEST_MESSAGE_BYTES);
        let turns = match service.list_live_turns(pb::ListLiveTurnsRequest {}).await {
            Err(status) if status.code() == tonic::Code::Unimplemented => Vec::new(),
            listed => listed.map_err(refused)?.into_inner().turns,
        };
        let live = |pb::LiveTurn { turn_id, caller, age, model, total_tokens, waits_for }| LiveTurn {
            id: turn_id,
            caller,
            age: duration(age),
            model,
            total_tokens,
            waits_for,
        };
        Ok(turns.into_iter().map(live).collect())
    }

    /// Interrupts a live turn of any caller. This needs the admin token.
    pub async fn kill_turn(&self, id: impl Into<String>) -> Result<(), Error> {
        let request = pb::KillTurnRequest { turn_id: id.into() };
        AdminServiceClient::new(self.transport.clone()).kill_turn(request).await.map(drop).map_err(refused)
    }

    /// The server's live cells, oldest first. This needs the admin token.
    pub async fn list_cells(&self) -> Result<Vec<LiveCell>, Error> {
        let mut service =
            AdminServiceClient::new(self.transport.clone()).max_decoding_message_size(LARGEST_MESSAGE_BYTES);
        let cells = service.list_cells(pb::ListCellsRequest {}).await.map_err(refused)?.into_inner().cells.into_iter();
        let live = |pb::LiveCell { id, caller, execution_id, age, cpu_time, memory_bytes, waits_for }| LiveCell {
            id,
            caller,
            execution_id,
            age: duration(age),
            cpu_time: duration(cpu_time),
            memory_bytes,
            waits_for,
        };
        Ok(cells.map(live).collect())
    }

    /// Ends a live cell. This needs the admin token.
    pub async fn kill_cell(&self, id: u64) -> Result<(), Error> {
        AdminServiceClient::new(self.transport.clone())
            .kill_cell(pb::KillCellRequest { id })
            .await
            .map(drop)
            .map_err(refused)
    }
}
