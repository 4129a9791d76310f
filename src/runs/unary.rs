//! `Run` and `Resume`: one cell without a stream, from its start or a pause to the next pause or its end.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_sandbox::{Charge, FailureKind};
use tokio_util::sync::CancellationToken;

use super::{
    Runs,
    claim::{Answers, Claim, Claimed, Continue, DELETED, UNKNOWN_RUN},
    directory::Progress,
    error::RunError,
    output::cut,
    plan::{self, Plan},
    request_digest::RequestDigest,
    room::{self, SentCalls},
    runner::{Runner, RunnerEvent},
};
use crate::{
    admission::{Acceptance, Caller, Refusal, catalogs},
    calls::{CellId, Scope},
    host::Driver,
    ledger,
    plumbing::heavy,
    session::{DEFAULT_BUDGET, Event, Execute, Observation, PausePolicy, RunMode, SessionOptions, State},
    telemetry::{self, Parent},
    upstreams::{Credentials, SessionCatalog, Toolbox},
};

const TO_END: RunMode = RunMode::ToEnd { streamed_items: 0 };

/// Who asks for a step of a run.
#[derive(Default)]
pub struct Requester {
    pub caller: Caller,
    pub parent: Parent,
    pub credentials: Credentials,
    /// The memory charge for the request. It is released when the parts of the request get their own charges.
    pub charge: Arc<Charge>,
    pub acceptance: Acceptance,
    /// Cancelled when the caller has stopped waiting.
    pub abandoned: CancellationToken,
}

/// A session that has one cell.
struct Single {
    runner: Runner<()>,
    cell: CellId,
}

impl Runs {
    /// Until it pauses, a run without a name ends with its request.
    pub async fn run(&self, requester: Requester, plan: Plan, mcp_servers: &[String]) -> Result<Progress, RunError> {
        let can_pause = !plan.tools.is_empty() || (plan.can_approve && !mcp_servers.is_empty());
        let single = self.begin(&requester, plan, mcp_servers, can_pause.then_some(PausePolicy::ForCaller)).await?;
        requester.acceptance.accept().await;
        self.drive(single).await
    }

    pub async fn run_named(
        self: Arc<Self>,
        requester: Requester,
        run_id: String,
        plan: Plan,
        mcp_servers: Vec<String>,
    ) -> Result<Progress, RunError> {
        let _on_leaving = requester.abandoned.clone().drop_guard();
        detached(async move {
            let began = Instant::now();
            let digest = heavy::run(plan.bytes(), || RequestDigest::of(&plan));
            let caller = &requester.caller;
            let run = match self.find_named(caller, &run_id).await? {
                Some(run) => run,
                None => {
                    self.host.ledger.check_room_for_run(&self.host.ledger.owner(caller)).await?;
                    let mut single =
                        self.begin(&requester, plan, &mcp_servers, Some(PausePolicy::ForCallerOrTimer)).await?;
                    if let Some(id) = single.runner.give_name(single.cell, &run_id, digest.to_string()).await? {
                        requester.acceptance.note_goes_on();
                        requester.acceptance.accept().await;
                        let progress = self.drive(single).await?;
                        return self.wait_out_sleeps(&requester, id, began, progress, Continue::default()).await;
                    }
                    self.find_named(caller, &run_id).await?.ok_or(Refusal::RunBusy)?
                }
            };
            if !digest.repeats(&run.request_digest) {
                return Err(Refusal::IdReused("run_id").into());
            }
            self.continue_run(&requester, run, Continue::default().passive()).await
        })
        .await
    }

    /// The request names its run by a handle, a `run_id` or both.
    pub async fn resume(
        self: Arc<Self>,
        requester: Requester,
        continuation: Vec<u8>,
        run_id: String,
        given: Answers,
    ) -> Result<Progress, RunError> {
        let _on_leaving = requester.abandoned.clone().drop_guard();
        detached(async move {
            let caller = &requester.caller;
            let (run, pause) = if continuation.is_empty() && !run_id.is_empty() {
                (self.find_named(caller, &run_id).await?.ok_or(UNKNOWN_RUN)?, None)
            } else {
                self.find_paused(caller, continuation).await.map(|(run, pause)| (run, Some(pause)))?
            };
            if !run_id.is_empty() && run_id != run.run_id {
                return Err(Refusal::invalid("run_id", "is not that of the continuation's run").into());
            }
            let request = Continue { given, pause, shows_all: !run_id.is_empty(), is_passive: false };
            self.continue_run(&requester, run, request).await
        })
        .await
    }

