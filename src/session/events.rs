//! What goes into a session and what comes out of it.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_frames::{Input, Job};
use cellhost_sandbox::{Failure, Meter};
use uuid::Uuid;

use super::{
    budget::TokenBudget,
    call::{Call, CallEnding},
    journal::Journal,
    output::OutputBuffer,
    state::SessionOptions,
    store::Store,
};
use crate::{
    admission::{SharedCatalog, Slot},
    telemetry::Parent,
};

/// Counts from 1 in each session. It is short because models type it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CellId(pub(super) u64);

impl CellId {
    /// Text that is not an id in the host's format parses to 0, which no cell has.
    pub fn parse(text: &str) -> Self {
        Self(text.parse().ok().filter(|_| !text.starts_with(['0', '+'])).unwrap_or(0))
    }
}

impl fmt::Display for CellId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The ids that every event of a cell carries.
#[derive(Debug, PartialEq, Eq)]
pub struct Execution {
    pub id: Arc<str>,
    pub cell: CellId,
    pub tool_call_id: String,
}

pub struct Execute {
    pub execution_id: String,
    pub tool_call_id: String,
    pub source: String,
    pub catalog: SharedCatalog,
    /// The cell's slot in the host's limit on open cells. It is held until the cell closes.
    pub slot: Slot,
    /// The caller's span. With `None`, the cell is neither traced nor counted.
    pub parent: Option<Parent>,
    pub journal: Option<Box<Journaled>>,
}

/// How a cell keeps its journal.
pub struct Journaled {
    /// If it is from a continuation, its entries are replayed first.
    pub journal: Journal,
    /// The cell pauses whenever it waits for its caller alone. Otherwise it runs on until it is suspended.
    pub pauses: bool,
    /// For a cell that began elsewhere: the options and the store that it began with.
    pub began_with: Option<(SessionOptions, Store)>,
}

/// A request for a cell's next outcome.
#[derive(Debug)]
pub struct Observation<O> {
    /// Comes back with the outcome, to tell the adapter whom it is for.
    pub observer: O,
    pub arrived: Instant,
    pub yield_after: Duration,
    pub yield_when: YieldWhen,
    pub budget: Option<TokenBudget>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct YieldWhen {
    pub output: bool,
    pub pending: bool,
    /// As `pending`, for an adapter that asks for approvals itself. The output stays unread.
    pub asking: bool,
}

/// Something to tell the caller.
#[derive(Debug)]
pub enum Event<O> {
    Call(Call),
    CallCancelled {
        execution: Arc<Execution>,
        invocation: Uuid,
    },
    Notification {
        execution: Arc<Execution>,
        id: Uuid,
        text: String,
    },
    /// The observer is `None` where the session collected the outcome itself, while draining.
    Outcome(Option<O>, Box<Outcome>),
    /// A replay is over, or a cell that is being suspended has come to rest or has ended.
    AtRest(CellId),
    Closed {
        execution: Arc<Execution>,
        final_sequence: u64,
    },
}

impl<O> Event<O> {
    /// The size of what the event carries for the caller.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Call(call) => call.input().map_or(0, str::len),
            Self::Notification { text, .. } => text.len(),
            Self::Outcome(_, outcome) => outcome.bytes(),
            Self::CallCancelled { .. } | Self::AtRest(_) | Self::Closed { .. } => 0,
        }
    }
}

impl Outcome {
    /// About what the outcome takes in memory.
    pub fn bytes(&self) -> usize {
        let calls = if let State::Pending(calls) | State::Suspended(calls) = &self.state { &calls[..] } else { &[] };
        self.output.bytes() + calls.iter().filter_map(Call::input).map(str::len).sum::<usize>()
    }
}

#[derive(Debug)]
pub struct Outcome {
    /// `None` for a missing cell.
    pub execution: Option<Arc<Execution>>,
    pub state: State,
    pub output: OutputBuffer,
    pub budget: Option<TokenBudget>,
    pub duration: Duration,
    pub usage: Usage,
    /// For a paused cell, how long it is until the script's earliest timer is due.
    pub next_timer: Option<Duration>,
}

#[derive(Clone, Debug)]
pub enum State {
    Finished { result: Result<(), Failure>, held: Duration },
    Yielded,
    Pending(Vec<Call>),
    Suspended(Vec<Call>),
    Terminated,
    Missing,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub cpu_time: Duration,
    pub peak_memory_bytes: usize,
    pub calls: u64,
    pub dropped_notifications: u64,
}

/// Something for the session's driver to do.
#[derive(Debug)]
pub enum Action {
    Start(CellId, Box<Job>, Arc<Meter>),
    Send(CellId, Input),
    Stop(CellId),
    /// Put the end of a call on record, with how long the call was open.
    Record(Box<Call>, CallEnding, Duration),
}
