//! What goes into a session and what comes out of it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_frames::{Content, Input, Job};
use cellhost_sandbox::{Failure, Meter};
use uuid::Uuid;

use super::{
    budget::TokenBudget, journal::Journal, output::OutputBuffer, recorder::PausePolicy, state::SessionOptions,
    store::Store,
};
use crate::{
    admission::{SharedCatalog, Slot},
    calls::{Call, CallEnding, CallRecord, CellId, Execution, FinishedCalls},
    ledger::{SessionKey, StoreWrites},
    telemetry::Parent,
};

/// Ends the failure of a script whose calls are kept.
pub const REUSE_OFFER: &str = "\nTo go on without repeating them, send the whole corrected script with \
    reuseFinishedCalls() as its first line. A call with the same input then gets its earlier result. \
    Only the next script that calls a tool can do this.";

#[derive(Default)]
pub struct Execute {
    pub execution_id: String,
    pub tool_call_id: String,
    pub source: String,
    pub catalog: SharedCatalog,
    /// The cell's slot in the host's limit on open cells. It is held until the cell closes.
    pub slot: Slot,
    /// The caller's span. With `None`, the cell is neither traced nor counted.
    pub parent: Option<Parent>,
    pub mode: RunMode,
    /// With a named session, the cell uses the store in the ledger and not the one in memory.
    pub named_session: Option<Arc<SessionKey>>,
    pub journal: Option<Box<Journaled>>,
}

/// How a caller follows a cell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RunMode {
    /// One observation after another, for as long as the caller likes.
    #[default]
    Observed,
    /// One observation, which lasts until the cell ends or pauses. The wall time limit applies.
    ToEnd {
        /// How many more items of output are sent on as they are printed.
        streamed_items: u64,
    },
}

impl RunMode {
    pub fn streams_output(self) -> bool {
        matches!(self, Self::ToEnd { streamed_items: 1.. })
    }
}

/// How a cell keeps its journal.
pub struct Journaled {
    /// If it has entries, they are replayed first.
    pub journal: Journal,
    pub policy: PausePolicy,
    /// A journal that grows past this is dropped, and the cell can no longer pause.
    pub most_bytes: usize,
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

impl<O> Observation<O> {
    /// The one observation of a cell that runs to its end.
    pub fn to_end(observer: O, budget: TokenBudget) -> Self {
        let (arrived, yield_when) = (Instant::now(), YieldWhen::default());
        Self { observer, arrived, yield_after: Duration::MAX, yield_when, budget: Some(budget) }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct YieldWhen {
    pub output: bool,
    pub pending: bool,
    /// As `pending`, for an adapter that asks for approvals itself. The output stays unread.
    pub asking: bool,
}

/// Something to tell the caller, or to do in the ledger before the caller is told more.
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
    /// Only of a cell that streams its output.
    Output {
        execution: Arc<Execution>,
        item: Content,
    },
    /// The observer is `None` where the session collected the outcome itself, while draining.
    Outcome(Option<O>, Box<Outcome>),
    Closed {
        execution: Arc<Execution>,
        final_sequence: u64,
    },

    /// The cell waits for a key of its named session.
    Load {
        cell: CellId,
        session: Arc<SessionKey>,
        key: String,
    },
    /// The cell waits for the calls that its named session's failed script has finished.
    LoadFinishedCalls {
        cell: CellId,
        session: Arc<SessionKey>,
    },
    DropFinishedCalls(Arc<SessionKey>),
    /// A replay is over, or the cell has stopped in order to pause.
    AtRest(CellId),
    /// A cell in the ledger cannot go on here. It is left open, so that the cause does not become its outcome.
    Interrupted(CellId, Box<Failure>),
    /// A cell has ended that has a journal or leaves something to a named session. This comes before its outcome.
    Ended(Box<Ending>),
}

/// What the ledger needs to know of a cell's end.
#[derive(Debug)]
pub struct Ending {
    pub cell: CellId,
    pub result: Result<(), Failure>,
    /// The script had not come to its pause again, so the run has not ended.
    pub was_replaying: bool,
    pub is_in_ledger: bool,
    /// Of a cell in the ledger: the output since its latest commit.
    pub output: OutputBuffer,
    pub store: Store,
    pub writes: Option<StoreWrites>,
    /// Of a script that has failed in a named session.
    pub finished_calls: Option<(Arc<SessionKey>, FinishedCalls)>,
    /// Of a cell in the ledger.
    pub calls: Vec<CallRecord>,
    /// The calls, in the words that end a failure's message.
    pub calls_made: String,
    pub usage: Usage,
}

impl<O> Event<O> {
    /// The size of what the event carries for the caller.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Call(call) => call.input_bytes(),
            Self::Notification { text, .. } => text.len(),
            Self::Output { item, .. } => item.bytes(),
            Self::Outcome(_, outcome) => outcome.bytes(),
            _ => 0,
        }
    }
}

#[derive(Debug)]
pub struct Outcome {
    /// `None` for a missing cell.
    pub execution: Option<Arc<Execution>>,
    pub state: State,
    pub output: OutputBuffer,
    /// `None` if the output needs no further cut.
    pub budget: Option<TokenBudget>,
    pub duration: Duration,
    pub usage: Usage,
    /// For a paused cell, how long it is until the script's earliest timer is due.
    pub next_timer: Option<Duration>,
    /// For a paused cell, what resumes it.
    pub handle: Option<String>,
    /// For a cell that runs to its end, all the calls that it has made.
    pub calls: Vec<CallRecord>,
    /// For a cell that has paused for approvals, the calls that it has made, in words for a model.
    pub calls_made: String,
    /// For a cell that runs to its end, what it has added to a store that has no name.
    pub stored: Vec<(Arc<str>, Arc<str>)>,
    /// For a cell that was resumed, the calls whose answers came too late.
    pub ignored: Vec<Uuid>,
}

impl Execute {
    /// Empty unless the cell is in a named session.
    pub fn session_id(&self) -> String {
        self.named_session.as_ref().map(|session| session.name.clone()).unwrap_or_default()
    }
}

impl Outcome {
    pub fn is_of(&self, cell: CellId) -> bool {
        self.execution.as_ref().is_some_and(|execution| execution.cell == cell)
    }

    pub fn new(execution: Option<Arc<Execution>>, state: State) -> Box<Self> {
        let (output, budget, duration, usage, next_timer, handle) = Default::default();
        let (calls, calls_made, stored, ignored) = Default::default();
        Box::new(Self {
            execution,
            state,
            output,
            budget,
            duration,
            usage,
            next_timer,
            handle,
            calls,
            calls_made,
            stored,
            ignored,
        })
    }

    pub fn open_calls(&self) -> &[Call] {
        if let State::Pending(calls) | State::Suspended(calls) = &self.state { calls } else { &[] }
    }

    /// About what the outcome takes in memory.
    pub fn bytes(&self) -> usize {
        let stored: usize = self.stored.iter().map(|(key, json)| key.len() + json.len()).sum();
        self.output.bytes() + stored + self.open_calls().iter().map(Call::input_bytes).sum::<usize>()
    }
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