    async fn continue_run(
        &self,
        requester: &Requester,
        run: ledger::Run,
        request: Continue,
    ) -> Result<Progress, RunError> {
        requester.acceptance.note_goes_on();
        let (id, began, later) = (run.id, Instant::now(), request.passive());
        let progress = self.step(requester, run, request).await?;
        self.wait_out_sleeps(requester, id, began, progress, later).await
    }

    async fn step(&self, requester: &Requester, run: ledger::Run, request: Continue) -> Result<Progress, RunError> {
        match self.claim(&requester.caller, run, &request, &requester.abandoned).await? {
            Claimed::Leased(claim) => self.drive_claimed(requester, claim, request).await,
            Claimed::Done(run) => Ok(self.look(&requester.caller, &run, &request).await?),
        }
    }

    /// A run that waits long for a timer has paused, and holds no process. The request still waits for it, for as long as
    /// its wall time lasts.
    async fn wait_out_sleeps(
        &self,
        requester: &Requester,
        id: uuid::Uuid,
        began: Instant,
        mut progress: Progress,
        request: Continue,
    ) -> Result<Progress, RunError> {
        while let Some(sleep) = sleep_of(&progress)
            && began.elapsed().saturating_add(sleep) < self.host.limits.session.wall_time
        {
            tokio::select! {
                () = tokio::time::sleep(sleep) => {}
                () = requester.abandoned.cancelled() => break,
                () = self.host.draining.cancelled() => return Err(Refusal::Draining.into()),
            }
            let run = self.host.ledger.run_with_id(id).await?.ok_or(DELETED)?;
            let mut later = self.step(requester, run, request.passive()).await?;
            later.outcome.ignored = progress.outcome.ignored;
            later.sent = SentCalls::join(&self.host.limits.session, progress.sent, later.sent);
            progress = later;
        }
        Ok(progress)
    }

    pub(super) async fn drive_claimed(
        &self,
        requester: &Requester,
        claim: Box<Claim>,
        request: Continue,
    ) -> Result<Progress, RunError> {
        let kept = match self.take_kept(&requester.caller, &claim)? {
            Some(kept) => self.catch_up(kept, &claim.run).await?,
            None => None,
        };
        telemetry::count_resume(kept.is_some());
        let (run_id, waits_for_credentials) = (claim.run.run_id.clone(), request.given.waits_for_credentials);
        let mut single = match kept {
            Some(mut single) => {
                // A kept run must not go on with the credentials of an earlier request.
                let earlier = single.runner.driver.gate().toolbox.take();
                let servers = earlier.iter().flat_map(Toolbox::upstreams).map(|upstream| upstream.name()).collect();
                single.runner.driver.set_toolbox(self.equip(requester, &servers, &claim, false).await?);
                let view = self.view(&requester.caller, &claim.run, &request).await?;
                single.runner.resume_kept(
                    single.cell,
                    *claim,
                    request,
                    view,
                    requester.parent.clone(),
                    requester.acceptance.clone(),
                );
                single
            }
            None => self.replay(requester, claim, request).await?,
        };
        requester.charge.set(0);
        let gate = single.runner.driver.gate();
        gate.scope = Scope::Run(run_id);
        gate.waits_for_credentials = waits_for_credentials;
        self.drive(single).await
    }

