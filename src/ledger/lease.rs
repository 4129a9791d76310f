//! The right to drive a run. Every commit checks it, so a host that has lost it can change and send nothing.

use std::{sync::Arc, time::Duration};

use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::{
    Ledger, Result, millis, now_ms,
    options::Owner,
    runs::{NewRun, Run, RunState},
    sessions::{self, StoreWrites},
    sql::{Transaction, values},
};
use crate::admission::Refusal;

/// How long the outcome of a run without a name is kept.
const OUTCOME_TIME: Duration = Duration::from_secs(24 * 60 * 60);
/// The holder of a lease that has lapsed may only have been locked out of the database. It gets this long to return.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// It is renewed while it lives, and released when it is dropped.
pub struct Lease {
    ledger: Arc<Ledger>,
    pub run: Uuid,
    pub owner: Owner,
    pub is_named: bool,
    pub steps: i64,
    holder: String,
    is_held: bool,
    is_takeover: bool,
    _renewal: AbortOnDropHandle<()>,
}

/// What a run has done and printed since its previous commit.
#[derive(Default)]
pub struct Step {
    pub records: Vec<u8>,
    pub output: Vec<u8>,
}

pub struct Commit {
    /// Any state but `Running` releases the lease.
    pub state: RunState,
    pub step: Step,
    pub brief: Vec<u8>,
    pub snapshot: Vec<u8>,
    /// Set if the run waits only for a timer, which is this far away.
    pub sleep: Option<Duration>,
    pub has_progress: bool,
    pub needs: String,
    /// They are saved with the commit, or neither is.
    pub writes: Option<StoreWrites>,
}

/// Why a lease is given up without a commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Release {
    /// The cause may lie in the run, so a takeover that ends in this way counts against it.
    Failed,
    /// The host was busy or is stopping.
    Postponed,
}

impl Ledger {
    /// Adds a run with its first commit. `None` if its name or its id is taken, or if it has been imported before.
    pub async fn create_run(self: &Arc<Self>, new: NewRun, commit: &Commit) -> Result<Option<Lease>> {
        let mut lease = Lease::new(self.clone(), new.id, new.owner.clone(), new.name.is_some(), 0);
        let id = &new.id.to_string();
        let (run_id, digest) = new.name.as_ref().map_or((&**id, ""), |(run_id, digest)| (run_id, digest));
        let (new, held) = (&new, &lease);
        let create = |mut transaction: Transaction| async move {
            let owner = &new.owner;
            if held.has_committed(&mut transaction).await? {
                return transaction.finish(true).await;
            }
            let mark = "INSERT INTO cellhost_imports (run, owner) VALUES ($1, $2) ON CONFLICT DO NOTHING";
            if new.is_import && transaction.execute(mark, values![id, &owner.key]).await? == 0 {
                return Ok(false);
            }
            if held.is_named {
                let free_name = "DELETE FROM cellhost_runs WHERE owner = $1 AND run_id = $2 AND expires_ms <= $3";
                transaction.execute(free_name, values![&owner.key, run_id, now_ms()]).await?;
            }
            let insert = "INSERT INTO cellhost_runs (id, owner, caller, run_id, is_named, source_sha256, state,
                    created_ms, updated_ms, lease, lease_until_ms, steps, brief, standing)
                VALUES ($1, $2, $3, $4, $5, $6, 'running', $7, $7, $8, $7, 0, $9, $9) ON CONFLICT DO NOTHING";
            let (is_named, now) = (i64::from(held.is_named), now_ms());
            let row = values![id, &owner.key, &owner.caller, run_id, is_named, digest, now, &held.holder, &[][..]];
            if transaction.execute(insert, row).await? == 0 {
                return Ok(false);
            }
            held.apply(&mut transaction, commit).await?;
            transaction.finish(true).await
        };
        if !self.database.write(create).await? {
            return Ok(None);
        }
        self.usage.add(&new.owner, commit.bytes(), 1);
        lease.note_committed(commit);
        Ok(Some(lease))
    }

    /// `None` if the run has changed since it was read, or if another request holds its lease.
    pub async fn take_lease(self: &Arc<Self>, run: &Run, is_takeover: bool) -> Result<Option<Lease>> {
        let mut lease = Lease::new(self.clone(), run.id, run.owner.clone(), run.is_named, run.steps);
        lease.is_takeover = is_takeover;
        let (id, holder) = (&run.id.to_string(), &lease.holder);
        let take = |mut transaction: Transaction| async move {
            let take = "UPDATE cellhost_runs SET lease = $1, lease_until_ms = $2, is_overdue = 0, takeovers = $3
                WHERE id = $4 AND steps = $5 AND ended_ms IS NULL
                AND (lease = $1 OR lease_until_ms = 0 OR (lease_until_ms < $6 AND is_overdue = 1))";
            let (now, takeovers) = (now_ms(), run.takeovers + i64::from(is_takeover));
            let row = values![holder, self.lease_end(), takeovers, id, run.steps, now];
            let is_taken = transaction.execute(take, row).await? > 0;
            if !is_taken {
                let warn = "UPDATE cellhost_runs SET is_overdue = 1, lease_until_ms = $1
                    WHERE id = $2 AND lease_until_ms > 0 AND lease_until_ms < $3 AND is_overdue = 0";
                let last_chance = millis(LAST_CHANCE.min(self.options.lease / 2));
                transaction.execute(warn, values![now + last_chance, id, now]).await?;
            }
            transaction.finish(is_taken).await
        };
        let is_taken = self.database.write(take).await?;
        lease.is_held = is_taken;
        Ok(is_taken.then_some(lease))
    }

    /// Takes the lease from whoever has it, in order to end the run. `None` if the run has changed since it was read.
    pub async fn seize_lease(self: &Arc<Self>, run: &Run) -> Result<Option<Lease>> {
        let lease = Lease::new(self.clone(), run.id, run.owner.clone(), run.is_named, run.steps);
        let (id, holder) = (&run.id.to_string(), &lease.holder);
        let seize = |mut transaction: Transaction| async move {
            let seize = "UPDATE cellhost_runs SET lease = $1, lease_until_ms = $2, is_overdue = 0
                WHERE id = $3 AND steps = $4 AND ended_ms IS NULL";
            let rows = transaction.execute(seize, values![holder, self.lease_end(), id, run.steps]).await?;
            transaction.finish(rows > 0).await
        };
        Ok(self.database.write(seize).await?.then_some(lease))
    }

    fn lease_end(&self) -> i64 {
        now_ms() + millis(self.options.lease)
    }
}

