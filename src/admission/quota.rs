//! A counted resource. A unit is returned to the quota when its `Slot` is dropped.

use std::sync::Arc;

use cellhost_frames::{Limit, LimitOf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::refusal::Refusal;

#[derive(Clone, Debug)]
pub struct Quota {
    units: Arc<Semaphore>,
    limit: LimitOf,
    size: usize,
}

/// Units taken from one or more quotas. Dropping the slot returns them.
#[derive(Debug, Default)]
pub struct Slot(Vec<OwnedSemaphorePermit>);

impl Quota {
    pub fn new(limit: LimitOf, size: usize) -> Self {
        let size = size.min(Semaphore::MAX_PERMITS);
        Self { units: Arc::new(Semaphore::new(size)), limit, size }
    }

    /// A quota without a limit, which only counts its units.
    pub fn counter() -> Self {
        Self::new(Limit::HostCells, usize::MAX)
    }

    pub fn take(&self) -> Result<Slot, Refusal> {
        let unit = self.units.clone().try_acquire_owned();
        unit.map(|unit| Slot(vec![unit])).map_err(|_| Refusal::Exhausted((self.limit)(self.size)))
    }

    pub fn in_use(&self) -> usize {
        self.size - self.units.available_permits()
    }
}

impl Slot {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }
}
