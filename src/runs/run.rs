//! One run while a host has it in hand.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use cellhost_engine::place;
use cellhost_frames::{Limit, Origin, Place, since_1970};
use cellhost_sandbox::{Charge, Failure, FailureKind};
use uuid::Uuid;

use super::{
    continuation::{self, Opened, JournalWriter},
    error::RunError,
    plan::Plan,
    room::{self, SentCalls},
};
use crate::{
    admission::{Acceptance, Caller, Refusal, SessionLimits, SharedCatalog, catalogs},
    calls::Scope,
    host::{Driver, Host, KeptRunKey},
    plumbing::heavy,
    session::{
        Answer, Call, CellId, DEFAULT_BUDGET, Execute, Journal, Journaled, Outcome, Pause, Resume, SessionOptions,
        Spent, State, TokenBudget, OutputBuffer,
    },
    upstreams::{Credentials, SessionCatalog, Toolbox},
    telemetry::{self, Parent},
};

/// Who asks for a step of a run.
pub struct Requester {
    pub caller: Caller,
    pub parent: Parent,
    pub credentials: Credentials,
    /// The memory charge for the request. It is released when the parts of the request get their own charges.
    pub charge: Arc<Charge>,
    pub acceptance: Acceptance,
}

/// What a request to resume a run brings.
#[derive(Default)]
pub struct Answers {
    pub answers: Vec<(Uuid, Answer)>,
    pub max_output_tokens: Option<u64>,
    pub holds_timers: bool,
    pub waits_for_credentials: bool,
}

/// A run whose script has started.
pub struct Run {
    pub driver: Driver<()>,
    pub cell: CellId,
    pub budget: TokenBudget,
    /// It is empty if the run cannot pause.
    pub transcript: JournalWriter,
    /// For a durable run, all that it has printed up to its latest commit.
    pub printed: OutputBuffer,
    /// For a durable run, how many of the ledger's steps it has been through.
    pub steps: i64,
    /// For the transcript and `printed`.
    charge: Charge,
    spent: Spent,
    pause: Pause,
}

/// Where a run stands when it has paused or ended.
pub struct Progress {
    pub outcome: Box<Outcome>,
    /// Empty unless the run has ended.
    pub store: BTreeMap<String, String>,
    /// Empty unless the run has paused.
    pub continuation: Vec<u8>,
    /// The calls that the host made itself during the request.
    pub sent: Vec<Call>,
    /// The calls whose answers in the request came too late.
    pub ignored: Vec<Uuid>,
}

impl Run {
    pub async fn begin(
        host: &Arc<Host>,
        Requester { caller, parent, credentials, charge, .. }: Requester,
        mut plan: Plan,
        mcp_servers: &[String],
        keeps_journal: bool,
    ) -> Result<Self, Refusal> {
        host.admit_work(&caller)?;
        let (toolbox, _) = host.connect_upstreams(&caller, &credentials, mcp_servers).await?;
        let own = catalogs::share(super::plan::catalog(plan.tools.clone(), Vec::new(), &[])?, &caller);
        let catalog = SessionCatalog::new(own, toolbox.as_ref()).catalog(&caller)?;
        if keeps_journal && toolbox.is_some() {
            plan.upstream_tools = catalog
                .definitions()
                .filter(|listed| listed.tool.route == cellhost_catalog::Route::Upstream)
                .map(Into::into)
                .collect();
        }
        let journal = keeps_journal.then(new_journal).transpose()?;
        charge.set(0);
        Self::start(host, caller, Some(parent), plan, (toolbox, catalog), journal, None)
    }

    /// The paused run with this key, if its process is still here.
    pub fn take_kept(host: &Host, caller: &Caller, key: KeptRunKey) -> Result<Option<Self>, Refusal> {
        // Take the kept run out first, so that it is not evicted to make room for the request that resumes it.
        let kept = host.kept_runs.take::<Self>(key);
        let kept = kept.filter(|run| run.driver.is_undisturbed(run.cell) && host.admit_work(caller).is_ok());
        host.admit_work(caller)?;
        Ok(kept)
    }

