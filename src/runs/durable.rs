//! A run that lives in the ledger. Its journal is committed before any call leaves the host, so a request can be
//! repeated on any replica without repeating a call.

use std::{
    collections::BTreeMap,
    mem::take,
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_catalog::Route;
use cellhost_frames::Limit;
use cellhost_sandbox::Failure;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::{
    Runs,
    continuation::JournalWriter,
    error::RunError,
    ledger::{
        Commit, Found, History, Lease, Ledger, RunKey, RunState, Summary,
        standing::{self, Showing},
    },
    plan::Plan,
    request_digest::RequestDigest,
    room::SentCalls,
    run::{Answers, Progress, Requester, Run, check_had_process},
};
use crate::{
    admission::{Acceptance, Caller, MAX_ID_BYTES, Refusal, check_id},
    calls::Scope,
    host::{Host, KeptRunKey},
    plumbing::heavy,
    session::{Event, CallState, Outcome, State, Step, OutputBuffer},
    telemetry,
};

/// The waits between attempts to take a lease that another request holds.
const LEASE_POLL: std::ops::RangeInclusive<Duration> = Duration::from_millis(5)..=Duration::from_millis(250);
const UNKNOWN: Refusal = Refusal::Unknown("run_id");

/// One request about a durable run.
struct Request {
    host: Arc<Host>,
    ledger: Arc<Ledger>,
    caller: Caller,
    key: RunKey,
    acceptance: Acceptance,
    /// Cancelled when the caller has stopped waiting.
    abandoned: CancellationToken,
}

impl Runs {
    pub async fn run_durably(
        &self,
        requester: Requester,
        run_id: String,
        plan: Plan,
        mcp_servers: Vec<String>,
    ) -> Result<Progress, RunError> {
        let request = Request { acceptance: requester.acceptance.clone(), ..self.request(&requester.caller, run_id)? };
        detached(request.abandoned.clone(), async move { request.run(requester, plan, &mcp_servers).await }).await
    }

    pub async fn resume_durably(
        &self,
        requester: Requester,
        run_id: String,
        answers: Answers,
    ) -> Result<Progress, RunError> {
        let request = Request { acceptance: requester.acceptance.clone(), ..self.request(&requester.caller, run_id)? };
        detached(request.abandoned.clone(), async move { request.carry_on(requester, answers).await }).await
    }

    pub async fn get(&self, caller: &Caller, run_id: String) -> Result<(Summary, Progress), Refusal> {
        self.request(caller, run_id)?.look().await
    }

    /// The caller's runs whose ids come after `after`.
    pub async fn list(
        &self,
        caller: &Caller,
        state: Option<RunState>,
        after: &str,
        count: u32,
    ) -> Result<Vec<Summary>, Refusal> {
        if after.len() > MAX_ID_BYTES || after.contains('\0') {
            return Err(Refusal::invalid("page_token", "is not one that this host gave out"));
        }
        self.ledger.as_ref().ok_or(Refusal::NoLedger)?.list(caller.name(), state, after, count).await
    }

    pub async fn delete(&self, caller: &Caller, acceptance: &Acceptance, run_id: String) -> Result<(), Refusal> {
        let Request { ledger, key, .. } = self.request(caller, run_id)?;
        ledger.find(&key).await?.ok_or(UNKNOWN)?;
        acceptance.accept().await;
        ledger.delete(&key).await?.then_some(()).ok_or(UNKNOWN)
    }

    fn request(&self, caller: &Caller, run_id: String) -> Result<Request, Refusal> {
        check_id("run_id", &run_id)?;
        if run_id.contains('\0') {
            return Err(Refusal::invalid("run_id", "must not hold a NUL character"));
        }
        let (ledger, key) =
            (self.ledger.clone().ok_or(Refusal::NoLedger)?, RunKey { caller: caller.name().into(), run_id });
        Ok(Request {
            host: self.host.clone(),
            ledger,
            caller: caller.clone(),
            key,
            acceptance: Acceptance::default(),
            abandoned: CancellationToken::new(),
        })
    }
}

/// The work goes on if its caller leaves, because dropping it would leave the outcome of its calls unknown.
async fn detached(
    abandoned: CancellationToken,
    work: impl Future<Output = Result<Progress, RunError>> + Send + 'static,
) -> Result<Progress, RunError> {
    let _on_leaving = abandoned.drop_guard();
    tokio::spawn(work).await.unwrap_or(Err(Refusal::Draining.into()))
}

impl Request {
    async fn run(&self, requester: Requester, plan: Plan, mcp_servers: &[String]) -> Result<Progress, RunError> {
        let digest = heavy::run(plan.bytes(), || RequestDigest::of(&plan));
        let again = Requester {
            caller: self.caller.clone(),
            parent: requester.parent.clone(),
            credentials: requester.credentials.clone(),
            charge: Arc::default(),
            acceptance: self.acceptance.clone(),
        };
        let found = match self.ledger.find(&self.key).await? {
            Some(found) => found,
            None => {
                self.ledger.check_room(self.caller.name()).await?;
                let mut run = Run::begin(&self.host, requester, plan, mcp_servers, true).await?;
                let first = heavy::run(run.transcript.memory_bytes(), || run.transcript.take_chunk());
                let first = first.map_err(|limit| Refusal::TooLarge { field: "the request".into(), limit })?;
                let id =
                    run.driver.session.journal(run.cell).map(|journal| journal.run).unwrap_or_default().to_string();
                if let Some(mut lease) = self
                    .ledger
                    .create(&self.key, (&id, &digest.to_string()), first, showing(&run).while_running())
                    .await?
                {
                    let driven = self.drive(run, &mut lease).await;
                    return self.settle(lease, driven).await;
                }
                self.ledger.find(&self.key).await?.ok_or(Refusal::RunBusy)?
            }
        };
        if !digest.repeats(&found.source_sha256) {
            return Err(Refusal::IdReused("run_id").into());
        }
        match found.summary.state {
            RunState::Running => self.carry_on(again, Answers::default()).await,
            // An approved call waits for a request that brings its credentials.
            _ if found
                .summary
                .calls
                .iter()
                .any(|call| call.tool.route == Route::Upstream && call.state == CallState::Deferred) =>
            {
                self.carry_on(again, Answers { waits_for_credentials: true, ..Answers::default() }).await
            }
            _ => Ok(self.look().await?.1),
        }
    }

    async fn carry_on(&self, requester: Requester, answers: Answers) -> Result<Progress, RunError> {
        let give_up_at = Instant::now() + self.host.limits.session.wall_time + self.ledger.options.lease;
        let mut pause = *LEASE_POLL.start();
        let mut lease = loop {
            if let Some(lease) = self.ledger.take_lease(&self.key).await? {
                break lease;
            }
            if self.ledger.find(&self.key).await?.ok_or(UNKNOWN)?.summary.state.has_ended() {
                let ignored = answers.answers.iter().map(|(invocation, _)| *invocation).collect();
                return Ok(Progress { ignored, ..self.look().await?.1 });
            }
            self.host.admit_work(&self.caller)?;
            if self.abandoned.run_until_cancelled(tokio::time::sleep(pause)).await.is_none()
                || Instant::now() > give_up_at
            {
                return Err(Refusal::RunBusy.into());
            }
            pause = (2 * pause).min(*LEASE_POLL.end());
        };
        let driven = async {
            let mut run = self.restore(&requester, &lease).await?;
            // The gate needs the run's name before it judges the answers.
            run.driver.gate().scope = Scope::Run(self.key.run_id.clone());
            let ignored = run.resume(requester, answers).await?;
            Ok(Progress { ignored, ..self.drive(run, &mut lease).await? })
        }
        .await;
        self.settle(lease, driven).await
    }

    /// A step that succeeded has released the lease with its commit.
    async fn settle(&self, lease: Lease, driven: Result<Progress, RunError>) -> Result<Progress, RunError> {
        match driven {
            Err(RunError::Refused(Refusal::LedgerDown)) => drop(tokio::spawn(lease.release())),
            // To repeat the request would start the run anew.
            Err(RunError::Refused(Refusal::RunBusy))
                if self.ledger.find(&self.key).await?.is_none_or(|found| found.id != lease.id) =>
            {
                return Err(Refusal::OutOfOrder(
                    "the run was deleted while it ran; the calls that it had sent may have taken effect",
                )
                .into());
            }
            Err(_) => lease.release().await,
            Ok(_) => {}
        }
        driven
    }

    async fn restore(&self, requester: &Requester, lease: &Lease) -> Result<Run, RunError> {
        if let Some(kept) = Run::take_kept(&self.host, &self.caller, KeptRunKey::new(&self.caller, &kept_name(lease)))?
            && let Some(run) = self.bring_up_to_date(kept, lease).await?
        {
            telemetry::count_resume(true);
            return Ok(run);
        }
        telemetry::count_resume(false);
        let History { records, output } = self.ledger.history(&lease.id, 0..lease.steps).await?.ok_or(UNKNOWN)?;
        let _charge = self.host.reserve(&self.caller, records.len() + output.len())?;
        let mut run =
            Run::replay(&self.host, requester, heavy::run(records.len(), || JournalWriter::framed(&records))).await?;
        run.transcript.forget_chunks();
        run.transcript.count_besides(output.len());
        let most_bytes = run.limits().output_bytes;
        heavy::run(output.len(), || standing::add_output(&mut run.printed, &output, most_bytes)).map_err(damaged)?;
        Ok(run)
    }

    /// A kept process replays only the steps that other replicas have taken since, so a run that moves between
    /// replicas stays linear.
    async fn bring_up_to_date(&self, mut kept: Run, lease: &Lease) -> Result<Option<Run>, Refusal> {
        if kept.steps == lease.steps {
            return Ok(Some(kept));
        }
        let Some(History { records, output }) = self.ledger.history(&lease.id, kept.steps..lease.steps).await? else {
            return Ok(None);
        };
        let (_charge, most_bytes) =
            (self.host.reserve(&self.caller, records.len() + output.len())?, kept.limits().output_bytes);
        kept.transcript.count_besides(output.len());
        heavy::run(output.len(), || standing::add_output(&mut kept.printed, &output, most_bytes)).map_err(damaged)?;
        Ok(kept.catch_up(&records).await)
    }

    /// Takes the run to its next pause or its end, and commits that.
    async fn drive(&self, mut run: Run, lease: &mut Lease) -> Result<Progress, RunError> {
        run.driver.gate().scope = Scope::Run(self.key.run_id.clone());
        run.driver.dispatcher.make_durable(self.host.stopping.clone());
        self.acceptance.accept().await;
        let mut sent = SentCalls::new(&run.limits());
        let mut outcome = next_outcome(&mut run, lease, &mut sent).await?;
        check_had_process(&outcome)?;
        let step = next_step(&mut run, take(&mut outcome.output));
        if let (Err(limit), State::Pending(_)) = (&step, &outcome.state) {
            outcome.state = run.too_large("pause", *limit);
        }
        let has_ended = !matches!(outcome.state, State::Pending(_));
        let store = if has_ended { run.driver.session.store().export() } else { BTreeMap::new() };
        let shown = Showing { budget: outcome.budget.take().unwrap_or(run.budget), ..showing(&run) };
        let commit = heavy::run(run.printed.bytes() + run.driver.session.store().bytes() + outcome.bytes(), || {
            outcome.output = shown.cut(run.printed.clone());
            showing(&run).commit(&outcome, &store, step.unwrap_or_default())
        });
        lease.commit(commit).await?;
        if !has_ended {
            run.steps = lease.steps;
            run.keep(&kept_name(lease));
        }
        Ok(Progress { outcome, store, continuation: Vec::new(), sent: sent.calls, ignored: Vec::new() })
    }

    /// Where the run stood at its latest commit.
    async fn look(&self) -> Result<(Summary, Progress), Refusal> {
        let (found, History { output, .. }) = loop {
            let found: Found = self.ledger.find(&self.key).await?.ok_or(UNKNOWN)?;
            match self.ledger.history(&found.id, 0..found.steps).await? {
                Some(history) => break (found, history),
                None if self.ledger.find(&self.key).await?.is_some_and(|now| now.steps == found.steps) => {
                    return Err(damaged("a step is missing"));
                }
                None => {}
            }
        };
        let charge = self.host.reserve(&self.caller, found.standing.len() + output.len())?;
        let read = || standing::read(&found, &output, self.host.limits.session.output_bytes);
        let (outcome, store) = heavy::run(charge.get(), read).map_err(damaged)?;
        Ok((
            found.summary,
            Progress { outcome, store, continuation: Vec::new(), sent: Vec::new(), ignored: Vec::new() },
        ))
    }
}

/// Runs the script, and commits its journal whenever it waits with calls to send or with new results.
async fn next_outcome(run: &mut Run, lease: &mut Lease, sent: &mut SentCalls) -> Result<Box<Outcome>, RunError> {
    let steps_of = |run: &Run| run.driver.session.journal(run.cell).map_or(0, |journal| journal.steps.len());
    let mut steps_seen = run.transcript.recorded_steps();
    loop {
        while let Some(delivery) = run.driver.poll_event() {
            match delivery.event {
                Event::Outcome(_, outcome) => return Ok(outcome),
                event => sent.note(event),
            }
        }
        if let Some(cause) = run.driver.interruption.take() {
            return Err(interrupt(run, lease, cause).await);
        }
        if run.driver.session.is_idle(run.cell) {
            let new_steps = run.driver.session.journal(run.cell).and_then(|journal| journal.steps.get(steps_seen..));
            let has_new_result = new_steps.into_iter().flatten().any(|step| matches!(step, Step::Settle { .. }));
            steps_seen = steps_of(run);
            if has_new_result || run.driver.dispatcher.has_withheld() {
                let output = run.driver.session.take_output(run.cell);
                match next_step(run, output) {
                    Ok(step) => {
                        commit_while_running(run, lease, step).await?;
                        run.driver.dispatcher.send_withheld();
                    }
                    Err(limit) => {
                        let state = run.too_large("be recorded", limit);
                        run.driver.session.terminate(Instant::now(), run.cell, (), Instant::now(), None);
                        let outcome = run.driver.next_outcome(drop).await;
                        return Ok(Box::new(Outcome { state, ..*outcome }));
                    }
                }
            }
        }
        run.driver.advance(&|_| Ok(())).await;
    }
}

async fn commit_while_running(run: &mut Run, lease: &mut Lease, step: History) -> Result<(), Refusal> {
    let standing = showing(run).while_running();
    lease.commit(Commit { state: RunState::Running, step, brief: Vec::new(), standing }).await
}

/// Leaves the run at its latest commit, for the next request. The results of the calls that it had sent by then are
/// saved, so that their outcome does not become unknown.
async fn interrupt(run: &mut Run, lease: &mut Lease, cause: Failure) -> RunError {
    let host = run.driver.host.clone();
    host.closing.run_until_cancelled(run.driver.finish_calls()).await;
    let (calls, steps) = (run.transcript.recorded_calls() as u64, run.transcript.recorded_steps());
    let new_steps = run.driver.session.journal(run.cell).and_then(|journal| journal.steps.get(steps..));
    let mut has_results = false;
    for step in new_steps.into_iter().flatten() {
        if let Step::Settle { call, result } = step
            && *call <= calls
        {
            run.transcript.note_saved_result(*call, result.clone());
            has_results = true;
        }
    }
    if has_results
        && let Ok(records) = heavy::run(run.transcript.memory_bytes(), || run.transcript.take_chunk())
        && let Err(refusal) = commit_while_running(run, lease, History { records, output: Vec::new() }).await
    {
        return refusal.into();
    }
    if host.stopping.is_cancelled() { Refusal::Draining.into() } else { RunError::Interrupted(cause) }
}

/// What the run has done and printed since its last commit.
fn next_step(run: &mut Run, output: OutputBuffer) -> Result<History, Limit> {
    let (bytes, items, most_bytes) = (output.bytes(), output.render(None), run.limits().output_bytes);
    let output = heavy::run(bytes, || standing::encode_output(&items));
    run.transcript.count_besides(output.len());
    run.printed.extend(items, most_bytes);
    Ok(History { records: run.pack(JournalWriter::take_chunk)?, output })
}

fn showing(run: &Run) -> Showing {
    Showing { rules: run.driver.session.settings().rules, budget: run.budget }
}

fn kept_name(lease: &Lease) -> Vec<u8> {
    format!("durable {}", lease.id).into()
}

fn damaged(cause: impl std::fmt::Display) -> Refusal {
    warn!("a run in the ledger is damaged: {cause}");
    Refusal::LedgerDown
}
