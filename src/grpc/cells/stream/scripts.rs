//! The requests that start a cell in a session: `execute`, `resume` and `run_script`.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_frames::Limit;
use uuid::Uuid;

use super::Stream;
use crate::{
    admission::{Acceptance, Refusal, SharedCatalog, check_optional_id},
    calls::Execution,
    grpc::{
        DEFAULT_YIELD_MS,
        cells::decode,
        v1::{self, session_response::Response},
    },
    runs::{Answers, Reopened},
    session::{Execute, Observation, PausePolicy, RunMode},
};

/// The request that an outcome answers.
#[derive(Debug, Default)]
pub struct Observer {
    pub request_id: String,
    /// The cell id as the caller wrote it. The outcome for a missing cell has no id of its own to echo.
    pub cell_id: String,
    pub reply: ReplyKind,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReplyKind {
    #[default]
    Outcome,
    Suspended,
    ScriptResult {
        has_stored: bool,
    },
}

/// A request whose paused run has been looked up.
pub struct Reopening {
    execute: Execute,
    observation: Observation<Observer>,
    found: Result<Reopened, Refusal>,
}

impl Observer {
    pub fn of(request_id: &str, reply: ReplyKind) -> Self {
        Self { request_id: request_id.into(), cell_id: String::new(), reply }
    }
}

impl Stream {
    pub(super) fn execute(&mut self, request_id: &str, request: v1::ExecuteRequest) -> Result<Response, Refusal> {
        let observation =
            observation(request_id, request.yield_time_ms, request.max_output_tokens, request.yield_when)?;
        check_optional_id("tool_call_id", &request.tool_call_id)?;
        let catalog = match (request.no_tools, request.tools.is_empty()) {
            (true, false) => return Err(Refusal::invalid("no_tools", "cannot be set together with tools")),
            (true, true) => Arc::default(),
            (false, _) => self.catalog(request.tools)?,
        };
        let execute = Execute {
            tool_call_id: request.tool_call_id,
            source: decode::source(request.source)?,
            catalog,
            ..self.admit(request.execution_id)?
        };
        self.start(execute, observation, request.suspendable.then_some(PausePolicy::OnRequest))
    }

    pub(super) fn resume(&mut self, request_id: &str, request: v1::ResumeCellRequest) -> Result<(), Refusal> {
        let observation =
            observation(request_id, request.yield_time_ms, request.max_output_tokens, request.yield_when)?;
        let given = Answers {
            answers: decode::tool_results(request.results)?,
            budget: observation.budget,
            ..Answers::default()
        };
        self.reopen(request.continuation, given, self.admit(request.execution_id)?, observation)
    }

    /// Returns the reply, unless a paused run has to be looked up first.
    pub(super) fn run_script(
        &mut self,
        request_id: &str,
        request: v1::RunScriptRequest,
    ) -> Result<Option<Response>, Refusal> {
        let observer = Observer::of(request_id, ReplyKind::ScriptResult { has_stored: request.return_stored });
        let observation = Observation::to_end(observer, decode::budget(request.max_output_tokens));
        let most = if request.max_streamed_items == 0 { u64::MAX } else { request.max_streamed_items.into() };
        let mode = RunMode::ToEnd { streamed_items: if request.stream_output { most } else { 0 } };
        if request.continuation.is_empty() {
            if !request.results.is_empty() || request.decline_others.is_some() {
                return Err(Refusal::invalid("continuation", "is required with results or decline_others"));
            }
            let (source, catalog) = (decode::source(request.source)?, self.catalog(request.tools)?);
            let can_pause = self.runner.driver.session.settings().can_approve || catalog.has_callers_tools();
            let policy = (can_pause && !catalog.is_empty()).then_some(PausePolicy::ForApprovals);
            let execute = Execute { source, catalog, mode, ..self.admit(request.execution_id)? };
            return self.start(execute, observation, policy).map(Some);
        }
        if request.source.is_some() {
            return Err(Refusal::invalid("source", "cannot be set together with continuation"));
        }
        let budget = request.max_output_tokens.map(Into::into);
        let decline_others = request.decline_others.map(decode::reason).transpose()?;
        let given =
            Answers { answers: decode::tool_results(request.results)?, decline_others, budget, ..Answers::default() };
        let execute = Execute { mode, ..self.admit(request.execution_id)? };
        self.reopen(request.continuation, given, execute, observation).map(|()| None)
    }

