//! What one running cell has used, and the limits that end it.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use cellhost_frames::{Limit, MIB};
use rustix::process::Pid;

use crate::{
    allowance::Charge,
    failure::{Failure, FailureKind},
    kernel,
    meter::Meter,
};

/// The fixed cost of a process that its resident size does not show: its page tables, and the pages that it has copied
/// from the zygote.
pub const PROCESS_BYTES: usize = 256 << 10;

/// What a process may hold besides its heap: its stack, and the allocator's slack.
const BESIDES_HEAP_BYTES: usize = 32 * MIB;

/// A cell that has used this much CPU time gets a lower priority, so that shorter cells go first.
const SHORT_CELL_CPU: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub struct CellLimits {
    pub memory_bytes: usize,
    pub cpu_time: Duration,
    pub frame_bytes: usize,
}

pub struct Account {
    pub pid: Pid,
    pub limits: CellLimits,
    /// The cell's number, unique until the host restarts.
    pub id: u64,
    pub started: Instant,
    pub meter: Arc<Meter>,
    /// What the process held when the monitor last looked.
    pub process: Charge,
    /// What the process had used before this cell.
    cpu_before: Duration,
    /// What the process shares with the zygote.
    inherited_bytes: usize,
    demoted: AtomicBool,
    verdict: OnceLock<Failure>,
}

pub struct Sample {
    pub private_bytes: usize,
    /// The process has run since the last sample, or is waiting for a CPU.
    pub busy: bool,
}

impl Account {
    pub fn new(pid: Pid, limits: CellLimits, meter: Arc<Meter>, cpu_before: Duration, inherited_bytes: usize) -> Self {
        *meter.pid.lock() = Some(pid);
        meter.peak_bytes.store(PROCESS_BYTES, Relaxed);
        let (demoted, verdict) = Default::default();
        static CELLS: AtomicU64 = AtomicU64::new(1);
        let (id, started, process) = (CELLS.fetch_add(1, Relaxed), Instant::now(), meter.caller.charge(0));
        Self { pid, limits, id, started, process, meter, cpu_before, inherited_bytes, demoted, verdict }
    }

    /// Updates the meter's CPU time, and says whether it rose.
    pub fn sample_cpu(&self) -> bool {
        let used = kernel::cpu_time(self.pid).unwrap_or_default().saturating_sub(self.cpu_before).as_nanos() as u64;
        self.meter.cpu_nanos.fetch_max(used, Relaxed) < used
    }

    /// Updates the meter's peak, and returns what the process holds now.
    pub fn sample_memory(&self) -> Option<usize> {
        let private = kernel::memory(self.pid)?.anonymous.saturating_sub(self.inherited_bytes) + PROCESS_BYTES;
        self.meter.peak_bytes.fetch_max(private, Relaxed);
        Some(private)
    }

    /// Takes a sample and acts on it.
    pub fn enforce(&self) -> Sample {
        let busy = self.sample_cpu() || kernel::is_runnable(self.pid);
        let Some(private_bytes) = self.sample_memory() else {
            // A cell that runs unmeasured could take all of the host's memory.
            if busy && self.verdict().is_none() {
                tracing::warn!("ending a cell whose memory cannot be read from /proc");
                self.end(Failure::external(
                    FailureKind::Stopped,
                    "the cell was stopped: the host cannot measure its memory",
                ));
            }
            return Sample { busy, private_bytes: self.process.get() };
        };
        let sample = Sample { busy, private_bytes };
        let CellLimits { memory_bytes, cpu_time, frame_bytes } = self.limits;
        // The engine stops itself at its heap limit. This check catches an engine that fails to stop. It must leave
        // room for a frame in both its encoded and its decoded form.
        let in_transit = 2 * frame_bytes.min(memory_bytes);
        if sample.private_bytes > memory_bytes.saturating_add(in_transit + BESIDES_HEAP_BYTES) {
            self.end(Failure::out_of_memory(memory_bytes));
        } else if self.cpu_time() > cpu_time {
            self.end(Failure::past(FailureKind::Cpu, Limit::CpuTime(cpu_time)));
        } else if self.cpu_time() > SHORT_CELL_CPU && !self.demoted.swap(true, Relaxed) {
            kernel::demote(self.pid);
        }
        sample
    }

    pub fn end(&self, failure: Failure) {
        self.verdict.get_or_init(|| failure);
        kernel::kill(self.pid);
    }

    /// Why the monitor ended the cell, if it did.
    pub fn verdict(&self) -> Option<&Failure> {
        self.verdict.get()
    }

    pub fn cpu_time(&self) -> Duration {
        self.meter.cpu_time()
    }

    /// All that the cell holds, in its process and in the server.
    pub fn bytes(&self) -> usize {
        self.process.get() + self.meter.held.used()
    }

    /// Whether the process can be reused for another cell: it has used little CPU time, and the monitor has not ended
    /// it.
    pub fn is_unmarked(&self) -> bool {
        self.cpu_time() <= SHORT_CELL_CPU && self.verdict().is_none()
    }
}
