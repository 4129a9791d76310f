//! A tool call, what is decided about it, and how it is answered.

use std::sync::Arc;

use cellhost_catalog::{Route, Tool};
use cellhost_frames::{CallError, CallResult, Marks};
use cellhost_sandbox::Held;
use uuid::Uuid;

use super::{execution::Execution, state::CallState};
use crate::{admission::Refusal, telemetry::Parent};

#[derive(Clone, Debug)]
pub struct Call {
    pub execution: Arc<Execution>,
    pub invocation: Uuid,
    pub sequence: u64,
    pub tool: Arc<Tool>,
    pub marks: Marks,
    pub input: Option<Arc<Held<String>>>,
    /// The places of the input's keys that the tool's schema lacks.
    pub undeclared_keys: Vec<String>,
    pub span: Parent,
    pub state: CallState,
    pub approval: Approval,
    /// The name of the rule that decided the call's state, if one did.
    pub rule: Option<Arc<str>>,
    /// The caller may have been told of the call in this state before.
    pub is_repeated: bool,
    /// The caller had a further question about the approved call, which no earlier approval answers.
    pub asks_again: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Approval {
    /// There is nobody to ask.
    Impossible,
    Possible,
    Given,
}

impl Call {
    /// A call that has not been judged yet.
    pub fn new(execution: Arc<Execution>, invocation: Uuid, tool: Arc<Tool>, input: Option<Held<String>>) -> Self {
        Self {
            execution,
            invocation,
            sequence: 0,
            tool,
            marks: Marks::default(),
            input: input.map(Arc::new),
            undeclared_keys: Vec::new(),
            span: Parent::default(),
            state: CallState::Deferred,
            approval: Approval::Impossible,
            rule: None,
            is_repeated: false,
            asks_again: false,
        }
    }

    pub fn input(&self) -> Option<&str> {
        self.input.as_ref().map(|input| input.as_str())
    }

    pub fn input_bytes(&self) -> usize {
        self.input().map_or(0, str::len)
    }

    pub fn is_with_upstream(&self) -> bool {
        self.tool.route == Route::Upstream && self.state == CallState::Sent
    }

    pub fn is_with_caller(&self) -> bool {
        self.tool.route == Route::Caller && self.state == CallState::Sent
    }

    pub fn needs_the_caller(&self) -> bool {
        self.tool.route == Route::Caller || self.state == CallState::Asking
    }

    /// Moves the call as the ruling says. A refusal gives the error for the script.
    pub fn follow(&mut self, Ruling { verdict, rule, is_read_only }: Ruling) -> Result<(), CallError> {
        self.rule = rule;
        self.marks.read_only = is_read_only;
        self.state = match verdict {
            Verdict::Send => CallState::Sent,
            Verdict::Ask => CallState::Asking,
            Verdict::Defer => CallState::Deferred,
            Verdict::Refuse(error) => {
                self.state = CallState::Refused;
                return Err(error);
            }
        };
        Ok(())
    }

    /// Whether the caller's answer counts. It does not if an earlier answer has decided the same question. An answer
    /// that the call could never take is refused.
    pub fn takes(&self, answer: &Answer) -> Result<bool, Refusal> {
        let is_approved = self.approval == Approval::Given;
        let is_decision = !matches!(answer, Answer::Ask | Answer::Result(CallResult::Json(_) | CallResult::McpJson(_)));
        let problem = match (self.state, self.tool.route, answer) {
            (CallState::Asking, ..) if is_decision => return Ok(true),
            (CallState::Asking, _, Answer::Ask) => return Ok(false),
            (CallState::Asking, ..) => "names a call that needs approve, or error to decline it",

            (_, Route::Caller, Answer::Result(_) | Answer::Rejection(_) | Answer::Ask) => return Ok(true),
            (_, Route::Caller, Answer::Approve { .. } | Answer::DeclineRest(_)) if is_approved => return Ok(false),
            (_, Route::Caller, _) => "names a call to the caller's own tool, which needs a result",

            (_, Route::Upstream, _) if is_decision && is_approved => return Ok(false),
            (CallState::Deferred, Route::Upstream, _) if is_decision => return Ok(true),
            (_, Route::Upstream, Answer::Approve { .. }) => return Ok(false),
            (_, Route::Upstream, _) => "names a call that the host answers itself",
        };
        Err(Refusal::invalid("invocation_id", problem))
    }
}

/// What follows a call's input where a person is asked about it. It is empty if every key is declared.
pub fn warning_of(undeclared_keys: &[String]) -> String {
    match undeclared_keys {
        [] => String::new(),
        _ => format!(" (not declared by the tool, which may ignore them: {})", undeclared_keys.join(", ")),
    }
}

#[derive(Debug)]
pub enum Verdict {
    Send,
    Ask,
    /// The call waits for a later request.
    Defer,
    Refuse(CallError),
}

pub struct Ruling {
    pub verdict: Verdict,
    pub rule: Option<Arc<str>>,
    /// What the tool's present description says, which may not be the one that the script began with.
    pub is_read_only: bool,
}

impl From<Verdict> for Ruling {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, rule: None, is_read_only: false }
    }
}

/// Decides whether a call may go. It is asked again whenever a call that was held back could go.
pub type Judge<'a> = &'a (dyn Fn(&Call) -> Ruling + Sync);

/// What a caller says to a call.
#[derive(Clone, Debug)]
pub enum Answer {
    /// For a call that waits for an approval, an error declines it.
    Result(CallResult),
    /// The same as such an error, but nothing says that it comes from a tool that has run. It may be a late "no".
    Rejection(CallError),
    /// Declines the call, and the cell's later calls to the same tool that would need an approval.
    DeclineRest(CallError),
    Approve {
        rest_of_cell: bool,
    },
    /// The caller has not carried the call out, and wants it approved first.
    Ask,
}

impl Answer {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Result(result) => result.bytes(),
            Self::Rejection(error) | Self::DeclineRest(error) => error.bytes(),
            Self::Approve { .. } | Self::Ask => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallEnding {
    Completed,
    Failed,
    Declined,
    Refused,
    Cancelled,
    /// It got the result of the same call of an earlier script.
    Reused,
}

impl CallEnding {
    pub fn of(result: &CallResult) -> Self {
        if let CallResult::Failed(_) = result { Self::Failed } else { Self::Completed }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Declined => "declined",
            Self::Refused => "refused",
            Self::Cancelled => "cancelled",
            Self::Reused => "reused",
        }
    }
}
