//! Reads conversations and turns.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use uuid::Uuid;

use super::{
    key::ConversationKey,
    store::TurnStore,
    tokens::{self, Tally},
};
use crate::{
    admission::Caller,
    ledger::{
        Result,
        sql::{Row, Transaction, Value, values},
    },
};

#[derive(Clone)]
pub struct StoredConversation {
    pub record: Vec<u8>,
    pub revision: i64,
}

/// What a new turn finds.
#[derive(Clone, Default)]
pub struct Standing {
    pub conversation: Option<StoredConversation>,
    /// In order.
    pub unfinished: Vec<StoredTurn>,
    pub tokens: Tally,
}

/// A thread of Codex's, and the path of its history within Codex's home.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Thread {
    pub id: String,
    pub path: String,
}

#[derive(Clone)]
pub struct StoredTurn {
    pub serial: String,
    /// `None` for an imported turn that Codex began by itself.
    pub id: Option<Uuid>,
    pub caller: String,
    pub conversation: String,
    pub number: i64,
    pub is_asked: bool,
    pub was_queued: bool,
    pub host: String,
    pub last_event: u64,
    pub questions: Vec<Uuid>,
    pub next_call: Vec<u8>,
    pub began: Option<SystemTime>,
    pub ended: Option<SystemTime>,
    pub(super) saves: i64,
}

pub struct TurnTexts {
    pub prompt: Vec<u8>,
    pub request: Vec<u8>,
    /// Empty until the turn has ended.
    pub ending: Vec<u8>,
}

impl TurnStore {
    /// The conversation, and its turns that have not ended, in order.
    pub async fn conversation(&self, key: &ConversationKey) -> Result<(Option<StoredConversation>, Vec<StoredTurn>)> {
        let read = |mut transaction: Transaction| async move {
            let turns = unfinished(&mut transaction, &key.id).await?;
            let found = conversation(&mut transaction, key).await?;
            transaction.finish((found, turns)).await
        };
        self.ledger.database.read(read).await
    }

    /// The turn that a request of this caller's has started or steered.
    pub async fn turn_of_request(&self, caller: &Caller, id: Uuid) -> Result<Option<StoredTurn>> {
        let find = "SELECT turns.* FROM cellhost_requests AS requests JOIN cellhost_turns AS turns ON serial = turn
            WHERE requests.id = $1 AND owner = $2";
        Ok(self.select(find, values![&self.scoped(id), &self.owner_id(caller)], turn).await?.pop())
    }

    /// A conversation's turns that have begun and whose number is below `before`, newest first.
    pub async fn turns(&self, key: &ConversationKey, before: i64, count: u32) -> Result<Vec<(StoredTurn, TurnTexts)>> {
        let find = "SELECT * FROM cellhost_turns JOIN cellhost_turn_texts ON turn = serial
            WHERE conversation = $1 AND number < $2 AND began_ms IS NOT NULL ORDER BY number DESC LIMIT $3";
        self.select(find, values![&key.id, before, i64::from(count)], turn_with_texts).await
    }

    /// A conversation's turns whose ending has one of these texts in it.
    pub async fn turns_with(
        &self,
        key: &ConversationKey,
        [one, other]: [&str; 2],
    ) -> Result<Vec<(StoredTurn, TurnTexts)>> {
        let has_text = match self.is_remote() {
            true => "position($2 IN ending) + position($3 IN ending)",
            false => "instr(ending, $2) + instr(ending, $3)",
        };
        let find = format!(
            "SELECT * FROM cellhost_turns JOIN cellhost_turn_texts ON turn = serial
             WHERE conversation = $1 AND began_ms IS NOT NULL AND {has_text} > 0 ORDER BY number"
        );
        self.select(&find, values![&key.id, one.as_bytes(), other.as_bytes()], turn_with_texts).await
    }

    /// The record of a turn's conversation.
    pub async fn record_of(&self, turn: &StoredTurn) -> Result<Option<Vec<u8>>> {
        let find = "SELECT record FROM cellhost_conversations WHERE id = $1";
        Ok(self.select(find, values![&turn.conversation], |row| row.get("record")).await?.pop())
    }

