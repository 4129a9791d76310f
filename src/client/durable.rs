//! The runs that a host keeps in its ledger.

use std::time::SystemTime;

use super::{Client, Error, PendingCall, Progress, error::refused, pb};

/// Where a run stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RunState {
    /// A host is running it, or stopped while it was. Resume it to carry it on.
    Running,
    /// It waits for results, approvals or a timer.
    Pending,
    /// The script ran to its end.
    Completed,
    /// The script threw or passed a limit.
    Failed,
}

const STATES: [(RunState, pb::RunState); 4] = [
    (RunState::Running, pb::RunState::Running),
    (RunState::Pending, pb::RunState::Pending),
    (RunState::Completed, pb::RunState::Completed),
    (RunState::Failed, pb::RunState::Failed),
];

/// A run in brief.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunSummary {
    /// Your name for the run, or else a random id.
    pub run_id: String,
    /// Where it stands.
    pub state: RunState,
    /// When it last changed.
    pub updated: SystemTime,
    /// Its first 100 open calls. A large call lacks its input here, and has it in [`Client::get_run`].
    pub pending_calls: Vec<PendingCall>,
}

/// A page of runs, in the order of their ids.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunPage {
    /// At most 100.
    pub runs: Vec<RunSummary>,
    /// `None` on the last page.
    pub next_page_token: Option<String>,
}

impl RunState {
    pub(super) fn to_wire(state: Option<Self>) -> i32 {
        STATES.into_iter().find(|(known, _)| Some(*known) == state).map_or(0, |(_, wire)| wire.into())
    }
}

impl RunSummary {
    pub(super) fn from_wire(run: pb::RunSummary) -> Self {
        Self {
            state: STATES
                .into_iter()
                .find(|(_, wire)| *wire == run.state())
                .map_or(RunState::Running, |(state, _)| state),
            run_id: run.run_id,
            updated: run.update_time.and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH),
            pending_calls: run.pending_calls.into_iter().map(PendingCall::from_wire).collect(),
        }
    }
}

impl Client {
    /// Removes the store of a named session.
    pub async fn delete_session(&self, session_id: &str) -> Result<(), Error> {
        let request = pb::DeleteSessionRequest { session_id: session_id.into() };
        self.cells().delete_session(request).await.map(drop).map_err(refused)
    }

    /// Where a run stands, with all its output so far. It runs nothing.
    pub async fn get_run(&self, run_id: &str) -> Result<Progress, Error> {
        let run =
            self.cells().get_run(pb::GetRunRequest { run_id: run_id.into() }).await.map_err(refused)?.into_inner();
        Progress::from_wire(pb::RunResponse {
            outcome: run.outcome,
            store: run.store,
            continuation: run.continuation,
            ..Default::default()
        })
    }

    /// Lists your runs, or only those in one state.
    pub async fn list_runs(&self, state: Option<RunState>, page_token: Option<&str>) -> Result<RunPage, Error> {
        let state = RunState::to_wire(state);
        let request = pb::ListRunsRequest { state, page_size: 0, page_token: page_token.unwrap_or_default().into() };
        let page = self.cells().list_runs(request).await.map_err(refused)?.into_inner();
        let runs = page.runs.into_iter().map(RunSummary::from_wire);
        Ok(RunPage {
            runs: runs.collect(),
            next_page_token: Some(page.next_page_token).filter(|token| !token.is_empty()),
        })
    }

    /// Removes a run, which then makes no further call.
    pub async fn delete_run(&self, run_id: &str) -> Result<(), Error> {
        self.cells().delete_run(pb::DeleteRunRequest { run_id: run_id.into() }).await.map(drop).map_err(refused)
    }
}
