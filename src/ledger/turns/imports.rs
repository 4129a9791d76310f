//! Adds the conversations and token counts that an earlier release kept in Codex. Each is imported once, ever.

use std::{collections::HashSet, time::SystemTime};

use uuid::Uuid;

use super::{
    history::Parts,
    key::{SUFFIX, with_suffix},
    notices,
    rows::{self, Thread},
    store::TurnStore,
    tokens::{self, Tally},
};
use crate::ledger::{
    Owner, Result, SessionKey,
    quota::ROW_BYTES,
    sessions,
    sql::{Row, Transaction, values},
};

/// How many threads one statement asks about.
const BATCH: usize = 200;

pub struct ImportedConversation {
    /// The digest of its caller's name and its key.
    pub digest: String,
    /// The digest of its caller's name, and its key.
    pub listing: Option<(String, String)>,
    pub thread: Thread,
    /// Copies of it that were still to be deleted.
    pub leftovers: Vec<Thread>,
    pub record: Vec<u8>,
    pub history: Vec<u8>,
    pub turns: Vec<ImportedTurn>,
    pub created: SystemTime,
    pub updated: SystemTime,
}

pub struct ImportedTurn {
    pub id: Option<Uuid>,
    /// The requests that started and steered it, each with the digest of its input if that is known.
    pub requests: Vec<(Uuid, String)>,
    pub prompt: String,
    pub ending: Vec<u8>,
    pub began: Option<SystemTime>,
    pub ended: SystemTime,
}

pub enum Imported {
    Before,
    Now,
    /// Another conversation had its key. The older of the two has been given this suffix.
    WithSuffix(String),
}

impl TurnStore {
    /// Those of the threads that have been imported.
    pub async fn imported_among(&self, threads: &[&str]) -> Result<HashSet<String>> {
        let (mut imported, scope) = (HashSet::new(), self.scoped(""));
        for batch in threads.chunks(BATCH) {
            let marks = Vec::from_iter(batch.iter().map(|thread| self.scoped(thread)));
            let places = Vec::from_iter((1..=marks.len()).map(|place| format!("${place}"))).join(", ");
            let find = format!("SELECT run FROM cellhost_imports WHERE run IN ({places})");
            let found = self
                .select(&find, &Vec::from_iter(marks.iter().map(Into::into)), |row| row.get::<String>("run"))
                .await?;
            imported.extend(found.iter().filter_map(|mark| mark.strip_prefix(&scope)).map(String::from));
        }
        Ok(imported)
    }

    /// The counts of several homes add up.
    pub async fn import_tokens(&self, thread: &str, owner_digest: &str, tally: Tally) -> Result<()> {
        let import = |mut transaction: Transaction| async move {
            if self.mark(&mut transaction, thread).await? {
                tokens::add(&mut transaction, &self.scoped(owner_digest), tally).await?;
            }
            transaction.finish(()).await
        };
        self.ledger.database.write(import).await
    }

    pub async fn import(&self, new: &ImportedConversation) -> Result<Imported> {
        let parts = &Parts::of(0, &new.history);
        let import = |mut transaction: Transaction| async move {
            transaction.lock(&self.scoped(&new.digest)).await?;
            if !self.mark(&mut transaction, &new.thread.id).await? {
                return Ok(Imported::Before);
            }
            let (own_suffix, given) = self.make_room(&mut transaction, new).await?;
            self.add_imported(&mut transaction, new, &own_suffix, parts).await?;
            self.signals.commit(transaction, &[notices::TOPIC], given.map_or(Imported::Now, Imported::WithSuffix)).await
        };
        self.ledger.database.write(import).await
    }

    async fn mark(&self, transaction: &mut Transaction, thread: &str) -> sqlx::Result<bool> {
        let mark = "INSERT INTO cellhost_imports (run, owner) VALUES ($1, '(Codex)') ON CONFLICT DO NOTHING";
        Ok(transaction.execute(mark, values![&self.scoped(thread)]).await? > 0)
    }

    /// Returns the suffix of the new conversation, which may be empty, and the suffix that either one was given.
    async fn make_room(
        &self,
        transaction: &mut Transaction,
        new: &ImportedConversation,
    ) -> sqlx::Result<(String, Option<String>)> {
        let id = &self.scoped(&new.digest);
        let is_busy = !rows::unfinished(transaction, id).await?.is_empty();
        let find = "SELECT name, thread, revision, updated_ms FROM cellhost_conversations WHERE id = $1";
        let other = transaction.fetch_first(find, values![id]).await?;
        if other.is_none() && !is_busy {
            return Ok((String::new(), None));
        }
        let mut number = 1;
        while transaction.fetch_first(find, values![&format!("{id}{SUFFIX}{number}")]).await?.is_some() {
            number += 1;
        }
        let suffix = format!("{SUFFIX}{number}");
        match other {
            Some(other) if !is_busy && other.number("updated_ms")? < rows::ms(new.updated) => {
                self.rename(transaction, id, &other, &suffix).await?;
                Ok((String::new(), Some(suffix)))
            }
            _ => Ok((suffix.clone(), Some(suffix))),
        }
    }

