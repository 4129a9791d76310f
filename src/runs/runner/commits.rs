//! The commits of a run: at its start, while it runs, at a pause, at its end, and when it is cut off.

use std::{collections::HashSet, mem::take, time::Instant};

use cellhost_frames::{CallError, since_1970};
use cellhost_sandbox::{Failure, FailureKind};
use uuid::Uuid;

use super::{
    Runner, RunnerEvent,
    run::{Intent, Run},
};
use crate::{
    admission::Refusal,
    calls::{CellId, Scope},
    host::{Driver, not_stored, overwritten},
    ledger::{Commit, Handle, NewRun, Release, RunState, Step, StoreWrites},
    plumbing::heavy,
    runs::{claim::DELETED, error::RunError, snapshot::Snapshot},
    session::{self, Ended, Ending, Outcome, PausePolicy, Resume, Usage},
    telemetry,
};

impl<O> Runner<O> {
    /// Puts a cell that has not started yet into the ledger. Returns its run's id, or `None` if the name is taken.
    pub async fn give_name(&mut self, cell: CellId, run_id: &str, digest: String) -> Result<Option<Uuid>, Refusal> {
        let Some(run) = self.runs.get_mut(&cell) else { return Ok(None) };
        run.record_beginning(&self.driver, cell)?;
        run.compress()?;
        let snapshot = run.snapshot(Usage::default());
        let commit = run.next_commit(&snapshot, RunState::Running, Vec::new());
        let ledger = self.driver.host.ledger.clone();
        let owner = ledger.owner(self.driver.session.caller());
        let new = NewRun { id: run.id, owner, name: Some((run_id.into(), digest)), is_import: false };
        let Some(lease) = ledger.create_run(new, &commit).await? else { return Ok(None) };
        run.steps = lease.steps;
        run.lease = Some(lease);
        run.has_output = true;
        self.leased.push(cell);
        self.driver.session.enter_ledger(cell);
        self.driver.gate().scope = Scope::Run(run_id.into());
        Ok(Some(run.id))
    }

    /// Commits the journal of a script that is idle, and then lets its new calls leave.
    pub(super) async fn commit_progress(&mut self, cell: CellId) {
        let Some(run) = self.runs.get_mut(&cell) else { return };
        let carries_itself_on = run.lease.as_ref().is_some_and(|lease| lease.is_named);
        let is_draining = self.driver.host.draining.is_cancelled();
        if carries_itself_on && is_draining && self.driver.session.withholds_upstream_call(cell) {
            // The shutdown might cut the call off, and another host can make it without that risk.
            let cause = Failure::external(FailureKind::Stopped, "the host is shutting down");
            return self.interrupt(cell, RunError::Interrupted(cause)).await;
        }
        let steps_before = run.writer.recorded().steps;
        let output = run.take_output(&mut self.driver.session, cell);
        if let Err(refusal) = run.record_journal(&self.driver, cell, false) {
            return self.fail(cell, "be recorded", &refusal);
        }
        run.has_stream = run.policy.has_stream();
        self.driver.session.mark_withheld_as_sent(cell);
        let mut commit = run.next_commit(&run.running_snapshot(&self.driver, cell), RunState::Running, output);
        commit.has_progress = run.writer.recorded().steps > steps_before;
        match run.commit(&self.driver, commit).await {
            Ok(()) => {
                self.driver.session.note_committed(cell);
                self.check_room(cell).await;
            }
            Err(refusal) => self.interrupt(cell, refusal.into()).await,
        }
    }

    /// A run whose owner has used up its part of the ledger still records its results, but makes no new call.
    pub(super) async fn check_room(&mut self, cell: CellId) {
        if let Some(lease) = self.runs.get(&cell).and_then(|run| run.lease.as_ref())
            && let Ok(exhausted) = self.driver.host.ledger.exhausted_bytes(&lease.owner).await
        {
            self.driver.session.note_ledger_room(cell, exhausted);
        }
    }

