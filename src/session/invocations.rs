//! The tool calls of a session that wait for an answer.

use std::collections::{BTreeMap, HashMap};

use uuid::Uuid;

use super::events::{Call, CellId};
use crate::{recent::Recent, refusal::Refusal, telemetry::Watch};

#[derive(Debug)]
pub struct Invocation {
    pub call: Call,
    /// The number by which the cell's process knows the call.
    pub promise: u64,
    /// `None` once its cell has paused.
    pub watch: Option<Watch>,
}

#[derive(Debug, Default)]
pub struct Invocations {
    /// Ordered by cell and sequence, so that a cell's calls are one range.
    pending: BTreeMap<(CellId, u64), Invocation>,
    by_id: HashMap<Uuid, (CellId, u64)>,
    input_bytes: usize,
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
        self.input_bytes += invocation.call.input.as_deref().map_or(0, str::len);
        self.by_id.insert(invocation.call.invocation, key);
        self.pending.insert(key, invocation);
    }

    /// Takes a call out of the table. `None` means that it had been answered or cancelled before.
    pub fn finish(&mut self, id: Uuid) -> Result<Option<Invocation>, Refusal> {
        let Some(invocation) = self.by_id.remove(&id).and_then(|key| self.pending.remove(&key)) else {
            return if self.finished.contains(&id) { Ok(None) } else { Err(Refusal::Unknown("invocation_id")) };
        };
        self.input_bytes -= invocation.call.input.as_deref().map_or(0, str::len);
        self.finished.insert(id);
        Ok(Some(invocation))
    }

    /// A cell's calls, in the order in which it made them.
    pub fn of(&self, cell: CellId) -> impl Iterator<Item = &Call> {
        self.pending.range((cell, 0)..=(cell, u64::MAX)).map(|(_, invocation)| &invocation.call)
    }

    /// Whether a cell has open calls, and none of them is one that the host will answer.
    pub fn waits_for_caller_alone(&self, cell: CellId) -> bool {
        self.of(cell).next().is_some() && self.of(cell).all(|call| !call.tool.is_mcp)
    }

    pub fn is_mcp(&self, id: Uuid) -> bool {
        self.by_id.get(&id).and_then(|key| self.pending.get(key)).is_some_and(|invocation| invocation.call.tool.is_mcp)
    }

    pub fn take_watches(&mut self, cell: CellId) -> impl Iterator<Item = Watch> {
        self.pending.range_mut((cell, 0)..=(cell, u64::MAX)).filter_map(|(_, invocation)| invocation.watch.take())
    }
}
