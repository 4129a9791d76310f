//! What a caller asks when it picks up a turn that is already running.

use std::fmt;

use super::prompt::{Approval, ApprovalHandler, Consent, approval_handler};
use crate::client::{Tool, pb};

/// A request to follow a running or ended turn, for example after a lost connection.
///
/// Without a tool or an approval handler, the watch only reads events. With either, it also answers the turn's open
/// calls and approvals.
#[derive(Clone)]
#[must_use]
pub struct Watch {
    pub(super) request: pb::WatchTurnRequest,
    pub(super) tools: Vec<Tool>,
    pub(super) on_approval: Option<ApprovalHandler>,
}

impl Watch {
    /// Follows the turn with this id, from its first event.
    pub fn new(turn_id: impl Into<String>) -> Self {
        let request = pb::WatchTurnRequest { turn_id: turn_id.into(), after_sequence: 0 };
        Self { request, tools: Vec::new(), on_approval: None }
    }

    /// Skips the events up to [`Turn::sequence`](super::Turn::sequence). Calls among them that are still open are
    /// still given to the handlers.
    pub fn after(mut self, sequence: u64) -> Self {
        self.request.after_sequence = sequence;
        self
    }

    /// Adds the handler of one of the turn's tools.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Answers the turn's approval requests. The handler returns whether Codex may go ahead.
    pub fn on_approval<F>(mut self, handler: impl Fn(Approval) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = bool> + Send + 'static,
    {
        self.on_approval = Some(approval_handler(handler));
        self
    }

    /// As [`Self::on_approval`], for a handler that can also approve for the rest of the conversation.
    pub fn on_consent<F>(mut self, handler: impl Fn(Approval) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Consent> + Send + 'static,
    {
        self.on_approval = Some(approval_handler(handler));
        self
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch")
            .field("turn_id", &self.request.turn_id)
            .field("tools", &self.tools)
            .finish_non_exhaustive()
    }
}
