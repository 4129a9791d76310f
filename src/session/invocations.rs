//! The tool calls of a session that wait for an answer.

use std::{
    collections::{BTreeMap, HashMap},
    time::Instant,
};
use uuid::Uuid;

use super::{call::Call, events::CellId, journal::CallState};
use crate::{admission::Refusal, plumbing::recent::Recent, telemetry::Watch};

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

#[derive(Debug, Default)]
pub struct Invocations {
    /// Ordered by cell and sequence, so that a cell's calls are one range.
    pending: BTreeMap<(CellId, u64), Invocation>,
    by_id: HashMap<Uuid, (CellId, u64)>,
    input_bytes: usize,
    /// How many calls of each cell wait for an approval.
    asking: HashMap<CellId, usize>,
    finished: Recent<Uuid>,
}

impl Invocations {
    pub fn len(&self) -> usize {
        self.pending.len()
    }

    pub fn input_bytes(&self) -> usize {
        self.input_bytes
    }

    pub fn insert(&mut self, invocation: Invocation) {
        let key = (invocation.call.execution.cell, invocation.call.sequence);
        self.input_bytes += invocation.call.input().map_or(0, str::len);
        self.by_id.insert(invocation.call.invocation, key);
        if invocation.call.state == CallState::Asking {
            *self.asking.entry(key.0).or_default() += 1;
        }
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
        let invocation = self.pending.remove(&self.by_id.remove(&id)?)?;
        self.input_bytes -= invocation.call.input().map_or(0, str::len);
        let cell = invocation.call.execution.cell;
        if invocation.call.state == CallState::Asking
            && let Some(count @ 2..) = self.asking.remove(&cell)
        {
            self.asking.insert(cell, count - 1);
        }
        Some(invocation)
    }

    pub fn get(&self, id: Uuid) -> Option<&Call> {
        Some(&self.pending.get(self.by_id.get(&id)?)?.call)
    }

    pub fn all(&self) -> impl Iterator<Item = &Invocation> {
        self.pending.values()
    }

    pub fn is_asking(&self, cell: CellId) -> bool {
        self.asking.contains_key(&cell)
    }

    /// A cell's calls, in the order in which it made them.
    pub fn of(&self, cell: CellId) -> impl Iterator<Item = &Call> {
        self.pending.range((cell, 0)..=(cell, u64::MAX)).map(|(_, invocation)| &invocation.call)
    }

    /// Whether a cell has open calls, and none of them is one that a source is working on.
    pub fn waits_for_caller_alone(&self, cell: CellId) -> bool {
        self.of(cell).next().is_some() && !self.of(cell).any(Call::is_with_upstream)
    }

    pub fn with_promise(&self, cell: CellId, promise: u64) -> Option<Uuid> {
        let mut of_cell = self.pending.range((cell, 0)..=(cell, u64::MAX)).map(|(_, invocation)| invocation);
        Some(of_cell.find(|invocation| invocation.promise == promise)?.call.invocation)
    }

    pub fn take_watches(&mut self, cell: CellId) -> impl Iterator<Item = Watch> {
        self.pending.range_mut((cell, 0)..=(cell, u64::MAX)).filter_map(|(_, invocation)| invocation.watch.take())
    }
}
