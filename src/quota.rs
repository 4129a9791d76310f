//! A counted resource whose units return by being dropped.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{limits::Limit, refusal::Refusal};

#[derive(Clone, Debug)]
pub struct Quota {
    units: Arc<Semaphore>,
    name: &'static str,
    size: usize,
}

/// Units of any number of quotas.
#[derive(Debug, Default)]
pub struct Slot(Vec<OwnedSemaphorePermit>);

impl Quota {
    pub fn new(name: &'static str, size: usize) -> Self {
        let size = size.min(Semaphore::MAX_PERMITS);
        Self { units: Arc::new(Semaphore::new(size)), name, size }
    }

    pub fn take(&self) -> Result<Slot, Refusal> {
        let unit = self.units.clone().try_acquire_owned();
        unit.map(|unit| Slot(vec![unit])).map_err(|_| Refusal::Exhausted(Limit::Count(self.name, self.size)))
    }

    pub fn in_use(&self) -> usize {
        self.size - self.units.available_permits()
    }
}

impl Slot {
    pub fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }
}
