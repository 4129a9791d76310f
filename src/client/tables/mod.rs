//! The client's record of a session's cells, calls and notifications. It is plain state: it runs no handler and does no
//! I/O.

#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use tokio_util::sync::CancellationToken;

use super::{options::NotificationHandler, pb, tool::Tool};
use crate::plumbing::recent::Recent;

/// Tools by namespace and name.
pub type Toolset = Arc<HashMap<(String, String), Tool>>;

/// A breach of the protocol by the host, after which nothing that it says can be trusted.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("it reused the {0} id {1:?}")]
    ReusedId(&'static str, String),
    #[error("it named the unknown execution {0:?}")]
    UnknownExecution(String),
    #[error("it changed the cell id of execution {0:?}")]
    CellIdChanged(String),
    #[error("it started execution {0:?} twice")]
    StartedTwice(String),
    #[error("it closed execution {0:?} twice")]
    ClosedTwice(String),
    #[error("it sent {0}")]
    Malformed(&'static str),
}

#[derive(Debug)]
pub enum Verdict {
    Run(Tool, CancellationToken),
    Fail(&'static str),
    /// The call's cancellation arrived before the call itself.
    Ignore,
}

struct Execution {
    cell_id: Option<String>,
    started: bool,
    tools: Toolset,
    on_notification: Option<NotificationHandler>,
    /// Notifications that are waiting for the handler. The notification that is being handled is not in this queue, but
    /// still counts as unhandled.
    notifications: VecDeque<String>,
    handling: bool,
    calls: HashSet<String>,
    /// The parent of the cancellation tokens of this execution's calls.
    closed: CancellationToken,
    retired: CancellationToken,
}

pub struct Tables {
    pending_limit: usize,
    /// The parent of every other token.
    session_over: CancellationToken,
    executions: HashMap<String, Execution>,
    open_cell_ids: HashSet<String>,
    /// The execution and token of each call that is being handled.
    calls: HashMap<String, (String, CancellationToken)>,
    unhandled_notifications: usize,
    retired_executions: Recent<String>,
    retired_cell_ids: Recent<String>,
    seen_invocations: Recent<String>,
    seen_notifications: Recent<String>,
    cancelled_early: Recent<String>,
}

impl Tables {
    pub fn new(pending_limit: usize, session_over: CancellationToken) -> Self {
        Self {
            pending_limit,
            session_over,
            executions: HashMap::new(),
            open_cell_ids: HashSet::new(),
            calls: HashMap::new(),
            unhandled_notifications: 0,
            retired_executions: Recent::default(),
            retired_cell_ids: Recent::default(),
            seen_invocations: Recent::default(),
            seen_notifications: Recent::default(),
            cancelled_early: Recent::default(),
        }
    }

    /// Adds an execution that is about to be requested. The token is cancelled when the execution is removed from the
    /// table.
    pub fn register(
        &mut self,
        id: String,
        tools: Toolset,
        on_notification: Option<NotificationHandler>,
    ) -> CancellationToken {
        let retired = self.session_over.child_token();
        let execution = Execution {
            cell_id: None,
            started: false,
            tools,
            on_notification,
            notifications: VecDeque::new(),
            handling: false,
            calls: HashSet::new(),
            closed: self.session_over.child_token(),
            retired: retired.clone(),
        };
        self.executions.insert(id, execution);
        retired
    }

    /// Forgets an execution that the host refused.
    pub fn unregister(&mut self, id: &str) {
        if self.executions.get(id).is_some_and(|execution| execution.cell_id.is_none()) {
            self.executions.remove(id);
        }
    }

    pub fn started(&mut self, id: &str, cell_id: &str) -> Result<(), Fault> {
        let execution = self.identify(id, cell_id)?.filter(|execution| !execution.started);
        execution.ok_or_else(|| Fault::StartedTwice(id.into()))?.started = true;
        self.retire_if_done(id);
        Ok(())
    }

    pub fn closed(&mut self, id: &str, cell_id: &str) -> Result<(), Fault> {
        let execution = self.open(id, cell_id)?.ok_or_else(|| Fault::ClosedTwice(id.into()))?;
        execution.closed.cancel();
        for call in std::mem::take(&mut execution.calls) {
            self.calls.remove(&call);
        }
        self.retire_if_done(id);
        Ok(())
    }

    pub fn outcome(&mut self, outcome: &pb::Outcome) -> Result<(), Fault> {
        if outcome.state() != pb::CellState::Missing {
            self.identify(&outcome.execution_id, &outcome.cell_id)?;
        }
        Ok(())
    }

    pub fn call(&mut self, call: &pb::ToolCall) -> Result<Verdict, Fault> {
        let id = &call.invocation_id;
        // A call comes again once it is approved, and may come again in the cell that resumes its run.
        let occasion = format!("{id} {} {}", call.execution_id, call.approved);
        if self.calls.contains_key(id) || self.seen_invocations.contains(&occasion) {
            return Err(Fault::ReusedId("invocation", id.clone()));
        }
        self.seen_invocations.insert(occasion);
        let (withdrawn, full) = (self.cancelled_early.contains(id), self.is_full());
        let execution = self.open(&call.execution_id, &call.cell_id)?;
        if withdrawn {
            return Ok(Verdict::Ignore);
        }
        let Some(execution) = execution else { return Ok(Verdict::Fail("the cell has closed")) };
        let tool = execution.tools.get(&(call.namespace.clone(), call.name.clone()));
        let Some(tool) = tool.filter(|tool| tool.definition.kind == call.kind).cloned() else {
            return Ok(Verdict::Fail("no such tool of that kind is enabled for this cell"));
        };
        if full {
            return Ok(Verdict::Fail("the session has too many pending calls"));
        }
        let token = execution.closed.child_token();
        execution.calls.insert(id.clone());
        self.calls.insert(id.clone(), (call.execution_id.clone(), token.clone()));
        Ok(Verdict::Run(tool, token))
    }

    pub fn cancelled(&mut self, invocation_id: &str) {
        match self.finish_call(invocation_id) {
            Some(token) => token.cancel(),
            None => self.cancelled_early.insert(invocation_id.into()),
        }
    }

    /// Takes a call out of the table. `None` means that the host no longer wants its result.
    pub fn finish_call(&mut self, invocation_id: &str) -> Option<CancellationToken> {
        let (execution, token) = self.calls.remove(invocation_id)?;
        self.executions.get_mut(&execution)?.calls.remove(invocation_id);
        Some(token)
    }

    /// Queues a notification. With `Some`, the caller is to run the handler on this text and then
    /// call [`Self::notification_handled`].
    pub fn notification(
        &mut self,
        notification: pb::Notification,
    ) -> Result<Option<(NotificationHandler, String)>, Fault> {
        if self.seen_notifications.contains(&notification.notification_id) {
            return Err(Fault::ReusedId("notification", notification.notification_id));
        }
        self.seen_notifications.insert(notification.notification_id);
        let full = self.is_full();
        let Some(execution) = self.open(&notification.execution_id, &notification.cell_id)? else { return Ok(None) };
        let Some(handler) = execution.on_notification.clone().filter(|_| !full) else { return Ok(None) };
        execution.notifications.push_back(notification.text);
        let was_handling = std::mem::replace(&mut execution.handling, true);
        let first = if was_handling { None } else { execution.notifications.pop_front() };
        self.unhandled_notifications += 1;
        Ok(first.map(|text| (handler, text)))
    }

    /// Returns the execution's next notification, to be handled in the same way.
    pub fn notification_handled(&mut self, id: &str) -> Option<String> {
        let execution = self.executions.get_mut(id)?;
        let next = execution.notifications.pop_front();
        execution.handling = next.is_some();
        self.unhandled_notifications -= 1;
        self.retire_if_done(id);
        next
    }

    /// Whether the reader should wait for the notification handlers. If it read on, it would have to drop messages that
    /// will fit once the handlers catch up.
    pub fn is_congested(&self) -> bool {
        self.is_full() && self.unhandled_notifications > 0
    }

    fn is_full(&self) -> bool {
        self.calls.len() + self.unhandled_notifications >= self.pending_limit
    }

    /// Finds the execution that an event names, unless it has been removed. An execution's first event fixes its cell
    /// id.
    fn identify(&mut self, id: &str, cell_id: &str) -> Result<Option<&mut Execution>, Fault> {
        let Some(execution) = self.executions.get_mut(id) else {
            return if self.retired_executions.contains(id) {
                Ok(None)
            } else {
                Err(Fault::UnknownExecution(id.into()))
            };
        };
        match &execution.cell_id {
            Some(known) if known == cell_id => {}
            Some(_) => return Err(Fault::CellIdChanged(id.into())),
            None if self.retired_cell_ids.contains(cell_id) || !self.open_cell_ids.insert(cell_id.into()) => {
                return Err(Fault::ReusedId("cell", cell_id.into()));
            }
            None => execution.cell_id = Some(cell_id.into()),
        }
        Ok(Some(execution))
    }

    fn open(&mut self, id: &str, cell_id: &str) -> Result<Option<&mut Execution>, Fault> {
        Ok(self.identify(id, cell_id)?.filter(|execution| !execution.closed.is_cancelled()))
    }

    fn retire_if_done(&mut self, id: &str) {
        let done = |execution: &Execution| execution.started && execution.closed.is_cancelled() && !execution.handling;
        if self.executions.get(id).is_some_and(done)
            && let Some((id, execution)) = self.executions.remove_entry(id)
        {
            let cell_id = execution.cell_id.unwrap_or_default();
            self.open_cell_ids.remove(&cell_id);
            self.retired_cell_ids.insert(cell_id);
            self.retired_executions.insert(id);
            execution.retired.cancel();
        }
    }
}
