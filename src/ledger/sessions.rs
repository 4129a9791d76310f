//! The stores of named sessions. Keys are read and written one by one, so a script pays only for those that it uses.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use cellhost_frames::{Limit, store_cost};
use sha2::{Digest, Sha256, digest::Output};

use super::{
    Ledger, Result, millis, now_ms,
    options::{LedgerOptions, Owner},
    sql::{Transaction, Value, values},
};
use crate::admission::Refusal;

/// How many keys one statement takes.
const BATCH: usize = 200;
/// A read puts the expiry off only once this part of the retention has passed, so that most reads write nothing.
const REFRESH_SHARE: i64 = 32;

/// Names a session. The three kinds of name never meet.
#[derive(Debug)]
pub struct SessionKey {
    pub(super) owner: Owner,
    pub(super) id: String,
    /// What its caller knows it by.
    pub name: String,
    /// It is kept until it is deleted.
    is_lasting: bool,
}

impl SessionKey {
    /// A `session_id`.
    pub fn chosen(owner: Owner, name: &str) -> Arc<Self> {
        Arc::new(Self::new(owner, "chosen", name))
    }

    pub fn of_mcp_client(owner: Owner, name: &str) -> Arc<Self> {
        Arc::new(Self::new(owner, "mcp", name))
    }

    /// `id` covers the conversation's caller too, so whoever knows only that can delete the store.
    pub(super) fn of_conversation(owner: Owner, id: &str) -> Arc<Self> {
        Arc::new(Self { owner, is_lasting: true, ..Self::new(Owner::new("", None), "conversation", id) })
    }

    fn new(owner: Owner, kind: &str, name: &str) -> Self {
        let id = hex::encode(Sha256::digest(format!("{kind}\0{}\0{name}", owner.key)));
        Self { owner, id, name: name.into(), is_lasting: false }
    }

    fn retention(&self, options: &LedgerOptions) -> i64 {
        millis(if self.is_lasting { Duration::MAX } else { options.session_retention })
    }
}

#[derive(Clone, Debug)]
pub struct StoreWrites {
    pub session: Arc<SessionKey>,
    /// Keys and their JSON.
    pub entries: Vec<(Arc<str>, Arc<str>)>,
    /// What the script had loaded from those keys. If one has changed since, nothing is saved.
    pub loaded: Vec<(Arc<str>, Option<Arc<str>>)>,
    /// The size limit of the whole store.
    pub most_bytes: usize,
}

impl StoreWrites {
    /// The same writes, whatever has changed.
    pub fn regardless(self) -> Self {
        Self { loaded: Vec::new(), ..self }
    }
}

pub enum Stored {
    NoSession,
    NoKey,
    Json(String),
}

impl Ledger {
    pub async fn load(&self, session: &SessionKey, key: &str) -> Result<Stored> {
        let (id, digest) = (&session.id, &Sha256::digest(key)[..]);
        let read = |mut transaction: Transaction| async move {
            let find = "SELECT expires_ms, json FROM cellhost_sessions
                LEFT JOIN cellhost_store ON session = id AND key_sha256 = $2 WHERE id = $1 AND expires_ms > $3";
            let row = transaction.fetch_first(find, values![id, digest, now_ms()]).await?;
            let row = transaction.finish(row).await?;
            row.map(|row| Ok((row.number("expires_ms")?, row.get::<Option<Vec<u8>>>("json")?.map(text).transpose()?)))
                .transpose()
        };
        let Some((expires, json)) = self.database.read(read).await? else { return Ok(Stored::NoSession) };
        let retention = session.retention(&self.options);
        if expires < now_ms() + retention - retention / REFRESH_SHARE {
            let refresh = |mut transaction: Transaction| async move {
                let refresh = "UPDATE cellhost_sessions SET expires_ms = $1 WHERE id = $2";
                transaction.execute(refresh, values![now_ms() + retention, id]).await?;
                transaction.finish(()).await
            };
            self.database.write(refresh).await?;
        }
        Ok(json.map_or(Stored::NoKey, Stored::Json))
    }

    pub async fn load_all(&self, session: &SessionKey) -> Result<BTreeMap<String, String>> {
        let id = &session.id;
        let read = |mut transaction: Transaction| async move {
            let find = "SELECT key, json FROM cellhost_sessions JOIN cellhost_store ON session = id
                WHERE id = $1 AND expires_ms > $2";
            let rows = transaction.fetch(find, values![id, now_ms()]).await?;
            let rows = transaction.finish(rows).await?;
            rows.into_iter().map(|row| Ok((text(row.get("key")?)?, text(row.get("json")?)?))).collect()
        };
        self.database.read(read).await
    }

