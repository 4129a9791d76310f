//! A cell's timers, in the order in which they are due.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rquickjs::{Function, Persistent, Value};

pub type Callback = Persistent<Function<'static>>;

#[derive(Clone)]
pub struct Timer {
    pub callback: Callback,
    pub arguments: Persistent<Vec<Value<'static>>>,
    pub period: Option<Duration>,
}

#[derive(Default)]
pub struct Timers {
    pub made: u64,
    /// The time that has not counted. The tables leave it out, so that adding to it puts off every timer at once.
    held: Duration,
    by_id: BTreeMap<u64, (Duration, Timer)>,
    by_time: BTreeSet<(Duration, u64)>,
}

impl Timers {
    pub fn arm(&mut self, id: u64, due: Duration, timer: Timer) {
        let due = due.saturating_sub(self.held);
        self.by_id.insert(id, (due, timer));
        self.by_time.insert((due, id));
    }

    /// When the earliest timer is due, and its id.
    pub fn first(&self) -> Option<(Duration, u64)> {
        self.by_time.first().map(|&(due, id)| (due.saturating_add(self.held), id))
    }

    pub fn hold(&mut self, time: Duration) {
        self.held = self.held.saturating_add(time);
    }

    pub fn callbacks(&self) -> impl Iterator<Item = (u64, Callback)> {
        self.by_id.iter().map(|(&id, (_, timer))| (id, timer.callback.clone()))
    }

    pub fn remove(&mut self, id: u64) -> Option<Timer> {
        let (due, timer) = self.by_id.remove(&id)?;
        self.by_time.remove(&(due, id));
        Some(timer)
    }
}
