//! The rows of runs. Only the holder of a [`super::Lease`] changes a run, but anyone may end or delete it.

use std::time::Duration;

use uuid::Uuid;

use super::{
    Ledger, Result, now_ms,
    options::Owner,
    sql::{Row, Value, values},
};

/// All but the snapshot, which may be large.
const COLUMNS: &str = "id, owner, caller, run_id, is_named, source_sha256, state, created_ms, updated_ms, steps, brief,
    lease_until_ms, takeovers, needs";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunState {
    Running,
    Pending,
    Completed,
    Failed,
}

impl RunState {
    pub(super) fn name(self) -> &'static str {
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

#[derive(Clone)]
pub struct Run {
    pub id: Uuid,
    pub owner: Owner,
    /// The caller's name for the run, or else its id.
    pub run_id: String,
    pub is_named: bool,
    pub request_digest: String,
    pub state: RunState,
    /// Since 1970.
    pub created: Duration,
    pub updated: Duration,
    pub steps: i64,
    /// Its open calls, for lists.
    pub brief: Vec<u8>,
    /// Where it stood at its latest commit. It is empty in a list.
    pub snapshot: Vec<u8>,
    pub is_leased: bool,
    pub takeovers: i64,
    /// What a host needs in order to carry it on.
    pub needs: String,
}

/// What a run enters the ledger with, besides its first commit.
pub struct NewRun {
    pub id: Uuid,
    pub owner: Owner,
    /// The caller's name for it, and the digest of the request that gave that name.
    pub name: Option<(String, String)>,
    /// It comes from a continuation of an earlier release.
    pub is_import: bool,
}

impl Ledger {
    /// Finds a run by its name or, in any folder, by the id of one that has no name.
    pub async fn find_run(&self, owner: &Owner, run_id: &str) -> Result<Option<Run>> {
        let condition = "((owner = $2 AND run_id = $3) OR (id = $3 AND caller = $4 AND is_named = 0))";
        self.find(condition, values![now_ms(), &owner.key, run_id, &owner.caller]).await
    }

    pub async fn run_with_id(&self, id: Uuid) -> Result<Option<Run>> {
        self.find("id = $2", values![now_ms(), &id.to_string()]).await
    }

    /// A page of one owner's runs in the order of their names or, without an owner, of all runs in that of their ids.
    pub async fn list_runs(
        &self,
        owner: Option<&Owner>,
        state: Option<RunState>,
        after: &str,
        count: u32,
    ) -> Result<Vec<Run>> {
        let order = if owner.is_some() { "run_id" } else { "id" };
        let mut condition = format!("expires_ms > $1 AND {order} > $2");
        let mut values = values![now_ms(), after].to_vec();
        // A condition that is left out, and not just always true, lets the database use its index.
        for (column, value) in [("owner", owner.map(|owner| &*owner.key)), ("state", state.map(RunState::name))] {
            if let Some(value) = value {
                values.push(value.into());
                condition += &format!(" AND {column} = ${}", values.len());
            }
        }
        self.select(&format!("{condition} ORDER BY {order} LIMIT {count}"), &values).await
    }

    /// A page of the runs that this host's folder may carry on now, in the order of their ids.
    pub async fn due_runs(&self, after: Uuid, count: u32) -> Result<Vec<Run>> {
        let prefix = Owner::new("", self.database.folder()).key;
        // The order is by an expression, or the database would read every run by its id.
        let condition = format!(
            "due_ms <= $1 AND lease_until_ms < $1 AND expires_ms > $1 AND owner = $2 || caller AND id || '' > $3
             ORDER BY id || '' LIMIT {count}"
        );
        self.select(&condition, values![now_ms(), &prefix, &after.to_string()]).await
    }

    /// The records of the steps after `after`, joined end to end. `None` if the run has ended or was deleted meanwhile.
    pub async fn records(&self, run: &Run, after: i64) -> Result<Option<Vec<u8>>> {
        let chunks = self.step_column("records", run, after).await?;
        Ok((chunks.len() as i64 == run.steps - after).then(|| chunks.concat()))
    }

    /// The output of each step after `after` that has any.
    pub async fn outputs(&self, run: &Run, after: i64) -> Result<Vec<Vec<u8>>> {
        self.step_column("output", run, after).await
    }

    pub async fn delete_run(&self, run: &Run) -> Result<()> {
        let id = &run.id.to_string();
        self.database
            .write(|mut transaction| async move {
                transaction.execute("DELETE FROM cellhost_runs WHERE id = $1", values![id]).await?;
                transaction.finish(()).await
            })
            .await?;
        self.note_deleted(&run.owner).await;
        Ok(())
    }

    async fn step_column(&self, column: &str, run: &Run, after: i64) -> Result<Vec<Vec<u8>>> {
        if after >= run.steps {
            return Ok(Vec::new());
        }
        let sql = &format!(
            "SELECT {column} FROM cellhost_steps
             WHERE run = $1 AND number > $2 AND number <= $3 AND length({column}) > 0 ORDER BY number"
        );
        let id = &run.id.to_string();
        self.database
            .read(|mut transaction| async move {
                let rows = transaction.fetch(sql, values![id, after, run.steps]).await?;
                transaction.finish(()).await?;
                rows.into_iter().map(|row| row.get(column)).collect()
            })
            .await
    }

    async fn find(&self, condition: &str, values: &[Value<'_>]) -> Result<Option<Run>> {
        let sql = &format!("SELECT {COLUMNS}, standing FROM cellhost_runs WHERE expires_ms > $1 AND {condition}");
        self.database
            .read(|mut transaction| async move {
                let row = transaction.fetch_first(sql, values).await?;
                transaction.finish(()).await?;
                row.map(|row| Ok(Run { snapshot: row.get("standing")?, ..read_run(&row)? })).transpose()
            })
            .await
    }

    async fn select(&self, condition: &str, values: &[Value<'_>]) -> Result<Vec<Run>> {
        let sql = &format!("SELECT {COLUMNS} FROM cellhost_runs WHERE {condition}");
        self.database
            .read(|mut transaction| async move {
                let rows = transaction.fetch(sql, values).await?;
                transaction.finish(rows).await?.iter().map(read_run).collect()
            })
            .await
    }
}

fn read_run(row: &Row) -> sqlx::Result<Run> {
    use RunState::{Completed, Failed, Pending, Running};
    let name: String = row.get("state")?;
    let state = [Running, Pending, Completed, Failed].into_iter().find(|state| state.name() == name);
    let time = |column| row.number(column).map(|millis| Duration::from_millis(millis.unsigned_abs()));
    Ok(Run {
        id: row.get::<String>("id")?.parse().map_err(|error| sqlx::Error::Decode(Box::new(error)))?,
        owner: Owner { caller: row.get("caller")?, key: row.get("owner")? },
        run_id: row.get("run_id")?,
        is_named: row.number("is_named")? != 0,
        request_digest: row.get("source_sha256")?,
        state: state.ok_or_else(|| sqlx::Error::Decode("a run is in an unknown state".into()))?,
        created: time("created_ms")?,
        updated: time("updated_ms")?,
        steps: row.number("steps")?,
        brief: row.get("brief")?,
        snapshot: Vec::new(),
        is_leased: row.number("lease_until_ms")? >= now_ms(),
        takeovers: row.number("takeovers")?,
        needs: row.get("needs")?,
    })
}
