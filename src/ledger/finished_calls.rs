//! The calls that a named session's failed scripts have finished.

use super::{
    Ledger, Result, now_ms,
    quota::ROW_BYTES,
    sessions::{self, SessionKey, text},
    sql::{Transaction, values},
};
use crate::admission::Refusal;

impl Ledger {
    pub async fn add_finished_calls(&self, session: &SessionKey, json: &str) -> Result<()> {
        if let Some(limit) = self.exhausted_bytes(&session.owner).await? {
            return Err(Refusal::Exhausted(limit));
        }
        let now = now_ms();
        let add = |mut transaction: Transaction| async move {
            sessions::open(&mut transaction, &self.options, session).await?;
            // A transaction may be repeated, and a call that is there twice could be reused twice.
            let add = "INSERT INTO cellhost_finished_calls (session, created_ms, bytes, json) SELECT $1, $2, $3, $4
                WHERE NOT EXISTS (SELECT 1 FROM cellhost_finished_calls WHERE session = $1 AND created_ms = $2 AND json = $4)";
            transaction.execute(add, values![&session.id, now, json.len() as i64, json.as_bytes()]).await?;
            transaction.finish(()).await
        };
        self.database.write(add).await?;
        self.usage.add(&session.owner, json.len() + 2 * ROW_BYTES, 0);
        Ok(())
    }

    /// Oldest first. `None` if they take more than `most_bytes`.
    pub async fn finished_calls(&self, session: &SessionKey, most_bytes: usize) -> Result<Option<Vec<String>>> {
        if self.finished_bytes(session).await? > most_bytes {
            return Ok(None);
        }
        if !self.exists() {
            return Ok(Some(Vec::new()));
        }
        let read = |mut transaction: Transaction| async move {
            let find = "SELECT json FROM cellhost_finished_calls JOIN cellhost_sessions ON id = session
                WHERE id = $1 AND expires_ms > $2 ORDER BY created_ms";
            let rows = transaction.fetch(find, values![&session.id, now_ms()]).await?;
            transaction.finish(rows).await?.into_iter().map(|row| text(row.get("json")?)).collect()
        };
        self.database.read(read).await.map(Some)
    }

    /// Most sessions have none, and then this only reads.
    pub async fn drop_finished_calls(&self, session: &SessionKey) -> Result<()> {
        if self.finished_bytes(session).await? == 0 {
            return Ok(());
        }
        let delete = |mut transaction: Transaction| async move {
            transaction.execute("DELETE FROM cellhost_finished_calls WHERE session = $1", values![&session.id]).await?;
            transaction.finish(()).await
        };
        self.database.write(delete).await?;
        self.database.note_deletion();
        Ok(())
    }

    async fn finished_bytes(&self, session: &SessionKey) -> Result<usize> {
        if !self.exists() {
            return Ok(0);
        }
        let count = |mut transaction: Transaction| async move {
            let count = "SELECT CAST(COALESCE(SUM(bytes), 0) AS BIGINT) AS bytes FROM cellhost_finished_calls WHERE session = $1";
            let bytes = transaction.fetch_one(count, values![&session.id]).await?.number("bytes")?;
            transaction.finish(bytes as usize).await
        };
        self.database.read(count).await
    }
}
