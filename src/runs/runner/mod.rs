//! Keeps a session's cells and the ledger in step. Nothing leaves the host before the ledger has what it rests on.

mod commits;
mod resuming;
mod run;

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use cellhost_engine::place;
use cellhost_frames::{Origin, Place, since_1970};
use cellhost_sandbox::{Failure, FailureKind, Meter};
use uuid::Uuid;

use self::run::{Beginning, Intent, Run};
use super::{error::RunError, output::View};
use crate::{
    admission::{AskedLimits, Refusal},
    calls::{CellId, Execution},
    host::{Driver, Outgoing},
    session::{
        DEFAULT_BUDGET, Event, Execute, Journal, Journaled, Observation, Outcome, PausePolicy, RunMode, State,
        TokenBudget,
    },
};

/// An adapter calls `driver` or [`Driver::advance`], then drains [`Runner::next_event`], and repeats.
pub struct Runner<O> {
    pub driver: Driver<O>,
    /// The cells that have a journal.
    runs: HashMap<CellId, Box<Run<O>>>,
    /// Those of them that are in the ledger, and are driven here.
    leased: Vec<CellId>,
    ready: VecDeque<RunnerEvent<O>>,
}

pub enum RunnerEvent<O> {
    Session(Outgoing<O>),
    /// The request of this observer was not carried out, or not to its end.
    Refused(Option<O>, RunError),
    /// A cell without a stream could not enter the ledger at its first pause. Its failure follows.
    CannotPause(Refusal),
}

impl<O> Runner<O> {
    pub fn new(driver: Driver<O>) -> Self {
        Self { driver, runs: HashMap::new(), leased: Vec::new(), ready: VecDeque::new() }
    }

    /// Starts a cell that can pause. `limits` are those that its run is to keep.
    pub fn execute(
        &mut self,
        id: Uuid,
        mut execute: Execute,
        observation: Observation<O>,
        policy: PausePolicy,
        limits: AskedLimits,
    ) -> Result<Arc<Execution>, Refusal> {
        let (host, session) = (&self.driver.host, &mut self.driver.session);
        let budget = observation.budget.filter(|_| execute.mode != RunMode::Observed).unwrap_or(DEFAULT_BUDGET);
        let beginning = Beginning::of(&execute, session, limits);
        let mut run = Run::new(id, policy, session, budget, execute.parent.clone().unwrap_or_default());
        run.beginning = Some(beginning);
        run.session_id = execute.session_id();
        if policy == PausePolicy::ForCaller {
            run.output.begin_request(None, View::Since(Vec::new()));
        }
        let (journal, most_bytes) = (new_journal(id)?, host.journal_bytes(session.caller()));
        execute.journal = Some(Box::new(Journaled { journal, policy, most_bytes, began_with: None }));
        let execution = session.execute_observed(observation.arrived, execute, observation)?;
        self.runs.insert(execution.cell, Box::new(run));
        Ok(execution)
    }

    /// `asker` gets the outcome of the pause, or a refusal.
    pub fn suspend(&mut self, cell: CellId, asker: O, budget: TokenBudget) -> Result<(), Refusal> {
        self.driver.session.begin_suspending(Instant::now(), cell)?;
        if let Some(run) = self.runs.get_mut(&cell) {
            run.intent = Some(Intent::Suspend { asker, budget });
        }
        Ok(())
    }

