//! Turns a session's cell into a continuation, and a continuation into a session's cell.

use std::{collections::HashMap, sync::Arc, time::Instant};

use cellhost_catalog::Route;
use cellhost_frames::{Limit, since_1970};
use cellhost_sandbox::{Charge, Held};
use uuid::Uuid;

use super::{
    Runs,
    continuation::{Opened, JournalWriter, UNPACKED_LIMIT},
    plan::{self, Plan},
    room,
    run::{check_known, new_journal, open},
};
use crate::{
    admission::{Refusal, SharedCatalog, catalogs},
    host::Driver,
    plumbing::heavy,
    session::{
        Answer, CellId, Execute, Execution, Journal, Journaled, Observation, Outcome, Pause, Resume, Session, Spent,
        Store, TokenBudget,
    },
    telemetry::Parent,
};

/// The cells of one session that can be suspended.
pub struct Suspensions {
    runs: Arc<Runs>,
    cells: HashMap<CellId, Box<Suspendable>>,
}

struct Suspendable {
    /// What the cell began with. It is recorded only if the cell is ever suspended.
    beginning: Option<(Held<String>, SharedCatalog, Store)>,
    transcript: JournalWriter,
    charge: Charge,
    parent: Parent,
    /// What to do when the cell comes to rest.
    intent: Option<Intent>,
}

enum Intent {
    Suspend { request_id: String, budget: TokenBudget },
    Resume { answers: Held<Vec<(Uuid, Answer)>>, pause: Pause },
}

/// What the caller must be told when a cell has come to rest.
pub enum Rested {
    Suspended { request_id: String, continuation: Vec<u8>, outcome: Box<Outcome> },
    Refused { request_id: String, refusal: Refusal },
}

impl Suspensions {
    pub fn new(runs: Arc<Runs>) -> Self {
        Self { runs, cells: HashMap::new() }
    }

    pub fn execute<O>(
        &mut self,
        session: &mut Session<O>,
        mut execute: Execute,
        observation: Observation<O>,
    ) -> Result<Arc<Execution>, Refusal> {
        let (payer, parent) = (session.caller().memory(), execute.parent.clone().unwrap_or_default());
        let source = payer.hold(execute.source.clone(), execute.source.len());
        let beginning = Some((source, execute.catalog.clone(), session.store().clone()));
        execute.journal = Some(Box::new(Journaled { journal: new_journal()?, pauses: false, began_with: None }));
        let execution = session.execute_observed(observation.arrived, execute, observation)?;
        let cell =
            Suspendable { beginning, transcript: JournalWriter::default(), charge: payer.charge(0), parent, intent: None };
        self.cells.insert(execution.cell, Box::new(cell));
        Ok(execution)
    }

    /// `execute` has only the ids and the slot. The continuation has the rest.
    pub async fn resume<O>(
        &mut self,
        driver: &mut Driver<O>,
        (continuation, answers): (Vec<u8>, Vec<(Uuid, Answer)>),
        execute: Execute,
        observation: Observation<O>,
    ) -> Result<Arc<Execution>, Refusal> {
        let (offered, session) =
            (driver.dispatcher.gate.toolbox.as_ref().map(crate::upstreams::Toolbox::offered), &mut driver.session);
        let (host, caller) = (&self.runs.host, session.caller().clone());
        let continuation = self.runs.unseal(&caller, continuation)?;
        let (Opened { plan, journal, transcript, .. }, charge) = open(host, &caller, continuation).await?;
        check_known(&answers, &journal)?;
        if session.has_cell_of(journal.run) {
            return Err(Refusal::OutOfOrder("this session is already running the cell that the continuation is of"));
        }
        let bytes = charge.get();
        charge.set(transcript.memory_bytes());
        let answered_bytes = answers
            .iter()
            .map(|(_, answer)| if let Answer::Result(result) = answer { result.bytes() } else { 0 })
            .sum();
        let intent = Intent::Resume {
            answers: caller.memory().hold(answers, answered_bytes),
            pause: journal.pause.unwrap_or_default(),
        };
        let (options, parent) =
            (plan.options(plan.limits.grant(&host.limits)?), execute.parent.clone().unwrap_or_default());
        let execution = heavy::run(bytes, || {
            let store = host.import_store(&caller, plan.store, options.limits.store_bytes)?;
            let execute = Execute {
                source: plan.source,
                catalog: catalogs::share(
                    plan::catalog(plan.tools, plan.upstream_tools, &offered.unwrap_or_default())?,
                    &caller,
                ),
                journal: Some(Box::new(Journaled { journal, pauses: false, began_with: Some((options, store)) })),
                ..execute
            };
            session.execute_observed(Instant::now(), execute, observation)
        })?;
        self.cells.insert(
            execution.cell,
            Box::new(Suspendable { beginning: None, transcript, charge, parent, intent: Some(intent) }),
        );
        Ok(execution)
    }

