//! Carries messages to a turn that another host runs, and its replies back.

use std::collections::HashSet;

use cellhost_frames::{Limit, MIB};
use uuid::Uuid;

use super::store::TurnStore;
use crate::{
    admission::Refusal,
    ledger::{
        Result, Signal, now_ms,
        sql::{Transaction, values},
    },
};

/// For each turn. It is more than a turn can have open questions.
const UNANSWERED_MESSAGES: usize = 10_000;
const READ_BYTES: usize = 16 * MIB;

pub struct Letter {
    pub id: String,
    /// The serial of its turn.
    pub turn: String,
    pub message: Vec<u8>,
}

impl TurnStore {
    /// Returns the turn's reply, or `None` if the turn has ended first.
    pub async fn send(&self, turn: &str, message: &[u8]) -> Result<Option<Vec<u8>>> {
        let id = &Uuid::new_v4().to_string();
        let (mut replied, mut saved) = (self.subscribe(id), self.subscribe(turn));
        let send = |mut transaction: Transaction| async move {
            let find =
                "SELECT host, (SELECT COUNT(*) FROM cellhost_messages WHERE turn = $1 AND reply IS NULL) AS waiting
                FROM cellhost_turns WHERE serial = $1 AND ended_ms IS NULL";
            let Some(row) = transaction.fetch_first(find, values![turn]).await? else { return Ok(Ok(false)) };
            if row.number("waiting")? >= UNANSWERED_MESSAGES as i64 {
                return Ok(Err(Refusal::Exhausted(Limit::QueuedRequests(UNANSWERED_MESSAGES))));
            }
            let add = "INSERT INTO cellhost_messages (id, turn, sent_ms, message) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
            transaction.execute(add, values![id, turn, now_ms(), message]).await?;
            self.signals.commit(transaction, &[&row.get::<String>("host")?], Ok(true)).await
        };
        if !self.ledger.database.write(send).await?? {
            return Ok(None);
        }
        loop {
            tokio::select! {
                () = replied.next() => {}
                () = saved.next() => {}
            }
            let find = "SELECT reply FROM cellhost_messages AS messages JOIN cellhost_turns ON serial = turn
                WHERE messages.id = $1 AND (reply IS NOT NULL OR ended_ms IS NULL)";
            match self.select(find, values![id], |row| row.get::<Option<Vec<u8>>>("reply")).await?.pop() {
                Some(None) => {}
                settled => return Ok(settled.flatten()),
            }
        }
    }

    pub fn subscribe_to_messages(&self) -> Signal {
        self.subscribe(&self.host).without_hurry()
    }

    /// The next unanswered messages for this host's turns, oldest first, except for those that it has in hand.
    pub async fn messages(&self, in_hand: &HashSet<String>) -> Result<Vec<Letter>> {
        let read = |mut transaction: Transaction| async move {
            let find =
                "SELECT messages.id, turn FROM cellhost_messages AS messages JOIN cellhost_turns ON serial = turn
                WHERE reply IS NULL AND host = $1 AND ended_ms IS NULL ORDER BY sent_ms";
            let (mut letters, mut bytes) = (Vec::new(), 0);
            for row in transaction.fetch(find, values![&self.host]).await? {
                let (id, find) = (row.get::<String>("id")?, "SELECT message FROM cellhost_messages WHERE id = $1");
                if bytes < READ_BYTES
                    && !in_hand.contains(&id)
                    && let Some(found) = transaction.fetch_first(find, values![&id]).await?
                {
                    let letter = Letter { id, turn: row.get("turn")?, message: found.get("message")? };
                    bytes += letter.message.len();
                    letters.push(letter);
                }
            }
            transaction.finish(letters).await
        };
        self.ledger.database.read(read).await
    }

    pub async fn reply(&self, id: &str, reply: &[u8]) -> Result<()> {
        let reply = |mut transaction: Transaction| async move {
            let note = "UPDATE cellhost_messages SET reply = $2, message = $3 WHERE id = $1";
            transaction.execute(note, values![id, reply, &[][..]]).await?;
            self.signals.commit(transaction, &[id], ()).await
        };
        self.ledger.database.record(reply).await
    }
}
