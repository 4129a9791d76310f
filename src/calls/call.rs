//! A tool call, what is decided about it, and how it is answered.

use std::sync::Arc;

use cellhost_catalog::{Route, Tool};
use cellhost_frames::CallResult;
use cellhost_sandbox::Held;
use uuid::Uuid;

use super::{events::Execution, journal::CallState};
use crate::telemetry::Parent;

#[derive(Clone, Debug)]
pub struct Call {
    pub execution: Arc<Execution>,
    pub invocation: Uuid,
    pub sequence: u64,
    pub tool: Arc<Tool>,
    pub input: Option<Arc<Held<String>>>,
    pub span: Parent,
    pub fate: CallState,
    pub approval: Approval,
    /// The name of the rule that decided the call's fate, if one did.
    pub rule: Option<Arc<str>>,
    /// The call has been announced before, here or before its cell was suspended.
    pub is_repeated: bool,
}

impl Call {
    pub fn input(&self) -> Option<&str> {
        self.input.as_ref().map(|input| input.as_str())
    }

    /// Whether an upstream has been sent the call, or is about to be.
    pub fn is_with_upstream(&self) -> bool {
        self.tool.route == Route::Upstream && self.state == CallState::Sent
    }

    pub fn needs_the_caller(&self) -> bool {
        self.tool.route == Route::Caller || self.state == CallState::Asking
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Approval {
    /// There is nobody to ask.
    Impossible,
    Possible,
    Given,
}

#[derive(Debug)]
pub enum Verdict {
    Send,
    Ask,
    /// The call waits for a later request.
    Defer,
    Refuse(String),
}

pub struct Ruling {
    pub verdict: Verdict,
    pub rule: Option<Arc<str>>,
}

impl From<Verdict> for Ruling {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, rule: None }
    }
}

/// Decides whether a call may go. It is asked again whenever a call that was held back could go.
pub type Judge<'a> = &'a (dyn Fn(&Call) -> Ruling + Sync);

/// What a caller says to a call.
#[derive(Clone, Debug)]
pub enum Answer {
    Result(CallResult),
    Approve { rest_of_cell: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallEnding {
    Completed,
    Failed,
    Declined,
    Refused,
    Cancelled,
}

impl CallEnding {
    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Declined => "declined",
            Self::Refused => "refused",
            Self::Cancelled => "cancelled",
        }
    }
}
