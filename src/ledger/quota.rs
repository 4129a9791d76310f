//! How much of the ledger each owner uses.
//!
//! No row holds that sum, since a host that froze with such a row locked would stop all of its owner's work. A host adds
//! up the owner's rows instead, and does so again once its own writes have taken a quarter of the room that was left.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use cellhost_frames::Limit;
use parking_lot::Mutex;

use super::{
    Ledger, Result, now_ms,
    options::Owner,
    sql::{Transaction, values},
};
use crate::admission::Refusal;

/// What a row counts for besides its content.
pub(super) const ROW_BYTES: usize = 512;
/// After this time a count is not trusted, because other hosts write too.
const COUNT_TIME: Duration = Duration::from_secs(60);
const RECOUNT_SHARE: usize = 4;

#[derive(Default)]
pub(super) struct UsageByOwner(Mutex<HashMap<String, Counted>>);

#[derive(Clone, Copy, Default)]
struct Usage {
    bytes: usize,
    unfinished_runs: usize,
}

#[derive(Clone, Copy)]
struct Counted {
    at: Instant,
    found: Usage,
    added: Usage,
}

impl UsageByOwner {
    pub fn add(&self, owner: &Owner, bytes: usize, runs: usize) {
        if let Some(Counted { added, .. }) = self.0.lock().get_mut(&owner.key) {
            added.bytes += bytes + runs * ROW_BYTES;
            added.unfinished_runs += runs;
        }
    }

    pub fn forget(&self, owner: &Owner) {
        self.0.lock().remove(&owner.key);
    }

    fn note_count(&self, owner: &Owner, found: Usage) {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|_, counted| counted.at.elapsed() < COUNT_TIME);
        }
        all.insert(owner.key.clone(), Counted { at: Instant::now(), found, added: Usage::default() });
    }
}

impl Ledger {
    /// Refuses a new run of an owner that has no room for one.
    pub async fn check_room_for_run(&self, owner: &Owner) -> Result<()> {
        let most = self.options.unfinished_runs;
        let too_many = self.has_reached(owner, most, |usage| usage.unfinished_runs).await?;
        let exhausted = if too_many { Some(Limit::CallerRuns(most)) } else { self.exhausted_bytes(owner).await? };
        exhausted.map_or(Ok(()), |limit| Err(Refusal::Exhausted(limit)))
    }

    /// The owner's quota of bytes, if it is used up.
    pub async fn exhausted_bytes(&self, owner: &Owner) -> Result<Option<Limit>> {
        let most = self.options.bytes;
        Ok(self.has_reached(owner, most, |usage| usage.bytes).await?.then_some(Limit::CallerLedger(most)))
    }

    pub(super) async fn note_deleted(&self, owner: &Owner) {
        self.usage.forget(owner);
        self.database.note_deletion();
        self.database.scrub().await;
    }

    async fn has_reached(&self, owner: &Owner, most: usize, amount: fn(Usage) -> usize) -> Result<bool> {
        let counted = self.usage.0.lock().get(&owner.key).copied().filter(|counted| counted.at.elapsed() < COUNT_TIME);
        if counted.is_some_and(|known| amount(known.added) * RECOUNT_SHARE < most.saturating_sub(amount(known.found))) {
            return Ok(false);
        }
        let in_turns = &self.owner_in_turns(&owner.caller);
        let found = self.database.read(|transaction| count(transaction, owner, in_turns)).await?;
        self.usage.note_count(owner, found);
        Ok(amount(found) >= most)
    }
}

async fn count(mut transaction: Transaction, owner: &Owner, in_turns: &str) -> sqlx::Result<Usage> {
    let count = "SELECT CAST(
            (SELECT COALESCE(SUM($3 + step_bytes + length(brief) + length(standing)), 0) FROM cellhost_runs
             WHERE owner = $1 AND expires_ms > $2)
          + (SELECT COALESCE(SUM($3 + bytes), 0) FROM cellhost_sessions WHERE owner = $1 AND expires_ms > $2)
          + (SELECT COALESCE(SUM($3 + calls.bytes), 0) FROM cellhost_finished_calls AS calls
             JOIN cellhost_sessions ON id = session WHERE owner = $1 AND expires_ms > $2)
          + (SELECT COALESCE(SUM($3 + bytes + length(record)), 0) FROM cellhost_conversations WHERE owner = $4)
          + (SELECT COALESCE(SUM(bytes), 0) FROM cellhost_turns WHERE owner = $4 AND expires_ms > $2)
          + (SELECT COUNT(*) * $3 FROM cellhost_imports WHERE owner = $1) AS BIGINT) AS bytes,
        (SELECT COUNT(*) FROM cellhost_runs
         WHERE owner = $1 AND state IN ('running', 'pending') AND expires_ms > $2) AS runs";
    let row = transaction.fetch_one(count, values![&owner.key, now_ms(), ROW_BYTES as i64, in_turns]).await?;
    transaction
        .finish(Usage { bytes: row.number("bytes")? as usize, unfinished_runs: row.number("runs")? as usize })
        .await
}