    pub fn suspend<O>(
        &mut self,
        session: &mut Session<O>,
        cell: CellId,
        request_id: &str,
        budget: TokenBudget,
    ) -> Result<(), Refusal> {
        session.begin_suspending(Instant::now(), cell)?;
        let intent = Intent::Suspend { request_id: request_id.into(), budget };
        self.cells.entry(cell).and_modify(|suspendable| suspendable.intent = Some(intent));
        Ok(())
    }

    pub fn handle_closed(&mut self, cell: CellId) {
        self.cells.remove(&cell);
    }

    pub fn handle_rest<O>(&mut self, driver: &mut Driver<O>, cell: CellId) -> Vec<Rested> {
        let Some(suspendable) = self.cells.get_mut(&cell) else { return Vec::new() };
        let (time, parent) = (since_1970(), suspendable.parent.clone());
        match suspendable.intent.take() {
            Some(Intent::Suspend { request_id, budget }) => {
                let sealed = suspendable.pack(&mut driver.session, cell);
                let refusal = match sealed.and_then(|packed| self.runs.seals.seal(driver.session.caller(), packed)) {
                    Ok(continuation) => {
                        let outcome = driver.session.finish_suspending(Instant::now(), cell, budget);
                        return Vec::from_iter(outcome.map(|outcome| Rested::Suspended {
                            request_id,
                            continuation,
                            outcome,
                        }));
                    }
                    Err(refusal) => refusal,
                };
                let hold = driver.session.timers_held_for(cell);
                driver.resume(cell, Resume { time, hold, parent, ..Resume::default() });
                vec![Rested::Refused { request_id, refusal }]
            }
            Some(Intent::Resume { answers, pause }) => {
                let (mut answers, mut refusals) = (answers.release(), Vec::new());
                answers.retain(|(invocation, answer)| {
                    driver.session.check_answer(*invocation, answer).map_err(|refusal| refusals.push(refusal)).is_ok()
                });
                let answered: std::collections::HashSet<_> =
                    answers.iter().map(|(invocation, _)| *invocation).collect();
                driver.session.repeat_open_calls(cell, |invocation| answered.contains(&invocation));
                let is_held = pause.was_suspended || driver.session.is_asking(cell);
                let hold = if is_held { time.saturating_sub(pause.at) } else { Default::default() };
                driver.resume(cell, Resume { answers, time, hold, parent, ..Resume::default() });
                let refused = |refusal: Refusal| Rested::Refused {
                    request_id: String::new(),
                    refusal: refusal.within("results"),
                };
                refusals.into_iter().map(refused).collect()
            }
            None => Vec::new(),
        }
    }
}

impl Suspendable {
    fn pack<O>(&mut self, session: &mut Session<O>, cell: CellId) -> Result<Vec<u8>, Refusal> {
        if !session.is_running(cell) {
            return Err(Refusal::NotSuspendable("it has ended"));
        }
        let journal = session.journal(cell).ok_or(Refusal::TooLargeToSuspend(UNPACKED_LIMIT))?;
        let bytes = session.meter(cell).map_or(0, |meter| meter.held.used())
            + session.store().memory_bytes()
            + self.charge.get();
        let packed = heavy::run(bytes, || self.record(session, cell, journal));
        self.charge.set(self.transcript.memory_bytes());
        packed.map_err(Refusal::TooLargeToSuspend)
    }

    fn record<O>(&mut self, session: &Session<O>, cell: CellId, journal: &Journal) -> Result<Vec<u8>, Limit> {
        let options = session.settings();
        if let Some((source, catalog, store)) = self.beginning.take() {
            let routed =
                |route| catalog.definitions().filter(|tool| tool.tool.route == route).map(Into::into).collect();
            let plan = Plan {
                source: source.release(),
                rules: options.rules,
                tools: routed(Route::Caller),
                upstream_tools: routed(Route::Upstream),
                store: store.export(),
                limits: (&options.limits).into(),
                max_output_tokens: None,
                skip_input_validation: !options.checks_inputs,
                can_approve: options.can_approve,
            };
            self.transcript = JournalWriter::begin(&plan, journal);
        }
        journal.clippings.iter().for_each(|(key, json)| self.transcript.note_store_entry(key, json));
        self.transcript.catch_up(journal);
        let at = since_1970().saturating_sub(session.timers_held_for(cell));
        self.transcript.note_pause(Pause { at, was_suspended: true }, Spent::default());
        self.transcript.continuation(room::continuation_bytes(&options.limits))
    }
}
