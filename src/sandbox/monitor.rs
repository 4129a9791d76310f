//! The thread that samples running cells, holds the host to its memory budget and reaps children.
//!
//! Only this thread reaps, so a pid that it has just read from its tables is safe for it to signal.

use std::{
    collections::{BTreeMap, HashSet},
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use rustix::process::{Pid, WaitOptions, getpid, waitpid};
use tracing::{info, warn};

use super::{
    account::{Account, PROCESS_BYTES},
    frame::{Failure, FailureKind},
    kernel,
};
use crate::{
    limits::{Limit, MIB},
    telemetry,
};

const SHORTEST_TICK: Duration = Duration::from_millis(2);
const BUSY_TICK: Duration = Duration::from_millis(20);
const QUIET_TICK: Duration = Duration::from_secs(1);
/// How fast one core can fill memory, in bytes a second. Ticks shorten as the budget comes within reach.
const FILL_RATE: f64 = 4e9;
/// How many parked cells are checked each second for running when they should not be.
const SWEEP_SIZE: usize = 2048;
/// Ending a cell smaller than this would harm a bystander and free nothing.
const SMALLEST_VICTIM: usize = MIB;

pub struct Monitor {
    budget: usize,
    over_budget: AtomicBool,
    tables: Mutex<Tables>,
    roused: Condvar,
}

#[derive(Default)]
struct Tables {
    /// Every running cell, by pid.
    cells: BTreeMap<i32, Arc<Account>>,
    cell_bytes: usize,
    /// The cells that may have run since their last sample. The rest are parked.
    active: HashSet<i32>,
    unreaped: Vec<Pid>,
    /// Something happened since the last tick.
    stirred: bool,
    quiet: bool,
}

impl Monitor {
    pub fn start(budget: usize) -> io::Result<Arc<Self>> {
        let monitor =
            Arc::new(Self { budget, over_budget: false.into(), tables: Mutex::default(), roused: Condvar::new() });
        let weak = Arc::downgrade(&monitor);
        thread::Builder::new().name("cellhost-monitor".into()).spawn(move || Self::run(&weak))?;
        Ok(monitor)
    }

    /// The budget, if it is used up.
    pub fn exhausted(&self) -> Option<Limit> {
        self.update(|_| {});
        self.over_budget.load(Relaxed).then_some(self.limit())
    }

    pub fn open(&self, account: Arc<Account>) {
        self.update(|tables| {
            tables.active.insert(key(account.pid));
            account.process.set(PROCESS_BYTES);
            tables.cells.insert(key(account.pid), account);
            tables.cell_bytes += PROCESS_BYTES;
        });
    }

    /// Notes that a cell was given something to do.
    pub fn activate(&self, pid: Pid) {
        self.update(|tables| _ = tables.active.insert(key(pid)));
    }

    pub fn close(&self, pid: Pid) {
        self.tables.lock().remove(key(pid));
    }

    /// Takes over a child that has been killed.
    pub fn reap(&self, pid: Pid) {
        self.update(|tables| {
            tables.remove(key(pid));
            tables.unreaped.push(pid);
        });
    }

    pub fn bytes_in_use(&self) -> usize {
        kernel::memory(getpid()).unwrap_or_default().anonymous + self.tables.lock().cell_bytes
    }

    /// Shows `visit` each running cell. Meanwhile none is reaped, so it may signal them.
    pub fn visit(&self, visit: impl FnMut(&Arc<Account>)) {
        self.tables.lock().cells.values().for_each(visit);
    }

    fn limit(&self) -> Limit {
        Limit::Bytes("host memory", self.budget)
    }

    fn update(&self, change: impl FnOnce(&mut Tables)) {
        let mut tables = self.tables.lock();
        change(&mut tables);
        tables.stirred = true;
        if std::mem::take(&mut tables.quiet) {
            self.roused.notify_one();
        }
    }

    fn run(weak: &Weak<Self>) {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let (mut swept_at, mut sweep_from) = (Instant::now(), 0);
        let mut pause = BUSY_TICK;
        while let Some(monitor) = weak.upgrade() {
            monitor.rest(pause);
            if swept_at.elapsed() >= QUIET_TICK {
                (swept_at, sweep_from) = (Instant::now(), monitor.sweep(sweep_from));
            }
            monitor.sample_active();
            let headroom = monitor.enforce_budget();
            monitor.reap_dead();
            pause =
                Duration::from_secs_f64(headroom as f64 / (FILL_RATE * cores as f64)).clamp(SHORTEST_TICK, BUSY_TICK);
        }
    }

    fn rest(&self, pause: Duration) {
        let mut tables = self.tables.lock();
        let stirred = std::mem::take(&mut tables.stirred);
        if !stirred && tables.active.is_empty() && tables.unreaped.is_empty() {
            tables.quiet = true;
            if self.roused.wait_for(&mut tables, QUIET_TICK).timed_out() {
                drop(tables);
                return kernel::release_free_memory();
            }
        }
        drop(tables);
        thread::sleep(pause);
    }

    /// Activates those of the next few cells that have used CPU, and returns where to go on.
    fn sweep(&self, from: i32) -> i32 {
        let accounts: Vec<_> =
            self.tables.lock().cells.range(from..).take(SWEEP_SIZE).map(|(_, account)| account.clone()).collect();
        for account in accounts.iter().filter(|account| account.sample_cpu()) {
            self.activate(account.pid);
        }
        accounts.get(SWEEP_SIZE - 1).map_or(0, |last| key(last.pid))
    }

    fn sample_active(&self) {
        let accounts: Vec<_> = {
            let Tables { cells, active, .. } = &mut *self.tables.lock();
            std::mem::take(active).iter().filter_map(|pid| cells.get(pid).cloned()).collect()
        };
        for account in accounts {
            let sample = account.enforce();
            let tables = &mut *self.tables.lock();
            if tables.cells.get(&key(account.pid)).is_some_and(|current| current.id == account.id) {
                tables.cell_bytes = tables.cell_bytes - account.process.get() + sample.private_bytes;
                account.process.set(sample.private_bytes);
                if sample.busy {
                    tables.active.insert(key(account.pid));
                }
            }
            if let Some(allowance) = &account.process.allowance {
                let shares_it = |other: &Account| {
                    other.process.allowance.as_ref().is_some_and(|theirs| Arc::ptr_eq(theirs, allowance))
                };
                while allowance.exhausted().and_then(|limit| tables.end_largest(limit, shares_it)).is_some() {}
            }
        }
    }

    /// Ends the largest cells until the host fits its budget, and returns the room that is left.
    fn enforce_budget(&self) -> usize {
        // The server's own memory stands for every store, catalog, queue and held result.
        let server_bytes = || kernel::memory(getpid()).unwrap_or_default().anonymous;
        let mut server = server_bytes();
        if server + self.tables.lock().cell_bytes > self.budget {
            kernel::release_free_memory();
            server = server_bytes();
        }
        let mut tables = self.tables.lock();
        while server + tables.cell_bytes > self.budget
            && let Some(held) = tables.end_largest(self.limit(), |_| true)
        {
            server = server.saturating_sub(held);
        }
        let used = server + tables.cell_bytes;
        match (self.over_budget.swap(used > self.budget, Relaxed), used > self.budget) {
            (false, true) => warn!("refusing new work: the host has reached {}", self.limit()),
            (true, false) => info!("the host is within its memory budget again"),
            _ => {}
        }
        self.budget.saturating_sub(used)
    }

    fn reap_dead(&self) {
        let mut unreaped = std::mem::take(&mut self.tables.lock().unreaped);
        unreaped.retain(|&pid| matches!(waitpid(Some(pid), WaitOptions::NOHANG), Ok(None)));
        self.tables.lock().unreaped.append(&mut unreaped);
    }
}

impl Tables {
    fn remove(&mut self, pid: i32) {
        self.active.remove(&pid);
        if let Some(account) = self.cells.remove(&pid) {
            self.cell_bytes -= account.process.get();
            account.process.set(0);
        }
    }

    /// Returns what the server was holding for the cell, unless none was worth ending.
    fn end_largest(&mut self, limit: Limit, among: impl Fn(&Account) -> bool) -> Option<usize> {
        let candidates = self.cells.values().filter(|account| among(account));
        let account =
            candidates.max_by_key(|account| (account.meter.is_dispensable.load(Relaxed), account.bytes()))?.clone();
        if !account.meter.claim_process() {
            (account.bytes() >= SMALLEST_VICTIM).then_some(())?;
            warn!("ending the largest cell to stay within {limit}");
            telemetry::count_limit(limit);
        }
        account.end(Failure::new(
            FailureKind::Memory,
            format!("the cell was stopped: it was the largest when {limit} was reached"),
        ));
        self.remove(key(account.pid));
        Some(account.meter.held.get())
    }
}

fn key(pid: Pid) -> i32 {
    pid.as_raw_nonzero().get()
}
