//! The figures that the server and the monitor share about a cell.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rustix::process::Pid;
use tokio_util::sync::CancellationToken;

use crate::allowance::Allowance;

/// The figures of one cell. They outlive its process.
#[derive(Debug, Default)]
pub struct Meter {
    /// What the server holds for the cell, such as its unread output and its writes. It is a part of `caller`.
    pub held: Allowance,
    pub caller: Allowance,
    pub label: Mutex<Label>,
    /// Cancelled once the cell no longer runs in its process.
    pub ended: CancellationToken,
    /// The process that the cell was given. Once the cell has ended, the number may name another process.
    pub(super) pid: Mutex<Option<Pid>>,
    pub(super) cpu_nanos: AtomicU64,
    pub(super) peak_bytes: AtomicUsize,
    /// The cell is paused, so its process can be killed at no cost except a replay.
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
    pub fn new(label: Label, caller: Allowance) -> Self {
        Self { held: caller.part(), caller, label: label.into(), ..Self::default() }
    }

    /// Marks the process as dispensable, so that it is among the first to be killed when memory runs short.
    pub fn offer_process(&self) {
        self.is_dispensable.store(true, Relaxed);
    }

    /// Clears the mark that `offer_process` set, in order to kill the process or to resume it. Only the first claimant
    /// gets `true`.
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
