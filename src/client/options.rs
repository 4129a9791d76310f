//! What a caller can ask of a session, a cell and an observation.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    pb,
    tool::{Boxed, Tool},
};

pub(super) type NotificationHandler = Arc<dyn Fn(String) -> Boxed<()> + Send + Sync>;

pub(super) fn notification_handler<F>(handler: impl Fn(String) -> F + Send + Sync + 'static) -> NotificationHandler
where
    F: Future<Output = ()> + Send + 'static,
{
    Arc::new(move |text| Box::pin(handler(text)))
}

/// A cell to start and observe, and how. [`Script`](super::Script) is simpler, if the script can just run to its end.
#[derive(Clone)]
#[must_use]
pub struct Execute {
    pub(super) source: String,
    pub(super) tool_call_id: String,
    pub(super) tools: Option<Vec<Tool>>,
    pub(super) on_notification: Option<NotificationHandler>,
    pub(super) observation: Observation,
    pub(super) suspendable: bool,
}

impl Execute {
    /// A cell with the session's tools.
    pub fn new(source: impl Into<String>) -> Self {
        let (tool_call_id, tools, on_notification, observation) = Default::default();
        Self { source: source.into(), tool_call_id, tools, on_notification, observation, suspendable: false }
    }

    /// Has the host keep a journal, so that [`Cell::suspend`](super::Cell::suspend) can be used.
    pub fn suspendable(self) -> Self {
        Self { suspendable: true, ..self }
    }

    /// Gives the cell exactly these tools, which may be none, in place of the session's.
    pub fn tools(mut self, tools: impl IntoIterator<Item = Tool>) -> Self {
        self.tools = Some(tools.into_iter().collect());
        self
    }

    /// The id of the model's call that this cell answers.
    pub fn tool_call_id(mut self, id: impl Into<String>) -> Self {
        self.tool_call_id = id.into();
        self
    }

    /// Handles the text of each `notify()`, one at a time and in order.
    ///
    /// When unhandled notifications reach the session's pending limit, the session stops reading from the host. The
    /// handler must therefore not wait for a reply on the same session, or it could deadlock.
    pub fn on_notification<F>(mut self, handler: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.on_notification = Some(notification_handler(handler));
        self
    }

    /// How each [`Cell::wait`](super::Cell::wait) observes the cell.
    pub fn observation(mut self, observation: Observation) -> Self {
        self.observation = observation;
        self
    }
}

impl fmt::Debug for Execute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Execute")
            .field("tools", &self.tools)
            .field("observation", &self.observation)
            .finish_non_exhaustive()
    }
}

/// When an observation ends, and how much output it may return.
///
/// By default it lasts until the cell ends or 10 seconds have passed, and returns 10,000 tokens.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Observation {
    pub(super) yield_time_ms: Option<u64>,
    pub(super) max_output_tokens: Option<u64>,
    until_output: bool,
    until_pending: bool,
}

impl Observation {
    /// Yields after this long. Zero is a poll.
    pub fn yield_time(self, time: Duration) -> Self {
        Self { yield_time_ms: Some(millis(time)), ..self }
    }

    /// Limits the output to this many tokens of 4 bytes. Longer output loses its middle.
    pub fn max_output_tokens(self, tokens: u64) -> Self {
        Self { max_output_tokens: Some(tokens), ..self }
    }

    /// Yields as soon as there is output.
    pub fn until_output(self) -> Self {
        Self { until_output: true, ..self }
    }

    /// Ends the observation as soon as the cell cannot continue without a tool result.
    pub fn until_pending(self) -> Self {
        Self { until_pending: true, ..self }
    }

    pub(super) fn without_early_ends(self) -> Self {
        Self { until_output: false, until_pending: false, ..self }
    }

    pub(super) fn yield_when(self) -> i32 {
        let when = match (self.until_output, self.until_pending) {
            (false, false) => pb::YieldWhen::Unspecified,
            (true, false) => pb::YieldWhen::Output,
            (false, true) => pb::YieldWhen::Pending,
            (true, true) => pb::YieldWhen::OutputOrPending,
        };
        when.into()
    }
}

/// A session's limits. An unset limit takes the host's default. The host lowers a value that is above its maximum.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Limits(pub(super) pb::Limits);

impl Limits {
    /// The heap of each cell.
    pub fn memory_bytes(self, bytes: u64) -> Self {
        Self(pb::Limits { memory_bytes: Some(bytes), ..self.0 })
    }

    /// The CPU time of each cell.
    pub fn cpu_time(self, time: Duration) -> Self {
        Self(pb::Limits { cpu_time_ms: Some(millis(time)), ..self.0 })
    }

    /// How long a script may run in one request that takes it to its end or its pause.
    pub fn wall_time(self, time: Duration) -> Self {
        Self(pb::Limits { wall_time_ms: Some(millis(time)), ..self.0 })
    }

    /// The unread output of each cell.
    pub fn output_bytes(self, bytes: u64) -> Self {
        Self(pb::Limits { output_bytes: Some(bytes), ..self.0 })
    }

    /// The session's unanswered calls and notifications.
    pub fn pending_calls(self, count: u32) -> Self {
        Self(pb::Limits { pending_calls: Some(count), ..self.0 })
    }

    /// The total size of the session's unanswered calls.
    pub fn pending_bytes(self, bytes: u64) -> Self {
        Self(pb::Limits { pending_bytes: Some(bytes), ..self.0 })
    }

    /// The session's store.
    pub fn store_bytes(self, bytes: u64) -> Self {
        Self(pb::Limits { store_bytes: Some(bytes), ..self.0 })
    }

    /// The session's open cells.
    pub fn open_cells(self, count: u32) -> Self {
        Self(pb::Limits { open_cells: Some(count), ..self.0 })
    }

    /// How many calls of one cell may be unanswered at once. Further calls wait for their turn.
    pub fn concurrent_calls(self, count: u32) -> Self {
        Self(pb::Limits { concurrent_calls: Some(count), ..self.0 })
    }

    /// How many calls one cell may make in all.
    pub fn tool_calls(self, count: u32) -> Self {
        Self(pb::Limits { tool_calls: Some(count), ..self.0 })
    }
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}
