//! A counted resource whose units return by being dropped.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{limits::Limit, refusal::Refusal};

#[derive(Clone, Debug)]
pub struct Quota {
    units: Arc<Semaphore>,
    limit: Limit,
}

#[derive(Debug)]
pub struct Slot(#[expect(dead_code, reason = "held for its drop")] OwnedSemaphorePermit);

impl Quota {
    pub fn new(name: &'static str, size: usize) -> Self {
        Self { units: Arc::new(Semaphore::new(size.min(Semaphore::MAX_PERMITS))), limit: Limit::Count(name, size) }
    }

    pub fn take(&self) -> Result<Slot, Refusal> {
        self.units.clone().try_acquire_owned().map(Slot).map_err(|_| Refusal::Exhausted(self.limit))
    }
}
