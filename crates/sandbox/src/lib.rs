//! Confined processes to run cells in, and the accounts of what they use. It knows neither the engine nor sessions.

#![allow(unsafe_code, reason = "it forks and confines processes")]

mod account;
mod allowance;
mod child;
mod confine;
mod dependent;
mod failure;
mod forker;
mod frame_reader;
pub mod kernel;
mod meter;
mod monitor;
mod program;
pub mod sealed;
mod tables;
mod testimony;
mod worker;
pub mod zygote;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use cellhost_frames::{Input, Layers, Limit};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_stream::Stream;
use tracing::warn;

use self::{forker::Forker, monitor::Monitor};

pub use self::{
    account::CellLimits,
    allowance::{Allowance, Charge, Held},
    dependent::spawn_dependent,
    failure::{Failure, FailureKind},
    meter::{Label, Meter},
    worker::{Assignment, Ending, ReportSink, Worker},
};

/// Processes forked ahead of need, which hides the fork from a cell's latency.
const SPARES: usize = 2;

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
    /// Oldest first. A fork runs as a task, so that it is finished even if the request that waits for it is cancelled.
    spares: Mutex<VecDeque<JoinHandle<anyhow::Result<Worker>>>>,
    /// The anonymous memory of a new process, nearly all of which it shares with the zygote.
    inherited_bytes: usize,
}

impl Sandbox {
    /// `note_limit` is told each time that a cell is ended to keep within a budget or quota.
    pub async fn start(
        settings: zygote::ZygoteOptions,
        memory_budget: usize,
        note_limit: fn(Limit),
    ) -> anyhow::Result<Self> {
        let monitor = Monitor::start(memory_budget, note_limit)?;
        let forker = Arc::new(Forker::new(settings, monitor.clone())?);
        let (first, layers) = forker.fork().await?;
        if !layers.landlock {
            warn!("this kernel has no Landlock; cells run without it");
        }
        if !layers.seccomp {
            warn!("this kernel has no seccomp; cells run without a system call filter");
        }
        let inherited_bytes = first.anonymous_bytes();
        let spares = Mutex::new(VecDeque::from([tokio::spawn(async { Ok(first) })]));
        Ok(Self { layers, forker, monitor, spares, inherited_bytes })
    }

    /// The host's memory budget, if it is used up.
    pub fn memory_exhausted(&self) -> Option<Limit> {
        self.monitor.exhausted()
    }

    /// If the latest fork failed, returns why. Calling this also starts another fork, unless one is in progress.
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

    /// Ends the cell with this id or, without an id, every cell. Returns how many cells it ended. When it ends every
    /// cell, paused runs are not counted.
    pub fn stop_cells(&self, id: Option<u64>, why: &str) -> usize {
        // Whoever names a cell means that very script to end.
        let failure = Failure { is_external: id.is_none(), ..Failure::new(FailureKind::Stopped, why) };
        let mut stopped = 0;
        self.monitor.visit(|account| {
            if id.is_none_or(|id| id == account.id) {
                account.end(failure.clone());
                stopped += usize::from(!account.meter.claim_process() || id.is_some());
            }
        });
        stopped
    }

    /// Ends the process of a kept run, and stops charging for it at once.
    pub fn dismiss(&self, meter: &Arc<Meter>) {
        self.monitor.dismiss(meter);
    }

    /// Whether the cell with this meter has a process that can still run it.
    pub fn is_alive(&self, meter: &Arc<Meter>) -> bool {
        self.monitor.is_alive(meter)
    }

    /// Runs one cell, in `used` if that is still alive and else in a new process.
    pub async fn run(
        &self,
        used: Option<Worker>,
        cell: Assignment<impl Stream<Item = Held<Input>> + Unpin>,
        sink: &mut impl ReportSink,
    ) -> Ending {
        let _ended = cell.meter.ended.clone().drop_guard();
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
        spares.resize_with(SPARES, || self.fork());
        oldest
    }

    fn fork(&self) -> JoinHandle<anyhow::Result<Worker>> {
        let forker = self.forker.clone();
        tokio::spawn(async move { Ok(forker.fork().await?.0) })
    }
}
