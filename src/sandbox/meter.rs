//! The figures that the server and the monitor share about a cell, and about a caller.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use crate::limits::Limit;

/// A caller's share of the host's memory.
#[derive(Debug)]
pub struct Allowance {
    limit: usize,
    used: AtomicUsize,
}

impl Allowance {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    /// The limit, if it has been passed.
    pub fn exhausted(&self) -> Option<Limit> {
        (self.used.load(Relaxed) > self.limit).then_some(Limit::Bytes("caller's memory", self.limit))
    }
}

/// An amount of memory that counts towards an allowance until it is dropped.
#[derive(Debug, Default)]
pub struct Charge {
    bytes: AtomicUsize,
    pub(super) allowance: Option<Arc<Allowance>>,
}

impl Charge {
    pub fn new(allowance: Option<Arc<Allowance>>) -> Self {
        Self { bytes: AtomicUsize::new(0), allowance }
    }

    pub fn set(&self, bytes: usize) {
        let before = self.bytes.swap(bytes, Relaxed);
        if let Some(allowance) = &self.allowance {
            // A fall wraps round to a subtraction.
            allowance.used.fetch_add(bytes.wrapping_sub(before), Relaxed);
        }
    }

    pub fn get(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// The figures of one cell. They outlive its process.
#[derive(Debug, Default)]
pub struct Meter {
    /// What the server holds for the cell: its unread output and its writes.
    pub held: Charge,
    pub label: Mutex<Label>,
    pub(super) cpu_nanos: AtomicU64,
    pub(super) peak_bytes: AtomicUsize,
    /// The cell is paused, and its process only spares it a replay.
    pub(super) is_dispensable: AtomicBool,
}

/// What an operator is shown of a cell.
#[derive(Clone, Debug, Default)]
pub struct Label {
    pub caller: String,
    pub execution: Arc<str>,
    /// `None` while the script is running.
    pub waits_for: Option<String>,
}

impl Meter {
    pub fn new(label: Label, allowance: Option<Arc<Allowance>>) -> Self {
        Self { held: Charge::new(allowance), label: label.into(), ..Self::default() }
    }

    /// Makes the process the first to go when memory runs short.
    pub fn offer_process(&self) {
        self.is_dispensable.store(true, Relaxed);
    }

    /// Takes the offer, or takes it back. Only the first to do either gets `true`.
    pub fn claim_process(&self) -> bool {
        self.is_dispensable.swap(false, Relaxed)
    }

    pub fn cpu_time(&self) -> Duration {
        Duration::from_nanos(self.cpu_nanos.load(Relaxed))
    }

    pub fn peak_bytes(&self) -> usize {
        self.peak_bytes.load(Relaxed)
    }
}
