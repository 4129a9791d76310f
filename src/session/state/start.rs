//! How a cell begins.

use std::{sync::Arc, time::Instant};

use cellhost_frames::{CallLimits, Job, Limit};
use cellhost_sandbox::{Label, Meter};

use super::Session;
use super::reusing::first_reuse;
use crate::{
    admission::{ENVELOPE_BYTES, Refusal, SessionLimits},
    calls::{CallHistory, CallLog, CellId, Execution},
    session::{
        cell::{Cell, Phase, Script},
        events::{Action, Event, Execute, Journaled, Observation, Outcome, RunMode},
        output::OutputBuffer,
        recorder::Recorder,
        store::{Store, Transaction},
    },
    telemetry::{Subject, Watch},
};

/// The list of a script's calls keeps whole inputs up to one part in this many of a message.
const LISTED_INPUTS_SHARE: usize = 32;

impl<O> Session<O> {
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
        let Execute { execution_id, tool_call_id, source, catalog, slot, parent, mode, named_session, journal } =
            request;
        self.admits(&execution_id, &source)?;
        let execution = self.new_execution(execution_id, tool_call_id);
        let id = execution.cell;

        let (recorder, began_with) = match journal.map(|journaled| *journaled) {
            Some(Journaled { journal, policy, most_bytes, began_with }) => {
                (Some(Box::new(Recorder::new(journal, policy, most_bytes))), began_with)
            }
            None => (None, None),
        };
        let (own, store) = began_with.unwrap_or_else(|| {
            let store = if named_session.is_some() { Store::default() } else { self.store.clone() };
            (self.settings, store)
        });
        let limits = &self.settings.limits;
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

        let mut store = Transaction::begin(&store, meter.held.clone());
        for load in recorder.iter().filter_map(|recorder| recorder.journal()).flat_map(|journal| &journal.loads) {
            store.note_loaded(load);
        }
        let lists_calls = mode != RunMode::Observed;
        let may_be_reused = own.rules.catch_slips() && (named_session.is_some() || self.settings.keeps_finished_calls);
        let script = Script {
            log: may_be_reused.then(CallLog::default),
            reuse: recorder.as_ref().and_then(|recorder| first_reuse(recorder.journal()?)),
            catalog,
            store,
            named_session,
            rules: own.rules,
            most_calls: own.limits.tool_calls,
            approved: Vec::new(),
            declined: Vec::new(),
            held_errors: Default::default(),
            held_since: None,
            inputs_sent: 0,
            idle_after: None,
            next_timer: None,
            timers_after: 0,
            recorder,
            in_ledger: None,
            history: CallHistory::new(if lists_calls { limits.message_bytes / LISTED_INPUTS_SHARE } else { 0 }),
            watch: parent.map(|parent| Watch::start(Subject::Cell, &parent, &execution.id)),
        };
        let cell = Cell {
            execution: execution.clone(),
            mode,
            phase: Phase::Running(Box::new(script)),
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
        self.start_wall_time(now, id);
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

    /// Gives an observer the outcome of a run that another request has moved on, as that of a cell that closes at once.
    pub fn report_past(
        &mut self,
        execution_id: String,
        observer: O,
        mut outcome: Box<Outcome>,
    ) -> Result<Arc<Execution>, Refusal> {
        self.admits(&execution_id, "")?;
        let execution = self.new_execution(execution_id, String::new());
        let final_sequence = outcome.usage.calls;
        outcome.execution = Some(execution.clone());
        self.finished_executions.insert(execution.id.clone());
        self.events.push_back(Event::Outcome(Some(observer), outcome));
        self.events.push_back(Event::Closed { execution: execution.clone(), final_sequence });
        Ok(execution)
    }

    fn new_execution(&mut self, id: String, tool_call_id: String) -> Arc<Execution> {
        self.cells_started += 1;
        Arc::new(Execution { id: id.into(), cell: CellId(self.cells_started), tool_call_id })
    }
}
