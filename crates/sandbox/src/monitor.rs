//! The thread that samples running cells, holds the host to its memory budget and reaps children.
//!
//! Only this thread reaps, so a pid that it has just read from its tables is safe for it to signal.

use std::{
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use cellhost_frames::Limit;
use parking_lot::{Condvar, Mutex};
use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions, getpid, waitid, waitpid};
use tracing::{debug, info, warn};

use crate::{
    account::Account,
    failure::{Failure, FailureKind},
    kernel,
    meter::Meter,
    tables::{Cells, key},
};

const SHORTEST_TICK: Duration = Duration::from_millis(2);
const BUSY_TICK: Duration = Duration::from_millis(20);
const QUIET_TICK: Duration = Duration::from_secs(1);
/// How fast one core can fill memory, in bytes a second. The monitor samples more often as memory use nears the budget.
const FILL_RATE: f64 = 4e9;
/// How many parked (idle) cells are checked each second, to catch any that use CPU when they should not.
const SWEEP_SIZE: usize = 2048;

pub struct Monitor {
    budget: usize,
    over_budget: AtomicBool,
    tables: Mutex<Tables>,
    roused: Condvar,
}

struct Tables {
    cells: Cells,
    unreaped: Vec<Pid>,
    /// Something happened since the last tick.
    stirred: bool,
    quiet: bool,
}

impl Monitor {
    pub fn start(budget: usize, note_limit: fn(Limit)) -> io::Result<Arc<Self>> {
        kernel::fix_allocator_thresholds();
        let tables = Tables { cells: Cells::new(note_limit), unreaped: Vec::new(), stirred: false, quiet: false };
        let monitor =
            Arc::new(Self { budget, over_budget: false.into(), tables: tables.into(), roused: Condvar::new() });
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
        self.update(|tables| tables.cells.insert(account));
    }

    /// Notes that a cell may be running again.
    pub fn activate(&self, pid: Pid) {
        self.update(|tables| _ = tables.cells.active.insert(key(pid)));
    }

    pub fn close(&self, pid: Pid) {
        self.tables.lock().cells.remove(pid);
    }

    /// Ends the process of a kept run, and stops charging for it at once.
    pub fn dismiss(&self, meter: &Arc<Meter>) {
        let cells = &mut self.tables.lock().cells;
        if let Some(account) = cells.account_of(meter).cloned() {
            cells.end(&account, Failure::external(FailureKind::Stopped, "the host needed the room"));
        }
    }

    /// Whether a cell's process has neither died nor been told to. It asks the kernel, because the cell's task reports
    /// a death only some time after it.
    pub fn is_alive(&self, meter: &Arc<Meter>) -> bool {
        let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.tables.lock().cells.account_of(meter).is_some_and(|account| {
            account.verdict().is_none() && matches!(waitid(WaitId::Pid(account.pid), only_look), Ok(None))
        })
    }

    /// Hands a killed child to the monitor, which reaps it.
    pub fn reap(&self, pid: Pid) {
        self.update(|tables| {
            tables.cells.remove(pid);
            tables.unreaped.push(pid);
        });
    }

    pub fn bytes_in_use(&self) -> usize {
        kernel::memory(getpid()).unwrap_or_default().anonymous + self.tables.lock().cells.process_bytes
    }

    /// Calls `visit` for each running cell. No cell is reaped meanwhile, so `visit` may safely signal them.
    pub fn visit(&self, visit: impl FnMut(&Arc<Account>)) {
        self.tables.lock().cells.by_pid.values().for_each(visit);
    }

    fn limit(&self) -> Limit {
        Limit::HostMemory(self.budget)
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
        // SAFETY: this thread uses only the files that it opens itself, and standard error. It wakes no task, which
        // would write to a descriptor of the runtime's.
        if let Err(error) = unsafe { kernel::leave_shared_descriptors() } {
            debug!("the monitor shares the server's descriptors: {error}");
        }
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let (mut swept_at, mut sweep_from) = (Instant::now(), 0);
        let mut pause = BUSY_TICK;
        while let Some(monitor) = weak.upgrade() {
            monitor.rest(pause);
            if swept_at.elapsed() >= QUIET_TICK {
                (swept_at, sweep_from) = (Instant::now(), monitor.sweep(sweep_from));
            }
            monitor.sample_active();
            monitor.tables.lock().cells.enforce_quotas();
            let headroom = monitor.enforce_budget();
            monitor.reap_dead();
            pause =
                Duration::from_secs_f64(headroom as f64 / (FILL_RATE * cores as f64)).clamp(SHORTEST_TICK, BUSY_TICK);
        }
    }

    fn rest(&self, pause: Duration) {
        let mut tables = self.tables.lock();
        let stirred = std::mem::take(&mut tables.stirred);
        if !stirred && tables.cells.active.is_empty() && tables.unreaped.is_empty() {
            tables.quiet = true;
            if self.roused.wait_for(&mut tables, QUIET_TICK).timed_out() {
                drop(tables);
                return kernel::release_free_memory();
            }
        }
        drop(tables);
        thread::sleep(pause);
    }

    /// Checks the next batch of cells, and marks those that have used CPU as active. Returns the pid at which the next
    /// sweep starts.
    fn sweep(&self, from: i32) -> i32 {
        let accounts: Vec<_> = self
            .tables
            .lock()
            .cells
            .by_pid
            .range(from..)
            .take(SWEEP_SIZE)
            .map(|(_, account)| account.clone())
            .collect();
        for account in accounts.iter().filter(|account| account.sample_cpu()) {
            self.activate(account.pid);
        }
        accounts.get(SWEEP_SIZE - 1).map_or(0, |last| key(last.pid))
    }

    fn sample_active(&self) {
        let accounts: Vec<_> = {
            let Cells { by_pid, active, .. } = &mut self.tables.lock().cells;
            std::mem::take(active).iter().filter_map(|pid| by_pid.get(pid).cloned()).collect()
        };
        for account in accounts {
            let sample = account.enforce();
            let cells = &mut self.tables.lock().cells;
            if cells.by_pid.get(&key(account.pid)).is_some_and(|current| current.id == account.id) {
                cells.set_process_bytes(&account, sample.private_bytes);
                if sample.busy {
                    cells.active.insert(key(account.pid));
                }
            }
        }
    }

    /// Ends the largest cells until the host fits its budget, and returns the room that is left.
    fn enforce_budget(&self) -> usize {
        // The server's own memory use covers every store, catalog, queue and held result.
        let server_bytes = || kernel::memory(getpid()).unwrap_or_default().anonymous;
        let mut server = server_bytes();
        if server + self.tables.lock().cells.process_bytes > self.budget {
            kernel::release_free_memory();
            server = server_bytes();
        }
        let used = self.tables.lock().cells.enforce_budget(server, self.budget);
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
