//! What a runner knows of one cell that has a journal.

use std::time::Instant;

use cellhost_catalog::Route;
use cellhost_frames::{CallError, Limit, since_1970};
use cellhost_sandbox::{Charge, Held};
use uuid::Uuid;

use crate::{
    admission::{Acceptance, AskedLimits, JOURNAL_BYTES, Refusal, SharedCatalog},
    calls::{Answer, CellId},
    host::Driver,
    ledger::{Lease, Position},
    plumbing::heavy,
    runs::{error::RunError, needs::Needs, output::RunOutput, plan::Plan, records::JournalWriter},
    session::{CutOff, Execute, Pause, PausePolicy, Session, SessionOptions, Store, TokenBudget},
    telemetry::Parent,
};

pub struct Run<O> {
    pub id: Uuid,
    pub policy: PausePolicy,
    pub parent: Parent,
    /// Until the run's first commit.
    pub beginning: Option<Beginning>,
    pub writer: JournalWriter,
    /// Compressed records that the ledger does not have yet.
    pub unsaved: Vec<u8>,
    pub lease: Option<Lease>,
    /// How many of the ledger's steps the cell has been through.
    pub steps: i64,
    pub latest_pause: Pause,
    /// The number by which the process knows the latest call that the ledger has.
    pub latest_recorded_call: u64,
    /// Whether a stream had been handed the open calls at the latest commit.
    pub has_stream: bool,
    /// Empty unless the run is in a named session.
    pub session_id: String,
    /// [`Needs`], as the ledger keeps them.
    pub needs: String,
    pub output: RunOutput,
    /// Some of the cell's output has gone into `output`, so its outcome must be taken from there.
    pub has_output: bool,
    pub intent: Option<Intent<O>>,
    pub ignored: Vec<Uuid>,
    /// What the observer is told in place of the cell's outcome, which is not the run's.
    pub error: Option<RunError>,
    charge: Charge,
}

/// What a cell began with. Most cells never pause, so this is made into records only when one does.
pub struct Beginning {
    source: Held<String>,
    catalog: SharedCatalog,
    store: Store,
    options: SessionOptions,
    limits: AskedLimits,
    session_id: String,
}

/// What to do when the cell comes to rest. Without one, it has paused by itself.
pub enum Intent<O> {
    Suspend { asker: O, budget: TokenBudget },
    Resume(Box<Resumption>),
}

pub struct Resumption {
    pub answers: Held<Vec<(Uuid, Answer)>>,
    pub decline_others: Option<CallError>,
    pub pause: Option<Position>,
    pub holds_timers: bool,
    pub cut_off: Option<CutOff>,
    pub acceptance: Acceptance,
    pub is_replayed: bool,
}

impl Beginning {
    pub fn of<O>(execute: &Execute, session: &Session<O>, limits: AskedLimits) -> Self {
        Self {
            source: session.caller().memory().hold(execute.source.clone(), execute.source.len()),
            catalog: execute.catalog.clone(),
            store: if execute.named_session.is_some() { Store::default() } else { session.store().clone() },
            options: *session.settings(),
            limits,
            session_id: execute.session_id(),
        }
    }

    fn bytes(&self) -> usize {
        self.source.len() + self.catalog.bytes() + self.store.memory_bytes()
    }

    fn into_plan(self, budget: TokenBudget) -> Plan {
        let routed =
            |route| self.catalog.definitions().filter(|tool| tool.tool.route == route).map(Into::into).collect();
        Plan {
            rules: self.options.rules,
            tools: routed(Route::Caller),
            upstream_tools: routed(Route::Upstream),
            store: self.store.export(),
            modules: Default::default(),
            limits: self.limits,
            max_output_tokens: Some(budget.tokens()),
            skip_input_validation: !self.options.checks_inputs,
            can_approve: self.options.can_approve,
            session_id: self.session_id,
            source: self.source.release(),
        }
    }
}

