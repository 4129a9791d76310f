//! Confined processes to run cells in, and the accounts of what they use. It knows nothing of sessions.

mod account;
mod child;
mod confine;
mod forker;
pub mod frame;
pub mod kernel;
mod meter;
mod monitor;
mod program;
pub mod sealed;
mod worker;
pub mod zygote;

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tracing::warn;

pub use self::{
    account::CellLimits,
    child::die_with_parent,
    meter::{Allowance, Charge, Label, Meter},
    worker::{Assignment, Ending, ReportSink, Worker},
};
use self::{
    forker::Forker,
    frame::{Failure, FailureKind, Layers},
    monitor::Monitor,
};
use crate::limits::Limit;

/// Processes forked ahead of need, which hides the fork from a cell's latency.
const SPARES: usize = 2;
/// The trial cell and the first session. A host that Codex starts often needs no other process.
const TAKEN_WITHOUT_SPARES: u64 = 2;

/// A cell that has a process, as an operator sees it.
pub struct LiveCell {
    pub id: u64,
    pub label: Label,
    pub age: Duration,
    pub cpu_time: Duration,
    pub memory_bytes: usize,
}

pub struct Sandbox {
    pub layers: Layers,
    forker: Arc<Forker>,
    monitor: Arc<Monitor>,
    /// Oldest first. A fork runs as a task, so that it is finished even if its taker goes away.
    spares: Mutex<VecDeque<JoinHandle<anyhow::Result<Worker>>>>,
    taken: AtomicU64,
    /// The anonymous memory of a new process, nearly all of which it shares with the zygote.
    inherited_bytes: usize,
}

impl Sandbox {
    pub async fn start(settings: zygote::Settings, memory_budget: usize) -> anyhow::Result<Self> {
        let monitor = Monitor::start(memory_budget)?;
        let forker = Arc::new(Forker::new(settings, monitor.clone())?);
        let (first, layers) = forker.fork().await?;
        if !layers.landlock {
            warn!("this kernel has no Landlock; cells run without it");
        }
        if !layers.seccomp {
            warn!("this kernel has no seccomp; cells run without a system call filter");
        }
        program::cache_in_huge_pages();
        let inherited_bytes = first.anonymous_bytes();
        let spares = Mutex::new(VecDeque::from([tokio::spawn(async { Ok(first) })]));
        Ok(Self { layers, forker, monitor, spares, taken: 0.into(), inherited_bytes })
    }

    /// The host's memory budget, if it is used up.
    pub fn memory_exhausted(&self) -> Option<Limit> {
        self.monitor.exhausted()
    }

    /// Why no process can be made at present, if the latest fork failed. Asking tries another.
    pub fn starvation(&self) -> Option<String> {
        let cause = self.forker.latest_failure()?;
        let mut spares = self.spares.lock();
        if spares.iter().all(JoinHandle::is_finished) {
            spares.pop_back();
            spares.push_back(self.fork());
        }
        Some(cause)
    }

    pub fn memory_in_use(&self) -> usize {
        self.monitor.bytes_in_use()
    }

    /// Oldest first.
    pub fn census(&self) -> Vec<LiveCell> {
        let mut cells = Vec::new();
        self.monitor.visit(|account| {
            let (label, age) = (account.meter.label.lock().clone(), account.started.elapsed());
            cells.push(LiveCell {
                id: account.id,
                label,
                age,
                cpu_time: account.cpu_time(),
                memory_bytes: account.bytes(),
            });
        });
        cells.sort_unstable_by_key(|cell| cell.id);
        cells
    }

    /// Ends one cell or, without an id, all. Returns how many there were, less the paused runs among all.
    pub fn stop_cells(&self, id: Option<u64>, why: &str) -> usize {
        let mut stopped = 0;
        self.monitor.visit(|account| {
            if id.is_none_or(|id| id == account.id) {
                account.end(Failure::new(FailureKind::Stopped, why));
                stopped += usize::from(!account.meter.claim_process() || id.is_some());
            }
        });
        stopped
    }

    /// Runs one cell, in `used` if that is still alive and else in a new process.
    pub async fn run(&self, used: Option<Worker>, cell: Assignment, sink: &mut impl ReportSink) -> Ending {
        let worker = match used.filter(Worker::is_ready) {
            Some(worker) => Ok(worker),
            None => self.take().await,
        };
        match worker {
            Ok(worker) => worker.run(cell, self.inherited_bytes, sink).await,
            Err(error) => {
                warn!("no process for a cell: {error:#}");
                let message = format!("the host could not start a process for the cell: {error:#}");
                Ending::Lost(Failure::new(FailureKind::Unavailable, message))
            }
        }
    }

    /// For the process of the trial cell alone, which has run nothing of any session's.
    pub fn take_back(&self, worker: Worker) {
        self.spares.lock().push_front(tokio::spawn(async { Ok(worker) }));
    }

    async fn take(&self) -> anyhow::Result<Worker> {
        // A spare may have died, or failed for a reason that has passed.
        for _ in 0..SPARES {
            if let Ok(worker) = self.next_spare().await?
                && worker.is_ready()
            {
                return Ok(worker);
            }
        }
        self.fork().await?
    }

    fn next_spare(&self) -> JoinHandle<anyhow::Result<Worker>> {
        let mut spares = self.spares.lock();
        let oldest = spares.pop_front().unwrap_or_else(|| self.fork());
        if self.taken.fetch_add(1, Ordering::Relaxed) >= TAKEN_WITHOUT_SPARES {
            spares.resize_with(SPARES, || self.fork());
        }
        oldest
    }

    fn fork(&self) -> JoinHandle<anyhow::Result<Worker>> {
        let forker = self.forker.clone();
        tokio::spawn(async move { Ok(forker.fork().await?.0) })
    }
}