    /// Brings a run back to the point at which its continuation was made.
    pub async fn replay(host: &Arc<Host>, requester: &Requester, continuation: Vec<u8>) -> Result<Self, RunError> {
        let caller = &requester.caller;
        let (Opened { mut plan, journal, spent, transcript }, charge) = open(host, caller, continuation).await?;
        let servers = plan.upstream_tools.iter().map(|tool| &*tool.namespace).collect();
        let toolbox = equip(host, requester, &servers, plan.upstream_tools.iter().any(|tool| tool.is_operation)).await?;
        // The plan and the journal are about to get charges of their own.
        let (bytes, paused) = (charge.get(), journal.pause);
        drop(charge);
        let start = || {
            let (own, offered) =
                (std::mem::take(&mut plan.tools), toolbox.as_ref().map(Toolbox::offered).unwrap_or_default());
            let catalog =
                catalogs::share(super::plan::catalog(own, std::mem::take(&mut plan.upstream_tools), &offered)?, caller);
            Self::start(host, caller.clone(), None, plan, (toolbox, catalog), Some(journal), Some(transcript))
        };
        let pause = paused.unwrap_or_else(|| Pause { at: since_1970(), was_suspended: false });
        let mut run = Self { spent, pause, ..heavy::run(bytes, start)? };
        // A run that never came to a commit has sent no call and shown no output, so it just starts again.
        if paused.is_some()
            && let Err(outcome) = run.driver.finish_replay().await
        {
            return Err(RunError::Replay(match outcome.state {
                State::Finished { result: Err(failure), .. } => failure,
                _ => Failure::new(FailureKind::Diverged, "the script did not repeat itself"),
            }));
        }
        Ok(run)
    }

    /// Brings a kept run up to date with the chunks that other hosts have added. `None` if it must be replayed whole.
    pub async fn catch_up(mut self, chunks: &[u8]) -> Option<Self> {
        let (host, caller) = (self.driver.host.clone(), self.driver.session.caller().clone());
        let (earlier, charge) = (self.driver.session.journal(self.cell)?, caller.memory().charge(0));
        let open =
            || continuation::open_sequel(chunks, earlier, |bytes| host.charge_in_transit(&caller, &charge, bytes));
        let (sequel, weight) = heavy::run(chunks.len() * heavy::DEFLATE_RATIO, open)?;
        self.pause = sequel.pause?;
        self.transcript.skip(&sequel, weight);
        self.driver.session.catch_up(Instant::now(), self.cell, sequel, host.admit_cell(&caller).ok()?);
        drop(charge);
        self.driver.finish_replay().await.ok().map(|()| self)
    }

    /// Returns the calls whose answers came too late.
    pub async fn resume(&mut self, requester: Requester, given: Answers) -> Result<Vec<Uuid>, Refusal> {
        // Rules, and the choice whether to repeat a call, go by the marks in each server's present list.
        let (host, earlier) = (self.driver.host.clone(), self.driver.dispatcher.gate.toolbox.clone());
        let has_calls_in_doubt = self.driver.session.has_calls_with_upstreams();
        let needs_lists = has_calls_in_doubt || host.policy.rules.bind(requester.caller.name());
        // A kept run must not go on with the credentials of an earlier request.
        let servers = earlier.iter().flat_map(Toolbox::upstreams).map(|source| source.name()).collect();
        self.driver.gate().toolbox = equip(&host, &requester, &servers, needs_lists).await?;
        self.driver.gate().waits_for_credentials = given.waits_for_credentials;
        let Requester { caller, parent, charge, .. } = requester;
        let (Answers { answers, max_output_tokens, holds_timers, .. }, session) = (given, &self.driver.session);
        if !answers.iter().all(|(invocation, _)| session.is_open(*invocation)) {
            session.journal(self.cell).map(|journal| check_known(&answers, journal)).transpose()?;
        }
        for (index, (invocation, answer)) in answers.iter().enumerate() {
            session
                .check_answer(*invocation, answer)
                .map_err(|refusal| refusal.within(format_args!("results[{index}]")))?;
        }
        let ignored = answers
            .iter()
            .map(|(invocation, _)| *invocation)
            .filter(|invocation| !session.awaits_answer(*invocation))
            .collect();
        let time = since_1970();
        let slot =
            if session.holds_slot(self.cell) { Default::default() } else { self.driver.host.admit_cell(&caller)? };
        let is_held = holds_timers || self.pause.was_suspended || session.is_asking(self.cell);
        let hold = if is_held { time.saturating_sub(self.pause.at) } else { Duration::ZERO };
        let budget = Some(max_output_tokens.map_or(self.budget, Into::into));
        charge.set(0);
        self.driver.resume(self.cell, Resume { answers, time, hold, budget, slot, parent });
        Ok(ignored)
    }

