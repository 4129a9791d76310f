//! How a run from the ledger becomes a cell again, and gets its request's answers.

use std::{
    mem::take,
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_catalog::Route;
use cellhost_frames::since_1970;
use uuid::Uuid;

use super::{
    Runner,
    run::{Intent, Resumption, Run},
};
use crate::{
    admission::{Acceptance, AskedLimits, JOURNAL_BYTES, Refusal, catalogs},
    calls::{Answer, Call, CellId, Execution},
    ledger::{Release, SessionKey},
    plumbing::heavy,
    runs::{
        claim::{Claim, Continue},
        needs::Needs,
        output::{RunOutput, StepOutput, View},
        plan,
        records::{self, Opened},
        restore::Restored,
    },
    session::{DEFAULT_BUDGET, Event, Execute, Journaled, Observation, Pause, PausePolicy, Resume},
    telemetry::Parent,
    upstreams::Toolbox,
};

const OUT_OF_REACH: Refusal = Refusal::OutOfOrder(
    "the approved call's server is not on this host, not in this session's mcp_servers, or not allowed to this caller; \
     the call still waits for an approval",
);

impl<O> Runner<O> {
    /// Begins to replay a run. `execute` has only what the request decides, and the run has the rest.
    pub fn resume(
        &mut self,
        restored: Restored,
        mut execute: Execute,
        observation: Observation<O>,
        policy: PausePolicy,
        acceptance: Acceptance,
    ) -> Result<Arc<Execution>, Refusal> {
        let Restored { claim, request, opened, earlier_output, mut view, charge } = restored;
        let Opened { mut plan, journal, spent, weight } = opened;
        let offered = self.driver.dispatcher.gate.toolbox.as_ref().map(Toolbox::offered).unwrap_or_default();
        let (host, session) = (self.driver.host.clone(), &mut self.driver.session);
        let caller = session.caller().clone();
        if !plan.session_id.is_empty() {
            execute.named_session = Some(SessionKey::chosen(claim.run.owner.clone(), &plan.session_id));
        }

        let budget = plan.max_output_tokens.map_or(DEFAULT_BUDGET, Into::into);
        let mut run = Run::new(journal.run, policy, session, budget, execute.parent.clone().unwrap_or_default());
        run.output = RunOutput::new(plan.rules, budget, session.settings().limits.output_bytes);
        run.output.spent = spent;
        run.session_id = execute.session_id();
        run.writer.skip(&journal, weight);
        run.latest_pause = journal.pause.unwrap_or_else(|| Pause { at: since_1970(), was_suspended: false });
        run.needs.clone_from(&claim.run.needs);
        if run.needs.is_empty() {
            // The run is from an earlier release.
            run.needs = Needs::of(&plan, &host, caller.name()).to_json();
        }
        let limits = plan.limits.grant(&host.limits)?;
        if AskedLimits::from(&limits) != plan.limits {
            run.writer.note_lowered_limits((&limits).into());
        }
        // A cell without a stream has a session of its own, whose limits have been fitted to its response.
        let options = if policy.has_stream() { plan.options(limits) } else { *session.settings() };
        // A run that never came to a commit has sent no call and shown no output, so it just starts again.
        let needs_replay = journal.pause.is_some();
        if needs_replay {
            execute.parent = None;
        }

        // The plan and the journal are about to get charges of their own.
        let bytes = charge.get();
        drop(charge);
        let execution = heavy::run(bytes, || {
            let store = host.import_store(&caller, take(&mut plan.store), limits.store_bytes)?;
            if !policy.has_stream() {
                session.replace_store(store.clone());
            }
            let (most_bytes, began_with) = (host.journal_bytes(&caller), Some((options, store)));
            let execute = Execute {
                source: plan.source,
                catalog: catalogs::share(plan::catalog(plan.tools, plan.upstream_tools, &offered)?, &caller),
                journal: Some(Box::new(Journaled { journal, policy, most_bytes, began_with })),
                ..execute
            };
            session.execute_observed(Instant::now(), execute, observation)
        })?;

        let cell = execution.cell;
        if policy == PausePolicy::OnRequest
            && let View::Since(steps) = std::mem::replace(&mut view, View::Whole)
        {
            session.restore_output(cell, steps.into_iter().flat_map(|step| step.items).collect());
        }
        run.output.begin_request(request.given.budget, view);
        run.output.restore(earlier_output);
        self.runs.insert(cell, Box::new(run));
        self.take_claim(cell, *claim, request, acceptance, !needs_replay);
        Ok(execution)
    }

    /// Has a paused cell replay the records that other hosts have added. Returns whether it came to rest again.
    pub async fn catch_up(&mut self, cell: CellId, packed: &[u8], output: Vec<StepOutput>) -> bool {
        let (host, session) = (self.driver.host.clone(), &mut self.driver.session);
        let (caller, Some(run), Some(earlier)) = (session.caller(), self.runs.get_mut(&cell), session.journal(cell))
        else {
            return false;
        };
        let charge = caller.memory().charge(0);
        let charger = |bytes| host.charge_in_transit(caller, &charge, bytes);
        let open = || records::open_sequel(packed, earlier, JOURNAL_BYTES, &charger);
        let sequel = heavy::run(packed.len() * heavy::DEFLATE_RATIO, open);
        let (Some(Opened { journal, spent, weight, .. }), Ok(slot)) = (sequel, host.admit_cell(caller)) else {
            return false;
        };
        let Some(pause) = journal.pause else { return false };
        run.latest_pause = pause;
        run.output.spent = spent;
        run.output.restore(output);
        run.writer.skip(&journal, weight);
        session.catch_up(Instant::now(), cell, journal, slot);
        loop {
            match self.driver.next_event().await.map(|outgoing| outgoing.event) {
                Some(Event::AtRest(_)) => return true,
                Some(Event::Ended(_) | Event::Interrupted(..)) => return false,
                Some(_) => {}
                None => self.driver.advance(&|_| Ok(())).await,
            }
        }
    }

    fn take_claim(&mut self, cell: CellId, claim: Claim, request: Continue, acceptance: Acceptance, is_replayed: bool) {
        let Some(run) = self.runs.get_mut(&cell) else { return };
        let Continue { given, pause, .. } = request;
        let bytes = given.answers.iter().map(|(_, answer)| answer.bytes()).sum();
        let answers = self.driver.session.caller().memory().hold(given.answers, bytes);
        let (holds_timers, cut_off) = (given.holds_timers, claim.cut_off);
        let decline_others = given.decline_others;
        let resumption = Resumption { answers, decline_others, pause, holds_timers, cut_off, acceptance, is_replayed };
        run.intent = Some(Intent::Resume(Box::new(resumption)));
        run.has_stream = cut_off.is_some_and(|cut_off| cut_off.had_stream);
        run.has_output = true;
        run.steps = claim.lease.steps;
        run.lease = Some(claim.lease);
        run.update_charge();
        self.leased.push(cell);
        self.driver.session.enter_ledger(cell);
    }

    /// An approval that could only end in a rejection would be used up for nothing.
    fn check_reach(&self, answers: &[(Uuid, Answer)]) -> Result<(), Refusal> {
        let approved = answers.iter().filter(|(_, answer)| matches!(answer, Answer::Approve { .. }));
        let mut calls = approved.filter_map(|(invocation, _)| self.driver.session.open_call(*invocation));
        let gate = &self.driver.dispatcher.gate;
        let is_out_of_reach = |call: &Call| call.tool.route == Route::Upstream && gate.upstream_of(call).is_none();
        if calls.any(is_out_of_reach) { Err(OUT_OF_REACH) } else { Ok(()) }
    }

    /// Gives a cell that is at its pause again the answers of its request.
    pub(super) async fn go_on(&mut self, cell: CellId) {
        let Some(Intent::Resume(resumption)) = self.runs.get_mut(&cell).and_then(|run| run.intent.take()) else {
            return;
        };
        let Resumption { answers, decline_others, pause, holds_timers, cut_off, acceptance, .. } = *resumption;
        let (mut answers, _charge) = answers.into_parts();
        let session = &self.driver.session;
        let admitted = session.sift_answers(cell, &mut answers, pause).and_then(|ignored| {
            self.check_reach(&answers)?;
            if let Some((pause, reason)) = pause.zip(decline_others) {
                session.decline_others(cell, &mut answers, pause, &reason);
            }
            let has_slot = session.holds_slot(cell);
            Ok((ignored, if has_slot { Default::default() } else { self.driver.host.admit_cell(session.caller())? }))
        });
        let (ignored, slot) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => {
                self.leased.retain(|leased| *leased != cell);
                if let Some(lease) = self.runs.get_mut(&cell).and_then(|run| run.lease.take()) {
                    lease.release(Release::Postponed).await;
                }
                return self.give_back(cell, refusal.into());
            }
        };
        self.check_room(cell).await;
        acceptance.accept().await;

        let Some(run) = self.runs.get_mut(&cell) else { return };
        run.ignored = ignored;
        run.latest_recorded_call = self.driver.session.latest_promise(cell);
        let time = since_1970();
        let is_held = holds_timers || run.latest_pause.was_suspended || self.driver.session.is_asking(cell);
        let hold = if is_held { time.saturating_sub(run.latest_pause.at) } else { Duration::ZERO };
        let parent = run.parent.clone();
        self.driver.resume(cell, Resume { answers, time, hold, slot, parent, cut_off, repeats_calls: true });
    }
}

impl Runner<()> {
    /// Resumes a cell whose process has been kept since its pause.
    pub fn resume_kept(
        &mut self,
        cell: CellId,
        claim: Claim,
        request: Continue,
        view: View,
        parent: Parent,
        acceptance: Acceptance,
    ) {
        if let Some(run) = self.runs.get_mut(&cell) {
            run.parent = parent;
            run.output.begin_request(request.given.budget, view);
        }
        // The cell's earlier observation ended with its pause.
        _ = self.driver.session.observe(Instant::now(), cell, Observation::to_end((), DEFAULT_BUDGET));
        self.take_claim(cell, claim, request, acceptance, true);
    }
}
