//! The connections to the ledger's database.

use std::{
    fs::{DirBuilder, OpenOptions},
    io::Read,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    time::Duration,
};

use anyhow::{Context, ensure};
use sqlx::{
    AssertSqlSafe, ConnectOptions, PgPool, SqlitePool,
    pool::PoolOptions,
    postgres::PgConnectOptions,
    sqlite::{SqliteAutoVacuum, SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous},
};

use super::sql::{Statements, Transaction};

const POSTGRES_CONNECTIONS: u32 = 16;
/// The pool tries a refused connection again until this time has passed.
const CONNECT_TIME: Duration = Duration::from_secs(3);
/// How long a connection that may be stale gets to show that it is alive.
const BEGIN_TIME: Duration = Duration::from_secs(4);
/// A statement gives a lock up early and is tried again, so that it holds no connection while it waits.
const LOCK_TIME: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub enum Pool {
    Sqlite(SqlitePool),
    Postgres(PgPool),
}

impl Pool {
    /// Call this once for a file: closing a file drops every lock that the process has on it, also SQLite's.
    pub fn of_file(path: &Path, makes_folder: bool) -> anyhow::Result<Self> {
        // The file holds tool data, so it is made here, for this user alone.
        if let Some(folder) = path.parent().filter(|_| makes_folder) {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
            made.with_context(|| format!("making {}", folder.display()))?;
        }
        let file = OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path);
        let mut start = Vec::new();
        let read = file.and_then(|file| file.take(6).read_to_end(&mut start));
        read.with_context(|| format!("opening {}", path.display()))?;
        ensure!(b"SQLite".starts_with(&start), "{} is not an SQLite database", path.display());

        let options = SqliteConnectOptions::new()
            .filename(path)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .auto_vacuum(SqliteAutoVacuum::Full)
            .pragma("secure_delete", "ON")
            .busy_timeout(LOCK_TIME);
        Ok(Self::of_sqlite(options))
    }

    pub fn in_memory() -> Self {
        Self::of_sqlite(SqliteConnectOptions::new().in_memory(true).auto_vacuum(SqliteAutoVacuum::Full))
    }

    fn of_sqlite(options: SqliteConnectOptions) -> Self {
        // SQLite has one writer at a time, and requests wait more fairly for the pool than for its lock.
        let pool =
            PoolOptions::new().max_connections(1).test_before_acquire(false).idle_timeout(None).max_lifetime(None);
        // So a wait is usual under load, and not worth a warning for each request.
        let pool = pool.acquire_slow_threshold(crate::plumbing::clock::FOREVER);
        Self::Sqlite(pool.connect_lazy_with(options.disable_statement_logging()))
    }

    pub fn of_postgres(options: &PgConnectOptions) -> Self {
        let pool = PoolOptions::new().max_connections(POSTGRES_CONNECTIONS).acquire_timeout(CONNECT_TIME);
        Self::Postgres(pool.test_before_acquire(false).connect_lazy_with(options.clone()))
    }

    /// PostgreSQL ends a transaction whose host has been silent for `silence`, which frees its locks.
    pub async fn begin(&self, writes: bool, silence: Duration, statements: Statements) -> sqlx::Result<Transaction> {
        match self {
            Self::Sqlite(pool) if writes => pool.begin_with("BEGIN IMMEDIATE").await.map(Transaction::Sqlite),
            Self::Sqlite(pool) => pool.acquire().await.map(Transaction::SqliteReader),
            Self::Postgres(pool) => {
                // Settings for the whole connection would not hold behind a pooler.
                let begin = format!(
                    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {}; \
                     SET LOCAL idle_in_transaction_session_timeout = {}",
                    LOCK_TIME.as_millis(),
                    silence.as_millis().clamp(1, i32::MAX as u128),
                );
                let begun = tokio::time::timeout(BEGIN_TIME, pool.begin_with(AssertSqlSafe(begin))).await;
                Ok(Transaction::Postgres(begun.map_err(std::io::Error::from)??, statements))
            }
        }
    }
}
