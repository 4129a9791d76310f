//! Lends each loaded thread to one task at a time. Between turns, the task that had it last looks after it.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_frames::Limit;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio_stream::StreamExt;
use tracing::debug;

use super::loaded::LoadedThread;
use crate::{
    admission::{Quota, Refusal, Slot},
    app_server::{Incoming, RpcError},
    ledger::turns::Notice,
    plumbing::clock::sleep_until,
};

pub struct Seats {
    by_conversation: Mutex<HashMap<String, Place>>,
    slots: Quota,
}

#[derive(Default)]
struct Place {
    thread: Arc<tokio::sync::Mutex<Option<LoadedThread>>>,
    /// How many tasks wait for it.
    waiting: watch::Sender<usize>,
    is_unloading: bool,
    idle: Option<Idle>,
}

struct Idle {
    since: Instant,
    thread: String,
    revision: i64,
}

/// Dropping it lets go of its thread, unless another task waits for it.
pub struct Seat {
    pub thread: OwnedMutexGuard<Option<LoadedThread>>,
    name: String,
    waiting: watch::Sender<usize>,
    seats: Arc<Seats>,
}

impl Seats {
    pub fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { by_conversation: Mutex::default(), slots: Quota::new(Limit::Conversations, most) })
    }

    pub fn in_use(&self) -> usize {
        self.slots.in_use()
    }

    pub fn is_loaded(&self, name: &str) -> bool {
        self.by_conversation.lock().get(name).is_some_and(|place| !place.is_unloading)
    }

    /// The future must not be dropped, or nobody would look after the thread.
    pub fn take(self: &Arc<Self>, name: &str) -> impl Future<Output = Seat> + use<> {
        self.queue_for(name, self.by_conversation.lock().entry(name.into()).or_default())
    }

    /// The seat of the thread that a notice is about, unless that is in use or has been used since.
    pub async fn take_idle(self: &Arc<Self>, notice: &Notice) -> Option<Seat> {
        let is_meant =
            |idle: &Idle| idle.thread == notice.thread.id && notice.revision.is_none_or(|last| idle.revision <= last);
        let seat = {
            let mut all = self.by_conversation.lock();
            let place = all.get_mut(&notice.conversation).filter(|place| place.idle.as_ref().is_some_and(is_meant))?;
            self.queue_for(&notice.conversation, place)
        };
        Some(seat.await)
    }

    /// Room for one more thread. At the limit, the thread that has been idle longest is unloaded.
    pub async fn make_room(self: &Arc<Self>) -> Result<Slot, Refusal> {
        loop {
            let full = match self.slots.take() {
                Ok(slot) => return Ok(slot),
                Err(full) => full,
            };
            let oldest = {
                let mut all = self.by_conversation.lock();
                let idle = all.iter_mut().filter_map(|(name, place)| Some((place.idle.as_ref()?.since, name, place)));
                let (_, name, place) = idle.min_by_key(|(since, ..)| *since).ok_or(full)?;
                self.queue_for(name, place)
            };
            if let Some(slot) = oldest.await.clear().await {
                return Ok(slot);
            }
        }
    }

    fn queue_for(self: &Arc<Self>, name: &str, place: &mut Place) -> impl Future<Output = Seat> + use<> {
        place.idle = None;
        place.waiting.send_modify(|count| *count += 1);
        let (thread, waiting, name, seats) =
            (place.thread.clone(), place.waiting.clone(), name.to_owned(), self.clone());
        async move {
            let seat = Seat { thread: thread.lock_owned().await, name, waiting, seats };
            seat.change_place(|place| {
                (place.idle, place.is_unloading) = (None, false);
                place.waiting.send_modify(|count| *count -= 1);
            });
            seat
        }
    }
}

impl Seat {
    /// Says that others may have the seat, as soon as its task rests. `revision` is what its thread has by then.
    pub fn note_idle(&self, revision: i64) {
        let thread = self.thread.as_ref().map(|thread| thread.record.thread.id.clone());
        let idle = thread.map(|thread| Idle { since: Instant::now(), thread, revision });
        self.change_place(|place| place.idle = idle.filter(|_| *place.waiting.borrow() == 0));
    }

    /// Returns the start of a turn that this host has not asked for. `None` if the seat is wanted, or empty.
    pub async fn rest(&mut self, idle_time: Duration) -> Option<Incoming> {
        let (deadline, mut waiting) = (Instant::now().checked_add(idle_time), self.waiting.subscribe());
        self.note_idle(self.thread.as_ref()?.revision.unwrap_or_default());
        loop {
            let thread = self.thread.as_mut()?;
            let incoming = tokio::select! {
                biased;
                _ = waiting.wait_for(|count| *count > 0) => return None,
                incoming = thread.subscription.events.next() => incoming,
                () = sleep_until(deadline) => None,
            };
            match incoming.map(|incoming| thread.handle_idle(incoming)) {
                None => drop(self.clear().await),
                Some(None) => {}
                Some(started) => {
                    self.change_place(|place| place.idle = None);
                    return started;
                }
            }
        }
    }

    /// Unloads the thread for good. If that fails, the seat keeps it.
    pub async fn close(&mut self) -> Result<Option<Slot>, RpcError> {
        self.change_place(|place| (place.idle, place.is_unloading) = (None, true));
        let Some(thread) = self.thread.as_ref() else { return Ok(None) };
        if let Err(error) = thread.unload().await {
            self.change_place(|place| place.is_unloading = false);
            return Err(error);
        }
        if thread.is_passing {
            // Another host with the same home may have the file by now.
            _ = thread.call("thread/delete", json!({})).await;
        }
        Ok(self.thread.take().map(|thread| thread.slot))
    }

    /// Lets go of the thread whatever Codex says, and returns its room.
    pub async fn clear(&mut self) -> Option<Slot> {
        let closed = self.close().await.inspect_err(|error| debug!("cannot unload a thread: {error}"));
        closed.unwrap_or_else(|_| self.thread.take().map(|thread| thread.slot))
    }

    /// For a thread whose conversation has gone on elsewhere. In an attached Codex, another host may be using it.
    pub async fn give_up(&mut self, is_attached: bool) {
        if is_attached {
            if let Some(thread) = self.thread.take() {
                thread.leave().await;
            }
        } else if let Some(thread) = self.thread.as_ref() {
            // Without an id, this ends whatever runs.
            _ = thread.call("turn/interrupt", json!({ "turnId": "" })).await;
            self.clear().await;
        }
    }

    fn change_place(&self, change: impl FnOnce(&mut Place)) {
        self.seats.by_conversation.lock().get_mut(&self.name).map(change);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut all = self.seats.by_conversation.lock();
        if *self.waiting.borrow() == 0 {
            all.remove(&self.name);
            drop(all);
            *self.thread = None;
        }
    }
}