impl<O> Run<O> {
    pub fn new(id: Uuid, policy: PausePolicy, session: &Session<O>, budget: TokenBudget, parent: Parent) -> Self {
        let options = session.settings();
        Self {
            id,
            policy,
            parent,
            beginning: None,
            writer: JournalWriter::default(),
            unsaved: Vec::new(),
            lease: None,
            steps: 0,
            latest_pause: Pause::default(),
            latest_recorded_call: 0,
            has_stream: false,
            session_id: String::new(),
            needs: String::new(),
            output: RunOutput::new(options.rules, budget, options.limits.output_bytes),
            has_output: false,
            intent: None,
            ignored: Vec::new(),
            error: None,
            charge: session.caller().memory().charge(0),
        }
    }

    pub fn is_ready_to_resume(&self) -> bool {
        matches!(&self.intent, Some(Intent::Resume(resumption)) if resumption.is_replayed)
    }

    pub fn memory_bytes(&self) -> usize {
        self.unsaved.len() + self.output.memory_bytes()
    }

    pub fn update_charge(&self) {
        self.charge.set(self.memory_bytes());
    }

    /// Takes the output that the ledger does not have yet, and returns it as the ledger keeps it.
    pub fn take_output(&mut self, session: &mut Session<O>, cell: CellId) -> Vec<u8> {
        let output = session.take_unrecorded_output(cell);
        self.has_output = true;
        let stored = heavy::run(output.bytes(), || self.output.add(output));
        self.writer.count_besides(stored.len());
        stored
    }

    /// Records what the run began with, if this is its first commit.
    pub fn record_beginning(&mut self, driver: &Driver<O>, cell: CellId) -> Result<(), Refusal> {
        let most_bytes = driver.host.journal_bytes(driver.session.caller());
        let too_large = Refusal::TooLargeToRecord(Limit::Journal(most_bytes));
        let journal = driver.session.journal(cell).ok_or_else(|| too_large.clone())?;
        if let Some(beginning) = self.beginning.take() {
            heavy::run(beginning.bytes(), || {
                let mut plan = beginning.into_plan(self.output.run_budget);
                // A script that has begun has its modules in its journal.
                if journal.is_empty() {
                    plan.modules = driver.session.modules().named_in(&plan.source);
                }
                self.needs = Needs::of(&plan, &driver.host, driver.session.caller().name()).to_json();
                self.writer.note_plan(&plan, journal);
            });
        }
        Ok(())
    }

    /// Adds to `unsaved` all that the script has done. It must be idle.
    pub fn record_journal(&mut self, driver: &Driver<O>, cell: CellId, was_suspended: bool) -> Result<(), Refusal> {
        self.record_beginning(driver, cell)?;
        let session = &driver.session;
        if let Some((journal, meter)) = session.journal(cell).zip(session.meter(cell)) {
            // Only a first commit can have much to copy.
            heavy::run(if self.steps == 0 { meter.held.used() } else { 0 }, || self.writer.catch_up(journal));
        }
        self.latest_recorded_call = session.latest_promise(cell);
        let at = since_1970().saturating_sub(session.timers_held_for(Instant::now(), cell));
        self.latest_pause = Pause { at, was_suspended };
        self.writer.note_pause(self.latest_pause, self.output.spent);
        self.compress()
    }

    pub fn compress(&mut self) -> Result<(), Refusal> {
        if self.writer.weight() > JOURNAL_BYTES {
            return Err(Refusal::TooLargeToRecord(Limit::Journal(JOURNAL_BYTES)));
        }
        self.unsaved.extend(heavy::run(self.writer.fresh_bytes(), || self.writer.take_chunk()));
        self.update_charge();
        Ok(())
    }

    /// The position after the next commit.
    pub fn next_position(&self) -> Position {
        let recorded = self.writer.recorded();
        Position { steps: self.steps + 1, calls: recorded.calls, releases: recorded.releases }
    }
}
