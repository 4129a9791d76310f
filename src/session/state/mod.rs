//! The session's tables and the caller's requests to them.

mod calls;
mod pauses;
mod reports;

use std::{
    collections::{HashMap, VecDeque},
    mem::take,
    sync::Arc,
    time::Instant,
};

use uuid::Uuid;

pub use self::{calls::Reach, pauses::Resume};
use super::{
    budget::TokenBudget,
    cell::{Cell, Phase, Script},
    deadlines::{Deadlines, Timer},
    events::{Action, Call, CellId, Event, Execute, Execution, Observation, Outcome, State},
    invocations::{Invocation, Invocations},
    journal::{Recorder, Step},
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
        frame::{CallResult, Failure, FailureKind, HostErrors, Job},
    },
    telemetry::{Subject, Watch},
};

const CALLER_GONE: &str = "the tool call failed: the caller has closed its side of the stream and cannot answer";
const STALLED: &str = "the script is waiting for a promise that nothing can settle: no timer or tool call is left";

/// A replay does the work of many requests, so its CPU time bounds it. On a busy host it gets a tenth of a core.
const REPLAY_SLOWNESS: u32 = 10;

/// All that differs between sessions, and between wires.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub limits: SessionLimits,
    pub host_errors: HostErrors,
    pub overflow: Overflow,
    /// Fail a cell that nothing can wake, even before the session drains.
    pub fails_stalled: bool,
    pub reports_memory: bool,
    /// Scripts have `searchTools` and `describeTool`.
    pub finds_tools: bool,
    pub checks_inputs: bool,
}

impl Settings {
    /// Those of cellhost's own wire.
    pub fn new(limits: SessionLimits) -> Self {
        let (host_errors, overflow) = (HostErrors::Errors, Overflow::DropMiddle);
        Self {
            limits,
            host_errors,
            overflow,
            fails_stalled: false,
            reports_memory: true,
            finds_tools: true,
            checks_inputs: true,
        }
    }
}

/// One session. `O` identifies an observer to the adapter.
///
/// Its methods fall into three groups:
/// 1. the caller's requests, in this file and in `pauses`;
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
        let Execute { execution_id, tool_call_id, source, catalog, slot, parent, journal } = request;
        self.admits(&execution_id, &source)?;
        self.cells_started += 1;
        let id = CellId(self.cells_started);
        let execution = Arc::new(Execution { id: execution_id.into(), cell: id, tool_call_id });

        let limits = &self.settings.limits;
        let recorder = journal.map(|journal| Box::new(Recorder::new(*journal)));
        let job = Job {
            source,
            tools: catalog.identifiers(),
            host_errors: self.settings.host_errors,
            memory_bytes: limits.memory_bytes,
            output_bytes: limits.output_bytes,
            payload_bytes: limits.message_bytes.saturating_sub(ENVELOPE_BYTES),
            store_bytes: limits.store_bytes,
            store_room: limits.store_bytes.saturating_sub(self.store.bytes()),
            finds_tools: self.settings.finds_tools,
            checks_inputs: self.settings.checks_inputs && catalog.has_input_schemas(),
            recording: recorder.as_deref().map(Recorder::recording),
        };
        let label = Label { caller: self.caller.name().into(), execution: execution.id.clone(), waits_for: None };
        let meter = Arc::new(Meter::new(label, self.caller.memory()));
        self.actions.push_back(Action::Start(id, Box::new(job), meter.clone()));

        let store = Transaction::begin(&self.store);
        let watch = parent.map(|parent| Watch::start(Subject::Cell, &parent, &execution.id));
        let cell = Cell {
            execution: execution.clone(),
            phase: Phase::Running(Script {
                catalog,
                store,
                inputs_sent: 0,
                idle_after: None,
                next_timer: None,
                timers_after: 0,
                recorder,
                watch,
            }),
            observer: None,
            output: Unread::default(),
            budget: None,
            started: now,
            last_sequence: 0,
            dropped_notifications: 0,
            meter,
            slot,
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

    /// Takes the caller's answer to a call. A late or repeated answer changes nothing.
    pub fn complete(&mut self, invocation: Uuid, result: CallResult) -> Result<(), Refusal> {
        if self.invocations.is_mcp(invocation) {
            return Err(Refusal::invalid("invocation_id", "names a call that the host answers itself"));
        }
        self.settle(invocation, result)
    }

    pub(super) fn settle(&mut self, invocation: Uuid, result: CallResult) -> Result<(), Refusal> {
        if let Some(invocation) = self.invocations.finish(invocation)? {
            let outcome = if matches!(result, CallResult::Error(_)) { "failed" } else { "completed" };
            invocation.watch.into_iter().for_each(|watch| watch.end(outcome));
            self.send(invocation.call.execution.cell, Step::Settle { call: invocation.promise, result });
        }
        Ok(())
    }

    /// The caller will send nothing more, so the session itself sees every cell to its end.
    pub fn drain(&mut self, now: Instant, budget: Option<TokenBudget>) {
        self.draining = true;
        let mut ids: Vec<_> = self.cells.keys().copied().collect();
        ids.sort_unstable();
        for id in ids {
            for promise in self.cancel_calls(id, |call| !call.tool.is_mcp) {
                self.send(id, Step::Settle { call: promise, result: CallResult::Error(CALLER_GONE.into()) });
            }
            if let Some(cell) = self.cells.get_mut(&id) {
                cell.budget = cell.budget.or(budget);
            }
            let SessionLimits { wall_time, cpu_time, .. } = self.settings.limits;
            let is_replay = self.cells.get(&id).and_then(|cell| cell.recorder()).is_some_and(Recorder::is_replaying);
            let patience = if is_replay { wall_time.max(cpu_time.saturating_mul(REPLAY_SLOWNESS)) } else { wall_time };
            self.deadlines.set(id, Timer::WallTime, now, patience);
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
        if self.review_journaled(now, id) {
            return;
        }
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
        } else if blocked && wanted.pending && self.invocations.waits_for_caller_alone(id) {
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
    fn send(&mut self, id: CellId, step: Step) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        cell.meter.label.lock().waits_for = None;
        let Some(script) = cell.script() else { return };
        script.inputs_sent += 1;
        if let Step::Wake { .. } = step {
            script.timers_after = script.inputs_sent;
        }
        if let Some(recorder) = &mut script.recorder {
            recorder.record_step(&step);
            cell.update_held_bytes();
        }
        self.actions.push_back(Action::Send(id, step.into()));
    }

    /// Returns the numbers by which the process knows them.
    fn cancel_calls(&mut self, id: CellId, among: fn(&Call) -> bool) -> Vec<u64> {
        let calls: Vec<_> = self.invocations.of(id).filter(|call| among(call)).map(|call| call.invocation).collect();
        let cancelled = calls.into_iter().filter_map(|invocation| {
            let Invocation { call, promise, .. } = self.invocations.finish(invocation).ok()??;
            self.events.push_back(Event::CallCancelled { execution: call.execution, invocation });
            Some(promise)
        });
        cancelled.collect()
    }

    /// Lets go of a running cell's process and calls.
    fn stop_script(&mut self, id: CellId) {
        if self.cells.get_mut(&id).and_then(|cell| cell.script()).is_some() {
            self.actions.push_back(Action::Stop(id));
            self.deadlines.clear(id, Timer::Script);
            self.cancel_calls(id, |_| true);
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
