//! The monitor's table of running cells, and its choice of which to end when memory runs short.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use cellhost_frames::{Limit, MIB};
use rustix::process::Pid;
use tracing::warn;

use crate::{
    account::{Account, PROCESS_BYTES},
    allowance::Allowance,
    failure::{Failure, FailureKind},
    meter::Meter,
};

/// Ending a cell smaller than this would harm a bystander and free little.
const SMALLEST_VICTIM: usize = MIB;
/// How long the server may take to free what it held for a cell that was ended.
const FREEING_TIME: Duration = Duration::from_millis(100);

pub struct Cells {
    /// Every running cell, by pid.
    pub by_pid: BTreeMap<i32, Arc<Account>>,
    /// What their processes held at the last sample.
    pub process_bytes: usize,
    /// The cells that may have run since their last sample. The rest are parked.
    pub active: HashSet<i32>,
    /// Each allowance that has running cells, and how many it has, keyed by the allowance's id.
    allowances: HashMap<usize, (Allowance, usize)>,
    just_ended: Vec<Victim>,
    note_limit: fn(Limit),
}

struct Victim {
    at: Instant,
    meter: Weak<Meter>,
    was_kept_run: bool,
}

impl Cells {
    pub fn new(note_limit: fn(Limit)) -> Self {
        let (by_pid, process_bytes, active, allowances, just_ended) = Default::default();
        Self { by_pid, process_bytes, active, allowances, just_ended, note_limit }
    }

    pub fn account_of(&self, meter: &Arc<Meter>) -> Option<&Arc<Account>> {
        let pid = (*meter.pid.lock())?;
        self.by_pid.get(&key(pid)).filter(|account| Arc::ptr_eq(&account.meter, meter))
    }

    pub fn insert(&mut self, account: Arc<Account>) {
        let caller = &account.meter.caller;
        if let Some(id) = caller.id() {
            self.allowances.entry(id).or_insert_with(|| (caller.clone(), 0)).1 += 1;
        }
        self.set_process_bytes(&account, PROCESS_BYTES);
        self.active.insert(key(account.pid));
        self.by_pid.insert(key(account.pid), account);
    }

    pub fn set_process_bytes(&mut self, account: &Account, bytes: usize) {
        self.process_bytes = self.process_bytes - account.process.get() + bytes;
        account.process.set(bytes);
    }

    pub fn remove(&mut self, pid: Pid) {
        self.active.remove(&key(pid));
        let Some(account) = self.by_pid.remove(&key(pid)) else { return };
        self.set_process_bytes(&account, 0);
        if let Some(id) = account.meter.caller.id()
            && let Some((_, cells)) = self.allowances.get_mut(&id)
        {
            *cells -= 1;
            if *cells == 0 {
                self.allowances.remove(&id);
            }
        }
    }

    /// Ends cells of each caller that has exceeded its quota.
    pub fn enforce_quotas(&mut self) {
        self.just_ended.retain(|victim| victim.at.elapsed() < FREEING_TIME && victim.meter.strong_count() > 0);
        let callers = self.allowances.values().map(|(allowance, _)| allowance);
        for caller in callers.filter(|caller| caller.exhausted().is_some()).cloned().collect::<Vec<_>>() {
            let is_theirs = |meter: &Meter| meter.caller.id() == caller.id();
            while let Some(limit) = caller.overdrawn_by(self.being_freed(is_theirs)) {
                // Small cells are normally spared. If the caller is far over its quota they are ended too, because many
                // small cells can add up.
                let is_far_over = caller.overdrawn_by(caller.limit().unwrap_or_default() / 4).is_some();
                if !self.end_one(limit, if is_far_over { 0 } else { SMALLEST_VICTIM }, is_theirs) {
                    break;
                }
            }
        }
    }

    /// Ends cells until the host fits its budget, and returns what it then uses.
    pub fn enforce_budget(&mut self, server_bytes: usize, budget: usize) -> usize {
        loop {
            let used = server_bytes.saturating_sub(self.being_freed(|_| true)) + self.process_bytes;
            if used <= budget || !self.end_one(Limit::HostMemory(budget), SMALLEST_VICTIM, |_| true) {
                return used;
            }
        }
    }

    /// Ends a cell's process and stops charging for it, without waiting for it to die.
    pub fn end(&mut self, account: &Account, failure: Failure) {
        account.end(failure);
        self.remove(account.pid);
    }

    fn victims(&self, among: impl Fn(&Meter) -> bool) -> impl Iterator<Item = (Arc<Meter>, bool)> {
        let victims = self.just_ended.iter().filter_map(|victim| Some((victim.meter.upgrade()?, victim.was_kept_run)));
        victims.filter(move |(meter, _)| among(meter))
    }

    fn being_freed(&self, among: impl Fn(&Meter) -> bool) -> usize {
        self.victims(among).map(|(meter, _)| meter.held.used()).sum()
    }

    /// Ends a kept run or else the largest cell, and says whether it did.
    fn end_one(&mut self, limit: Limit, smallest: usize, among: impl Fn(&Meter) -> bool) -> bool {
        let rank = |account: &&Arc<Account>| (account.meter.is_dispensable.load(Relaxed), account.bytes());
        let Some(account) = self.by_pid.values().filter(|account| among(&account.meter)).max_by_key(rank).cloned()
        else {
            return false;
        };
        let was_kept_run = account.meter.claim_process();
        if !was_kept_run {
            // Spare a cell that is too small. Also wait if a kept run was just ended, because that frees its store and
            // its tools too, which may be enough.
            if account.bytes() < smallest || self.victims(&among).any(|(_, was_kept_run)| was_kept_run) {
                return false;
            }
            warn!("ending the largest cell to stay within {limit}");
            (self.note_limit)(limit);
        }
        let message = format!("the cell was stopped: it was the largest when {limit} was reached");
        // Only a caller's one cell has surely passed the limit by itself.
        let is_alone = self.by_pid.values().filter(|other| among(&other.meter)).count() == 1;
        let is_external = matches!(limit, Limit::HostMemory(_)) || !is_alone;
        self.end(&account, Failure { is_external, ..Failure::new(FailureKind::Memory, message) });
        self.just_ended.push(Victim { at: Instant::now(), meter: Arc::downgrade(&account.meter), was_kept_run });
        true
    }
}

pub fn key(pid: Pid) -> i32 {
    pid.as_raw_nonzero().get()
}