    async fn rename(&self, transaction: &mut Transaction, id: &str, row: &Row, suffix: &str) -> sqlx::Result<()> {
        let (new_id, mut name) = (&format!("{id}{suffix}"), row.get::<Vec<u8>>("name")?);
        name.extend(suffix.bytes());
        let rename = "UPDATE cellhost_conversations SET id = $2, name = $3 WHERE id = $1";
        transaction.execute(rename, values![id, new_id, &name[..]]).await?;
        let rename = "UPDATE cellhost_turns SET conversation = $2 WHERE conversation = $1";
        transaction.execute(rename, values![id, new_id]).await?;

        let find = "SELECT requests.* FROM cellhost_requests AS requests JOIN cellhost_turns ON serial = turn
            WHERE conversation = $1 AND is_free = 0";
        for request in transaction.fetch(find, values![new_id]).await? {
            let scoped: String = request.get("id")?;
            let Some(old) = scoped.rsplit('/').next().and_then(|id| id.parse().ok()) else { continue };
            let (turn, input): (String, String) = (request.get("turn")?, request.get("input_sha256")?);
            self.add_request(transaction, with_suffix(old, suffix), &turn, &input).await?;
        }
        let [old, new] = [id, new_id].map(|id| SessionKey::of_conversation(Owner::new("", None), id));
        sessions::copy(transaction, &old, &new).await?;
        sessions::delete(transaction, &old).await?;
        // Hosts may have its thread loaded under the old key.
        let thread = Thread { id: row.get("thread")?, path: String::new() };
        notices::add(transaction, id, &thread, Some(row.number("revision")?)).await.map(drop)
    }

    async fn add_imported(
        &self,
        transaction: &mut Transaction,
        new: &ImportedConversation,
        suffix: &str,
        parts: &Parts,
    ) -> sqlx::Result<()> {
        let id = &(self.scoped(&new.digest) + suffix);
        let listing = new.listing.as_ref().map(|(owner, name)| (self.scoped(owner), format!("{name}{suffix}")));
        let (owner, name) = &listing.unwrap_or_default();
        let mut bytes = parts.bytes();
        for (number, turn) in (1..).zip(&new.turns) {
            let (serial, size) = (&Uuid::new_v4().to_string(), ROW_BYTES + turn.prompt.len() + turn.ending.len());
            let add =
                "INSERT INTO cellhost_turns (serial, id, owner, caller, conversation, number, was_queued, host, saves,
                    last_event, questions, began_ms, ended_ms, bytes, is_asked)
                VALUES ($1, $2, $3, '', $4, $5, 0, '', 0, 1, $6, $7, $8, $9, 1)";
            let turn_id = &turn.id.map(|id| id.to_string()).unwrap_or_default();
            let (began, ended) = (turn.began.map(rows::ms), rows::ms(turn.ended));
            transaction
                .execute(add, values![serial, turn_id, owner, id, number, &[][..], began, ended, size as i64])
                .await?;
            let add = "INSERT INTO cellhost_turn_texts (turn, prompt, request, ending) VALUES ($1, $2, $3, $4)";
            transaction.execute(add, values![serial, turn.prompt.as_bytes(), &[][..], &turn.ending[..]]).await?;
            for (request, input) in &turn.requests {
                // Two homes may each have run a request. The one that keeps the key answers for it.
                if suffix.is_empty() {
                    let take = "DELETE FROM cellhost_requests WHERE id = $1
                        AND (SELECT conversation FROM cellhost_turns WHERE serial = turn) LIKE $2";
                    transaction.execute(take, values![&self.scoped(request), &format!("{id}{SUFFIX}%")]).await?;
                } else {
                    self.add_request(transaction, with_suffix(*request, suffix), serial, input).await?;
                }
                self.add_request(transaction, *request, serial, input).await?;
            }
            bytes += size;
        }
        let add = "INSERT INTO cellhost_conversations
                (id, owner, name, thread, record, revision, bytes, home, expires_ms, created_ms, updated_ms)
            VALUES ($1, $2, $3, $4, $5, 0, $6, $7, $8, $9, $10)";
        let (created, updated) = (rows::ms(new.created), rows::ms(new.updated));
        let row = values![
            id,
            owner,
            name.as_bytes(),
            &new.thread.id,
            &new.record[..],
            bytes as i64,
            &self.home,
            self.expiry(updated),
            created,
            updated
        ];
        transaction.execute(add, row).await?;
        parts.add(transaction, id).await?;
        notices::note_thread(transaction, id, &new.thread).await?;
        for leftover in &new.leftovers {
            if self.mark(transaction, &leftover.id).await? {
                notices::note_thread(transaction, id, leftover).await?;
            }
        }
        notices::discard(transaction, id, &new.thread.id).await.map(drop)
    }
}
