//! Paused runs whose processes are kept for a while, which spares the next `Resume` its replay.
//!
//! This is only a cache: a run that is missing here is rebuilt from the ledger.

use std::{
    any::Any,
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Duration,
};

use cellhost_sandbox::Meter;
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use uuid::Uuid;

use crate::admission::HostLimits;

/// Kept runs may hold at most one part in this many of the host's memory.
const MEMORY_SHARE: usize = 8;

pub(super) struct Kept {
    key: Uuid,
    run: Box<dyn Any + Send>,
    pub meter: Arc<Meter>,
    /// What the run holds besides its cell.
    bytes: usize,
    _expiry: AbortOnDropHandle<()>,
}

type Oldest = Mutex<VecDeque<Kept>>;

pub struct KeptRuns {
    oldest_first: Arc<Oldest>,
    most_runs: usize,
    most_bytes: usize,
    time: Duration,
    draining: CancellationToken,
}

impl KeptRuns {
    pub(super) fn new(limits: &HostLimits, draining: CancellationToken) -> Self {
        Self {
            oldest_first: Arc::default(),
            most_runs: limits.kept_runs,
            most_bytes: limits.memory_bytes / MEMORY_SHARE,
            time: limits.kept_run_time,
            draining,
        }
    }

    pub fn keep(&self, key: Uuid, run: impl Any + Send, meter: Arc<Meter>, bytes: usize) {
        let size = |kept: &Kept| kept.bytes + kept.meter.held.used() + kept.meter.peak_bytes();
        // Take the lock first, so that the run cannot expire before it is in the list.
        let mut all = self.oldest_first.lock();
        let expiry = expire(Arc::downgrade(&self.oldest_first), meter.clone(), self.time, self.draining.clone());
        let kept =
            Kept { key, run: Box::new(run), meter, bytes, _expiry: AbortOnDropHandle::new(tokio::spawn(expiry)) };
        if size(&kept) > self.most_bytes {
            return drop(all);
        }
        kept.meter.offer_process();
        all.push_back(kept);
        let (mut total, mut displaced): (usize, _) = (all.iter().map(size).sum(), Vec::new());
        while (all.len() > self.most_runs || total > self.most_bytes)
            && let Some(oldest) = all.pop_front()
        {
            total = total.saturating_sub(size(displaced.push_mut(oldest)));
        }
        // Freeing a run can be slow, so that happens after the lock is released.
        drop(all);
    }

    /// Removes a kept run and returns it, so each kept run is resumed at most once.
    pub fn take<T: Any>(&self, key: Uuid) -> Option<T> {
        let kept = remove(&self.oldest_first, |kept| kept.key == key)?;
        kept.meter.claim_process().then(|| kept.run.downcast().ok().map(|run| *run))?
    }

    pub fn has(&self, key: Uuid) -> bool {
        self.oldest_first.lock().iter().any(|kept| kept.key == key)
    }

    pub fn remove(&self, key: Uuid) {
        remove(&self.oldest_first, |kept| kept.key == key);
    }

    pub(super) fn take_oldest(&self, among: impl Fn(&Meter) -> bool) -> Option<Kept> {
        remove(&self.oldest_first, |kept| among(&kept.meter))
    }
}

fn remove(all: &Oldest, wanted: impl Fn(&Kept) -> bool) -> Option<Kept> {
    let mut all = all.lock();
    all.iter().position(wanted).and_then(|index| all.remove(index))
}

async fn expire(all: Weak<Oldest>, meter: Arc<Meter>, time: Duration, draining: CancellationToken) {
    tokio::select! {
        () = tokio::time::sleep(time) => {}
        () = draining.cancelled() => {}
        () = meter.ended.cancelled() => {}
    }
    drop(all.upgrade().and_then(|all| remove(&all, |kept| Arc::ptr_eq(&kept.meter, &meter))));
}
