//! The session's tables and the caller's requests to them.

mod reports;

use std::{
    collections::{HashMap, VecDeque},
    mem::take,
    sync::Arc,
    time::Instant,
};

use uuid::Uuid;

pub use self::reports::Reach;
use super::{
    budget::TokenBudget,
    cell::{Cell, Phase, Script},
    deadlines::{Deadlines, Timer},
    events::{Action, CellId, Event, Execute, Execution, Observation, Outcome, State},
    invocations::Invocations,
    output::{Overflow, Unread},
    store::{Store, Transaction},
};
use crate::{
    caller::Caller,
    limits::{ENVELOPE_BYTES, Limit, SessionLimits},
    recent::Recent,
    refusal::Refusal,
    sandbox::{
        Charge, Label, Meter,
        frame::{CallResult, Failure, FailureKind, HostErrors, Input, Job},
    },
    telemetry::{Subject, Watch},
};

const CALLER_GONE: &str = "the tool call failed: the caller has closed its side of the stream and cannot answer";
const STALLED: &str = "the script is waiting for a promise that nothing can settle: no timer or tool call is left";

/// All that differs between sessions, and between wires.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub limits: SessionLimits,
    pub host_errors: HostErrors,
    pub overflow: Overflow,
    /// Fail a cell that nothing can wake, even before the session drains.
    pub fails_stalled: bool,
    pub reports_memory: bool,
}

impl Settings {
    /// Those of cellhost's own wire.
    pub fn new(limits: SessionLimits) -> Self {
        let (host_errors, overflow) = (HostErrors::Errors, Overflow::DropMiddle);
        Self { limits, host_errors, overflow, fails_stalled: false, reports_memory: true }
    }
}

/// One session. `O` identifies an observer to the adapter.
///
/// Its methods fall into three groups:
/// 1. the caller's requests, in this file;
/// 2. `handle_report`, `handle_end` and `handle_timeout`, for what processes and the clock do;
/// 3. `poll_event`, `poll_action` and `poll_timeout`, to be drained after every call of the first two.
#[derive(Debug)]
pub struct Session<O> {
    settings: Settings,
    caller: Caller,
    /// The store's share of the caller's memory.
    store_charge: Charge,
    cells: HashMap<CellId, Box<Cell<O>>>,
    cells_started: u64,
    open_executions: HashMap<Arc<str>, CellId>,
    finished_executions: Recent<Arc<str>>,
    invocations: Invocations,
    deadlines: Deadlines,
    store: Store,
    /// The caller will send nothing more.
    draining: bool,
    events: VecDeque<Event<O>>,
    actions: VecDeque<Action>,
}