    /// Saves all of the writes, or none.
    pub async fn save(&self, writes: &StoreWrites) -> Result<()> {
        self.put(writes, Existing::Replace).await
    }

    /// Saves the entries whose keys are absent.
    pub async fn fill(&self, writes: &StoreWrites) -> Result<()> {
        self.put(writes, Existing::Keep).await
    }

    /// Returns whether there was such a session.
    pub async fn delete_session(&self, session: &SessionKey) -> Result<bool> {
        if !self.exists() {
            return Ok(false);
        }
        let delete = |mut transaction: Transaction| async move {
            let existed = delete(&mut transaction, session).await?;
            transaction.finish(existed).await
        };
        let existed = self.database.write(delete).await?;
        if existed {
            self.note_deleted(&session.owner).await;
        }
        Ok(existed)
    }

    async fn put(&self, writes: &StoreWrites, existing: Existing) -> Result<()> {
        // A conversation's script has no caller who could send it again, so its writes wait for the database.
        let waits = writes.session.is_lasting;
        let exhausted = match self.exhausted_bytes(&writes.session.owner).await {
            Err(Refusal::LedgerDown) if waits => None,
            found => found?,
        };
        let put = |mut transaction: Transaction| async move {
            let grown = put(&mut transaction, &self.options, writes, existing, exhausted).await?;
            if grown.is_ok() { transaction.finish(grown).await } else { Ok(grown) }
        };
        let grown = if waits { self.database.record(put).await } else { self.database.write(put).await }??;
        self.usage.add(&writes.session.owner, grown + super::quota::ROW_BYTES, 0);
        // A value that has been replaced must leave the files too.
        self.database.note_deletion();
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Existing {
    Keep,
    Replace,
}

/// Returns by how much the store has grown. After a refusal, the transaction must not be committed.
pub(super) async fn write(
    transaction: &mut Transaction,
    options: &LedgerOptions,
    writes: &StoreWrites,
    exhausted: Option<Limit>,
) -> sqlx::Result<Result<usize>> {
    put(transaction, options, writes, Existing::Replace, exhausted).await
}

async fn put(
    transaction: &mut Transaction,
    options: &LedgerOptions,
    StoreWrites { session, entries, loaded, most_bytes }: &StoreWrites,
    existing: Existing,
    exhausted: Option<Limit>,
) -> sqlx::Result<Result<usize>> {
    let (id, before) = (&session.id, open(transaction, options, session).await?);
    for batch in loaded.chunks(BATCH) {
        let changed = changed_keys(transaction, id, batch).await?;
        if !changed.is_empty() {
            return Ok(Err(Refusal::StoreChanged(changed)));
        }
    }
    let mut growth = 0;
    for batch in entries.chunks(BATCH) {
        growth += put_batch(transaction, id, batch, existing).await?;
    }
    if growth > 0 && before + growth > *most_bytes as i64 {
        return Ok(Err(Refusal::StoreFull(Limit::Store(*most_bytes))));
    }
    if let Some(limit) = exhausted.filter(|_| growth > 0) {
        return Ok(Err(Refusal::Exhausted(limit)));
    }
    if growth != 0 {
        transaction
            .execute("UPDATE cellhost_sessions SET bytes = $1 WHERE id = $2", values![before + growth, id])
            .await?;
    }
    Ok(Ok(growth.max(0) as usize))
}

/// Returns whether there was such a session.
pub(super) async fn delete(transaction: &mut Transaction, session: &SessionKey) -> sqlx::Result<bool> {
    Ok(transaction.execute("DELETE FROM cellhost_sessions WHERE id = $1", values![&session.id]).await? > 0)
}

/// Gives a session the store of another, in place of its own.
pub(super) async fn copy(transaction: &mut Transaction, from: &SessionKey, to: &SessionKey) -> sqlx::Result<()> {
    delete(transaction, to).await?;
    // The update keeps a script from saving between the two copies.
    transaction.execute("UPDATE cellhost_sessions SET bytes = bytes WHERE id = $1", values![&from.id]).await?;
    let session = "INSERT INTO cellhost_sessions (id, owner, caller, bytes, expires_ms)
        SELECT $2, owner, caller, bytes, expires_ms FROM cellhost_sessions WHERE id = $1";
    transaction.execute(session, values![&from.id, &to.id]).await?;
    let store = "INSERT INTO cellhost_store (session, key_sha256, bytes, key, json)
        SELECT $2, key_sha256, bytes, key, json FROM cellhost_store WHERE session = $1";
    transaction.execute(store, values![&from.id, &to.id]).await.map(drop)
}

/// Makes the session if it is new, and locks it against other writers. Returns the size of its store.
pub(super) async fn open(
    transaction: &mut Transaction,
    options: &LedgerOptions,
    session: &SessionKey,
) -> sqlx::Result<i64> {
    let (id, owner, now) = (&session.id, &session.owner, now_ms());
    transaction.execute("DELETE FROM cellhost_sessions WHERE id = $1 AND expires_ms <= $2", values![id, now]).await?;
    let open = "INSERT INTO cellhost_sessions (id, owner, caller, bytes, expires_ms) VALUES ($1, $2, $3, 0, $4)
        ON CONFLICT (id) DO UPDATE SET expires_ms = $4 RETURNING bytes";
    let row = values![id, &owner.key, &owner.caller, now + session.retention(options)];
    transaction.fetch_one(open, row).await?.number("bytes")
}

async fn changed_keys(
    transaction: &mut Transaction,
    id: &str,
    loaded: &[(Arc<str>, Option<Arc<str>>)],
) -> sqlx::Result<Vec<String>> {
    let digests: Vec<_> = loaded.iter().map(|(key, _)| Sha256::digest(&**key)).collect();
    let (condition, values) = among_keys(id, &digests);
    let rows = transaction.fetch(&format!("SELECT key, json FROM cellhost_store WHERE {condition}"), &values).await?;
    let stored = rows.iter().map(|row| Ok((row.get("key")?, row.get("json")?)));
    let stored: HashMap<Vec<u8>, Vec<u8>> = stored.collect::<sqlx::Result<_>>()?;
    let changed = loaded
        .iter()
        .filter(|(key, json)| stored.get(key.as_bytes()).map(Vec::as_slice) != json.as_deref().map(str::as_bytes));
    Ok(changed.map(|(key, _)| key.to_string()).collect())
}

/// The condition that picks these keys of a session, and its values.
fn among_keys<'a>(id: &'a str, digests: &'a [Output<Sha256>]) -> (String, Vec<Value<'a>>) {
    let places: Vec<_> = (0..digests.len()).map(|index| format!("${}", index + 2)).collect();
    let values = [id.into()].into_iter().chain(digests.iter().map(|digest| Value::Bytes(digest)));
    (format!("session = $1 AND key_sha256 IN ({})", places.join(", ")), values.collect())
}

/// Returns by how much the store has grown.
async fn put_batch(
    transaction: &mut Transaction,
    id: &str,
    entries: &[(Arc<str>, Arc<str>)],
    existing: Existing,
) -> sqlx::Result<i64> {
    let sum = |rows: Vec<super::sql::Row>| rows.iter().map(|row| row.number("bytes")).sum::<sqlx::Result<i64>>();
    let digests: Vec<_> = entries.iter().map(|(key, _)| Sha256::digest(&**key)).collect();
    let mut removed = 0;
    if existing == Existing::Replace {
        let (condition, values) = among_keys(id, &digests);
        let remove = format!("DELETE FROM cellhost_store WHERE {condition} RETURNING bytes");
        removed = sum(transaction.fetch(&remove, &values).await?)?;
    }
    let (mut rows, mut values) = (Vec::new(), vec![Value::from(id)]);
    for ((key, json), digest) in entries.iter().zip(&digests) {
        let at = values.len();
        rows.push(format!("($1, ${}, ${}, ${}, ${})", at + 1, at + 2, at + 3, at + 4));
        values.extend(values![&digest[..], store_cost(key, json) as i64, key.as_bytes(), json.as_bytes()]);
    }
    let insert = format!(
        "INSERT INTO cellhost_store (session, key_sha256, bytes, key, json) VALUES {}
         ON CONFLICT DO NOTHING RETURNING bytes",
        rows.join(", ")
    );
    Ok(sum(transaction.fetch(&insert, &values).await?)? - removed)
}

pub(super) fn text(bytes: Vec<u8>) -> sqlx::Result<String> {
    String::from_utf8(bytes).map_err(|error| sqlx::Error::Decode(Box::new(error.utf8_error())))
}
