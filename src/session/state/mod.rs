//! The session's tables and the caller's requests to them.

mod answers;
mod calls;
mod options;
mod pauses;
mod reports;

use std::{
    collections::{HashMap, VecDeque},
    mem::take,
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_frames::{CallLimits, Content, Job, Limit};
use cellhost_sandbox::{Failure, FailureKind, Label, Meter};

use super::{
    budget::TokenBudget,
    call::Call,
    cell::{Cell, Phase, Script},
    saved_output::SavedOutput,
    deadlines::{Deadlines, Timer},
    events::{Action, CellId, Event, Execute, Execution, Journaled, Observation, Outcome, State},
    truncate::fit,
    invocations::Invocations,
    journal::{Recorder, Step},
    output::OutputBuffer,
    recap::Recap,
    store::{Store, Transaction},
};
use crate::{
    admission::{Caller, ENVELOPE_BYTES, Refusal, SessionLimits},
    plumbing::{heavy, recent::Recent},
    telemetry::{Subject, Watch},
};

pub use self::{options::SessionOptions, pauses::Resume};

const STALLED: &str = "the script is waiting for a promise that nothing can settle: no timer or tool call is left";

/// A replay redoes the work of many requests, so its time limit is derived from the CPU time limit. This factor allows
/// for a busy host, where a replay gets only a tenth of a core.
const REPLAY_SLOWNESS: u32 = 10;

/// One session. `O` identifies an observer to the adapter.
///
/// Its methods fall into three groups:
/// 1. the caller's requests, in this file, `answers` and `pauses`;
/// 2. `handle_report`, `handle_end` and `handle_timeout`, for what processes and the clock do;
/// 3. `poll_event`, `poll_action` and `poll_timeout`, to be drained after every call of the first two.
#[derive(Debug)]
pub struct Session<O> {
    settings: SessionOptions,
    caller: Caller,

    cells: HashMap<CellId, Box<Cell<O>>>,
    cells_started: u64,
    open_executions: HashMap<Arc<str>, CellId>,
    finished_executions: Recent<Arc<str>>,
    invocations: Invocations,
    deadlines: Deadlines,
    store: Store,
    clippings: SavedOutput,
    /// The caller will send nothing more.
    draining: bool,
    /// The caller waits for an approval that it has asked for itself.
    is_caller_asking: bool,
    events: VecDeque<Event<O>>,
    actions: VecDeque<Action>,
}

impl<O> Session<O> {
    pub fn new(caller: Caller, settings: SessionOptions, store: Store) -> Self {
        Self {
            settings,
            caller,

            cells: HashMap::new(),
            cells_started: 0,
            open_executions: HashMap::new(),
            finished_executions: Recent::default(),
            invocations: Invocations::default(),
            deadlines: Deadlines::default(),
            store,
            clippings: SavedOutput::default(),
            draining: false,
            is_caller_asking: false,
            events: VecDeque::new(),
            actions: VecDeque::new(),
        }
    }

    pub fn settings(&self) -> &SessionOptions {
        &self.settings
    }

    /// The cells that are running keep their rules.
    pub fn change_settings(&mut self, settings: SessionOptions) {
        self.settings = settings;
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
            Err(Refusal::TooLarge { field: "source".into(), limit: Limit::Source(source_bytes) })
        } else if self.cells.len() >= open_cells {
            Err(Refusal::Exhausted(Limit::SessionCells(open_cells)))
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
        let (recorder, began_with) = journal
            .map(|journaled| {
                let Journaled { journal, pauses, began_with } = *journaled;
                (Box::new(Recorder::new(journal, pauses)), began_with)
            })
            .unzip();
        let began_with = began_with.flatten();
        let (own, store) =
            began_with.as_ref().map_or((&self.settings, &self.store), |(options, store)| (options, store));
        let job = Job {
            source,
            tools: catalog.identifiers(),
            absent_servers: catalog.absent_servers(),
            rules: own.rules,
            call_limits: CallLimits {
                concurrent: own.limits.concurrent_calls.map(|most| most.min(own.limits.pending_calls)),
                concurrent_bytes: own.limits.pending_bytes,
                total: own.limits.tool_calls,
            },
            memory_bytes: limits.memory_bytes,
            output_bytes: limits.output_bytes,
            payload_bytes: limits.message_bytes.saturating_sub(ENVELOPE_BYTES),
            store_bytes: limits.store_bytes,
            store_room: limits.store_bytes.saturating_sub(store.bytes()),
            checks_inputs: own.checks_inputs && catalog.has_input_schemas(),
            recording: recorder.as_deref().map(Recorder::recording),
        };
        let label = Label { caller: self.caller.name().into(), execution: execution.id.clone(), waits_for: None };
        let meter = Arc::new(Meter::new(label, self.caller.memory()));
        self.actions.push_back(Action::Start(id, Box::new(job), meter.clone()));

        let store = Transaction::begin(store, meter.held.clone());
        let watch = parent.map(|parent| Watch::start(Subject::Cell, &parent, &execution.id));
        let cell = Cell {
            execution: execution.clone(),
            phase: Phase::Running(Box::new(Script {
                catalog,
                store,
                rules: own.rules,
                most_calls: own.limits.tool_calls,
                approved: Vec::new(),
                held_since: None,
                inputs_sent: 0,
                idle_after: None,
                next_timer: None,
                timers_after: 0,
                recorder,
                recap: own.rules.are_own().then(Recap::default),
                watch,
            })),
            observer: None,
            output: OutputBuffer::default(),
            budget: None,
            started: now,
            last_sequence: 0,
            dropped_notifications: 0,
            charge: meter.held.charge(0),
            meter,
            slot,
        };
        cell.update_held_bytes();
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

    /// Makes `observation` the cell's only observer. If the cell already has an observer, returns `observation` as the
    /// error.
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
        self.stop_script(now, id);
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
    pub fn abandon(&mut self, now: Instant, id: CellId) {
        self.stop_script(now, id);
        self.close(id);
    }

    /// The caller will send nothing more, so the session itself sees every cell to its end.
    pub fn drain(&mut self, now: Instant, budget: Option<TokenBudget>) {
        self.draining = true;
        let mut ids: Vec<_> = self.cells.keys().copied().collect();
        ids.sort_unstable();
        for id in ids {
            if self.script(id).is_some_and(|script| !script.is_frozen()) {
                self.give_up_on_caller(now, id);
            }
            if let Some(cell) = self.cells.get_mut(&id) {
                cell.budget = cell.budget.or(budget);
            }
            let is_replay = self.cells.get(&id).and_then(|cell| cell.recorder()).is_some_and(Recorder::is_replaying);
            let patience = if is_replay { self.replay_time() } else { self.settings.limits.wall_time };
            self.deadlines.set(id, Timer::WallTime, now, patience);
            self.review(now, id);
        }
    }

    fn replay_time(&self) -> Duration {
        let SessionLimits { wall_time, cpu_time, .. } = self.settings.limits;
        wall_time.max(cpu_time.saturating_mul(REPLAY_SLOWNESS))
    }

    /// Whether a script is running, or somebody waits for an outcome.
    pub fn is_busy(&self) -> bool {
        self.cells.values().any(|cell| matches!(cell.phase, Phase::Running(_)) || cell.observer.is_some())
    }

    /// The calls that a running cell has made, in the words that end a failure's message.
    pub fn recap(&self, id: CellId) -> String {
        let Some(Phase::Running(script)) = self.cells.get(&id).map(|cell| &cell.phase) else { return String::new() };
        script.recap.as_ref().map(|recap| recap.describe(&script.catalog.identifiers())).unwrap_or_default()
    }

    /// Adds a note of the host's to a cell's output.
    pub fn add_note(&mut self, id: CellId, note: &str) {
        self.cells.entry(id).and_modify(|cell| cell.output.append(Content::note(note)));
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

    pub fn open_call(&self, invocation: uuid::Uuid) -> Option<&Call> {
        self.invocations.get(invocation)
    }

    pub fn knows_execution(&self, id: &str) -> bool {
        self.open_executions.contains_key(id) || self.finished_executions.contains(id)
    }

    pub fn poll_event(&mut self) -> Option<Event<O>> {
        let mut event = pop(&mut self.events)?;
        if let Event::Outcome(_, outcome) = &mut event
            && self.settings.keeps_cut_text
        {
            heavy::run(outcome.bytes(), || self.fit(outcome));
        }
        Some(event)
    }

    /// Cuts an outcome to its budget now, since the whole text must be kept before the next script can ask for it.
    fn fit(&mut self, outcome: &mut Outcome) {
        let Some(budget) = outcome.budget.take() else { return };
        let advice =
            |whole: String| match self.clippings.keep(&whole, self.settings.limits.output_bytes, &self.caller.memory())
            {
                Some(key) => format!("In the next script, load(\"{key}\") returns the whole text as one string."),
                None => "The whole text is too large to keep, so print less.".into(),
            };
        outcome.output = fit(take(&mut outcome.output).render(None), budget.bytes(), advice).into_iter().collect();
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        pop(&mut self.actions)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.deadlines.next()
    }

    /// Checks a cell's state and does whatever is now due. This is the only place where results are collected.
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
        } else if blocked && wanted.asking && self.invocations.waits_for_caller_alone(id) {
            let output = take(&mut cell.output);
            self.end_observation(now, id, State::Pending(self.invocations.of(id).cloned().collect()));
            if let Some(cell) = self.cells.get_mut(&id) {
                cell.output = output;
                cell.update_held_bytes();
            }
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
        let outcome =
            Outcome { execution: None, state: State::Missing, output, budget, duration, usage, next_timer: None };
        self.events.push_back(Event::Outcome(Some(observer), Box::new(outcome)));
    }

    /// Sends a result or a wake-up, either of which sets the script going.
    fn send(&mut self, now: Instant, id: CellId, step: Step) {
        self.update_hold(now, id);
        self.feed(id, step);
    }

    fn script(&mut self, id: CellId) -> Option<&mut Script> {
        self.cells.get_mut(&id)?.script()
    }

    fn feed(&mut self, id: CellId, step: Step) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        cell.meter.label.lock().waits_for = None;
        let Some(script) = cell.script() else { return };
        script.note_sent(&step);
        if let Step::Wake { .. } | Step::Hold { .. } = step {
            script.timers_after = script.inputs_sent;
        }
        if let Some(recorder) = &mut script.recorder {
            recorder.record_step(&step);
            cell.update_held_bytes();
        }
        self.actions.push_back(Action::Send(id, step.into()));
    }

    /// Lets go of a running cell's process and calls.
    fn stop_script(&mut self, now: Instant, id: CellId) {
        if let Some(script) = self.script(id) {
            if script.recorder.as_ref().is_some_and(|recorder| recorder.is_suspending && !recorder.is_paused) {
                self.events.push_back(Event::AtRest(id));
            }
            self.actions.push_back(Action::Stop(id));
            self.deadlines.clear(id, Timer::Script);
            self.cancel_calls(now, id, |_| true);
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
    /// The script ended by itself. Its writes to the store are kept, even if it threw.
    Finished(Result<(), Failure>),
    /// Cut short by a limit or a crash. Its writes are discarded.
    Aborted(Failure),
}

/// Pops the front of a queue. Once the queue is empty, frees the capacity left over from a burst.
fn pop<T>(queue: &mut VecDeque<T>) -> Option<T> {
    let front = queue.pop_front();
    if front.is_none() {
        queue.shrink_to(4);
    }
    front
}
