//! Paused runs whose processes are kept for a while, which spares the next `Resume` its replay.
//!
//! Nothing depends on them: whatever is missing here is rebuilt from its continuation.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::Host;
use crate::{caller::Caller, sandbox::Meter};

/// The share of the host's memory that they may hold.
const MEMORY_SHARE: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key([u8; 32]);

impl Key {
    /// Another caller replays, since a kept run holds its first caller's rights and servers.
    pub fn new(caller: &Caller, continuation: &[u8]) -> Self {
        Self(Sha256::new_with_prefix(Sha256::digest(caller.name())).chain_update(continuation).finalize().into())
    }
}

struct Kept<T> {
    key: Key,
    run: T,
    meter: Arc<Meter>,
    /// What the run holds besides its cell.
    bytes: usize,
    _expiry: AbortOnDropHandle<()>,
}

type Oldest<T> = Mutex<VecDeque<Kept<T>>>;

pub struct Shelf<T> {
    oldest_first: Arc<Oldest<T>>,
    most_runs: usize,
    most_bytes: usize,
    time: Duration,
    draining: CancellationToken,
}

impl<T: Send + 'static> Shelf<T> {
    pub fn new(host: &Host) -> Self {
        Self {
            oldest_first: Arc::default(),
            most_runs: host.limits.kept_runs,
            most_bytes: host.limits.memory_bytes / MEMORY_SHARE,
            time: host.limits.kept_run_time,
            draining: host.draining.clone(),
        }
    }

    pub fn keep(&self, key: Key, run: T, meter: Arc<Meter>, bytes: usize) {
        let size = |kept: &Kept<T>| kept.bytes + kept.meter.held.get() + kept.meter.peak_bytes();
        let expiry = tokio::spawn(expire(Arc::downgrade(&self.oldest_first), key, self.time, self.draining.clone()));
        let kept = Kept { key, run, meter, bytes, _expiry: AbortOnDropHandle::new(expiry) };
        if size(&kept) > self.most_bytes {
            return;
        }
        kept.meter.offer_process();
        let mut all = self.oldest_first.lock();
        all.push_back(kept);
        let mut total: usize = all.iter().map(size).sum();
        while (all.len() > self.most_runs || total > self.most_bytes)
            && let Some(oldest) = all.pop_front()
        {
            total = total.saturating_sub(size(&oldest));
        }
    }

    /// Each is used once.
    pub fn take(&self, key: Key) -> Option<T> {
        let mut all = self.oldest_first.lock();
        let kept = all.iter().rposition(|kept| kept.key == key).and_then(|index| all.remove(index))?;
        kept.meter.claim_process().then_some(kept.run)
    }
}

async fn expire<T>(all: Weak<Oldest<T>>, key: Key, time: Duration, draining: CancellationToken) {
    draining.run_until_cancelled(tokio::time::sleep(time)).await;
    if let Some(all) = all.upgrade() {
        all.lock().retain(|kept| kept.key != key);
    }
}
