//! The right to run a turn. A conversation's oldest unfinished turn has the conversation.
//!
//! Every save checks that the turn is still its host's, so a host that has lost it can change and send nothing.

use std::{sync::Arc, time::Duration};

use uuid::Uuid;

use super::{
    events::Events,
    history::{self, Parts},
    key::ConversationKey,
    notices::{self, Notice},
    rows::{self, Standing, StoredTurn, Thread},
    store::TurnStore,
    tokens::{self, Tally},
};
use crate::{
    admission::Refusal,
    ledger::{
        Result, millis, now_ms,
        packing::pack,
        quota::ROW_BYTES,
        sql::{Transaction, values},
    },
};

/// How long a turn is kept that no later request can repeat or list.
pub(super) const PASSING_TIME: Duration = Duration::from_secs(60 * 60);

pub struct TurnLease {
    store: Arc<TurnStore>,
    serial: String,
    conversation: String,
    /// It is unknown for a turn that this host only ends.
    key: Option<ConversationKey>,
    pub number: i64,
    saves: i64,
    /// The size of the history that has been saved but is not yet counted in the conversation's row.
    history_bytes: usize,
}

/// What a turn has done since its previous save.
#[derive(Default)]
pub struct Progress {
    pub events: Events,
    pub last_event: u64,
    /// The saved batches that end before this event are removed first.
    pub keeps_events_from: u64,
    pub questions: Vec<Uuid>,
    pub next_call: Vec<u8>,
    /// Another host has a reader, and must hear of this save.
    pub is_watched: bool,
    /// Set if the conversation is new or has changed.
    pub record: Option<Vec<u8>>,
    /// Set, with the record, if the conversation has a new thread. Its history then starts again.
    pub thread: Option<Thread>,
    /// Bytes of the history file, and their place in it.
    pub history: (u64, Vec<u8>),
    pub tokens: Option<Tally>,
    pub end: Option<End>,
}

pub struct End {
    pub ending: Vec<u8>,
    /// Codex may have got the turn. Only then is it listed.
    pub has_begun: bool,
    /// Nothing ran, and the request may be sent again.
    pub frees_request: bool,
    /// The conversation gets a new revision.
    pub had_thread: bool,
}

#[derive(Default)]
pub struct Saved {
    pub tokens: Option<Tally>,
    /// For the threads that the conversation has given up.
    pub notices: Vec<Notice>,
}

impl TurnStore {
    /// Takes a turn from a host that has lost its lease. `None` if the turn has changed since it was read.
    pub async fn take_over(
        self: &Arc<Self>,
        turn: &StoredTurn,
        key: Option<&ConversationKey>,
    ) -> Result<Option<TurnLease>> {
        let take = |mut transaction: Transaction| async move {
            let take = "UPDATE cellhost_turns SET host = $1 WHERE serial = $2 AND host = $3 AND saves = $4 AND ended_ms IS NULL
                AND (host = $1 OR NOT EXISTS (SELECT 1 FROM cellhost_hosts WHERE cellhost_hosts.id = host AND lease_until_ms >= $5))";
            let rows =
                transaction.execute(take, values![&self.host, &turn.serial, &turn.host, turn.saves, now_ms()]).await?;
            // Messages may be waiting for the turn.
            self.signals.commit(transaction, &[&self.host], rows > 0).await
        };
        Ok(self.ledger.database.write(take).await?.then(|| self.lease(turn, key)))
    }

    pub(super) fn lease(self: &Arc<Self>, turn: &StoredTurn, key: Option<&ConversationKey>) -> TurnLease {
        TurnLease {
            store: self.clone(),
            serial: turn.serial.clone(),
            conversation: turn.conversation.clone(),
            key: key.cloned(),
            number: turn.number,
            saves: turn.saves,
            history_bytes: 0,
        }
    }
}

impl TurnLease {
    /// Whether a queued turn is the first in its conversation. Fails with [`Refusal::RunBusy`] if it has been lost.
    pub async fn is_first(&self) -> Result<bool> {
        let read = |mut transaction: Transaction| async move {
            let turns = rows::unfinished(&mut transaction, &self.conversation).await?;
            transaction.finish(turns).await
        };
        let turns = self.store.ledger.database.read(read).await?;
        let place = turns.iter().position(|turn| turn.serial == self.serial && turn.host == self.store.host);
        Ok(place.ok_or(Refusal::RunBusy)? == 0)
    }

