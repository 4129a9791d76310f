//! The database of durable runs. SQLite and PostgreSQL get the same queries.

mod connection;
mod lease;
mod postgres_url;
pub mod standing;

use std::{
    ops::Range,
    sync::{Arc, Weak},
    time::Duration,
};

use anyhow::Context;
use cellhost_frames::{Limit, since_1970};
use sqlx::{Row, any::AnyRow, query, query_scalar};
use uuid::Uuid;

use self::connection::{Database, in_time};
pub use self::lease::{Commit, Lease};
use crate::{admission::Refusal, session::Call};

const SWEEP_PERIOD: Duration = Duration::from_secs(60);

pub struct LedgerOptions {
    /// A file's name or a `postgres://` URL.
    pub location: String,
    pub retention: Duration,
    pub lease: Duration,
    pub unfinished_runs: usize,
}

pub struct Ledger {
    database: Database,
    pub options: LedgerOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunState {
    Running,
    Pending,
    Completed,
    Failed,
}

impl RunState {
    fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Pending => "pending",
            Self::Completed => "completed",
            Self::Failed => "failed",
        }
    }

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Completed | Self::Failed)
    }
}

/// A caller and its own name for a run.
#[derive(Clone)]
pub struct RunKey {
    pub caller: String,
    pub run_id: String,
}

pub struct Summary {
    pub run_id: String,
    pub state: RunState,
    /// Since 1970.
    pub created: Duration,
    pub updated: Duration,
    pub calls: Vec<Call>,
}

pub struct Found {
    pub summary: Summary,
    /// The id of the run's journal, which no other run under the same key has.
    pub id: String,
    pub source_sha256: String,
    pub steps: i64,
    pub standing: Vec<u8>,
}

/// The steps of a run, joined end to end.
#[derive(Default)]
pub struct History {
    pub records: Vec<u8>,
    pub output: Vec<u8>,
}

impl Ledger {
    pub fn open(options: LedgerOptions) -> anyhow::Result<Arc<Self>> {
        let ledger = Arc::new(Self { database: Database::new(&options.location).context("--ledger")?, options });
        tokio::spawn(sweep(Arc::downgrade(&ledger)));
        Ok(ledger)
    }

    /// Connects, and makes or updates the tables.
    pub async fn check(&self) -> sqlx::Result<()> {
        self.database.reach().await?;
        self.database.ready().await.map(drop)
    }

    pub(super) async fn find(&self, key: &RunKey) -> Result<Option<Found>, Refusal> {
        in_time(async {
            let found = query(
                "SELECT id, run_id, state, created_ms, updated_ms, brief, source_sha256, steps, standing FROM cellhost_runs
                 WHERE caller = $1 AND run_id = $2 AND (ended_ms IS NULL OR ended_ms >= $3)",
            );
            let found = found.bind(&key.caller).bind(&key.run_id).bind(self.oldest_kept());
            let Some(row) = found.fetch_optional(self.database.ready().await?).await? else { return Ok(None) };
            Ok(Some(Found {
                summary: summary(&row)?,
                id: row.try_get("id")?,
                source_sha256: row.try_get("source_sha256")?,
                steps: row.try_get("steps")?,
                standing: row.try_get("standing")?,
            }))
        })
        .await
    }

    /// `None` if some of the steps are gone, because the run has ended or was removed meanwhile.
    pub(super) async fn history(&self, id: &str, steps: Range<i64>) -> Result<Option<History>, Refusal> {
        in_time(async {
            let rows =
                query("SELECT records, output FROM cellhost_steps WHERE run = $1 AND number > $2 AND number <= $3 ORDER BY number");
            let rows = rows.bind(id).bind(steps.start).bind(steps.end).fetch_all(self.database.ready().await?).await?;
            let (mut history, is_whole) = (History::default(), rows.len() as i64 == steps.end - steps.start);
            for row in rows {
                history.records.extend(row.try_get::<Vec<u8>, _>("records")?);
                history.output.extend(row.try_get::<Vec<u8>, _>("output")?);
            }
            Ok(is_whole.then_some(history))
        })
        .await
    }

    pub async fn list(
        &self,
        caller: &str,
        state: Option<RunState>,
        after: &str,
        count: u32,
    ) -> Result<Vec<Summary>, Refusal> {
        in_time(async {
            let rows = query(
                "SELECT id, run_id, state, created_ms, updated_ms, brief FROM cellhost_runs
                 WHERE caller = $1 AND ($2 = '' OR state = $2) AND run_id > $3 AND (ended_ms IS NULL OR ended_ms >= $4)
                 ORDER BY run_id LIMIT $5",
            );
            let rows = rows.bind(caller).bind(state.map_or("", RunState::name)).bind(after).bind(self.oldest_kept());
            rows.bind(i64::from(count)).fetch_all(self.database.ready().await?).await?.iter().map(summary).collect()
        })
        .await
    }

    /// Says whether there was such a run.
    pub(super) async fn delete(&self, key: &RunKey) -> Result<bool, Refusal> {
        in_time(async {
            let removal = query("DELETE FROM cellhost_runs WHERE caller = $1 AND run_id = $2")
                .bind(&key.caller)
                .bind(&key.run_id);
            Ok(removal.execute(self.database.ready().await?).await?.rows_affected() > 0)
        })
        .await
    }