    async fn begin(
        &self,
        requester: &Requester,
        plan: Plan,
        mcp_servers: &[String],
        policy: Option<PausePolicy>,
    ) -> Result<Single, Refusal> {
        let (host, caller) = (&self.host, &requester.caller);
        host.admit_work(caller)?;
        let (toolbox, _) = host.connect_upstreams(caller, &requester.credentials, mcp_servers).await?;
        let limits = plan.limits.grant(&host.limits)?;
        let fitted = room::fit_one_message(limits, policy.is_some(), toolbox.is_some());
        let options = SessionOptions { keeps_cut_text: false, keeps_finished_calls: false, ..plan.options(fitted) };
        let Plan { source, tools, store, modules, session_id, max_output_tokens, .. } = plan;
        let own = catalogs::share(plan::catalog(tools, Vec::new(), &[])?, caller);
        let catalog = SessionCatalog::new(own, toolbox.as_ref()).catalog(caller)?;
        requester.charge.set(0);
        let slot = host.admit_cell(caller)?;
        let (store, named_session) = host.open_store(caller, &session_id, store, limits.store_bytes).await?;

        let id = uuid::Uuid::new_v4();
        let mut runner = Runner::new(Driver::new(host.clone(), caller.clone(), options, store).with_toolbox(toolbox));
        runner.driver.add_modules(modules)?;
        runner.driver.gate().scope = Scope::Run(id.to_string());
        runner.driver.gate().session_id = named_session.as_ref().map(|session| session.name.clone());
        let parent = Some(requester.parent.clone());
        let execute = Execute { source, catalog, slot, parent, named_session, mode: TO_END, ..Execute::default() };
        let execute = Execute { execution_id: id.to_string(), ..execute };
        let observation = Observation::to_end((), max_output_tokens.map_or(DEFAULT_BUDGET, Into::into));
        let execution = match policy {
            Some(policy) => runner.execute(id, execute, observation, policy, (&limits).into())?,
            None => runner.driver.session.execute_observed(Instant::now(), execute, observation)?,
        };
        Ok(Single { runner, cell: execution.cell })
    }

    async fn replay(&self, requester: &Requester, claim: Box<Claim>, request: Continue) -> Result<Single, Refusal> {
        let (host, caller) = (&self.host, &requester.caller);
        let mut restored = self.restore(caller, claim, request).await?;
        let modules = std::mem::take(&mut restored.opened.plan.modules);
        let (plan, run) = (&restored.opened.plan, &restored.claim.run);
        let has_operations = plan.upstream_tools.iter().any(|tool| tool.is_operation);
        let toolbox = self.equip(requester, &plan.servers(), &restored.claim, has_operations).await?;
        let limits = room::fit_one_message(plan.limits.grant(&host.limits)?, true, toolbox.is_some());
        let options = SessionOptions { keeps_cut_text: false, keeps_finished_calls: false, ..plan.options(limits) };
        let policy = if run.is_named { PausePolicy::ForCallerOrTimer } else { PausePolicy::ForCaller };

        let driver = Driver::new(host.clone(), caller.clone(), options, Default::default());
        let mut runner = Runner::new(driver.with_toolbox(toolbox));
        runner.driver.add_modules(modules)?;
        runner.driver.gate().session_id = Some(plan.session_id.clone()).filter(|name| !name.is_empty());
        let execute = Execute {
            execution_id: run.id.to_string(),
            slot: host.admit_cell(caller)?,
            parent: Some(requester.parent.clone()),
            mode: TO_END,
            ..Execute::default()
        };
        let observation = Observation::to_end((), DEFAULT_BUDGET);
        let acceptance = requester.acceptance.clone();
        let cell = runner.resume(restored, execute, observation, policy, acceptance)?.cell;
        Ok(Single { runner, cell })
    }

    /// The paused run, if its process is still here.
    fn take_kept(&self, caller: &Caller, claim: &Claim) -> Result<Option<Single>, Refusal> {
        // Take the kept run out first, so that it is not evicted to make room for the request that resumes it.
        let kept = self.host.kept_runs.take::<Single>(claim.run.id);
        let is_usable =
            |kept: &Single| kept.runner.driver.is_undisturbed(kept.cell) && self.host.admit_work(caller).is_ok();
        let kept = kept.filter(is_usable);
        self.host.admit_work(caller)?;
        Ok(kept)
    }

