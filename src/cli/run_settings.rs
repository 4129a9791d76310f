//! The flags for durable runs and sealed continuations.

use std::{path::PathBuf, time::Duration};

use super::settings::{count, time};
use crate::runs::{LedgerOptions, SealOptions};

#[derive(clap::Args)]
#[command(next_help_heading = "Runs")]
pub struct RunSettings {
    /// Keep the runs that have a run_id in this SQLite file, or at this postgres:// URL
    #[arg(long, env = "CELLHOST_LEDGER", hide_env_values = true, value_name = "FILE|URL")]
    ledger: Option<String>,
    /// Remove a durable run this long after its end
    #[arg(long, env = "CELLHOST_RUN_RETENTION", value_name = "TIME", value_parser = time, default_value = "7d")]
    run_retention: Duration,
    /// How long the durable runs of a host that has died must wait before another host can take them over
    #[arg(long, env = "CELLHOST_LEDGER_LEASE", value_name = "TIME", value_parser = time, default_value = "20s")]
    ledger_lease: Duration,
    /// The most durable runs that each caller may have unfinished
    #[arg(long, env = "CELLHOST_MAX_UNFINISHED_RUNS", value_name = "COUNT", value_parser = count, default_value = "10000")]
    max_unfinished_runs: usize,
    /// Seal continuations. The file has one key of 64 hex digits on each line, and the first key seals
    #[arg(long, env = "CELLHOST_CONTINUATION_KEY_FILE", value_name = "FILE")]
    continuation_key_file: Option<PathBuf>,
    /// How long a sealed continuation can be resumed
    #[arg(long, env = "CELLHOST_CONTINUATION_LIFETIME", value_name = "TIME", value_parser = time, default_value = "30d")]
    continuation_lifetime: Duration,
    /// Refuse continuations that are not sealed
    #[arg(long, env = "CELLHOST_REQUIRE_SEALED")]
    require_sealed: bool,
}

impl RunSettings {
    pub fn files(&self) -> Vec<PathBuf> {
        let sqlite = self.ledger.iter().filter(|location| !location.contains("://"));
        let sqlite = sqlite.flat_map(|file| ["", "-wal", "-shm"].map(|ending| format!("{file}{ending}").into()));
        sqlite.chain(self.continuation_key_file.clone()).collect()
    }

    pub fn into_options(self) -> (SealOptions, Option<LedgerOptions>) {
        let seals = SealOptions {
            key_file: self.continuation_key_file,
            lifetime: self.continuation_lifetime,
            is_required: self.require_sealed,
        };
        let ledger = self.ledger.map(|location| LedgerOptions {
            location,
            retention: self.run_retention,
            lease: self.ledger_lease,
            unfinished_runs: self.max_unfinished_runs,
        });
        (seals, ledger)
    }
}
