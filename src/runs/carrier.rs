//! Carries on the runs with a name whose host has died, or whose timer is due.

use std::{sync::Arc, time::Duration};

use tokio::task::JoinSet;
use tracing::{debug, warn};
use uuid::Uuid;

use super::{
    Runs,
    claim::{Answers, Claim, Continue},
    error::RunError,
    needs::Needs,
    snapshot::Snapshot,
    unary::Requester,
};
use crate::{
    admission::{Caller, Refusal},
    ledger,
};

const POLL_PERIOD: Duration = Duration::from_secs(1);
const PAGE_SIZE: u32 = 100;
/// How many runs one host carries on at a time.
const MOST_CARRIED: usize = 256;
const MOST_TAKEOVERS: i64 = 3;

impl Runs {
    /// Goes on until the host is told to stop. `find_caller` gives `None` for a caller that is no longer allowed.
    pub async fn carry_on(self: Arc<Self>, find_caller: impl Fn(&str) -> Option<Caller>) {
        let mut carried = JoinSet::new();
        while self.host.stopping.run_until_cancelled(tokio::time::sleep(POLL_PERIOD)).await.is_some() {
            while carried.try_join_next().is_some() {}
            if self.host.ledger.exists() {
                // The ledger logs its own failures.
                _ = self.take_up_due_runs(&find_caller, &mut carried).await;
            }
        }
        carried.detach_all();
    }

    async fn take_up_due_runs(
        self: &Arc<Self>,
        find_caller: &impl Fn(&str) -> Option<Caller>,
        carried: &mut JoinSet<()>,
    ) -> Result<(), Refusal> {
        let mut after = Uuid::nil();
        loop {
            let page = self.host.ledger.due_runs(after, PAGE_SIZE).await?;
            let Some(last) = page.last() else { return Ok(()) };
            after = last.id;
            let can_carry = |run: &ledger::Run| Needs::from_json(&run.needs).are_met_by(&self.host, &run.owner.caller);
            for run in page.into_iter().filter(can_carry) {
                while carried.try_join_next().is_some() {}
                if carried.len() == MOST_CARRIED || self.host.stopping.is_cancelled() {
                    return Ok(());
                }
                if let Some(caller) = find_caller(&run.owner.caller)
                    && self.host.admit_work(&caller).is_ok()
                    && let Some(claim) = self.take_over(&run).await?
                {
                    carried.spawn(self.clone().carry(caller, claim));
                }
            }
        }
    }

    async fn take_over(&self, listed: &ledger::Run) -> Result<Option<Box<Claim>>, Refusal> {
        let ledger = &self.host.ledger;
        let Some(lease) = ledger.take_lease(listed, true).await? else { return Ok(None) };
        let Some(run) = ledger.run_with_id(listed.id).await? else { return Ok(None) };
        if listed.takeovers >= MOST_TAKEOVERS {
            warn!(run = %run.id, "giving a run up after {MOST_TAKEOVERS} takeovers without progress");
            let reason = format!(
                "the run was given up: hosts took it over {MOST_TAKEOVERS} times, and each time it was cut off or could \
                 not be replayed before it had made any progress"
            );
            return self.fail(&run, lease, &reason).await.map(|()| None);
        }
        let snapshot = Snapshot::of(&run)?;
        Ok(Some(Box::new(Claim::new(lease, run, &snapshot))))
    }

    async fn carry(self: Arc<Self>, caller: Caller, claim: Box<Claim>) {
        let (id, requester) = (claim.run.id, Requester { caller, ..Requester::default() });
        // Credentials are not stored, so a call that needs one waits for a request.
        let given = Answers { waits_for_credentials: true, ..Answers::default() };
        match self.drive_claimed(&requester, claim, Continue { given, ..Continue::default() }).await {
            Ok(_) => {}
            Err(RunError::Refused(_)) => debug!(run = %id, "a run could not be carried on for now"),
            // The message of a failed replay may quote the script.
            Err(error) => warn!(run = %id, cause = error.to_failure().kind.name(), "a run could not be carried on"),
        }
    }
}
