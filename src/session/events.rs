//! What goes into a session and what comes out of it.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use uuid::Uuid;

use super::{budget::TokenBudget, journal::Journal, output::Unread};
use crate::{
    quota::Slot,
    sandbox::{
        Meter,
        frame::{Failure, Input, Job},
    },
    telemetry::Parent,
    tools::{Catalog, Tool},
};

/// Counts from 1 in each session. It is short because models type it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CellId(pub(super) u64);

impl CellId {
    /// Any text that the host never gave out names a cell that does not exist.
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
    pub catalog: Arc<Catalog>,
    /// The cell's place among the host's, held until it closes.
    pub slot: Slot,
    /// The caller's span. With `None`, the cell is neither traced nor counted.
    pub parent: Option<Parent>,
    /// Lets the cell pause, once what it holds has been replayed.
    pub journal: Option<Box<Journal>>,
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
    Closed {
        execution: Arc<Execution>,
        final_sequence: u64,
    },
}

#[derive(Clone, Debug)]
pub struct Call {
    pub execution: Arc<Execution>,
    pub invocation: Uuid,
    pub sequence: u64,
    pub tool: Arc<Tool>,
    pub input: Option<Arc<str>>,
    pub span: Parent,
}

#[derive(Debug)]
pub struct Outcome {
    /// `None` for a missing cell.
    pub execution: Option<Arc<Execution>>,
    pub state: State,
    pub output: Unread,
    pub budget: Option<TokenBudget>,
    pub duration: Duration,
    pub usage: Usage,
}

#[derive(Clone, Debug)]
pub enum State {
    Finished { result: Result<(), Failure>, held: Duration },
    Yielded,
    Pending(Vec<Call>),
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

/// Something to do to a cell's process.
#[derive(Debug)]
pub enum Action {
    Start(CellId, Box<Job>, Arc<Meter>),
    Send(CellId, Input),
    Stop(CellId),
}