impl Commit {
    fn bytes(&self) -> usize {
        self.step.records.len() + self.step.output.len() + self.snapshot.len() + self.brief.len()
    }
}

impl Lease {
    fn new(ledger: Arc<Ledger>, run: Uuid, owner: Owner, is_named: bool, steps: i64) -> Self {
        let holder = Uuid::new_v4().to_string();
        let _renewal = AbortOnDropHandle::new(tokio::spawn(renew(ledger.clone(), run.to_string(), holder.clone())));
        Self { ledger, run, owner, is_named, steps, holder, is_held: true, is_takeover: false, _renewal }
    }

    /// Fails with [`Refusal::RunBusy`] if the lease has been lost.
    pub async fn commit(&mut self, commit: &Commit) -> Result<()> {
        let (lease, ledger) = (&*self, &*self.ledger);
        let exhausted = match &commit.writes {
            Some(writes) => ledger.exhausted_bytes(&writes.session.owner).await?,
            None => None,
        };
        let record = |mut transaction: Transaction| async move {
            if !lease.apply(&mut transaction, commit).await? {
                let is_repeat = lease.has_committed(&mut transaction).await?;
                return transaction.finish(if is_repeat { Ok(0) } else { Err(Refusal::RunBusy) }).await;
            }
            let saved = match &commit.writes {
                Some(writes) => sessions::write(&mut transaction, &ledger.options, writes, exhausted).await?,
                None => Ok(0),
            };
            if saved.is_ok() { transaction.finish(saved).await } else { Ok(saved) }
        };
        let stored_bytes = ledger.database.record(record).await??;
        ledger.usage.add(&self.owner, commit.bytes() + stored_bytes, 0);
        if commit.state.has_ended() {
            ledger.database.note_deletion();
        }
        self.note_committed(commit);
        Ok(())
    }

    fn note_committed(&mut self, commit: &Commit) {
        self.steps += 1;
        self.is_held = commit.state == RunState::Running;
        self.is_takeover &= !commit.has_progress;
    }

    /// Gives the lease up without a change to the run. If that fails, the lease lapses by itself.
    pub async fn release(mut self, cause: Release) {
        self.releasing(cause).await;
    }

