//! The tool calls of a session that wait for an answer.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Instant,
};
use uuid::Uuid;

use crate::{
    admission::Refusal,
    calls::{Call, CallState, CellId},
    plumbing::recent::Recent,
    telemetry::Watch,
};

#[derive(Debug)]
pub struct Invocation {
    pub call: Call,
    /// The number by which the cell's process knows the call.
    pub promise: u64,
    /// The tool was declared to give MCP results, and the rules treat them as such even if they are not marked.
    pub expects_mcp_result: bool,
    /// `None` once its cell has paused.
    pub watch: Option<Watch>,
    pub since: Instant,
}

/// A number of calls, and the size of their inputs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub calls: usize,
    pub input_bytes: usize,
}

impl Tally {
    fn add(&mut self, call: &Call) {
        self.calls += 1;
        self.input_bytes += call.input_bytes();
    }

    fn subtract(&mut self, call: &Call) {
        self.calls -= 1;
        self.input_bytes -= call.input_bytes();
    }
}

#[derive(Debug, Default)]
struct CellTally {
    open: Tally,
    asking: usize,
}

#[derive(Debug, Default)]
pub struct Invocations {
    /// Ordered by cell and sequence, so that a cell's calls are one range.
    pending: BTreeMap<(CellId, u64), Invocation>,
    by_id: HashMap<Uuid, (CellId, u64)>,
    by_cell: HashMap<CellId, CellTally>,
    all: Tally,
    sent: Tally,
    /// The queued calls, oldest first.
    queue: BTreeSet<(Instant, (CellId, u64))>,
    finished: Recent<Uuid>,
}

impl Invocations {
    pub fn tally(&self) -> Tally {
        self.all
    }

    pub fn tally_of(&self, cell: CellId) -> Tally {
        self.by_cell.get(&cell).map(|tally| tally.open).unwrap_or_default()
    }

    pub fn sent(&self) -> Tally {
        self.sent
    }

    pub fn oldest_queued(&self) -> Option<&Call> {
        Some(&self.pending.get(&self.queue.first()?.1)?.call)
    }

    pub fn insert(&mut self, invocation: Invocation) {
        let call = &invocation.call;
        let key = (call.execution.cell, call.sequence);
        let of_cell = self.by_cell.entry(key.0).or_default();
        of_cell.open.add(call);
        self.all.add(call);
        match call.state {
            CallState::Asking => of_cell.asking += 1,
            CallState::Sent => self.sent.add(call),
            CallState::Queued => _ = self.queue.insert((invocation.since, key)),
            CallState::Deferred | CallState::Refused => {}
        }
        self.by_id.insert(call.invocation, key);
        self.pending.insert(key, invocation);
    }

    /// Takes a call out of the table. `None` means that it had been answered or cancelled before.
    pub fn finish(&mut self, id: Uuid) -> Result<Option<Invocation>, Refusal> {
        let Some(invocation) = self.remove(id) else {
            return if self.finished.contains(&id) { Ok(None) } else { Err(Refusal::Unknown("invocation_id")) };
        };
        self.finished.insert(id);
        Ok(Some(invocation))
    }

    /// Takes a call out of the table without a trace.
    pub fn remove(&mut self, id: Uuid) -> Option<Invocation> {
        let key = self.by_id.remove(&id)?;
        let invocation = self.pending.remove(&key)?;
        let (call, of_cell) = (&invocation.call, self.by_cell.get_mut(&key.0)?);
        of_cell.open.subtract(call);
        self.all.subtract(call);
        match call.state {
            CallState::Asking => of_cell.asking -= 1,
            CallState::Sent => self.sent.subtract(call),
            CallState::Queued => _ = self.queue.remove(&(invocation.since, key)),
            CallState::Deferred | CallState::Refused => {}
        }
        if of_cell.open.calls == 0 {
            self.by_cell.remove(&key.0);
        }
        Some(invocation)
    }

    pub fn find(&self, id: Uuid) -> Option<&Invocation> {
        self.pending.get(self.by_id.get(&id)?)
    }

    pub fn get(&self, id: Uuid) -> Option<&Call> {
        Some(&self.find(id)?.call)
    }

    pub fn all(&self) -> impl Iterator<Item = &Invocation> {
        self.pending.values()
    }

    pub fn is_asking(&self, cell: CellId) -> bool {
        self.by_cell.get(&cell).is_some_and(|tally| tally.asking > 0)
    }

    /// A cell's calls, in the order in which it made them.
    pub fn of(&self, cell: CellId) -> impl Iterator<Item = &Call> {
        self.pending.range((cell, 0)..=(cell, u64::MAX)).map(|(_, invocation)| &invocation.call)
    }

    /// Whether a cell has open calls, and none of them is one that the host will move on by itself.
    pub fn waits_for_caller_alone(&self, cell: CellId) -> bool {
        let is_the_hosts = |call: &Call| call.is_with_upstream() || call.state == CallState::Queued;
        self.by_cell.contains_key(&cell) && !self.of(cell).any(is_the_hosts)
    }

    pub fn waits_for_approvals_alone(&self, cell: CellId) -> bool {
        self.by_cell.get(&cell).is_some_and(|tally| tally.asking == tally.open.calls)
    }

    pub fn with_promise(&self, cell: CellId, promise: u64) -> Option<Uuid> {
        let mut of_cell = self.pending.range((cell, 0)..=(cell, u64::MAX)).map(|(_, invocation)| invocation);
        Some(of_cell.find(|invocation| invocation.promise == promise)?.call.invocation)
    }

    pub fn take_watches(&mut self, cell: CellId) -> impl Iterator<Item = Watch> {
        self.pending.range_mut((cell, 0)..=(cell, u64::MAX)).filter_map(|(_, invocation)| invocation.watch.take())
    }
}