    /// Commits the pause of a cell that has come to rest.
    pub(super) async fn pause(&mut self, cell: CellId) {
        let now = Instant::now();
        let Some((run, mut outcome)) = self.runs.get_mut(&cell).zip(self.driver.session.paused_outcome(now, cell))
        else {
            return;
        };
        let was_in_ledger = run.lease.is_some();
        let saved = run.commit_pause(&mut self.driver, cell, &mut outcome).await;
        let suspension = match run.intent.take() {
            Some(Intent::Suspend { asker, budget }) => Some((asker, budget)),
            _ => None,
        };
        match (saved, suspension) {
            (Ok(()), suspension) => {
                run.lease = None;
                self.leased.retain(|leased| *leased != cell);
                let (asker, budget) = suspension.unzip();
                outcome.budget = budget;
                self.driver.session.note_committed(cell);
                self.driver.session.finish_pausing(now, cell, outcome, asker);
            }
            (Err(refusal), Some((asker, _))) if !was_in_ledger => {
                let hold = self.driver.session.timers_held_for(now, cell);
                let parent = run.parent.clone();
                self.driver.resume(cell, Resume { time: since_1970(), hold, parent, ..Resume::default() });
                self.ready.push_back(RunnerEvent::Refused(Some(asker), refusal.into()));
            }
            (Err(refusal), suspension) => {
                if let Some((asker, _)) = suspension {
                    self.ready.push_back(RunnerEvent::Refused(Some(asker), refusal.clone().into()));
                }
                if was_in_ledger && !matches!(refusal, Refusal::TooLargeToRecord(_)) {
                    return self.interrupt(cell, refusal.into()).await;
                }
                if !was_in_ledger && !run.policy.has_stream() {
                    self.ready.push_back(RunnerEvent::CannotPause(refusal.clone()));
                }
                self.fail(cell, "pause", &refusal);
            }
        }
    }

    /// Commits the end of a run. Its cell's outcome comes next.
    pub(super) async fn handle_end(&mut self, ending: Ending) {
        let cell = ending.cell;
        let Some(run) = self.runs.get_mut(&cell) else { return };
        if let Some(Intent::Suspend { asker, .. }) = run.intent.take() {
            self.ready.push_back(RunnerEvent::Refused(Some(asker), Refusal::NotSuspendable("it has ended").into()));
        }
        if run.lease.is_none() {
            return;
        }
        self.leased.retain(|leased| *leased != cell);
        let (error, release) = match ending.result.clone() {
            Err(failure) if failure.kind == FailureKind::Unavailable => {
                (RunError::NoProcess(failure.message), Release::Postponed)
            }
            Err(failure) if ending.was_replaying => (RunError::Replay(failure), Release::Failed),
            _ => match run.commit_end(&mut self.driver, ending).await {
                Ok(()) => return run.lease = None,
                Err(refusal) => (refusal.into(), Release::Postponed),
            },
        };
        if let Some(lease) = run.lease.take() {
            lease.release(release).await;
        }
        self.driver.session.fail_after_all(cell, &error.to_failure());
        run.error = Some(error);
    }

    /// Leaves the run at its latest commit, for the next request. The results of the calls that it had sent by then are
    /// saved, so that their outcome does not become unknown.
    pub(super) async fn interrupt(&mut self, cell: CellId, mut error: RunError) {
        self.leased.retain(|leased| *leased != cell);
        let Some(run) = self.runs.get_mut(&cell).filter(|run| run.lease.is_some()) else { return };
        let host = self.driver.host.clone();
        if !matches!(error, RunError::Refused(_)) {
            host.closing.run_until_cancelled(self.driver.finish_calls(cell)).await;
            if let Err(refusal) = run.save_results(&self.driver, cell).await {
                error = refusal.into();
            }
        }
        let is_the_hosts_doing = host.draining.is_cancelled() || matches!(error, RunError::Refused(_));
        if let Some(lease) = run.lease.take() {
            lease.release(if is_the_hosts_doing { Release::Postponed } else { Release::Failed }).await;
        }
        if host.draining.is_cancelled() {
            error = Refusal::Draining.into();
        }
        self.give_back(cell, error);
    }

