//! The right to drive a run. Every write checks it, so a host that has lost it can change and send nothing.

use std::sync::Arc;

use sqlx::{AnyConnection, query};
use tokio_util::task::AbortOnDropHandle;

use super::{History, Ledger, RunState, connection::in_time, now_ms};
use crate::admission::Refusal;

/// It is renewed until it is dropped, and then lapses unless it has been released.
pub struct Lease {
    ledger: Arc<Ledger>,
    pub id: String,
    holder: String,
    pub steps: i64,
    _renewal: AbortOnDropHandle<()>,
}

pub struct Commit {
    /// Any state but `Running` releases the lease.
    pub state: RunState,
    pub step: History,
    pub brief: Vec<u8>,
    pub standing: Vec<u8>,
}

impl Lease {
    pub(super) fn new(ledger: Arc<Ledger>, id: String, holder: String, steps: i64) -> Self {
        let renewal = tokio::spawn(renew(ledger.clone(), id.clone(), holder.clone()));
        Self { ledger, id, holder, steps, _renewal: AbortOnDropHandle::new(renewal) }
    }

    pub async fn commit(&mut self, Commit { state, step, brief, standing }: Commit) -> Result<(), Refusal> {
        let (holder, until) =
            if state == RunState::Running { (&*self.holder, self.ledger.lease_end()) } else { ("", 0) };
        let number = if state.has_ended() { 0 } else { self.steps + 1 };
        let was_held = in_time(async {
            let mut transaction = self.ledger.database.ready().await?.begin().await?;
            let update = query(
                "UPDATE cellhost_runs
                 SET state = $1, updated_ms = $2, lease = $3, lease_until_ms = $4, steps = $5, brief = $6, standing = $7
                 WHERE id = $8 AND lease = $9",
            );
            let update = update
                .bind(state.name())
                .bind(now_ms())
                .bind(holder)
                .bind(until)
                .bind(number)
                .bind(brief)
                .bind(standing);
            if update.bind(&self.id).bind(&self.holder).execute(&mut *transaction).await?.rows_affected() == 0 {
                return Ok(false);
            }
            if state.has_ended() {
                query("UPDATE cellhost_runs SET ended_ms = updated_ms WHERE id = $1")
                    .bind(&self.id)
                    .execute(&mut *transaction)
                    .await?;
                query("DELETE FROM cellhost_steps WHERE run = $1").bind(&self.id).execute(&mut *transaction).await?;
            } else {
                add_step(&mut transaction, &self.id, number, step).await?;
            }
            transaction.commit().await.map(|()| true)
        });
        was_held.await?.then_some(()).ok_or(Refusal::RunBusy)?;
        self.steps = number;
        Ok(())
    }

    /// Gives the lease up without a change to the run. If that fails, the lease lapses by itself.
    pub async fn release(self) {
        let release = query("UPDATE cellhost_runs SET lease = '', lease_until_ms = 0 WHERE id = $1 AND lease = $2");
        _ = in_time(async {
            release.bind(&self.id).bind(&self.holder).execute(self.ledger.database.ready().await?).await
        })
        .await;
    }
}

pub(super) async fn add_step(
    connection: &mut AnyConnection,
    run: &str,
    number: i64,
    step: History,
) -> sqlx::Result<()> {
    let insertion = query("INSERT INTO cellhost_steps (run, number, records, output) VALUES ($1, $2, $3, $4)");
    insertion.bind(run).bind(number).bind(step.records).bind(step.output).execute(connection).await.map(drop)
}

async fn renew(ledger: Arc<Ledger>, id: String, holder: String) {
    loop {
        tokio::time::sleep(ledger.options.lease / 3).await;
        let renewal = query("UPDATE cellhost_runs SET lease_until_ms = $1 WHERE id = $2 AND lease = $3");
        let renewal = renewal.bind(ledger.lease_end()).bind(&id).bind(&holder);
        // A failure shows at the run's next commit.
        _ = in_time(async { renewal.execute(ledger.database.ready().await?).await }).await;
    }
}