    pub(super) fn finish_reopening(&mut self, Reopening { execute, observation, found }: Reopening) {
        let request_id = observation.observer.request_id.clone();
        let execution = found.and_then(|found| match found {
            Reopened::Done(outcome) => {
                self.runner.driver.session.report_past(execute.execution_id, observation.observer, outcome)
            }
            Reopened::Restored(restored) => {
                let is_observed = execute.mode == RunMode::Observed;
                let policy = if is_observed { PausePolicy::OnRequest } else { PausePolicy::ForApprovals };
                self.runner.resume(*restored, execute, observation, policy, Acceptance::default())
            }
        });
        match execution {
            Ok(execution) => self.reply(request_id, started(&execution)),
            Err(refusal) => self.refuse(request_id, refusal),
        }
    }

    fn start(
        &mut self,
        execute: Execute,
        observation: Observation<Observer>,
        policy: Option<PausePolicy>,
    ) -> Result<Response, Refusal> {
        let session = &mut self.runner.driver.session;
        let execution = match policy {
            Some(policy) => {
                let limits = (&session.settings().limits).into();
                self.runner.execute(Uuid::new_v4(), execute, observation, policy, limits)?
            }
            None => session.execute_observed(observation.arrived, execute, observation)?,
        };
        Ok(started(&execution))
    }

    fn reopen(
        &mut self,
        continuation: Vec<u8>,
        given: Answers,
        execute: Execute,
        observation: Observation<Observer>,
    ) -> Result<(), Refusal> {
        let session = &self.runner.driver.session;
        session.admits(&execute.execution_id, "")?;
        let most = session.settings().limits.open_cells;
        if self.reopenings.len() >= most {
            return Err(Refusal::Exhausted(Limit::SessionCells(most)));
        }
        let (runs, caller) = (self.runs.clone(), session.caller().clone());
        let answers_bytes: usize = given.answers.iter().map(|(_, answer)| answer.bytes()).sum();
        let charge = caller.memory().charge(continuation.len() + answers_bytes);
        self.reopenings.spawn(async move {
            let found = runs.reopen(&caller, continuation, given, &execute).await;
            drop(charge);
            Reopening { execute, observation, found }
        });
        Ok(())
    }

    /// A request's own tools, or else the session's.
    fn catalog(&mut self, tools: Vec<v1::Tool>) -> Result<SharedCatalog, Refusal> {
        let caller = self.runner.driver.session.caller();
        if tools.is_empty() { self.tools.catalog(caller) } else { decode::catalog(tools, caller) }
    }

    /// A cell that has its id and its slot, and no script yet.
    fn admit(&self, execution_id: String) -> Result<Execute, Refusal> {
        check_optional_id("execution_id", &execution_id)?;
        Ok(Execute {
            execution_id: if execution_id.is_empty() { decode::new_execution_id() } else { execution_id },
            slot: self.runs.host.admit_cell(self.runner.driver.session.caller())?,
            parent: Some(self.parent.clone()),
            named_session: self.named_session.clone(),
            ..Execute::default()
        })
    }
}

pub fn observation(
    request_id: &str,
    yield_time_ms: Option<u64>,
    max_output_tokens: Option<u64>,
    yield_when: i32,
) -> Result<Observation<Observer>, Refusal> {
    Ok(Observation {
        observer: Observer::of(request_id, ReplyKind::Outcome),
        arrived: Instant::now(),
        yield_after: Duration::from_millis(yield_time_ms.unwrap_or(DEFAULT_YIELD_MS)),
        yield_when: decode::yield_when(yield_when)?,
        budget: Some(decode::budget(max_output_tokens)),
    })
}

fn started(execution: &Execution) -> Response {
    Response::Started(v1::CellStarted { execution_id: execution.id.to_string(), cell_id: execution.cell.to_string() })
}