    /// Closes a cell whose lease has been released, and tells its caller why.
    pub(super) fn give_back(&mut self, cell: CellId, error: RunError) {
        if let Some(Intent::Suspend { asker, .. }) = self.runs.get_mut(&cell).and_then(|run| run.intent.take()) {
            self.ready.push_back(RunnerEvent::Refused(Some(asker), error.clone()));
        }
        let (now, session) = (Instant::now(), &mut self.driver.session);
        if session.observer(cell).is_some() {
            self.ready.push_back(RunnerEvent::Refused(session.give_back(now, cell), error));
        } else {
            session.handle_end(now, cell, Ended::Aborted(error.to_failure()));
        }
    }

    /// Ends a script that cannot go on without the ledger.
    fn fail(&mut self, cell: CellId, verb: &str, refusal: &Refusal) {
        if let Refusal::TooLargeToRecord(limit) | Refusal::Exhausted(limit) = refusal {
            telemetry::count_limit(*limit);
        }
        let (now, session) = (Instant::now(), &mut self.driver.session);
        if self.runs.get(&cell).is_some_and(|run| !run.policy.has_stream()) {
            // No response has listed these calls.
            let unlisted = session.open_calls(cell).filter(|call| call.is_with_caller() && !call.is_repeated);
            for invocation in Vec::from_iter(unlisted.map(|call| call.invocation)) {
                _ = session.settle(now, invocation, CallError::not_sent("the run could not pause").into());
            }
        }
        let failure = Failure::new(FailureKind::Continuation, format!("the run cannot {verb}: {}", refusal.cause()));
        session.handle_end(now, cell, Ended::Aborted(failure));
    }
}

impl<O> Run<O> {
    fn next_commit(&mut self, snapshot: &Snapshot, state: RunState, output: Vec<u8>) -> Commit {
        let step = Step { records: take(&mut self.unsaved), output };
        Commit { needs: self.needs.clone(), ..snapshot.to_commit(state, step) }
    }

    fn snapshot(&self, usage: Usage) -> Snapshot {
        Snapshot { session_id: self.session_id.clone(), ..Snapshot::new(&self.output, usage) }
    }

    fn running_snapshot(&self, driver: &Driver<O>, cell: CellId) -> Snapshot {
        let calls_made = driver.session.calls_made(cell);
        Snapshot { has_stream: self.has_stream, calls_made, ..self.snapshot(Usage::default()) }
    }

    /// Enters the ledger, if the run is not in it yet.
    async fn commit(&mut self, driver: &Driver<O>, commit: Commit) -> Result<(), Refusal> {
        let ledger = &driver.host.ledger;
        let committed = match &mut self.lease {
            Some(lease) => lease.commit(&commit).await,
            None => {
                let owner = ledger.owner(driver.session.caller());
                let create = async {
                    ledger.check_room_for_run(&owner).await?;
                    let new = NewRun { id: self.id, owner, name: None, is_import: false };
                    ledger.create_run(new, &commit).await?.map(drop).ok_or(Refusal::RunBusy)
                };
                create.await
            }
        };
        match committed {
            Ok(()) => self.steps += 1,
            // To repeat the request of a run that was deleted would start it anew.
            Err(Refusal::RunBusy) if ledger.run_with_id(self.id).await?.is_none() => return Err(DELETED),
            Err(_) => self.unsaved = commit.step.records,
        }
        self.update_charge();
        committed
    }

