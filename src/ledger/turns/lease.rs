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
    rows::{self, StoredConversation, StoredTurn, Thread},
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
const PASSING_TIME: Duration = Duration::from_secs(60 * 60);

pub struct NewTurn<'a> {
    pub serial: &'a str,
    pub id: Uuid,
    /// Set if the id comes from a `request_id`.
    pub input_sha256: Option<&'a str>,
    pub prompt: &'a str,
    /// What another host needs in order to run it, if it is queued.
    pub request: &'a (dyn Fn() -> Vec<u8> + Sync),
    pub counts_tokens: bool,
}

/// What a new turn finds.
#[derive(Clone, Default)]
pub struct Standing {
    pub conversation: Option<StoredConversation>,
    /// In order.
    pub unfinished: Vec<StoredTurn>,
    pub tokens: Tally,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    First,
    InQueue,
}

pub enum Admission<E> {
    Admitted(TurnLease, Standing),
    /// The id has been used for the same input.
    Repeat(StoredTurn),
    Refused(E),
}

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
    /// `decide` may be called more than once. No other turn is admitted to the conversation meanwhile.
    pub async fn admit<E>(
        self: &Arc<Self>,
        key: &ConversationKey,
        new: &NewTurn<'_>,
        decide: impl Fn(&Standing) -> Result<Place, E>,
    ) -> Result<Admission<E>> {
        let (request_id, decide) = (&self.scoped(new.id), &decide);
        let admit = |mut transaction: Transaction| async move {
            transaction.lock(if key.is_kept() { &key.id } else { request_id }).await?;
            let mut standing = standing(&mut transaction, key, new.counts_tokens).await?;
            let find = "SELECT turns.*, input_sha256 FROM cellhost_requests AS requests
                JOIN cellhost_turns AS turns ON serial = turn WHERE requests.id = $1 AND is_free = 0";
            if let Some(row) = transaction.fetch_first(find, values![request_id]).await? {
                let (turn, input) = (rows::turn(&row)?, row.get::<String>("input_sha256")?);
                let found = if turn.serial == new.serial {
                    // An earlier attempt took effect, though its answer was lost.
                    standing.unfinished.retain(|other| other.number < turn.number);
                    Ok(Admission::Admitted(self.lease(&turn, Some(key)), standing))
                } else if input.is_empty() || Some(&*input) == new.input_sha256 {
                    Ok(Admission::Repeat(turn))
                } else {
                    Err(Refusal::IdReused("request_id"))
                };
                return transaction.finish(found).await;
            }
            let admission = match decide(&standing) {
                Ok(place) => Admission::Admitted(
                    self.lease(&self.add(&mut transaction, key, new, place).await?, Some(key)),
                    standing,
                ),
                Err(refusal) => Admission::Refused(refusal),
            };
            transaction.finish(Ok(admission)).await
        };
        self.ledger.database.write(admit).await?
    }

    async fn add(
        &self,
        transaction: &mut Transaction,
        key: &ConversationKey,
        new: &NewTurn<'_>,
        place: Place,
    ) -> sqlx::Result<StoredTurn> {
        let retention = self.ledger.options.run_retention;
        let kept = match new.input_sha256 {
            _ if key.is_kept() => None,
            Some(_) => Some(millis(retention)),
            None => Some(millis(retention.min(PASSING_TIME))),
        };
        let add =
            "INSERT INTO cellhost_turns (serial, id, owner, caller, conversation, number, was_queued, host, saves,
                last_event, questions, began_ms, kept_ms, bytes)
            SELECT $1, $2, $3, $4, $5, COALESCE(MAX(number), 0) + 1, $6, $7, 0, 1, $8, $9, $10, $11
            FROM cellhost_turns WHERE conversation = $5 RETURNING *";
        let (id, is_queued) = (&new.id.to_string(), place == Place::InQueue);
        let row = values![
            new.serial,
            id,
            &key.owner_id,
            &key.owner.caller,
            &key.id,
            i64::from(is_queued),
            &self.host,
            &[][..],
            (!is_queued).then(now_ms),
            kept,
            (ROW_BYTES + new.prompt.len()) as i64,
        ];
        let turn = rows::turn(&transaction.fetch_one(add, row).await?)?;
        let request = if is_queued { (new.request)() } else { Vec::new() };
        let add = "INSERT INTO cellhost_turn_texts (turn, prompt, request, ending) VALUES ($1, $2, $3, $4)";
        transaction.execute(add, values![new.serial, new.prompt.as_bytes(), &request[..], &[][..]]).await?;
        self.add_request(transaction, new.id, new.serial, new.input_sha256.unwrap_or_default()).await?;
        Ok(turn)
    }

    /// Returns false if the id belongs to another turn.
    pub(super) async fn add_request(
        &self,
        transaction: &mut Transaction,
        id: Uuid,
        turn: &str,
        input: &str,
    ) -> sqlx::Result<bool> {
        let add = "INSERT INTO cellhost_requests AS known (id, turn, input_sha256, is_free) VALUES ($1, $2, $3, 0)
            ON CONFLICT (id) DO UPDATE SET turn = $2, input_sha256 = $3, is_free = 0
            WHERE known.is_free = 1 OR known.turn = $2";
        Ok(transaction.execute(add, values![&self.scoped(id), turn, input]).await? > 0)
    }

    /// Call this before Codex gets the input. Returns false if the id is taken, or if the turn has been lost.
    pub async fn note_steer(&self, serial: &str, id: Uuid, input_sha256: &str) -> Result<bool> {
        let note = |mut transaction: Transaction| async move {
            let hold =
                "UPDATE cellhost_turns SET bytes = bytes + $3 WHERE serial = $1 AND host = $2 AND ended_ms IS NULL";
            let is_held = transaction.execute(hold, values![serial, &self.host, ROW_BYTES as i64]).await? > 0;
            let is_noted = is_held && self.add_request(&mut transaction, id, serial, input_sha256).await?;
            transaction.finish(is_noted).await
        };
        self.ledger.database.write(note).await
    }

    /// For input that the model did not get.
    pub async fn forget_steer(&self, serial: &str, id: Uuid) -> Result<()> {
        let forget = |mut transaction: Transaction| async move {
            let forget = "DELETE FROM cellhost_requests WHERE id = $1 AND turn = $2";
            transaction.execute(forget, values![&self.scoped(id), serial]).await?;
            transaction.finish(()).await
        };
        self.ledger.database.record(forget).await
    }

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

    fn lease(self: &Arc<Self>, turn: &StoredTurn, key: Option<&ConversationKey>) -> TurnLease {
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

async fn standing(transaction: &mut Transaction, key: &ConversationKey, counts_tokens: bool) -> sqlx::Result<Standing> {
    let mut standing = Standing::default();
    if key.is_kept() {
        standing.unfinished = rows::unfinished(transaction, &key.id).await?;
        standing.conversation = rows::conversation(transaction, key).await?;
    }
    if counts_tokens {
        standing.tokens = tokens::read(transaction, &key.owner_id).await?;
    }
    Ok(standing)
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
            let standing = standing(&mut transaction, key, counts_tokens).await?;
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
                let find = "SELECT 1 FROM cellhost_turns WHERE serial = $1 AND host = $2 AND saves = $3";
                let found = transaction.fetch_first(find, values![&lease.serial, &store.host, lease.saves + 1]).await?;
                return transaction.finish(found.map(|_| Saved::default())).await;
            };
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
        let update = "UPDATE cellhost_turns SET saves = saves + 1, last_event = $1, questions = $2
            WHERE serial = $3 AND host = $4 AND saves = $5 AND ended_ms IS NULL";
        let last_event = progress.last_event as i64;
        if transaction
            .execute(update, values![last_event, &questions[..], serial, &self.store.host, self.saves])
            .await?
            == 0
        {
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