    pub async fn texts(&self, serial: &str) -> Result<Option<TurnTexts>> {
        Ok(self.select("SELECT * FROM cellhost_turn_texts WHERE turn = $1", values![serial], texts).await?.pop())
    }

    pub(super) async fn select<T>(
        &self,
        sql: &str,
        values: &[Value<'_>],
        read: fn(&Row) -> sqlx::Result<T>,
    ) -> Result<Vec<T>> {
        let select = |mut transaction: Transaction| async move {
            let rows = transaction.fetch(sql, values).await?;
            transaction.finish(rows).await?.iter().map(read).collect()
        };
        self.ledger.database.read(select).await
    }
}

impl Standing {
    pub(super) async fn read(
        transaction: &mut Transaction,
        key: &ConversationKey,
        counts_tokens: bool,
    ) -> sqlx::Result<Self> {
        let mut standing = Self::default();
        if key.is_kept() {
            standing.unfinished = unfinished(transaction, &key.id).await?;
            standing.conversation = conversation(transaction, key).await?;
        }
        if counts_tokens {
            standing.tokens = tokens::read(transaction, &key.owner_id).await?;
        }
        Ok(standing)
    }
}

/// Read this before the conversation. If it finds no turn, the conversation is then as the last turn left it.
pub(super) async fn unfinished(transaction: &mut Transaction, conversation: &str) -> sqlx::Result<Vec<StoredTurn>> {
    let find = "SELECT * FROM cellhost_turns WHERE conversation = $1 AND ended_ms IS NULL";
    let rows = transaction.fetch(find, values![conversation]).await?;
    // With ORDER BY, SQLite would walk through all the conversation's turns.
    let mut turns = rows.iter().map(turn).collect::<sqlx::Result<Vec<_>>>()?;
    turns.sort_by_key(|turn| turn.number);
    Ok(turns)
}

/// It also gives a conversation that was imported without its key to the caller that has named it.
async fn conversation(
    transaction: &mut Transaction,
    key: &ConversationKey,
) -> sqlx::Result<Option<StoredConversation>> {
    let find = "SELECT owner, record, revision FROM cellhost_conversations WHERE id = $1";
    let Some(row) = transaction.fetch_first(find, values![&key.id]).await? else { return Ok(None) };
    if row.get::<String>("owner")?.is_empty() {
        let claim = "UPDATE cellhost_turns SET owner = $2 WHERE conversation = $1";
        transaction.execute(claim, values![&key.id, &key.owner_id]).await?;
        let name = "UPDATE cellhost_conversations SET owner = $2, name = $3 WHERE id = $1";
        transaction.execute(name, values![&key.id, &key.owner_id, key.name.as_bytes()]).await?;
    }
    Ok(Some(StoredConversation { record: row.get("record")?, revision: row.number("revision")? }))
}

pub(super) fn turn(row: &Row) -> sqlx::Result<StoredTurn> {
    let questions: Vec<u8> = row.get("questions")?;
    Ok(StoredTurn {
        serial: row.get("serial")?,
        id: row.get::<String>("id")?.parse().ok(),
        caller: row.get("caller")?,
        conversation: row.get("conversation")?,
        number: row.number("number")?,
        is_asked: row.number("is_asked")? != 0,
        was_queued: row.number("was_queued")? != 0,
        host: row.get("host")?,
        last_event: row.number("last_event")? as u64,
        questions: questions.as_chunks().0.iter().copied().map(Uuid::from_bytes).collect(),
        next_call: row.get::<Option<_>>("next_call")?.unwrap_or_default(),
        began: row.get::<Option<i64>>("began_ms")?.map(time),
        ended: row.get::<Option<i64>>("ended_ms")?.map(time),
        saves: row.number("saves")?,
    })
}

fn texts(row: &Row) -> sqlx::Result<TurnTexts> {
    Ok(TurnTexts { prompt: row.get("prompt")?, request: row.get("request")?, ending: row.get("ending")? })
}

fn turn_with_texts(row: &Row) -> sqlx::Result<(StoredTurn, TurnTexts)> {
    Ok((turn(row)?, texts(row)?))
}

pub(super) fn time(ms: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(ms.max(0) as u64)
}

pub(super) fn ms(time: SystemTime) -> i64 {
    crate::ledger::millis(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}
