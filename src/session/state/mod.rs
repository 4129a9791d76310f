//! The session's tables and the caller's requests to them.

mod answers;
mod calls;
mod endings;
mod held_errors;
mod loads;
mod options;
mod pauses;
mod reports;
mod resuming;
mod reusing;
mod start;

use std::{
    collections::{HashMap, VecDeque},
    mem::take,
    sync::Arc,
    time::Instant,
};

use cellhost_frames::Content;
use cellhost_sandbox::{Failure, FailureKind, Held};

use super::{
    budget::TokenBudget,
    cell::{Cell, Phase, Script},
    deadlines::{Deadlines, Timer},
    events::{Action, Event, Observation, Outcome, RunMode, State},
    invocations::Invocations,
    journal::Step,
    saved_output::SavedOutput,
    store::Store,
    truncate::{Omitted, fit},
};
use crate::{
    admission::{Caller, Modules, SessionLimits},
    calls::{Call, CellId, FinishedCalls},
    plumbing::{heavy, recent::Recent},
};

pub use self::{
    endings::Ended,
    options::SessionOptions,
    resuming::{CutOff, Resume},
};

const STALLED: &str = "the script is waiting for a promise that nothing can settle: no timer or tool call is left";

/// A replay redoes the work of many requests, so its time limit is derived from the CPU time limit. This factor allows
/// for a busy host, where a replay gets only a tenth of a core.
const REPLAY_SLOWNESS: u32 = 10;

/// One session. `O` identifies an observer to the adapter.
///
/// Its methods fall into three groups:
/// 1. the caller's requests, in this file, `start`, `answers`, `endings`, `pauses` and `resuming`;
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
    saved_output: SavedOutput,
    modules: Modules,
    /// Of the scripts that have failed, outside any named session, since one last began to call tools.
    finished_calls: Option<Held<FinishedCalls>>,
    credentials: Vec<(String, [u8; 32])>,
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
            saved_output: SavedOutput::default(),
            modules: Modules::default(),
            finished_calls: None,
            credentials: Vec::new(),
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

    /// For a session whose one cell began elsewhere.
    pub fn replace_store(&mut self, store: Store) {
        self.store = store;
    }

    pub fn modules(&self) -> &Modules {
        &self.modules
    }

    pub fn set_modules(&mut self, modules: Modules) {
        self.modules = modules;
    }

    pub fn store(&self) -> &Store {
        &self.store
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
        if self.mode(id) == Some(RunMode::Observed) {
            self.end_observation(now, id, State::Yielded);
        }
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
            if self.mode(id) == Some(RunMode::Observed) {
                self.start_wall_time(now, id);
            }
            self.review(now, id);
        }
    }

    /// Starts the wall time anew, if the cell has such a limit.
    fn start_wall_time(&mut self, now: Instant, id: CellId) {
        if self.draining || self.mode(id) != Some(RunMode::Observed) {
            let SessionLimits { wall_time, cpu_time, .. } = self.settings.limits;
            let is_replay = self.running(id).is_some_and(Script::is_replaying);
            let time = if is_replay { wall_time.max(cpu_time.saturating_mul(REPLAY_SLOWNESS)) } else { wall_time };
            self.deadlines.set(id, Timer::WallTime, now, time);
        }
    }

    pub fn mode(&self, id: CellId) -> Option<RunMode> {
        Some(self.cells.get(&id)?.mode)
    }

    pub fn has_cells(&self) -> bool {
        !self.cells.is_empty()
    }

    /// Whether a script is running, or somebody waits for an outcome.
    pub fn is_busy(&self) -> bool {
        self.cells.values().any(|cell| matches!(cell.phase, Phase::Running(_)) || cell.observer.is_some())
    }

    /// The calls that a running cell has made, in the words that end a failure's message.
    pub fn calls_made(&self, id: CellId) -> String {
        self.running(id).map(Script::calls_made).unwrap_or_default()
    }

    /// Adds a note of the host's to a cell's output.
    pub fn add_note(&mut self, id: CellId, note: &str) {
        // A note counts towards no limit.
        _ = self.print(id, Content::note(note));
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
        let advice = |whole: String| match self.saved_output.keep(
            &whole,
            self.settings.limits.output_bytes,
            &self.caller.memory(),
        ) {
            Some(key) => format!("In the next script, load(\"{key}\") returns the whole text as one string."),
            None => "The whole text is too large to keep, so print less.".into(),
        };
        outcome.output = fit(take(&mut outcome.output).render(None), budget.bytes(), Omitted::default(), advice)
            .into_iter()
            .collect();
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
        let fails_stalled = self.draining || self.settings.fails_stalled || cell.mode != RunMode::Observed;
        let has_calls = self.invocations.of(id).next().is_some();
        if blocked && !has_calls && fails_stalled {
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
        let mut outcome = Outcome::new(None, State::Missing);
        outcome.budget = budget;
        outcome.duration = now.saturating_duration_since(arrived);
        self.events.push_back(Event::Outcome(Some(observer), outcome));
    }

    /// Sends a result or a wake-up, either of which sets the script going.
    fn send(&mut self, now: Instant, id: CellId, step: Step) {
        self.update_hold(now, id);
        self.feed(id, step);
    }

    fn running(&self, id: CellId) -> Option<&Script> {
        self.cells.get(&id)?.running()
    }

    fn script(&mut self, id: CellId) -> Option<&mut Script> {
        self.cells.get_mut(&id)?.script()
    }

    fn feed(&mut self, id: CellId, step: Step) {
        let Some(cell) = self.cells.get_mut(&id) else { return };
        cell.meter.label.lock().waits_for = None;
        let Some(script) = cell.script() else { return };
        script.note_sent(&step);
        match step {
            Step::Settle { .. } => script.note_news(),
            Step::Wake { .. } | Step::Hold { .. } => script.timers_after = script.inputs_sent,
        }
        if let Some(recorder) = &mut script.recorder {
            recorder.record_step(&step);
        }
        cell.update_held_bytes();
        self.actions.push_back(Action::Send(id, step.into()));
    }
}

/// Pops the front of a queue. Once the queue is empty, frees the capacity left over from a burst.
fn pop<T>(queue: &mut VecDeque<T>) -> Option<T> {
    let front = queue.pop_front();
    if front.is_none() {
        queue.shrink_to(4);
    }
    front
}