    /// Begins a queued turn that is the first.
    pub async fn leave_queue(&mut self, key: &ConversationKey, counts_tokens: bool) -> Result<Standing> {
        let lease = &*self;
        let begin = |mut transaction: Transaction| async move {
            let begin = "UPDATE cellhost_turns SET began_ms = $1, saves = $2 WHERE serial = $3 AND host = $4 AND ended_ms IS NULL";
            if transaction.execute(begin, values![now_ms(), lease.saves + 1, &lease.serial, &lease.store.host]).await?
                == 0
            {
                return Ok(None);
            }
            let standing = Standing::read(&mut transaction, key, counts_tokens).await?;
            transaction.finish(Some(standing)).await
        };
        let standing = self.store.ledger.database.record(begin).await?.ok_or(Refusal::RunBusy)?;
        self.saves += 1;
        Ok(standing)
    }

    /// Leaves a queued turn to another host.
    pub async fn hand_over(&self) -> Result<()> {
        let hand_over = |mut transaction: Transaction| async move {
            let free = "UPDATE cellhost_turns SET host = '' WHERE serial = $1 AND host = $2";
            transaction.execute(free, values![&self.serial, &self.store.host]).await?;
            transaction.finish(()).await
        };
        self.store.ledger.database.write(hand_over).await
    }

    /// Fails with [`Refusal::RunBusy`] if the turn has been lost.
    pub async fn save(&mut self, progress: &Progress) -> Result<Saved> {
        let events = if progress.events.lines.is_empty() { Vec::new() } else { pack(&progress.events.lines) };
        let (lease, parts, events) = (&*self, &Parts::of(progress.history.0, &progress.history.1), &events);
        let store = &*lease.store;
        let save = |mut transaction: Transaction| async move {
            let Some(saved) = lease.apply(&mut transaction, progress, parts, events).await? else {
                // An earlier attempt may have taken effect, though its answer was lost.
                let find = "SELECT 1 FROM cellhost_turns WHERE serial = $1 AND host = $2 AND saves = $3
                    AND ($4 = 0 OR ended_ms IS NOT NULL)";
                let row = values![&lease.serial, &store.host, lease.saves + 1, i64::from(progress.end.is_some())];
                let found = transaction.fetch_first(find, row).await?;
                return transaction.finish(found.map(|_| Saved::default())).await;
            };
            if !progress.is_watched && progress.end.is_none() && saved.notices.is_empty() {
                return transaction.finish(Some(saved)).await;
            }
            let mut topics = vec![&*lease.serial];
            topics.extend(progress.end.is_some().then_some(&*lease.conversation));
            topics.extend((!saved.notices.is_empty()).then_some(notices::TOPIC));
            store.signals.commit(transaction, &topics, Some(saved)).await
        };
        let saved = store.ledger.database.record(save).await?.ok_or(Refusal::RunBusy)?;
        if let Some(key) = &self.key {
            let ending = progress.end.as_ref().map_or(0, |end| ROW_BYTES + end.ending.len());
            store.ledger.usage.add(&key.owner, parts.bytes() + events.len() + ending, 0);
        }
        if !saved.notices.is_empty() {
            store.ledger.database.note_deletion();
        }
        self.history_bytes += parts.bytes();
        self.saves += 1;
        Ok(saved)
    }

    /// `None` if the turn has been lost, or has this save already.
    async fn apply(
        &self,
        transaction: &mut Transaction,
        progress: &Progress,
        parts: &Parts,
        events: &[u8],
    ) -> sqlx::Result<Option<Saved>> {
        let (serial, conversation, mut saved) = (&self.serial, &self.conversation, Saved::default());
        let questions = Vec::from_iter(progress.questions.iter().flat_map(|id| id.into_bytes()));
        let update = "UPDATE cellhost_turns SET saves = saves + 1, last_event = $1, questions = $2, next_call = $6
            WHERE serial = $3 AND host = $4 AND saves = $5 AND ended_ms IS NULL";
        let last_event = progress.last_event as i64;
        let row = values![last_event, &questions[..], serial, &self.store.host, self.saves, &progress.next_call[..]];
        if transaction.execute(update, row).await? == 0 {
            return Ok(None);
        }
        if progress.keeps_events_from > 0 {
            let remove = "DELETE FROM cellhost_events WHERE turn = $1 AND last_event < $2";
            transaction.execute(remove, values![serial, progress.keeps_events_from as i64]).await?;
        }
        if !events.is_empty() {
            let add = "INSERT INTO cellhost_events (turn, first_event, last_event, packed) VALUES ($1, $2, $3, $4)";
            transaction.execute(add, values![serial, progress.events.first as i64, last_event, events]).await?;
        }
        if let Some((record, key)) = progress.record.as_ref().zip(self.key.as_ref()) {
            saved.notices = self.save_record(transaction, key, record, progress.thread.as_ref()).await?;
        }
        parts.add(transaction, conversation).await?;
        if let Some(end) = &progress.end {
            self.end(transaction, end, self.history_bytes + parts.bytes()).await?;
        }
        // This comes last, because it locks a row that all the caller's turns write.
        if let Some((more, key)) = progress.tokens.zip(self.key.as_ref()) {
            saved.tokens = Some(tokens::add(transaction, &key.owner_id, more).await?);
        }
        Ok(Some(saved))
    }

