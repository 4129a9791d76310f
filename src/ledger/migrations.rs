//! Makes or updates the ledger's tables.

use ring::hmac;
use uuid::Uuid;

use super::{
    millis, now_ms,
    options::LedgerOptions,
    sql::{Transaction, values},
};

/// Applied in order, once each. A released migration never changes. A new one may only add, because hosts of earlier
/// releases go on using the tables.
const MIGRATIONS: [(&str, &str); 4] = [
    ("runs", include_str!("1-runs.sql")),
    ("pauses", include_str!("2-pauses.sql")),
    ("finished calls", include_str!("3-finished-calls.sql")),
    ("conversations", include_str!("4-conversations.sql")),
];

/// The last three columns are unused, and are there because version 1 has them.
const VERSIONS_TABLE: &str = "CREATE TABLE IF NOT EXISTS cellhost_migrations (
    version BIGINT PRIMARY KEY, description TEXT NOT NULL,
    success BOOLEAN NOT NULL, checksum BYTEA NOT NULL, execution_time BIGINT NOT NULL)";

/// What tells one ledger from all others.
pub struct Identity {
    pub id: Vec<u8>,
    pub key: hmac::Key,
}

/// `None` if the tables need a migration. It changes nothing, so it works for a role that may not create tables.
pub async fn identity_if_current(mut transaction: Transaction) -> sqlx::Result<Option<Identity>> {
    let find_table = if transaction.is_postgres() {
        "SELECT 1 WHERE to_regclass('cellhost_migrations') IS NOT NULL"
    } else {
        "SELECT 1 FROM sqlite_master WHERE name = 'cellhost_migrations'"
    };
    let has_table = transaction.fetch_first(find_table, &[]).await?.is_some();
    let is_current = has_table && version(&mut transaction).await? >= MIGRATIONS.len() as i64;
    let identity = if is_current { Some(identity(&mut transaction).await?) } else { None };
    transaction.finish(identity).await
}

/// All of it is one transaction, so a migration that fails leaves no change and no lock behind.
pub async fn migrate(mut transaction: Transaction, options: &LedgerOptions) -> sqlx::Result<Identity> {
    if transaction.is_postgres() {
        // The number is "cellhost" in ASCII.
        transaction.run_script("SELECT pg_advisory_xact_lock(7162249995267044212)").await?;
    }
    transaction.run_script(VERSIONS_TABLE).await?;
    let found = version(&mut transaction).await?;
    for (number, (name, sql)) in (1..).zip(MIGRATIONS).filter(|(number, _)| *number > found) {
        transaction.run_script(sql).await?;
        let note = "INSERT INTO cellhost_migrations (version, description, success, checksum, execution_time)
                    VALUES ($1, $2, TRUE, $3, 0)";
        transaction.execute(note, values![number, name, &[][..]]).await?;
    }
    if found < 2 {
        fill_version_2(&mut transaction, options).await?;
    }
    let identity = identity(&mut transaction).await?;
    transaction.finish(identity).await
}

/// A file of version 1 keeps the pages of deleted rows, until it is written anew once.
pub async fn shrink_old_file(mut connection: Transaction) -> sqlx::Result<()> {
    if !connection.is_postgres() && connection.fetch_one("PRAGMA auto_vacuum", &[]).await?.number("auto_vacuum")? == 0 {
        connection.run_script("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").await?;
    }
    connection.finish(()).await
}

/// Version 1 had no expiry in its rows. Theirs counts from now, so that nothing is lost to the upgrade.
async fn fill_version_2(transaction: &mut Transaction, options: &LedgerOptions) -> sqlx::Result<()> {
    let fill = "UPDATE cellhost_runs SET caller = owner,
        expires_ms = CASE WHEN ended_ms IS NULL THEN $1 ELSE $2 END,
        step_bytes = (SELECT COALESCE(SUM(length(records) + length(output)), 0) FROM cellhost_steps WHERE run = id)";
    let [unfinished, ended] = [options.pause_lifetime, options.run_retention].map(|time| now_ms() + millis(time));
    transaction.execute(fill, values![unfinished, ended]).await?;

    let (id, key) = (Uuid::new_v4(), [Uuid::new_v4(), Uuid::new_v4()].map(Uuid::into_bytes).concat());
    let name = "INSERT INTO cellhost_identity (id, key) VALUES ($1, $2)";
    transaction.execute(name, values![&id.as_bytes()[..6], &key[..]]).await.map(drop)
}

async fn version(transaction: &mut Transaction) -> sqlx::Result<i64> {
    let latest = "SELECT COALESCE(MAX(version), 0) AS version FROM cellhost_migrations";
    transaction.fetch_one(latest, &[]).await?.number("version")
}

async fn identity(transaction: &mut Transaction) -> sqlx::Result<Identity> {
    let row = transaction.fetch_one("SELECT id, key FROM cellhost_identity", &[]).await?;
    Ok(Identity { id: row.get("id")?, key: hmac::Key::new(hmac::HMAC_SHA256, &row.get::<Vec<u8>>("key")?) })
}
