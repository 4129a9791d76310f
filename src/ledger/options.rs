//! The operator's settings for the ledger, and whose rows are whose.

use std::time::Duration;

use super::location::Location;

#[derive(Clone)]
pub struct LedgerOptions {
    pub location: Location,
    /// How long a run can stay unfinished without a change.
    pub pause_lifetime: Duration,
    /// How long a run with a name is kept after its end.
    pub run_retention: Duration,
    /// How long a named session is kept after its last use.
    pub session_retention: Duration,
    pub lease: Duration,
    /// These two are quotas for each owner.
    pub unfinished_runs: usize,
    pub bytes: usize,
}

impl Default for LedgerOptions {
    fn default() -> Self {
        const DAY: Duration = Duration::from_secs(24 * 60 * 60);
        Self {
            location: Location::Default,
            pause_lifetime: 30 * DAY,
            run_retention: 7 * DAY,
            session_retention: 30 * DAY,
            lease: Duration::from_secs(20),
            unfinished_runs: 10_000,
            bytes: 1 << 30,
        }
    }
}

/// A caller, as the ledger tells callers apart. Unrelated programs share the default file, so there it is a caller in
/// one working folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub caller: String,
    pub(super) key: String,
}

impl Owner {
    pub(super) fn new(caller: &str, folder: Option<&str>) -> Self {
        Self { caller: caller.into(), key: folder.map_or_else(|| caller.into(), |folder| format!("{folder}/{caller}")) }
    }

    /// The same caller in every folder, for names that are random.
    pub fn in_any_folder(self) -> Self {
        Self::new(&self.caller, None)
    }
}