    /// A kept process replays only the steps that other hosts have taken since, so a run that moves between replicas
    /// stays linear. `None` if the run must be replayed whole.
    async fn catch_up(&self, mut kept: Single, run: &ledger::Run) -> Result<Option<Single>, Refusal> {
        let steps = kept.runner.steps(kept.cell);
        if steps == run.steps {
            return Ok(Some(kept));
        }
        let caller = kept.runner.driver.session.caller().clone();
        let (records, output) = (self.records(run, steps).await?, self.outputs(&caller, run, steps).await?);
        Ok(kept.runner.catch_up(kept.cell, &records, output).await.then_some(kept))
    }

    /// Those of a run's servers that the request may use, with the request's credentials.
    async fn equip(
        &self,
        requester: &Requester,
        servers: &BTreeSet<&str>,
        claim: &Claim,
        has_operations: bool,
    ) -> Result<Option<Toolbox>, Refusal> {
        if servers.is_empty() {
            return Ok(None);
        }
        let (host, caller) = (&self.host, &requester.caller);
        let toolbox =
            host.upstreams.granted(caller, &requester.credentials, |name| servers.contains(name).then_some(false));
        // Rules, and the choice whether to repeat a call, go by the marks in each server's present list.
        if has_operations || claim.cut_off.is_some() || host.policy.rules.bind(caller.name()) {
            toolbox.connect().await?;
        }
        Ok(Some(toolbox))
    }

    /// Waits for the next pause or the end.
    async fn drive(&self, mut single: Single) -> Result<Progress, RunError> {
        let (runner, cell) = (&mut single.runner, single.cell);
        let options = *runner.driver.session.settings();
        let mut sent = SentCalls::new(&options.limits);
        let mut outcome = loop {
            match runner.next_event().await {
                None => runner.driver.advance(&|_| Ok(())).await,
                Some(RunnerEvent::Session(outgoing)) => match outgoing.event {
                    Event::Outcome(_, outcome) => break outcome,
                    Event::Call(call) => sent.note(call),
                    _ => {}
                },
                // A status says that the request may be sent again, so a run that has made calls fails instead.
                Some(RunnerEvent::CannotPause(Refusal::TooLargeToRecord(_))) => {}
                Some(RunnerEvent::CannotPause(_)) if !sent.calls.is_empty() => {}
                Some(RunnerEvent::CannotPause(refusal)) => return Err(refusal.into()),
                Some(RunnerEvent::Refused(_, error)) => return Err(error),
            }
        };
        if let State::Finished { result: Err(failure), .. } = &outcome.state
            && failure.kind == FailureKind::Unavailable
        {
            return Err(RunError::NoProcess(failure.message.clone()));
        }
        if let Some(budget) = outcome.budget.take() {
            outcome.output =
                heavy::run(outcome.bytes(), || cut(std::mem::take(&mut outcome.output).into(), options.rules, budget));
        }
        let mut progress = Progress { outcome, store: Default::default(), sent: sent.calls };
        if !matches!(progress.outcome.state, State::Pending(_)) {
            progress.store = runner.driver.session.store().export();
        } else if sleep_of(&progress).is_none_or(|sleep| sleep < self.host.limits.kept_run_time)
            && let Some((id, meter, bytes)) = runner.for_keeping(cell)
        {
            self.host.kept_runs.keep(id, single, meter, bytes);
        }
        Ok(progress)
    }
}

impl Continue {
    /// The same request without its answers, for a run that it has moved on already.
    fn passive(&self) -> Self {
        let given = Answers { budget: self.given.budget, waits_for_credentials: true, ..Answers::default() };
        Self { given, pause: self.pause, shows_all: self.shows_all, is_passive: true }
    }
}

/// If the run waits only for a timer, how long it is until that is due.
fn sleep_of(progress: &Progress) -> Option<Duration> {
    progress.outcome.next_timer.filter(|_| progress.outcome.open_calls().is_empty())
}

/// The work goes on if its caller leaves, because dropping it would leave the outcome of its calls unknown.
async fn detached(
    work: impl Future<Output = Result<Progress, RunError>> + Send + 'static,
) -> Result<Progress, RunError> {
    tokio::spawn(work).await.unwrap_or(Err(Refusal::Draining.into()))
}