    /// The end of a run whose state cannot be stored.
    pub fn too_large(&self, verb: &str, limit: Limit) -> State {
        telemetry::count_limit(limit);
        let calls = self.driver.session.recap(self.cell);
        let message = format!("the run cannot {verb}: its source, tools, store and results so far pass {limit}{calls}");
        State::Finished { result: Err(Failure::new(FailureKind::Continuation, message)), held: Duration::ZERO }
    }

    pub fn limits(&self) -> SessionLimits {
        self.driver.session.settings().limits
    }

    /// Waits for the next pause or the end.
    pub async fn go_on(mut self) -> Result<Progress, RunError> {
        let mut sent = SentCalls::new(&self.limits());
        let mut outcome = self.driver.next_outcome(|event| sent.note(event)).await;
        if self.driver.session.settings().rules.are_own()
            && let Some(budget) = outcome.budget.take()
        {
            let (is_last, bytes) = (!matches!(outcome.state, State::Pending(_)), outcome.bytes());
            outcome.output = heavy::run(bytes, || self.spent.fit(std::mem::take(&mut outcome.output), budget, is_last));
        }
        check_had_process(&outcome)?;
        let most_bytes = room::continuation_bytes(&self.limits());
        let mut continuation = Vec::new();
        if let State::Pending(_) = outcome.state {
            match self.pack(|transcript| transcript.continuation(most_bytes)) {
                Ok(packed) => continuation = packed,
                Err(limit) => outcome.state = self.too_large("pause", limit),
            }
        }
        let mut store = BTreeMap::new();
        if continuation.is_empty() {
            store = self.driver.session.store().export();
        } else {
            self.keep(&continuation);
        }
        Ok(Progress { outcome, store, continuation, sent: sent.calls, ignored: Vec::new() })
    }

    /// Brings the transcript up to date, and has `finish` compress it.
    pub fn pack(&mut self, finish: impl FnOnce(&mut JournalWriter) -> Result<Vec<u8>, Limit>) -> Result<Vec<u8>, Limit> {
        let session = &self.driver.session;
        self.transcript.catch_up(session.journal(self.cell).ok_or(continuation::UNPACKED_LIMIT)?);
        self.pause =
            Pause { at: since_1970().saturating_sub(session.timers_held_for(self.cell)), was_suspended: false };
        self.transcript.note_pause(self.pause, self.spent);
        let packed = heavy::run(self.transcript.memory_bytes(), || finish(&mut self.transcript));
        self.charge.set(self.transcript.memory_bytes() + self.printed.bytes());
        packed
    }

    /// Keeps the process of a paused run for the request that names it by `name`.
    pub fn keep(self, name: &[u8]) {
        let (session, host) = (&self.driver.session, self.driver.host.clone());
        if let Some(meter) = session.meter(self.cell).cloned() {
            // A kept run holds its tools and its store twice: as records, and ready for use.
            let (key, bytes) = (KeptRunKey::new(session.caller(), name), 2 * self.charge.get());
            host.kept_runs.keep(key, self, meter, bytes);
        }
    }