    /// The next event for the caller. It may wait for the ledger, and must not be cancelled.
    pub async fn next_event(&mut self) -> Option<RunnerEvent<O>> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return Some(event);
            }
            let Some(Outgoing { event, credit }) = self.driver.next_event().await else {
                let cell = self.leased.iter().copied().find(|cell| self.has_work(*cell))?;
                Box::pin(self.work_on(cell)).await;
                continue;
            };
            // The futures are boxed, so that a session which never pauses stays small.
            let event = match event {
                Event::AtRest(cell) => {
                    Box::pin(self.handle_rest(cell)).await;
                    continue;
                }
                Event::Interrupted(cell, cause) => {
                    Box::pin(self.interrupt(cell, RunError::Interrupted(*cause))).await;
                    continue;
                }
                Event::Ended(ending) => {
                    Box::pin(self.handle_end(*ending)).await;
                    continue;
                }
                Event::Outcome(observer, outcome) => match self.complete(outcome) {
                    Ok(outcome) => Event::Outcome(observer, outcome),
                    Err(error) => return Some(RunnerEvent::Refused(observer, error)),
                },
                Event::Closed { ref execution, .. } => {
                    self.forget(execution.cell);
                    event
                }
                other => other,
            };
            return Some(RunnerEvent::Session(Outgoing { event, credit }));
        }
    }

    /// Leaves the runs in the ledger for the next request. Call this when the stream has ended.
    pub async fn hand_back(&mut self) {
        while let Some(&cell) = self.leased.first() {
            let cause = Failure::external(FailureKind::Stopped, "its stream has ended");
            self.interrupt(cell, RunError::Interrupted(cause)).await;
        }
    }

    /// For a paused cell: its run's id, its meter, and what it holds besides.
    pub fn for_keeping(&self, cell: CellId) -> Option<(Uuid, Arc<Meter>, usize)> {
        let (run, session) = (self.runs.get(&cell)?, &self.driver.session);
        Some((run.id, session.meter(cell)?.clone(), run.memory_bytes() + session.store().memory_bytes()))
    }

    /// How many of the ledger's steps a paused cell has been through.
    pub fn steps(&self, cell: CellId) -> i64 {
        self.runs.get(&cell).map_or(0, |run| run.steps)
    }

    fn has_work(&self, cell: CellId) -> bool {
        self.driver.session.needs_commit(cell) || self.runs.get(&cell).is_some_and(|run| run.is_ready_to_resume())
    }

    async fn work_on(&mut self, cell: CellId) {
        if self.driver.session.needs_commit(cell) { self.commit_progress(cell).await } else { self.go_on(cell).await }
    }

    async fn handle_rest(&mut self, cell: CellId) {
        match self.runs.get_mut(&cell).map(|run| &mut run.intent) {
            Some(Some(Intent::Resume(resumption))) => resumption.is_replayed = true,
            Some(_) => self.pause(cell).await,
            None => {}
        }
    }

    /// Gives the last outcome of a cell that runs to its end the output that has gone through the ledger.
    fn complete(&mut self, mut outcome: Box<Outcome>) -> Result<Box<Outcome>, RunError> {
        let run = outcome.execution.as_ref().and_then(|execution| self.runs.get_mut(&execution.cell));
        let Some(run) = run.filter(|run| run.policy != PausePolicy::OnRequest) else { return Ok(outcome) };
        if let Some(error) = run.error.take() {
            return Err(error);
        }
        outcome.ignored = std::mem::take(&mut run.ignored);
        if matches!(outcome.state, State::Finished { .. } | State::Terminated) && std::mem::take(&mut run.has_output) {
            run.output.add(std::mem::take(&mut outcome.output));
            outcome.output = run.output.show(true);
            outcome.budget = None;
        }
        Ok(outcome)
    }

    fn forget(&mut self, cell: CellId) {
        self.runs.remove(&cell);
        self.leased.retain(|leased| *leased != cell);
    }
}

fn new_journal(id: Uuid) -> Result<Journal, Refusal> {
    static HERE: LazyLock<Place> = LazyLock::new(place::here);
    let began = Duration::from_micros(since_1970().as_micros() as u64);
    let mut seed = [0; 32];
    let filled = rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty());
    filled.map_err(|error| Refusal::Starved(format!("it has no random numbers: {error}")))?;
    Ok(Journal::new(id, Origin { began, seed, place: HERE.clone() }))
}
