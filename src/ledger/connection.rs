//! Reaches the ledger's database, which may be down at any time.

use std::{fs::OpenOptions, io::Read, os::unix::fs::OpenOptionsExt, path, time::Duration};

use anyhow::Context;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::{
    AnyPool, ConnectOptions, Connection, Executor, SqlSafeStr,
    any::{AnyPoolOptions, install_default_drivers},
    migrate::{Migration, MigrationType, Migrator},
};
use tokio::sync::OnceCell;
use tracing::warn;

use super::postgres_url;
use crate::admission::Refusal;

/// Applied in order, once each. A released migration never changes.
const MIGRATIONS: [(&str, &str); 1] = [("runs", include_str!("1-runs.sql"))];
const POSTGRES_CONNECTIONS: u32 = 16;
/// The pool tries a refused connection again until this time has passed.
const CONNECT_TIME: Duration = Duration::from_secs(3);
const QUERY_TIME: Duration = Duration::from_secs(15);

pub struct Database {
    pool: AnyPool,
    migrated: OnceCell<()>,
}

impl Database {
    /// It connects at its first use.
    pub fn new(location: &str) -> anyhow::Result<Self> {
        install_default_drivers();
        let options = AnyPoolOptions::new().acquire_timeout(CONNECT_TIME);
        let pool = match location.split_once("://") {
            // The error may quote the URL, and with it a password.
            Some(("postgres" | "postgresql", _)) => options
                .max_connections(POSTGRES_CONNECTIONS)
                .connect_lazy(&postgres_url::for_driver(location)?)
                .ok()
                .context("it is not a valid URL")?,
            Some(_) => anyhow::bail!("expected the name of an SQLite file, or a postgres:// URL"),
            None => {
                // The file holds tool data, so it is made here, for this user alone.
                let file = OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(location);
                let mut start = Vec::new();
                file.and_then(|file| file.take(6).read_to_end(&mut start))
                    .with_context(|| format!("opening {location}"))?;
                anyhow::ensure!(b"SQLite".starts_with(&start), "{location} is not an SQLite database");
                let path = path::absolute(location)?;
                let url = format!("sqlite:{}", percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC));
                // SQLite has one writer at a time, and requests wait more fairly for the pool than for its lock.
                let options = options.max_connections(1).acquire_timeout(QUERY_TIME).test_before_acquire(false);
                options
                    .after_connect(|connection, _| {
                        Box::pin(async { connection.execute("PRAGMA journal_mode = WAL").await.map(drop) })
                    })
                    .connect_lazy(&url)?
            }
        };
        Ok(Self { pool, migrated: OnceCell::new() })
    }

    /// Connects once without the pool, which reports every refused connection as a timeout.
    pub async fn reach(&self) -> sqlx::Result<()> {
        let options = self.pool.connect_options();
        let connected = tokio::time::timeout(QUERY_TIME, options.connect()).await;
        connected.map_err(|_| sqlx::Error::PoolTimedOut)??.close().await
    }

    /// The pool, once the tables are those of this release.
    pub async fn ready(&self) -> sqlx::Result<&AnyPool> {
        let migrate = async || {
            let migrations = (1..).zip(MIGRATIONS).map(|(version, (name, sql))| {
                // Git may have checked the file out with CRLF, which would change its checksum.
                let sql = sqlx::AssertSqlSafe(sql.replace("\r\n", "\n")).into_sql_str();
                Migration::new(version, name.into(), MigrationType::Simple, sql, false)
            });
            let mut migrator = Migrator::with_migrations(migrations.collect());
            migrator.dangerous_set_table_name("cellhost_migrations");
            migrator.run(&self.pool).await
        };
        self.migrated.get_or_try_init(migrate).await?;
        Ok(&self.pool)
    }
}

/// The cause of a failure goes to the log, because it is the operator's business.
pub async fn in_time<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T, Refusal> {
    match tokio::time::timeout(QUERY_TIME, work).await {
        Ok(Ok(done)) => return Ok(done),
        Ok(Err(sqlx::Error::PoolTimedOut)) => warn!("the ledger failed: no connection to its database could be had"),
        Ok(Err(error)) => warn!("the ledger failed: {error}"),
        Err(_) => warn!("the ledger failed: its database did not answer in time"),
    }
    Err(Refusal::LedgerDown)
}