    fn releasing(&mut self, cause: Release) -> impl Future<Output = ()> + use<> {
        self.is_held = false;
        let refund = i64::from(self.is_takeover && cause == Release::Postponed);
        let (ledger, id, holder) = (self.ledger.clone(), self.run.to_string(), self.holder.clone());
        async move {
            let (id, holder) = (&id, &holder);
            let release = |mut transaction: Transaction| async move {
                let release = "UPDATE cellhost_runs SET lease_until_ms = 0, takeovers = takeovers - $1
                    WHERE id = $2 AND lease = $3 AND lease_until_ms > 0";
                transaction.execute(release, values![refund, id, holder]).await?;
                transaction.finish(()).await
            };
            _ = ledger.database.write(release).await;
        }
    }

    /// Returns whether the lease was still held.
    async fn apply(&self, transaction: &mut Transaction, commit: &Commit) -> sqlx::Result<bool> {
        let (options, now, id) = (&self.ledger.options, now_ms(), &self.run.to_string());
        let Commit { state, step, sleep, .. } = commit;
        let kept_for = match (state.has_ended(), self.is_named) {
            (false, _) => options.pause_lifetime.saturating_add(sleep.unwrap_or_default()),
            (true, true) => options.run_retention,
            (true, false) => OUTCOME_TIME,
        };
        let (lease_until, due) = match state {
            RunState::Running => (self.ledger.lease_end(), Some(now)),
            _ => (0, sleep.map(|sleep| now + millis(sleep))),
        };
        let update =
            "UPDATE cellhost_runs SET state = $1, updated_ms = $2, ended_ms = $3, expires_ms = $4, due_ms = $5,
                lease_until_ms = $6, is_overdue = 0, takeovers = takeovers * $7, needs = $8, brief = $9, standing = $10,
                step_bytes = step_bytes + $11, steps = steps + 1
            WHERE id = $12 AND lease = $13 AND steps = $14";
        let row = values![
            state.name(),
            now,
            state.has_ended().then_some(now),
            now + millis(kept_for),
            due.filter(|_| self.is_named),
            lease_until,
            i64::from(!commit.has_progress),
            &commit.needs,
            &commit.brief[..],
            &commit.snapshot[..],
            (step.records.len() + step.output.len()) as i64,
            id,
            &self.holder,
            self.steps,
        ];
        if transaction.execute(update, row).await? == 0 {
            return Ok(false);
        }
        if !step.records.is_empty() || !step.output.is_empty() {
            let insert = "INSERT INTO cellhost_steps (run, number, records, output) VALUES ($1, $2, $3, $4)";
            transaction.execute(insert, values![id, self.steps + 1, &step.records[..], &step.output[..]]).await?;
        }
        if state.has_ended() {
            drop_journal(transaction, id).await?;
        }
        Ok(true)
    }

    /// Whether an earlier attempt at the next commit took effect, though its answer was lost.
    async fn has_committed(&self, transaction: &mut Transaction) -> sqlx::Result<bool> {
        let find = "SELECT id FROM cellhost_runs WHERE id = $1 AND lease = $2 AND steps = $3";
        let found = transaction.fetch_first(find, values![&self.run.to_string(), &self.holder, self.steps + 1]).await?;
        Ok(found.is_some())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.is_held
            && self.ledger.database.opened.is_cancelled()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(self.releasing(Release::Postponed));
        }
    }
}

/// The steps' output stays, since a repeated request gets the output since its pause.
async fn drop_journal(transaction: &mut Transaction, id: &str) -> sqlx::Result<()> {
    transaction.execute("DELETE FROM cellhost_steps WHERE run = $1 AND length(output) = 0", values![id]).await?;
    transaction.execute("UPDATE cellhost_steps SET records = $2 WHERE run = $1", values![id, &[][..]]).await?;
    let count = "UPDATE cellhost_runs
        SET step_bytes = (SELECT COALESCE(SUM(length(output)), 0) FROM cellhost_steps WHERE run = $1) WHERE id = $1";
    transaction.execute(count, values![id]).await.map(drop)
}

async fn renew(ledger: Arc<Ledger>, id: String, holder: String) {
    let (ledger, id, holder) = (&ledger, &id, &holder);
    let renew = |mut transaction: Transaction| async move {
        let renew = "UPDATE cellhost_runs SET lease_until_ms = $1, is_overdue = 0
            WHERE id = $2 AND lease = $3 AND lease_until_ms > 0";
        transaction.execute(renew, values![ledger.lease_end(), id, holder]).await?;
        transaction.finish(()).await
    };
    loop {
        tokio::time::sleep(ledger.options.lease / 3).await;
        // A failure shows at the run's next commit.
        _ = ledger.database.record(renew).await;
    }
}
