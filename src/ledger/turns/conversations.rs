//! Lists, forks and deletes conversations.

use std::time::SystemTime;

use uuid::Uuid;

use super::{
    history::Parts,
    key::ConversationKey,
    notices::{self, Notice},
    rows::{self, Thread},
    store::TurnStore,
};
use crate::{
    admission::{Caller, Refusal},
    ledger::{
        Owner, Result, SessionKey, millis, now_ms, sessions,
        sql::{Row, Transaction, values},
    },
};

const EXPIRED_AT_ONCE: i64 = 100;

pub struct ListedConversation {
    pub name: String,
    pub created: SystemTime,
    pub updated: SystemTime,
    /// The token of the page that follows it.
    pub token: String,
}

pub struct Fork<'a> {
    pub source: &'a ConversationKey,
    /// The source must still have this thread and, if the copy is of all its turns, this revision.
    pub source_thread: &'a str,
    pub revision: i64,
    pub last_turn: Option<Uuid>,
    pub target: &'a ConversationKey,
    pub thread: &'a Thread,
    pub record: &'a [u8],
    pub history: &'a [u8],
}

impl TurnStore {
    /// Oldest first. `None` if the token is not of this caller's list.
    pub async fn list(&self, caller: &Caller, token: &str, count: u32) -> Result<Option<Vec<ListedConversation>>> {
        let owner = self.owner_id(caller);
        let (created, id) = match token.splitn(3, ' ').collect::<Vec<_>>()[..] {
            [""] => (Ok(-1), ""),
            [of, created, id] if of == mark_of(&owner) && !id.contains('\0') => (created.parse::<i64>(), id),
            _ => return Ok(None),
        };
        let Ok(created) = created else { return Ok(None) };
        let find = "SELECT id, owner, name, created_ms, updated_ms FROM cellhost_conversations
            WHERE owner = $1 AND (created_ms, id) > ($2, $3) ORDER BY created_ms, id LIMIT $4";
        self.select(find, values![&owner, created, id, i64::from(count)], listed).await.map(Some)
    }

    /// Returns false if the source has changed, or if the copy would include an unfinished turn.
    pub async fn fork(&self, fork: &Fork<'_>) -> Result<bool> {
        let Fork { source, target, thread, .. } = fork;
        let parts = &Parts::of(0, fork.history);
        let add = |mut transaction: Transaction| async move {
            transaction.lock((&source.id).min(&target.id)).await?;
            transaction.lock((&source.id).max(&target.id)).await?;
            let is_taken = !rows::unfinished(&mut transaction, &target.id).await?.is_empty();
            let find = "SELECT thread FROM cellhost_conversations WHERE id = $1";
            match transaction.fetch_first(find, values![&target.id]).await? {
                // An earlier attempt took effect, though its answer was lost.
                Some(row) if row.get::<String>("thread")? == thread.id => return Ok(Ok(true)),
                None if !is_taken => {}
                _ => return Ok(Err(Refusal::IdReused("new_conversation"))),
            }
            let Some(last) = last_forked_turn(self, &mut transaction, fork).await? else {
                return Ok(Ok(false));
            };
            self.copy(&mut transaction, fork, last, parts).await?;
            transaction.finish(Ok(true)).await
        };
        let is_made = self.ledger.database.write(add).await??;
        self.ledger.usage.forget(&target.owner);
        Ok(is_made)
    }

