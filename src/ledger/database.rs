//! Runs transactions on a database that may be locked, down or replaced at any time.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::bail;
use parking_lot::Mutex;
use sqlx::{ConnectOptions, Connection};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::{
    location::Place,
    migrations::{self, Identity},
    options::LedgerOptions,
    pool::Pool,
    sql::{Statements, Transaction},
};
use crate::{admission::Refusal, plumbing::last_warning::LastWarning};

const TRANSACTION_TIME: Duration = Duration::from_secs(30);
const MIGRATION_TIME: Duration = Duration::from_secs(10 * 60);
/// How long a request waits for a database that is locked.
const LOCKED_TIME: Duration = Duration::from_secs(30);
/// How long a host holds on to the record of something that has happened, whatever is wrong with the database.
const RECORDING_TIME: Duration = Duration::from_secs(5 * 60);
const RETRY_PAUSES: std::ops::RangeInclusive<Duration> = Duration::from_millis(5)..=Duration::from_millis(200);
/// The same trouble is logged at most this often.
const WARNING_PERIOD: Duration = Duration::from_secs(60);

pub struct Database {
    place: Place,
    options: LedgerOptions,
    pool: Mutex<Option<Pool>>,
    identity: OnceLock<Identity>,
    /// Cancelled once the tables are ready.
    pub opened: CancellationToken,
    closing: CancellationToken,
    /// SQLite's log may hold rows that have been deleted.
    needs_scrub: AtomicBool,
    /// Set while PostgreSQL's notifications arrive, which shows that no pooler swaps the connections.
    pub is_direct: AtomicBool,
    last_warning: LastWarning,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Read,
    Write,
    Record,
    Migrate,
}

impl Database {
    pub fn new(options: &LedgerOptions, closing: CancellationToken) -> anyhow::Result<Self> {
        let (pool, identity, opened, needs_scrub, is_direct, last_warning) = Default::default();
        let place = options.location.resolve()?;
        Ok(Self {
            place,
            options: options.clone(),
            pool,
            identity,
            opened,
            closing,
            needs_scrub,
            is_direct,
            last_warning,
        })
    }

    pub fn folder(&self) -> Option<&str> {
        if let Place::File { folder, .. } = &self.place { folder.as_deref() } else { None }
    }

    pub fn is_file(&self) -> bool {
        matches!(self.place, Place::File { .. })
    }

    pub fn postgres(&self) -> Option<sqlx::PgPool> {
        let pool = matches!(self.place, Place::Postgres(_)).then(|| self.pool());
        if let Some(Ok(Pool::Postgres(pool))) = pool { Some(pool) } else { None }
    }

    pub fn exists(&self) -> bool {
        match &self.place {
            Place::File { path, .. } => self.opened.is_cancelled() || path.exists(),
            Place::Postgres(_) | Place::Memory => true,
            Place::Nowhere(_) => false,
        }
    }

    pub fn why_there_is_none(&self) -> Option<Refusal> {
        if let Place::Nowhere(reason) = &self.place { Some(Refusal::NoLedger(reason.clone())) } else { None }
    }

    pub fn describe(&self) -> String {
        match &self.place {
            Place::File { path, .. } => path.display().to_string(),
            Place::Postgres(options) => format!("PostgreSQL at {}:{}", options.get_host(), options.get_port()),
            Place::Memory | Place::Nowhere(_) => "none".into(),
        }
    }

    pub fn prepare_file(&self) -> anyhow::Result<()> {
        if self.is_file() { self.pool().map(drop) } else { Ok(()) }
    }

    pub async fn check(&self) -> anyhow::Result<()> {
        self.pool()?;
        // The pool would report a refused connection as a timeout.
        if let Place::Postgres(options) = &self.place {
            let connected = tokio::time::timeout(TRANSACTION_TIME, options.connect()).await?;
            connected.map_err(without_causes)?.close().await?;
        }
        self.open().await.map(drop).map_err(without_causes)
    }

    /// Opens the database, if this is its first use.
    pub async fn identity(&self) -> Result<&Identity, Refusal> {
        if let Some(identity) = self.identity.get() {
            return Ok(identity);
        }
        if let Some(refusal) = self.why_there_is_none() {
            return Err(refusal);
        }
        if let Err(error) = self.pool() {
            self.warn(format!("{error:#}"));
            return Err(Refusal::NoLedger(format!("its file cannot be opened ({})", root_cause(&error))));
        }
        Box::pin(self.open()).await.map_err(|error| self.refusal(&error))
    }

    /// `work` gets a transaction, and may be called again if that fails.
    pub async fn read<T, F>(&self, work: impl Fn(Transaction) -> F) -> Result<T, Refusal>
    where
        F: Future<Output = sqlx::Result<T>>,
    {
        self.run(Purpose::Read, work).await
    }

    /// `work` may be called again even after its commit took effect, so it must be safe to repeat.
    pub async fn write<T, F>(&self, work: impl Fn(Transaction) -> F) -> Result<T, Refusal>
    where
        F: Future<Output = sqlx::Result<T>>,
    {
        self.run(Purpose::Write, work).await
    }

    /// As [`Self::write`], for what would be lost if this gave up.
    pub async fn record<T, F>(&self, work: impl Fn(Transaction) -> F) -> Result<T, Refusal>
    where
        F: Future<Output = sqlx::Result<T>>,
    {
        self.run(Purpose::Record, work).await
    }