    fn start(
        host: &Arc<Host>,
        caller: Caller,
        parent: Option<Parent>,
        mut plan: Plan,
        (toolbox, catalog): (Option<Toolbox>, SharedCatalog),
        journal: Option<Journal>,
        earlier: Option<JournalWriter>,
    ) -> Result<Self, Refusal> {
        let (now, limits) = (Instant::now(), plan.limits.grant(&host.limits)?);
        let asked = std::mem::replace(&mut plan.limits, (&limits).into());
        let charge = host.reserve(&caller, journal.as_ref().map_or(0, |_| plan.bytes()))?;
        let transcript = match earlier {
            Some(mut transcript) if asked != plan.limits => {
                transcript.note_lowered_limits(plan.limits);
                transcript
            }
            Some(transcript) => transcript,
            None => journal.as_ref().map(|journal| JournalWriter::begin(&plan, journal)).unwrap_or_default(),
        };
        charge.set(transcript.memory_bytes());
        let limits = room::fit_one_message(limits, journal.is_some(), toolbox.is_some());
        let options = SessionOptions { keeps_cut_text: false, ..plan.options(limits) };
        let budget = plan.max_output_tokens.map_or(DEFAULT_BUDGET, Into::into);
        let id = journal.as_ref().map_or_else(Uuid::new_v4, |journal| journal.run).to_string();
        let store = host.import_store(&caller, plan.store, limits.store_bytes)?;
        let execute = Execute {
            execution_id: id.clone(),
            tool_call_id: String::new(),
            source: plan.source,
            catalog,
            slot: host.admit_cell(&caller)?,
            parent,
            journal: journal.map(|journal| Box::new(Journaled { journal, pauses: true, began_with: None })),
        };
        let mut driver = Driver::new(host.clone(), caller, options, store).with_toolbox(toolbox);
        driver.gate().scope = Scope::Run(id);
        let cell = driver.session.execute(now, execute)?.cell;
        driver.session.drain(now, Some(budget));
        let (printed, spent, pause) = Default::default();
        Ok(Self { driver, cell, budget, transcript, printed, steps: 0, charge, spent, pause })
    }
}

/// Those of a run's servers that the request may use, with the request's credentials.
async fn equip(
    host: &Host,
    requester: &Requester,
    servers: &BTreeSet<&str>,
    needs_lists: bool,
) -> Result<Option<Toolbox>, Refusal> {
    if servers.is_empty() {
        return Ok(None);
    }
    let toolbox = host
        .upstreams
        .granted(&requester.caller, &requester.credentials, |name| servers.contains(name).then_some(false))?;
    if needs_lists {
        toolbox.connect().await?;
    }
    Ok(Some(toolbox))
}

/// Decodes a continuation. The charge stands for what was decoded.
pub async fn open(host: &Arc<Host>, caller: &Caller, continuation: Vec<u8>) -> Result<(Opened, Charge), Refusal> {
    // A small continuation can decompress to 64 MiB, so it is decoded off the runtime.
    let (admitter, payer) = (host.clone(), caller.clone());
    let open = move || {
        let charge = payer.memory().charge(0);
        let opened = continuation::open(&continuation, |bytes| admitter.charge_in_transit(&payer, &charge, bytes));
        opened.map(|opened| (opened, charge))
    };
    // The runtime only cancels such work when it shuts down.
    let (opened, charge) = heavy::queued(open).await.map_err(|_| Refusal::Draining)??;
    let zone = &opened.journal.origin.place.zone;
    if !zone.is_empty() && place::zone_named(zone).is_none() {
        return Err(Refusal::BadContinuation(format!(
            "began in the time zone {zone:?}, which this host does not know"
        )));
    }
    Ok((opened, charge))
}

pub fn new_journal() -> Result<Journal, Refusal> {
    static HERE: LazyLock<Place> = LazyLock::new(place::here);
    let began = Duration::from_micros(since_1970().as_micros() as u64);
    Ok(Journal::new(Uuid::new_v4(), Origin { began, seed: random()?, place: HERE.clone() }))
}

pub fn random<const N: usize>() -> Result<[u8; N], Refusal> {
    let mut bytes = [0; N];
    let filled = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    filled.map(|_| bytes).map_err(|error| Refusal::Starved(format!("it has no random numbers: {error}")))
}

pub fn check_had_process(outcome: &Outcome) -> Result<(), RunError> {
    match &outcome.state {
        State::Finished { result: Err(Failure { kind: FailureKind::Unavailable, message, .. }), .. } => {
            Err(RunError::NoProcess(message.clone()))
        }
        _ => Ok(()),
    }
}

/// A late or repeated answer is ignored, as in a session. Only an answer to a call that was never made is refused.
pub fn check_known(answers: &[(Uuid, Answer)], journal: &Journal) -> Result<(), Refusal> {
    let known = journal.invocations();
    answers.iter().position(|(id, _)| !known.contains(id)).map_or(Ok(()), |index| Err(Refusal::UnknownCall(index)))
}