impl<O> Session<O> {
    pub fn new(caller: Caller, settings: Settings, store: Store) -> Self {
        let store_charge = Charge::new(caller.memory());
        store_charge.set(store.bytes());
        Self {
            settings,
            caller,
            store_charge,
            cells: HashMap::new(),
            cells_started: 0,
            open_executions: HashMap::new(),
            finished_executions: Recent::default(),
            invocations: Invocations::default(),
            deadlines: Deadlines::default(),
            store,
            draining: false,
            events: VecDeque::new(),
            actions: VecDeque::new(),
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Whether [`Self::execute`] would accept a cell with this id and source.
    pub fn admits(&self, execution_id: &str, source: &str) -> Result<(), Refusal> {
        let SessionLimits { source_bytes, open_cells, .. } = self.settings.limits;
        if source.len() > source_bytes {
            Err(Refusal::TooLarge { field: "source".into(), limit: Limit::Bytes("source", source_bytes) })
        } else if self.cells.len() >= open_cells {
            Err(Refusal::Exhausted(Limit::Count("session's open cells", open_cells)))
        } else if self.knows_execution(execution_id) {
            Err(Refusal::IdReused("execution_id"))
        } else {
            Ok(())
        }
    }

    /// Starts a cell that has no observer yet.
    pub fn execute(&mut self, now: Instant, request: Execute) -> Result<Arc<Execution>, Refusal> {
        let Execute { execution_id, tool_call_id, source, catalog, slot, parent } = request;
        self.admits(&execution_id, &source)?;
        self.cells_started += 1;
        let id = CellId(self.cells_started);
        let execution = Arc::new(Execution { id: execution_id.into(), cell: id, tool_call_id });

        let limits = &self.settings.limits;
        let job = Job {
            source,
            tools: catalog.identifiers(),
            host_errors: self.settings.host_errors,
            memory_bytes: limits.memory_bytes,
            output_bytes: limits.output_bytes,
            payload_bytes: limits.message_bytes.saturating_sub(ENVELOPE_BYTES),
            store_bytes: limits.store_bytes,
            store_room: limits.store_bytes.saturating_sub(self.store.bytes()),
        };
        let label = Label { caller: self.caller.name().into(), execution: execution.id.clone(), waits_for: None };
        let meter = Arc::new(Meter::new(label, self.caller.memory()));
        self.actions.push_back(Action::Start(id, Box::new(job), meter.clone()));

        let store = Transaction::begin(&self.store);
        let watch = parent.map(|parent| Watch::start(Subject::Cell, &parent, &execution.id));
        let cell = Cell {
            execution: execution.clone(),
            phase: Phase::Running(Script { catalog, store, inputs_sent: 0, idle_after: None, next_timer: None, watch }),
            observer: None,
            output: Unread::default(),
            budget: None,
            started: now,
            last_sequence: 0,
            dropped_notifications: 0,
            meter,
            _slot: slot,
        };
        self.cells.insert(id, Box::new(cell));
        self.open_executions.insert(execution.id.clone(), id);
        Ok(execution)
    }

    pub fn execute_observed(
        &mut self,
        now: Instant,
        request: Execute,
        observation: Observation<O>,
    ) -> Result<Arc<Execution>, Refusal> {
        let execution = self.execute(now, request)?;
        self.observe(now, execution.cell, observation).map_err(|_| Refusal::AlreadyObserved)?;
        Ok(execution)
    }

    /// Makes `observation` the cell's one observer, or hands it back if there is one already.
    pub fn observe(&mut self, now: Instant, id: CellId, observation: Observation<O>) -> Result<(), Observation<O>> {
        let Some(cell) = self.cells.get_mut(&id) else {
            self.report_missing(now, observation.observer, observation.arrived, observation.budget);
            return Ok(());
        };
        if cell.observer.is_some() {
            return Err(observation);
        }
        self.deadlines.set(id, Timer::Yield, observation.arrived, observation.yield_after);
        cell.budget = observation.budget;
        cell.observer = Some(observation);
        self.review(now, id);
        Ok(())
    }

    /// Takes the cell's observer away. The output stays for the next one.
    pub fn cancel_observation(&mut self, id: CellId) -> Option<O> {
        self.deadlines.clear(id, Timer::Yield);
        Some(self.cells.get_mut(&id)?.observer.take()?.observer)
    }

    pub fn yield_now(&mut self, now: Instant, id: CellId) {
        self.end_observation(now, id, State::Yielded);
    }

    pub fn terminate(&mut self, now: Instant, id: CellId, observer: O, arrived: Instant, budget: Option<TokenBudget>) {
        self.stop_script(id);
        let Some(cell) = self.cells.get_mut(&id) else {
            return self.report_missing(now, observer, arrived, budget);
        };
        let state = cell.ending(now).unwrap_or(State::Terminated);
        let output = if cell.observer.is_some() { cell.output.clone() } else { take(&mut cell.output) };
        let outcome = cell.outcome(state, output, budget, [arrived, now]);
        self.end_observation(now, id, State::Terminated);
        self.events.push_back(Event::Outcome(Some(observer), outcome));
        self.close(id);
    }

    /// Closes a cell whose outcome nobody wants.
    pub fn abandon(&mut self, id: CellId) {
        self.stop_script(id);
        self.close(id);
    }

    /// Answers a call. A late or repeated answer changes nothing.
    pub fn complete(&mut self, invocation: Uuid, result: CallResult) -> Result<(), Refusal> {
        if let Some(invocation) = self.invocations.finish(invocation)? {
            invocation.watch.end(if matches!(result, CallResult::Error(_)) { "failed" } else { "completed" });
            self.send(invocation.call.execution.cell, Input::Settle { call: invocation.promise, result });
        }
        Ok(())
    }

    /// The caller will send nothing more, so the session itself sees every cell to its end.
    pub fn drain(&mut self, now: Instant, budget: Option<TokenBudget>) {
        self.draining = true;
        let mut ids: Vec<_> = self.cells.keys().copied().collect();
        ids.sort_unstable();
        for id in ids {
            while let Some(promise) = self.cancel_oldest_call(id) {
                self.send(id, Input::Settle { call: promise, result: CallResult::Error(CALLER_GONE.into()) });
            }
            if let Some(cell) = self.cells.get_mut(&id) {
                cell.budget = cell.budget.or(budget);
            }
            self.deadlines.set(id, Timer::WallTime, now, self.settings.limits.wall_time);
            self.review(now, id);
        }
    }

    pub fn is_drained(&self) -> bool {
        self.draining && self.cells.is_empty()
    }

    pub fn observer(&self, id: CellId) -> Option<&O> {
        Some(&self.cells.get(&id)?.observer.as_ref()?.observer)
    }

    pub fn cell_of(&self, execution_id: &str) -> Option<CellId> {
        self.open_executions.get(execution_id).copied()
    }

    pub fn knows_execution(&self, id: &str) -> bool {
        self.open_executions.contains_key(id) || self.finished_executions.contains(id)
    }

    pub(super) fn poll_event(&mut self) -> Option<Event<O>> {
        pop(&mut self.events)
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        pop(&mut self.actions)
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.deadlines.next()
    }

    /// Acts on whatever has become true of a cell: the one place where results are collected.
    fn review(&mut self, now: Instant, id: CellId) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        if let Some(ending) = cell.ending(now) {
            if cell.observer.is_some() {
                self.end_observation(now, id, ending);
            } else if self.draining {
                let output = take(&mut cell.output);
                let outcome = cell.outcome(ending, output, cell.budget, [cell.started, now]);
                self.events.push_back(Event::Outcome(None, outcome));
            } else {
                return;
            }
            return self.close(id);
        }
        let blocked = cell.script().is_some_and(|script| script.is_blocked());
        let wanted = cell.observer.as_ref().map(|observation| observation.yield_when).unwrap_or_default();
        let has_calls = self.invocations.of(id).next().is_some();
        if blocked && !has_calls && (self.draining || self.settings.fails_stalled) {
            self.handle_end(now, id, Ended::Aborted(Failure::new(FailureKind::Stalled, STALLED)));
        } else if blocked && has_calls && wanted.pending {
            self.end_observation(now, id, State::Pending(self.invocations.of(id).cloned().collect()));
        } else if wanted.output && !cell.output.is_empty() {
            self.end_observation(now, id, State::Yielded);
        }
    }

    fn end_observation(&mut self, now: Instant, id: CellId, state: State) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        let Some(Observation { observer, arrived, budget, .. }) = cell.observer.take() else { return };
        self.deadlines.clear(id, Timer::Yield);
        let output = take(&mut cell.output);
        cell.update_held_bytes();
        self.events.push_back(Event::Outcome(Some(observer), cell.outcome(state, output, budget, [arrived, now])));
    }

