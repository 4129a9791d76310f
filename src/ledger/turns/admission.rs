//! Lets each request start or steer one turn, once.

use std::sync::Arc;

use uuid::Uuid;

use super::{
    key::ConversationKey,
    lease::{PASSING_TIME, TurnLease},
    rows::{self, Standing, StoredTurn},
    store::TurnStore,
};
use crate::{
    admission::Refusal,
    ledger::{
        Result, millis, now_ms,
        quota::ROW_BYTES,
        sql::{Transaction, values},
    },
};

pub struct NewTurn<'a> {
    pub serial: &'a str,
    pub id: Uuid,
    pub is_asked: bool,
    /// Set if the id comes from a `request_id`.
    pub input_sha256: Option<&'a str>,
    pub prompt: &'a str,
    /// What another host needs in order to run it, if it is queued.
    pub request: &'a (dyn Fn() -> Vec<u8> + Sync),
    pub counts_tokens: bool,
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
            let mut standing = Standing::read(&mut transaction, key, new.counts_tokens).await?;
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
        let admission = self.ledger.database.write(admit).await??;
        if let Admission::Admitted(..) = admission {
            self.ledger.usage.add(&key.owner, new.prompt.len(), 0);
        }
        Ok(admission)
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
                last_event, questions, began_ms, kept_ms, bytes, is_asked)
            SELECT $1, $2, $3, $4, $5, COALESCE(MAX(number), 0) + 1, $6, $7, 0, 1, $8, $9, $10, $11, $12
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
            i64::from(new.is_asked),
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
    pub async fn note_steer(&self, key: &ConversationKey, serial: &str, id: Uuid, input_sha256: &str) -> Result<bool> {
        let note = |mut transaction: Transaction| async move {
            // An admission may be about to give the same id a turn of its own.
            transaction.lock(if key.is_kept() { &key.id } else { serial }).await?;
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
}