    pub(super) async fn check_room(&self, caller: &str) -> Result<(), Refusal> {
        let unfinished: i64 = in_time(async {
            let count = query_scalar(
                "SELECT COUNT(*) FROM cellhost_runs WHERE caller = $1 AND state IN ('running', 'pending')",
            );
            count.bind(caller).fetch_one(self.database.ready().await?).await
        })
        .await?;
        let most = self.options.unfinished_runs;
        if unfinished as usize >= most { Err(Refusal::Exhausted(Limit::CallerRuns(most))) } else { Ok(()) }
    }

    /// Adds a run with its first records. `None` if the key is taken.
    pub(super) async fn create(
        self: &Arc<Self>,
        key: &RunKey,
        (id, source_sha256): (&str, &str),
        records: Vec<u8>,
        standing: Vec<u8>,
    ) -> Result<Option<Lease>, Refusal> {
        let holder = Uuid::new_v4().to_string();
        let is_new = in_time(async {
            let mut transaction = self.database.ready().await?.begin().await?;
            let expired = query("DELETE FROM cellhost_runs WHERE caller = $1 AND run_id = $2 AND ended_ms < $3");
            expired.bind(&key.caller).bind(&key.run_id).bind(self.oldest_kept()).execute(&mut *transaction).await?;
            let run = query(
                "INSERT INTO cellhost_runs
                     (id, caller, run_id, source_sha256, state, created_ms, updated_ms, lease, lease_until_ms, steps, brief, standing)
                 VALUES ($1, $2, $3, $4, 'running', $5, $5, $6, $7, 1, $8, $8) ON CONFLICT DO NOTHING",
            );
            let run = run.bind(id).bind(&key.caller).bind(&key.run_id).bind(source_sha256).bind(now_ms());
            if run.bind(&holder).bind(self.lease_end()).bind(standing).execute(&mut *transaction).await?.rows_affected()
                == 0
            {
                return Ok(false);
            }
            lease::add_step(&mut transaction, id, 1, History { records, output: Vec::new() }).await?;
            transaction.commit().await.map(|()| true)
        });
        Ok(is_new.await?.then(|| Lease::new(self.clone(), id.into(), holder, 1)))
    }

    /// `None` if there is no such run, if it has ended, or if another request holds its lease.
    pub(super) async fn take_lease(self: &Arc<Self>, key: &RunKey) -> Result<Option<Lease>, Refusal> {
        let holder = Uuid::new_v4().to_string();
        let taken = in_time(async {
            let taking = query(
                "UPDATE cellhost_runs SET lease = $1, lease_until_ms = $2
                 WHERE caller = $3 AND run_id = $4 AND ended_ms IS NULL AND lease_until_ms < $5 RETURNING id, steps",
            );
            let taking = taking.bind(&holder).bind(self.lease_end()).bind(&key.caller).bind(&key.run_id).bind(now_ms());
            // SQLite commits only when every row has been read.
            let rows = taking.fetch_all(self.database.ready().await?).await?;
            rows.first().map(|row| Ok((row.try_get("id")?, row.try_get("steps")?))).transpose()
        });
        Ok(taken.await?.map(|(id, steps)| Lease::new(self.clone(), id, holder, steps)))
    }

    fn oldest_kept(&self) -> i64 {
        now_ms() - self.options.retention.as_millis() as i64
    }

    fn lease_end(&self) -> i64 {
        now_ms() + self.options.lease.as_millis() as i64
    }
}

fn now_ms() -> i64 {
    since_1970().as_millis() as i64
}

fn summary(row: &AnyRow) -> sqlx::Result<Summary> {
    use RunState::{Completed, Failed, Pending, Running};
    let (name, id): (String, String) = (row.try_get("state")?, row.try_get("id")?);
    let state = [Running, Pending, Completed, Failed].into_iter().find(|state| state.name() == name);
    let time = |column| row.try_get(column).map(|millis: i64| Duration::from_millis(millis.unsigned_abs()));
    let calls = standing::calls_in_brief(&id, &row.try_get::<Vec<u8>, _>("brief")?);
    Ok(Summary {
        run_id: row.try_get("run_id")?,
        state: state.ok_or_else(|| sqlx::Error::Decode("a run is in an unknown state".into()))?,
        created: time("created_ms")?,
        updated: time("updated_ms")?,
        calls: calls.map_err(|error| sqlx::Error::Decode(error.into()))?,
    })
}

/// Removes the runs whose retention has passed. Queries ignore them even before that.
async fn sweep(ledger: Weak<Ledger>) {
    loop {
        tokio::time::sleep(SWEEP_PERIOD).await;
        let Some(ledger) = ledger.upgrade() else { return };
        let remove_some = || {
            in_time(async {
                let removal = query(
                    "DELETE FROM cellhost_runs WHERE id IN (SELECT id FROM cellhost_runs WHERE ended_ms < $1 LIMIT 1000)",
                );
                Ok(removal.bind(ledger.oldest_kept()).execute(ledger.database.ready().await?).await?.rows_affected())
            })
        };
        while let Ok(1..) = remove_some().await {}
    }
}
