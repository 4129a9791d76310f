//! The bytes of Codex's history file. The file only grows, so each save adds a part.

use cellhost_frames::MIB;

use super::{key::ConversationKey, store::TurnStore};
use crate::ledger::{
    Result,
    packing::{pack, unpack},
    sql::{Transaction, values},
};

/// The most that one row holds, and about as much as one read returns.
const PART_BYTES: usize = 4 * MIB;

/// Packed parts, each with its place in the file.
#[derive(Default)]
pub(super) struct Parts(Vec<(i64, Vec<u8>)>);

impl Parts {
    pub fn of(start: u64, bytes: &[u8]) -> Self {
        let starts = (start as i64..).step_by(PART_BYTES);
        Self(starts.zip(bytes.chunks(PART_BYTES).map(pack)).collect())
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(_, packed)| packed.len()).sum()
    }

    pub async fn add(&self, transaction: &mut Transaction, conversation: &str) -> sqlx::Result<()> {
        for (start, packed) in &self.0 {
            let add = "INSERT INTO cellhost_history (conversation, start, packed) VALUES ($1, $2, $3)";
            transaction.execute(add, values![conversation, *start, &packed[..]]).await?;
        }
        Ok(())
    }
}

pub(super) async fn clear(transaction: &mut Transaction, conversation: &str) -> sqlx::Result<()> {
    let refund = "UPDATE cellhost_conversations SET bytes = bytes
        - (SELECT COALESCE(SUM(length(packed)), 0) FROM cellhost_history WHERE conversation = $1) WHERE id = $1";
    transaction.execute(refund, values![conversation]).await?;
    transaction.execute("DELETE FROM cellhost_history WHERE conversation = $1", values![conversation]).await.map(drop)
}

impl TurnStore {
    /// The bytes that follow the `start` bytes which earlier calls have returned. They are empty at the end. `None`
    /// if the conversation no longer has this thread.
    pub async fn history(&self, key: &ConversationKey, thread: &str, start: u64) -> Result<Option<Vec<u8>>> {
        let find = "SELECT packed FROM cellhost_conversations
            LEFT JOIN cellhost_history ON conversation = id AND start >= $3 AND start < $4
            WHERE id = $1 AND thread = $2 ORDER BY start";
        let read = |mut transaction: Transaction| async move {
            let rows = transaction
                .fetch(find, values![&key.id, thread, start as i64, start as i64 + PART_BYTES as i64])
                .await?;
            let (rows, mut bytes) = (transaction.finish(rows).await?, Vec::new());
            for row in &rows {
                if let Some(packed) = row.get::<Option<Vec<u8>>>("packed")? {
                    unpack(&packed, &mut bytes)?;
                }
            }
            Ok((!rows.is_empty()).then_some(bytes))
        };
        self.ledger.database.read(read).await
    }
}