    /// Gives `outcome` its output and its handle.
    async fn commit_pause(
        &mut self,
        driver: &mut Driver<O>,
        cell: CellId,
        outcome: &mut Outcome,
    ) -> Result<(), Refusal> {
        let output = self.take_output(&mut driver.session, cell);
        let spent = self.output.spent;
        if self.policy != PausePolicy::OnRequest {
            outcome.output = heavy::run(self.output.memory_bytes(), || self.output.show(false));
        }
        let saved = async {
            self.record_journal(driver, cell, self.policy.has_stream())?;
            let position = self.next_position();
            let mut snapshot = self.snapshot(outcome.usage);
            snapshot.calls_made = driver.session.calls_made(cell);
            snapshot.note_pause(outcome, position);
            if self.lease.as_ref().is_some_and(|lease| lease.is_named) {
                snapshot.note_output(&self.output);
            }
            let commit = self.next_commit(&snapshot, RunState::Pending, output);
            self.commit(driver, commit).await?;
            driver.host.ledger.write_handle(driver.session.caller().name(), Handle { run: self.id, position }).await
        };
        match saved.await {
            Ok(handle) => outcome.handle = Some(handle),
            Err(refusal) => {
                // No response shows the output now, so the one with the failure must.
                self.output.spent = spent;
                return Err(refusal);
            }
        }
        Ok(())
    }

    async fn commit_end(&mut self, driver: &mut Driver<O>, mut ending: Ending) -> Result<(), Refusal> {
        let output = take(&mut ending.output);
        let mut output = heavy::run(output.bytes(), || self.output.add(output));
        let mut snapshot = self.snapshot(ending.usage);
        snapshot.note_output(&self.output);
        snapshot.store = ending.store.export();
        if self.lease.as_ref().is_some_and(|lease| lease.is_named) {
            snapshot.note_all_calls(&ending.calls);
        }
        let (mut result, mut writes) = (ending.result.clone(), ending.writes.clone());
        loop {
            let state = snapshot.note_end(&result);
            let step = Step { records: Vec::new(), output: output.clone() };
            let has_writes = writes.is_some();
            let commit = heavy::run(ending.store.bytes(), || Commit {
                writes: writes.take(),
                ..snapshot.to_commit(state, step)
            });
            match self.commit(driver, commit).await {
                Err(Refusal::StoreChanged(keys)) if has_writes => {
                    // Messages that are joined read as one.
                    output.extend(self.output.add([overwritten(&keys)].into_iter().collect()));
                    snapshot.note_output(&self.output);
                    writes = ending.writes.take().map(StoreWrites::regardless);
                }
                Err(refusal @ (Refusal::StoreFull(_) | Refusal::Exhausted(_))) if has_writes => {
                    let failure = not_stored(&refusal, &ending);
                    driver.session.fail_after_all(ending.cell, &failure);
                    result = Err(failure);
                }
                committed => return committed,
            }
        }
    }

    /// Saves the results that have come for calls which the ledger knows, while the script may be busy or gone.
    async fn save_results(&mut self, driver: &Driver<O>, cell: CellId) -> Result<(), Refusal> {
        let Some(journal) = driver.session.journal(cell) else { return Ok(()) };
        let (recorded, fresh_bytes) = (self.writer.recorded(), self.writer.fresh_bytes());
        let (saved, held) = journal.saved_results.split_at(recorded.saved_results.min(journal.saved_results.len()));
        let settled = journal.steps.iter().skip(recorded.steps).filter_map(|step| match step {
            session::Step::Settle { call, result } => Some((call, result)),
            session::Step::Wake { .. } | session::Step::Hold { .. } => None,
        });
        let mut known: HashSet<_> = saved.iter().map(|(call, _)| *call).collect();
        for (call, result) in settled.chain(held.iter().map(|(call, result)| (call, result))) {
            if *call <= self.latest_recorded_call && known.insert(*call) {
                self.writer.note_saved_result(*call, result.clone());
            }
        }
        if self.writer.fresh_bytes() == fresh_bytes {
            return Ok(());
        }
        self.compress()?;
        let commit = self.next_commit(&self.running_snapshot(driver, cell), RunState::Running, Vec::new());
        self.commit(driver, commit).await
    }
}
