//! Every deadline of a session, in one table.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use crate::calls::CellId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Timer {
    /// The observer's yield time.
    Yield,
    /// The script's earliest `setTimeout`.
    Script,
    /// The wall time limit, for a cell that runs to its end or whose session drains.
    WallTime,
}

#[derive(Debug, Default)]
pub struct Deadlines {
    by_time: BTreeSet<(Instant, CellId, Timer)>,
    by_timer: HashMap<(CellId, Timer), Instant>,
}

impl Deadlines {
    /// Replaces the timer's deadline. A deadline that is too far away for the clock to represent never fires.
    pub fn set(&mut self, cell: CellId, timer: Timer, from: Instant, delay: Duration) {
        self.clear(cell, timer);
        if let Some(at) = from.checked_add(delay) {
            self.by_timer.insert((cell, timer), at);
            self.by_time.insert((at, cell, timer));
        }
    }

    pub fn clear(&mut self, cell: CellId, timer: Timer) {
        if let Some(at) = self.by_timer.remove(&(cell, timer)) {
            self.by_time.remove(&(at, cell, timer));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|&(at, ..)| at)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<(CellId, Timer)> {
        let &(_, cell, timer) = self.by_time.first().filter(|&&(at, ..)| at <= now)?;
        self.clear(cell, timer);
        Some((cell, timer))
    }
}
