//! The database that holds what must outlive a request: runs, conversations, stores and lasting approvals.
//! SQLite and PostgreSQL get the same queries. `docs/ledger.md` describes the tables.
//!
//! This module knows neither tonic nor what a script means.

mod approvals;
mod database;
mod finished_calls;
mod handle;
pub mod import;
mod lease;
mod location;
mod migrations;
mod options;
mod packing;
mod pool;
mod postgres_url;
mod quota;
mod runs;
mod sessions;
mod signals;
mod sql;
pub mod turns;
mod upkeep;

use std::sync::{Arc, OnceLock};

use anyhow::Context;
use tokio_util::sync::CancellationToken;

pub use self::{
    approvals::LastingApproval,
    handle::{Handle, Position},
    lease::{Commit, Lease, Release, Step},
    location::Location,
    options::{LedgerOptions, Owner},
    runs::{NewRun, Run, RunState},
    sessions::{SessionKey, StoreWrites, Stored},
    signals::Signal,
};
use self::{database::Database, quota::UsageByOwner};
use crate::{
    admission::{Caller, Refusal},
    plumbing::digest::digest,
};

/// It touches its database only when it is first needed.
pub struct Ledger {
    database: Database,
    usage: UsageByOwner,
    /// Begins each id in the tables of turns. Unrelated programs share the default file, so there it stands for this
    /// host's Codex.
    scope: OnceLock<String>,
    pub options: LedgerOptions,
}

impl Ledger {
    /// Once `closing` is cancelled, nothing waits for a database that is locked or down.
    pub fn new(options: LedgerOptions, closing: CancellationToken) -> anyhow::Result<Arc<Self>> {
        let database = Database::new(&options, closing).context("--ledger")?;
        let ledger = Arc::new(Self { database, usage: UsageByOwner::default(), scope: OnceLock::new(), options });
        tokio::spawn(upkeep::run(Arc::downgrade(&ledger), ledger.database.opened.clone()));
        Ok(ledger)
    }

    /// Connects, and makes or updates the tables. The error is for the operator.
    pub async fn check(&self) -> anyhow::Result<()> {
        self.database.check().await
    }

    /// Makes a file that the operator has named, so that a wrong name stops the start.
    pub fn prepare_file(&self) -> anyhow::Result<()> {
        if self.options.location.is_given() { self.database.prepare_file().context("--ledger") } else { Ok(()) }
    }

    /// Whether there is a database to look into. Looking must not make a file.
    pub fn exists(&self) -> bool {
        self.database.exists()
    }

    /// Whether its file has not been made yet. Then nothing can be found in it.
    pub fn is_empty_so_far(&self) -> bool {
        self.database.is_file() && !self.exists()
    }

    /// Set where the default file would not last, and no other has been given.
    pub fn why_there_is_none(&self) -> Option<Refusal> {
        self.database.why_there_is_none()
    }

    /// Where it is, without a password.
    pub fn describe(&self) -> String {
        self.database.describe()
    }

    /// Whether names and quotas hold only within this host's working folder.
    pub fn is_by_folder(&self) -> bool {
        self.database.folder().is_some()
    }

    /// Whose names and quota count for a caller's requests on this host.
    pub fn owner(&self, caller: &Caller) -> Owner {
        Owner::new(caller.name(), self.database.folder())
    }

    fn scoped(&self, id: impl std::fmt::Display) -> String {
        format!("{}/{id}", self.scope.get().map_or("", String::as_str))
    }

    /// The tables of turns know a caller by a digest, since an import does not learn its name.
    fn owner_in_turns(&self, caller: &str) -> String {
        self.scoped(hex::encode(digest(&[caller])))
    }

    /// Makes sure that nothing which was deleted stays behind in SQLite's files.
    pub async fn close(&self) {
        self.database.scrub().await;
    }
}

fn now_ms() -> i64 {
    millis(cellhost_frames::since_1970())
}

/// Even the longest time can be added to the present one.
fn millis(time: std::time::Duration) -> i64 {
    time.as_millis().min(1 << 60) as i64
}

type Result<T, E = Refusal> = std::result::Result<T, E>;
