//! Shows, lists, deletes and ends the runs in the ledger, without running them.

use std::collections::BTreeMap;

use cellhost_sandbox::{Failure, FailureKind};
use uuid::Uuid;

use super::{
    Runs,
    claim::{Continue, UNKNOWN_RUN},
    output::{self, View},
    snapshot::{Snapshot, calls_in_brief},
};
use crate::{
    admission::{Acceptance, Caller, MAX_ID_BYTES, Refusal},
    calls::Call,
    ledger::{self, Handle, Lease, RunState, Step},
    plumbing::heavy,
    session::Outcome,
};

/// Where a run stands.
pub struct Progress {
    pub outcome: Box<Outcome>,
    /// Empty unless the run has ended, and in a named session.
    pub store: BTreeMap<String, String>,
    /// The calls that the host made itself during the request.
    pub sent: Vec<Call>,
}

pub struct Summary {
    pub run: ledger::Run,
    /// Its first open calls.
    pub calls: Vec<Call>,
}

impl Runs {
    pub async fn get(&self, caller: &Caller, run_id: &str) -> Result<(Summary, Progress), Refusal> {
        let run = self.find_named(caller, run_id).await?.ok_or(UNKNOWN_RUN)?;
        let progress = self.look(caller, &run, &Continue::default()).await?;
        Ok((Summary { calls: calls_in_brief(&run)?, run }, progress))
    }

    /// A page of one caller's runs or, for the operator, of all.
    pub async fn list(
        &self,
        caller: Option<&Caller>,
        state: Option<RunState>,
        after: &str,
        count: u32,
    ) -> Result<Vec<Summary>, Refusal> {
        let ledger = &self.host.ledger;
        if after.len() > MAX_ID_BYTES || after.contains('\0') {
            return Err(Refusal::invalid("page_token", "is not one that this host gave out"));
        } else if ledger.is_empty_so_far() {
            return Ok(Vec::new());
        }
        let runs = ledger.list_runs(caller.map(|caller| ledger.owner(caller)).as_ref(), state, after, count).await?;
        runs.into_iter().map(|run| Ok(Summary { calls: calls_in_brief(&run)?, run })).collect()
    }

    pub async fn delete(&self, caller: &Caller, acceptance: &Acceptance, run_id: &str) -> Result<(), Refusal> {
        let run = self.find_named(caller, run_id).await?.ok_or(UNKNOWN_RUN)?;
        acceptance.accept().await;
        self.host.ledger.delete_run(&run).await?;
        self.host.kept_runs.remove(run.id);
        Ok(())
    }

    /// Ends a run for the operator, whoever drives it. Returns whether there was such a run that had not ended.
    pub async fn kill(&self, id: Uuid) -> Result<bool, Refusal> {
        let ledger = &self.host.ledger;
        while ledger.exists()
            && let Some(run) = ledger.run_with_id(id).await?.filter(|run| !run.state.has_ended())
        {
            if let Some(lease) = ledger.seize_lease(&run).await? {
                self.fail(&run, lease, "the run was stopped by the host's operator").await?;
                self.host.kept_runs.remove(id);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Ends a run where it stood at its latest commit.
    pub(super) async fn fail(&self, run: &ledger::Run, mut lease: Lease, reason: &str) -> Result<(), Refusal> {
        let latest = Snapshot::of(run)?;
        let mut output = latest.empty_output(self.host.limits.session.output_bytes);
        output.restore(self.outputs(&Caller::default(), run, 0).await?);
        let mut last = Snapshot { session_id: latest.session_id.clone(), ..Snapshot::new(&output, latest.usage()) };
        last.note_output(&output);
        let state = last.note_end(&Err(Failure::new(FailureKind::Stopped, format!("{reason}{}", latest.calls_made))));
        lease.commit(&last.to_commit(state, Step::default())).await
    }

    /// Where the run stood at its latest commit. All of the request's answers come too late.
    pub(super) async fn look(
        &self,
        caller: &Caller,
        run: &ledger::Run,
        request: &Continue,
    ) -> Result<Progress, Refusal> {
        let _charge = self.host.reserve(caller, run.snapshot.len())?;
        let mut snapshot = heavy::run(run.snapshot.len(), || Snapshot::of(run))?;
        let position = snapshot.position(run);
        let mut outcome = snapshot.take_outcome(run);
        outcome.ignored = request.given.answers.iter().map(|(invocation, _)| *invocation).collect();
        if let Some(position) = position {
            let handle = Handle { run: run.id, position };
            outcome.handle = Some(self.host.ledger.write_handle(caller.name(), handle).await?);
        }

        let mut output = snapshot.empty_output(self.host.limits.session.output_bytes);
        outcome.output = match (self.view(caller, run, request).await?, snapshot.output.take()) {
            (View::Whole, Some(whole)) => output::read(whole).into_iter().collect(),
            (View::Whole, None) => {
                output.begin_request(request.given.budget, View::Whole);
                output.restore(self.outputs(caller, run, 0).await?);
                output.whole()
            }
            (since, _) => {
                output.begin_request(request.given.budget, since);
                output.show(run.state.has_ended())
            }
        };
        Ok(Progress { outcome, store: snapshot.store, sent: Vec::new() })
    }
}
