//! Bounds the calls that one API has in flight.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

const CALLS_IN_FLIGHT: usize = 64;
/// So that one caller cannot keep the others waiting, however many credentials it brings.
const CALLERS_SHARE: usize = CALLS_IN_FLIGHT / 4;

pub struct Slots {
    all: Arc<Semaphore>,
    by_caller: Mutex<HashMap<String, Weak<Semaphore>>>,
}

pub struct CallersSlots {
    all: Arc<Semaphore>,
    own: Arc<Semaphore>,
}

impl Slots {
    pub fn new() -> Self {
        Self { all: Arc::new(Semaphore::new(CALLS_IN_FLIGHT)), by_caller: Mutex::default() }
    }

    pub fn of(&self, caller: &str) -> CallersSlots {
        let mut by_caller = self.by_caller.lock();
        let own = by_caller.get(caller).and_then(Weak::upgrade).unwrap_or_else(|| {
            let own = Arc::new(Semaphore::new(CALLERS_SHARE));
            by_caller.retain(|_, share| share.strong_count() > 0);
            by_caller.insert(caller.into(), Arc::downgrade(&own));
            own
        });
        CallersSlots { all: self.all.clone(), own }
    }
}

impl CallersSlots {
    /// The call is in flight until the result is dropped.
    pub async fn take(&self) -> [Option<SemaphorePermit<'_>>; 2] {
        [self.own.acquire().await.ok(), self.all.acquire().await.ok()]
    }
}