    async fn copy(&self, transaction: &mut Transaction, fork: &Fork<'_>, last: i64, parts: &Parts) -> sqlx::Result<()> {
        let (Fork { source, target, thread, record, .. }, now) = (fork, now_ms());
        let turns =
            "INSERT INTO cellhost_turns (serial, id, owner, caller, conversation, number, was_queued, host, saves,
                last_event, questions, began_ms, ended_ms, bytes, is_asked)
            SELECT $3 || number, id, owner, caller, $2, number, was_queued, host, 0, 1, questions,
                began_ms, ended_ms, bytes, is_asked
            FROM cellhost_turns WHERE conversation = $1 AND number <= $4 AND began_ms IS NOT NULL";
        transaction.execute(turns, values![&source.id, &target.id, &thread.id, last]).await?;
        let texts = "INSERT INTO cellhost_turn_texts (turn, prompt, request, ending)
            SELECT $2 || number, prompt, request, ending FROM cellhost_turns JOIN cellhost_turn_texts ON turn = serial
            WHERE conversation = $1 AND number <= $3 AND began_ms IS NOT NULL";
        transaction.execute(texts, values![&source.id, &thread.id, last]).await?;
        let add = "INSERT INTO cellhost_conversations
                (id, owner, name, thread, record, revision, bytes, home, expires_ms, created_ms, updated_ms)
            SELECT $1, $2, $3, $4, $5, 0, $6 + COALESCE(SUM(bytes), 0), $7, $8, $9, $9 FROM cellhost_turns WHERE conversation = $1";
        let (name, bytes) = (target.name.as_bytes(), parts.bytes() as i64);
        let row =
            values![&target.id, &target.owner_id, name, &thread.id, *record, bytes, &self.home, self.expiry(now), now];
        transaction.execute(add, row).await?;
        parts.add(transaction, &target.id).await?;
        let take = "DELETE FROM cellhost_threads WHERE conversation = $1 AND thread = $2";
        transaction.execute(take, values![&source.id, &thread.id]).await?;
        notices::note_thread(transaction, &target.id, thread).await?;
        match source.session().zip(target.session()) {
            Some((from, to)) => sessions::copy(transaction, &from, &to).await,
            None => Ok(()),
        }
    }

    /// `None` if the conversation has an unfinished turn.
    pub async fn delete(&self, key: &ConversationKey) -> Result<Option<Vec<Notice>>> {
        let notices = self.delete_unless_used(&key.id, None).await?;
        self.ledger.note_deleted(&key.owner).await;
        Ok(notices)
    }

    /// Deletes some of the conversations that have expired, and returns how many.
    ///
    /// This host's retention holds for those that it, or a host with the same home, has last changed. The others have
    /// their own expiry, so one host's flags never delete another's conversations.
    pub async fn delete_expired(&self) -> Result<usize> {
        let find = "SELECT id, revision FROM cellhost_conversations
            WHERE ((home IN ($1, '') AND updated_ms <= $2) OR (expires_ms <= $3 AND home <> $1))
            AND id NOT IN (SELECT conversation FROM cellhost_turns WHERE ended_ms IS NULL) LIMIT $4";
        let cutoff = self.retention.map_or(-1, |retention| now_ms() - millis(retention));
        let read = |row: &Row| Ok((row.get::<String>("id")?, row.number("revision")?));
        let mut deleted = 0;
        for (id, revision) in self.select(find, values![&self.home, cutoff, now_ms(), EXPIRED_AT_ONCE], read).await? {
            deleted += usize::from(self.delete_unless_used(&id, Some(revision)).await?.is_some());
            self.ledger.database.note_deletion();
        }
        Ok(deleted)
    }

    async fn delete_unless_used(&self, id: &str, revision: Option<i64>) -> Result<Option<Vec<Notice>>> {
        let delete = |mut transaction: Transaction| async move {
            transaction.lock(id).await?;
            let find = "SELECT 1 FROM cellhost_conversations WHERE id = $1 AND revision <> $2";
            if !rows::unfinished(&mut transaction, id).await?.is_empty()
                || transaction.fetch_first(find, values![id, revision]).await?.is_some()
            {
                return Ok(None);
            }
            transaction.execute("DELETE FROM cellhost_turns WHERE conversation = $1", values![id]).await?;
            sessions::delete(&mut transaction, &SessionKey::of_conversation(Owner::new("", None), id)).await?;
            let notices = notices::discard(&mut transaction, id, "").await?;
            transaction.execute("DELETE FROM cellhost_conversations WHERE id = $1", values![id]).await?;
            self.signals.commit(transaction, &[notices::TOPIC], Some(notices)).await
        };
        self.ledger.database.write(delete).await
    }
}

/// The number of the last turn to copy.
async fn last_forked_turn(
    store: &TurnStore,
    transaction: &mut Transaction,
    fork: &Fork<'_>,
) -> sqlx::Result<Option<i64>> {
    let source = &fork.source.id;
    let is_busy = !rows::unfinished(transaction, source).await?.is_empty();
    let find = "SELECT revision FROM cellhost_conversations WHERE id = $1 AND thread = $2";
    let Some(row) = transaction.fetch_first(find, values![source, fork.source_thread]).await? else { return Ok(None) };
    let Some(turn) = fork.last_turn else {
        return Ok((!is_busy && row.number("revision")? == fork.revision).then_some(i64::MAX));
    };
    // A request that steered a turn stands for that turn.
    let find = "SELECT MAX(number) AS number FROM cellhost_turns WHERE conversation = $1 AND ended_ms IS NOT NULL
        AND (id = $2 OR serial IN (SELECT turn FROM cellhost_requests WHERE cellhost_requests.id = $3))";
    transaction.fetch_one(find, values![source, &turn.to_string(), &store.scoped(turn)]).await?.get("number")
}

fn mark_of(owner: &str) -> &str {
    owner.get(owner.len().saturating_sub(8)..).unwrap_or_default()
}

fn listed(row: &Row) -> sqlx::Result<ListedConversation> {
    let (id, owner, created) = (row.get::<String>("id")?, row.get::<String>("owner")?, row.number("created_ms")?);
    Ok(ListedConversation {
        name: sessions::text(row.get("name")?)?,
        created: rows::time(created),
        updated: rows::time(row.number("updated_ms")?),
        token: format!("{} {created} {id}", mark_of(&owner)),
    })
}
