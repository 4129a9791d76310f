//! Tells every host, also one that is down, which threads to unload or delete.

use std::time::Duration;

use super::{key::ConversationKey, rows::Thread, store::TurnStore};
use crate::ledger::{
    Result, Signal, millis, now_ms,
    sql::{Row, Transaction, values},
};

pub(super) const TOPIC: &str = "notices";
const UNLOADING_TIME: Duration = Duration::from_secs(60 * 60);
/// How long a host may have been down and still learns what to delete.
const DELETING_TIME: Duration = Duration::from_secs(366 * 24 * 60 * 60);
const PAGE_SIZE: i64 = 500;

#[derive(Clone)]
pub struct Notice {
    pub number: i64,
    pub conversation: String,
    pub thread: Thread,
    /// If this is set, the thread is only unloaded, and not if it has had a turn since this revision.
    pub revision: Option<i64>,
}

impl TurnStore {
    pub fn subscribe_to_notices(&self) -> Signal {
        self.subscribe(TOPIC).without_hurry()
    }

    /// The next notices after the one with this number.
    pub async fn notices(&self, after: i64) -> Result<Vec<Notice>> {
        let find = "SELECT * FROM cellhost_notices WHERE number > $1 AND conversation LIKE $2 ORDER BY number LIMIT $3";
        self.select(find, values![after, &self.scoped('%'), PAGE_SIZE], notice).await
    }

    pub async fn ask_to_unload(&self, key: &ConversationKey, thread: &Thread, revision: i64) -> Result<()> {
        let ask = |mut transaction: Transaction| async move {
            add(&mut transaction, &key.id, thread, Some(revision)).await?;
            self.signals.commit(transaction, &[TOPIC], ()).await
        };
        self.ledger.database.write(ask).await
    }

    /// Call this before a copy of a conversation's history is written. Unless the copy becomes a conversation's
    /// thread, it is then deleted when this conversation next changes its thread or is deleted.
    pub async fn note_copy(&self, key: &ConversationKey, thread: &Thread) -> Result<()> {
        let note = |mut transaction: Transaction| async move {
            note_thread(&mut transaction, &key.id, thread).await?;
            transaction.finish(()).await
        };
        self.ledger.database.write(note).await
    }
}

pub(super) async fn note_thread(
    transaction: &mut Transaction,
    conversation: &str,
    thread: &Thread,
) -> sqlx::Result<()> {
    let note = "INSERT INTO cellhost_threads (conversation, thread, path)
        SELECT id, $2, $3 FROM cellhost_conversations WHERE id = $1 ON CONFLICT DO NOTHING";
    transaction.execute(note, values![conversation, &thread.id, &thread.path]).await.map(drop)
}

/// Has all of a conversation's threads deleted, except the one with the id `kept`.
pub(super) async fn discard(
    transaction: &mut Transaction,
    conversation: &str,
    kept: &str,
) -> sqlx::Result<Vec<Notice>> {
    let take = "DELETE FROM cellhost_threads WHERE conversation = $1 AND thread <> $2 RETURNING thread, path";
    let mut notices = Vec::new();
    for row in transaction.fetch(take, values![conversation, kept]).await? {
        notices.push(add(transaction, conversation, &thread(&row)?, None).await?);
    }
    Ok(notices)
}

pub(super) async fn add(
    transaction: &mut Transaction,
    conversation: &str,
    thread: &Thread,
    revision: Option<i64>,
) -> sqlx::Result<Notice> {
    // Notices must be committed in the order of their numbers, or a reader could skip one.
    transaction.lock(TOPIC).await?;
    let add = "INSERT INTO cellhost_notices (number, conversation, thread, path, revision, expires_ms)
        SELECT COALESCE(MAX(number), 0) + 1, $1, $2, $3, $4, $5 FROM cellhost_notices RETURNING *";
    let expires = now_ms() + millis(if revision.is_some() { UNLOADING_TIME } else { DELETING_TIME });
    notice(&transaction.fetch_one(add, values![conversation, &thread.id, &thread.path, revision, expires]).await?)
}

fn thread(row: &Row) -> sqlx::Result<Thread> {
    Ok(Thread { id: row.get("thread")?, path: row.get("path")? })
}

fn notice(row: &Row) -> sqlx::Result<Notice> {
    Ok(Notice {
        number: row.number("number")?,
        conversation: row.get("conversation")?,
        thread: thread(row)?,
        revision: row.get("revision")?,
    })
}