    pub fn note_deletion(&self) {
        self.needs_scrub.store(true, Relaxed);
    }

    /// SQLite overwrites a deleted row in its main file, but keeps earlier copies in its log until that is emptied.
    pub async fn scrub(&self) {
        if self.is_file() && self.needs_scrub.swap(false, Relaxed) {
            let empty_log = |mut connection: Transaction| async move {
                connection.fetch_one("PRAGMA wal_checkpoint(TRUNCATE)", &[]).await?.number("busy")
            };
            if !matches!(self.retry(Purpose::Read, empty_log).await, Ok(0)) {
                self.note_deletion();
            }
        }
    }

    async fn run<T, F>(&self, purpose: Purpose, work: impl Fn(Transaction) -> F) -> Result<T, Refusal>
    where
        F: Future<Output = sqlx::Result<T>>,
    {
        self.identity().await?;
        self.retry(purpose, work).await.map_err(|error| self.refusal(&error))
    }

    async fn open(&self) -> sqlx::Result<&Identity> {
        let identity = match self.retry(Purpose::Read, migrations::identity_if_current).await? {
            Some(identity) => identity,
            None => {
                let migrate = |transaction| migrations::migrate(transaction, &self.options);
                let identity = self.retry(Purpose::Migrate, migrate).await?;
                self.retry(Purpose::Read, migrations::shrink_old_file).await?;
                identity
            }
        };
        self.opened.cancel();
        Ok(self.identity.get_or_init(|| identity))
    }

    async fn retry<T, F>(&self, purpose: Purpose, work: impl Fn(Transaction) -> F) -> sqlx::Result<T>
    where
        F: Future<Output = sqlx::Result<T>>,
    {
        let (began, mut pause, mut has_reconnected) = (Instant::now(), *RETRY_PAUSES.start(), false);
        let time = if purpose == Purpose::Migrate { MIGRATION_TIME } else { TRANSACTION_TIME };
        loop {
            let pool = self.pool().map_err(|error| sqlx::Error::Configuration(error.into()))?;
            // A host that is frozen in a commit loses its locks before it loses its lease.
            let silence = self.options.lease / 2;
            let statements = if self.is_direct.load(Relaxed) { Statements::Kept } else { Statements::Unnamed };
            let attempt = async { work(pool.begin(purpose != Purpose::Read, silence, statements).await?).await };
            let error = match Box::pin(tokio::time::timeout(time, attempt)).await {
                Ok(Ok(done)) => return Ok(done),
                Ok(Err(error)) => error,
                Err(elapsed) => std::io::Error::from(elapsed).into(),
            };
            let may_be_stale = matches!(pool, Pool::Postgres(_)) && !is_locked(&error);
            let may_be_stale = may_be_stale && !matches!(error, sqlx::Error::PoolTimedOut);
            if may_be_stale {
                // After a failover, the other connections are as stale as this one.
                self.pool.lock().take();
            }
            let tries_again = match purpose {
                Purpose::Record => began.elapsed() < RECORDING_TIME,
                _ if is_locked(&error) => began.elapsed() < LOCKED_TIME,
                _ => may_be_stale && !std::mem::replace(&mut has_reconnected, true),
            };
            if !tries_again || self.closing.is_cancelled() {
                return Err(error);
            }
            if purpose == Purpose::Record && !is_locked(&error) {
                self.warn(error.to_string());
            }
            tokio::time::sleep(pause).await;
            pause = (2 * pause).min(*RETRY_PAUSES.end());
        }
    }

    fn pool(&self) -> anyhow::Result<Pool> {
        let mut pool = self.pool.lock();
        if let Some(pool) = &*pool {
            return Ok(pool.clone());
        }
        let made = match &self.place {
            Place::File { path, .. } => Pool::of_file(path, !self.options.location.is_given())?,
            Place::Postgres(options) => Pool::of_postgres(options),
            Place::Memory => Pool::in_memory(),
            Place::Nowhere(reason) => bail!("{reason}"),
        };
        Ok(pool.insert(made).clone())
    }

    /// The cause goes to the log, because it is the operator's business.
    fn refusal(&self, error: &sqlx::Error) -> Refusal {
        self.warn(match error {
            sqlx::Error::PoolTimedOut => "no connection to its database could be had".into(),
            other => other.to_string(),
        });
        Refusal::LedgerDown
    }

    fn warn(&self, cause: String) {
        if self.last_warning.is_due(&cause, WARNING_PERIOD) {
            warn!("the ledger failed: {cause}");
        }
    }
}

/// Its message has its cause already.
fn without_causes(error: sqlx::Error) -> anyhow::Error {
    anyhow::anyhow!("{error}")
}

/// Without the path, which is the operator's business.
fn root_cause(error: &anyhow::Error) -> String {
    error
        .downcast_ref::<std::io::Error>()
        .map_or("it is not an SQLite database".into(), |error| error.kind().to_string())
}

fn is_locked(error: &sqlx::Error) -> bool {
    // SQLITE_BUSY with its extended codes, and PostgreSQL's lock timeout and deadlock.
    const CODES: [&str; 6] = ["5", "261", "517", "773", "55P03", "40P01"];
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| CODES.contains(&&*code))
}
