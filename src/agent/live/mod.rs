//! The turns that this host holds, and the way to any turn, on this host or another.

mod handle;
mod log;
mod messages;
mod reader;

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::mpsc;
use uuid::Uuid;

pub use self::{
    handle::TurnHandle,
    log::{Cover, Entry, LiveTurn, Reply, Steer, TurnLog, WAITING_STEERS},
    messages::{Message, deliver},
    reader::{Reader, stored_events},
};
use crate::admission::Caller;

#[derive(Default)]
pub struct LiveTurns(Mutex<Index>);

#[derive(Default)]
struct Index {
    by_serial: HashMap<String, Arc<TurnLog>>,
    /// Only those that have been admitted.
    by_id: HashMap<Uuid, Arc<TurnLog>>,
}

/// Keeps a turn findable. A turn of this host's that the ledger has, and that is not findable, is ended as lost.
pub struct Listing {
    pub log: Arc<TurnLog>,
    pub steers: mpsc::Receiver<Steer>,
    all: Arc<LiveTurns>,
}

impl LiveTurns {
    /// Call this before the ledger learns of the turn.
    pub fn list(self: &Arc<Self>, id: Uuid, serial: String, caller: &Caller) -> Listing {
        let (log, steers) = TurnLog::new(id, serial.clone(), caller);
        self.0.lock().by_serial.insert(serial, log.clone());
        Listing { log, steers, all: self.clone() }
    }

    pub fn with_serial(&self, serial: &str) -> Option<Arc<TurnLog>> {
        self.0.lock().by_serial.get(serial).cloned()
    }

    pub fn with_id(&self, id: Uuid) -> Option<Arc<TurnLog>> {
        self.0.lock().by_id.get(&id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<TurnLog>> {
        self.0.lock().by_id.values().cloned().collect()
    }

    pub fn count(&self) -> usize {
        self.0.lock().by_serial.len()
    }
}

impl Listing {
    pub fn note_admitted(&self, is_queued: bool) {
        self.log.begin(is_queued);
        self.all.0.lock().by_id.insert(self.log.id, self.log.clone());
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.log.abandon();
        let mut index = self.all.0.lock();
        index.by_serial.remove(&self.log.serial);
        // A request whose turn never ran may have been admitted again by now.
        if index.by_id.get(&self.log.id).is_some_and(|log| Arc::ptr_eq(log, &self.log)) {
            index.by_id.remove(&self.log.id);
        }
    }
}