    fn report_missing(&mut self, now: Instant, observer: O, arrived: Instant, budget: Option<TokenBudget>) {
        let duration = now.saturating_duration_since(arrived);
        let (output, usage) = Default::default();
        let outcome = Outcome { execution: None, state: State::Missing, output, budget, duration, usage };
        self.events.push_back(Event::Outcome(Some(observer), Box::new(outcome)));
    }

    /// Sends a result or a wake-up, either of which sets the script going.
    fn send(&mut self, id: CellId, input: Input) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        cell.meter.label.lock().waits_for = None;
        if let Some(script) = cell.script() {
            script.inputs_sent += 1;
            self.actions.push_back(Action::Send(id, input));
        }
    }

    fn cancel_oldest_call(&mut self, id: CellId) -> Option<u64> {
        let invocation = self.invocations.finish_oldest_of(id)?;
        let (execution, promise) = (invocation.call.execution, invocation.promise);
        self.events.push_back(Event::CallCancelled { execution, invocation: invocation.call.invocation });
        Some(promise)
    }

    /// Lets go of a running cell's process and calls.
    fn stop_script(&mut self, id: CellId) {
        if self.cells.get_mut(&id).and_then(|cell| cell.script()).is_some() {
            self.actions.push_back(Action::Stop(id));
            self.deadlines.clear(id, Timer::Script);
            while self.cancel_oldest_call(id).is_some() {}
        }
    }

    fn close(&mut self, id: CellId) {
        let Some(cell) = self.cells.remove(&id) else { return };
        self.deadlines.clear(id, Timer::Yield);
        self.deadlines.clear(id, Timer::WallTime);
        self.open_executions.remove(&cell.execution.id);
        self.finished_executions.insert(cell.execution.id.clone());
        self.events.push_back(Event::Closed { execution: cell.execution, final_sequence: cell.last_sequence });
    }
}

/// How a script came to its end.
#[derive(Debug)]
pub enum Ended {
    /// By itself. Its writes to the store count, even if it threw.
    Finished(Result<(), Failure>),
    /// Cut short by a limit or a crash. Its writes are discarded.
    Aborted(Failure),
}

/// Takes the front of a queue, which gives up the capacity of a burst once it is empty.
fn pop<T>(queue: &mut VecDeque<T>) -> Option<T> {
    let front = queue.pop_front();
    if front.is_none() {
        queue.shrink_to(4);
    }
    front
}
