//! The flags for the ledger, and for the continuations of earlier releases.

use std::{path::PathBuf, time::Duration};

use super::settings::{count, size, time};
use crate::ledger::{LedgerOptions, Location, import::SealOptions};

#[derive(clap::Args)]
#[command(next_help_heading = "The ledger")]
pub struct LedgerLocation {
    /// The SQLite file or the postgres:// URL that keeps paused runs, named sessions, conversations and lasting approvals
    /// [default: cellhost/ledger.db under ~/.local/state or, with --codex, under CODEX_HOME]
    #[arg(long, env = "CELLHOST_LEDGER", hide_env_values = true, value_name = "FILE|URL")]
    ledger: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The ledger")]
pub struct LedgerSettings {
    #[command(flatten)]
    location: LedgerLocation,
    /// Remove a run that has not ended when it has not changed for this long [default: 30d]
    #[arg(long, env = "CELLHOST_CONTINUATION_LIFETIME", value_name = "TIME", value_parser = time)]
    continuation_lifetime: Option<Duration>,
    /// Remove a run that has a run_id, or a turn that has a request_id and no conversation, this long after its end [default: 7d]
    #[arg(long, env = "CELLHOST_RUN_RETENTION", value_name = "TIME", value_parser = time)]
    run_retention: Option<Duration>,
    /// Remove the store of a named session that has not been used for this long [default: 30d]
    #[arg(long, env = "CELLHOST_SESSION_RETENTION", value_name = "TIME", value_parser = time)]
    session_retention: Option<Duration>,
    /// How long the runs and turns of a host that has died must wait before another host can take them over [default: 20s]
    #[arg(long, env = "CELLHOST_LEDGER_LEASE", value_name = "TIME", value_parser = time)]
    ledger_lease: Option<Duration>,
    /// The most runs that each caller may have unfinished [default: 10000]
    #[arg(long, env = "CELLHOST_MAX_UNFINISHED_RUNS", value_name = "COUNT", value_parser = count)]
    max_unfinished_runs: Option<usize>,
    /// The most that each caller's runs, stores, conversations and turns may take in the ledger [default: 1GiB]
    #[arg(long, env = "CELLHOST_MAX_LEDGER_SIZE", value_name = "SIZE", value_parser = size)]
    max_ledger_size: Option<usize>,
    /// The keys that open the sealed continuations of earlier releases, one of 64 hex digits on each line
    #[arg(long, env = "CELLHOST_CONTINUATION_KEY_FILE", value_name = "FILE")]
    continuation_key_file: Option<PathBuf>,
    /// Refuse a continuation of an earlier release unless it is sealed
    #[arg(long, env = "CELLHOST_REQUIRE_SEALED")]
    require_sealed: bool,
}

impl LedgerLocation {
    /// `codex_home` is that of a Codex that the host starts.
    pub fn into_options(self, codex_home: Option<PathBuf>) -> LedgerOptions {
        let default = || codex_home.map_or(Location::Default, Location::InCodexHome);
        LedgerOptions { location: self.ledger.map_or_else(default, Location::Given), ..LedgerOptions::default() }
    }
}

impl LedgerSettings {
    pub fn into_options(self, codex_home: Option<PathBuf>) -> (SealOptions, LedgerOptions) {
        let default = self.location.into_options(codex_home);
        let ledger = LedgerOptions {
            location: default.location,
            pause_lifetime: self.continuation_lifetime.unwrap_or(default.pause_lifetime),
            run_retention: self.run_retention.unwrap_or(default.run_retention),
            session_retention: self.session_retention.unwrap_or(default.session_retention),
            lease: self.ledger_lease.unwrap_or(default.lease),
            unfinished_runs: self.max_unfinished_runs.unwrap_or(default.unfinished_runs),
            bytes: self.max_ledger_size.unwrap_or(default.bytes),
        };
        (SealOptions { key_file: self.continuation_key_file, is_required: self.require_sealed }, ledger)
    }
}