    async fn save_record(
        &self,
        transaction: &mut Transaction,
        key: &ConversationKey,
        record: &[u8],
        thread: Option<&Thread>,
    ) -> sqlx::Result<Vec<Notice>> {
        let Some(thread) = thread else {
            let change = "UPDATE cellhost_conversations SET record = $2 WHERE id = $1";
            return transaction.execute(change, values![&key.id, record]).await.map(|_| Vec::new());
        };
        let put = "INSERT INTO cellhost_conversations
                (id, owner, name, thread, record, revision, bytes, home, expires_ms, created_ms, updated_ms)
            VALUES ($1, $2, $3, $4, $5, 0, 0, $6, $7, $8, $8) ON CONFLICT (id) DO UPDATE SET thread = $4, record = $5";
        let (store, now) = (&self.store, now_ms());
        let row = values![
            &key.id,
            &key.owner_id,
            key.name.as_bytes(),
            &thread.id,
            record,
            &store.home,
            store.expiry(now),
            now
        ];
        transaction.execute(put, row).await?;
        history::clear(transaction, &key.id).await?;
        notices::note_thread(transaction, &key.id, thread).await?;
        notices::discard(transaction, &key.id, &thread.id).await
    }

    async fn end(&self, transaction: &mut Transaction, end: &End, history_bytes: usize) -> sqlx::Result<()> {
        let (store, serial, now) = (&self.store, &self.serial, now_ms());
        // A turn that leaves no trace in a conversation must not wait for one to be deleted.
        let finish = "UPDATE cellhost_turns SET ended_ms = $2, began_ms = CASE WHEN $3 = 1 THEN began_ms END,
                expires_ms = $2 + CASE WHEN $4 = 1 THEN $5
                    WHEN kept_ms IS NOT NULL OR EXISTS (SELECT 1 FROM cellhost_conversations AS known WHERE known.id = conversation)
                    THEN kept_ms ELSE $6 END,
                bytes = bytes + $7 + (SELECT COALESCE(SUM(length(packed)), 0) FROM cellhost_events WHERE turn = $1)
            WHERE serial = $1 RETURNING CASE WHEN expires_ms IS NULL THEN bytes ELSE 0 END AS lasting_bytes";
        let retention = store.ledger.options.run_retention;
        let row = values![
            serial,
            now,
            i64::from(end.has_begun),
            i64::from(end.frees_request),
            millis(retention.min(PASSING_TIME)),
            millis(retention),
            end.ending.len() as i64,
        ];
        let bytes = transaction.fetch_one(finish, row).await?.number("lasting_bytes")? + history_bytes as i64;
        let note = "UPDATE cellhost_turn_texts SET ending = $2, request = $3 WHERE turn = $1";
        transaction.execute(note, values![serial, &end.ending[..], &[][..]]).await?;
        transaction.execute("DELETE FROM cellhost_messages WHERE turn = $1", values![serial]).await?;
        if end.frees_request {
            transaction.execute("UPDATE cellhost_requests SET is_free = 1 WHERE turn = $1", values![serial]).await?;
        }
        if end.had_thread {
            let advance = "UPDATE cellhost_conversations
                SET bytes = bytes + $2, revision = revision + 1, updated_ms = $3, home = $4, expires_ms = $5 WHERE id = $1";
            transaction
                .execute(advance, values![&self.conversation, bytes, now, &store.home, store.expiry(now)])
                .await?;
        } else if bytes > 0 {
            let count = "UPDATE cellhost_conversations SET bytes = bytes + $2 WHERE id = $1";
            transaction.execute(count, values![&self.conversation, bytes]).await?;
        }
        Ok(())
    }
}
