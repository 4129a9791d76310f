//! The way of a turn's tool calls. Each is checked against its schema, and then goes to the caller or, through the
//! gate, to one of the host's upstreams.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_catalog::{Route, Tool, ToolKind};
use cellhost_frames::{CallError, CallResult, SchemaCheck};
use cellhost_sandbox::{Failure, FailureKind, Held};
use tokio::task::{AbortHandle, JoinSet};
use uuid::Uuid;

use super::{consents, kit::Kit, notes::Notes};
use crate::{
    agent::{
        cell_owners::CellOwner,
        events::Event,
        tool_results::{self, Reader},
        tools::ToolName,
        turn::Decision,
        turn_log::TurnLog,
    },
    calls::{Approval, Call, CallEnding, CallState, CallStatus, CellId, Execution, Gate},
    host::Host,
    plumbing::heavy,
    telemetry::{self, Parent},
};

/// What a tool without a schema is declared with.
const ANY_OBJECT: &str = r#"{"type":"object"}"#;

/// How Codex's id for a call begins if a script has made the call.
const SCRIPTS_CALL: &str = "exec-";

pub struct Setup {
    pub host: Arc<Host>,
    pub gate: Arc<Gate>,
    pub kit: Kit,
    /// The thread's namespaces that are not the caller's, whether or not the kit can serve them.
    pub hosted_namespaces: Vec<String>,
    pub owner: Arc<CellOwner>,
    pub log: Arc<TurnLog>,
    pub span: Parent,
    pub approval_time: Duration,
}

pub struct Calls {
    setup: Setup,
    open: HashMap<Uuid, Open>,
    /// One call is checked at a time, so that calls keep their order and a turn needs only one process for it.
    unchecked: VecDeque<Uuid>,
    work: JoinSet<Step>,
    announced: u64,
    /// The replies to Codex's requests, as JSON.
    for_codex: VecDeque<(Uuid, String)>,
}

struct Open {
    name: ToolName,
    call: Call,
    began: Instant,
    check: Check,
    /// The check, the wait for an approval, or the upstream's work.
    task: Option<AbortHandle>,
}

/// How far the check of a call's input has come. The call is judged once it has passed.
#[derive(Clone, Copy)]
enum Check {
    Waiting,
    Running,
    Passed,
}

pub enum Step {
    /// With the places of the input's undeclared keys.
    Checked(Uuid, Result<Vec<String>, Failure>),
    Unanswered(Uuid),
    Answered(Uuid, Held<CallResult>),
}

impl Calls {
    pub fn new(setup: Setup) -> Self {
        let (open, unchecked, work, announced, for_codex) = Default::default();
        Self { setup, open, unchecked, work, announced, for_codex }
    }

    pub fn accept(&mut self, id: Uuid, item: String, name: ToolName, input: Option<String>, notes: &Notes) {
        let Setup { gate, kit, hosted_namespaces, span, .. } = &self.setup;
        let tool = if hosted_namespaces.contains(&name.0) {
            let Some(tool) = kit.hosted.tool(&name) else {
                let error = CallError::not_sent("its server is not available to this turn");
                let reply = tool_results::reply(error.into(), Route::Upstream, self.reader_of(&item));
                return self.for_codex.push_back((id, reply));
            };
            tool
        } else {
            let namespace = Some(name.0.clone()).filter(|namespace| !namespace.is_empty());
            Arc::new(Tool { name: name.1.clone(), namespace, kind: ToolKind::Function, route: Route::Caller })
        };
        let input = input.filter(|input| tool.route == Route::Caller || input != "null");
        let bytes = input.as_ref().map_or(0, String::len);
        let execution = Execution { id: item.into(), cell: CellId::default(), tool_call_id: String::new() };
        let call = Call {
            span: span.clone(),
            approval: if kit.can_approve { Approval::Possible } else { Approval::Impossible },
            ..Call::new(Arc::new(execution), id, tool, input.map(|input| gate.caller.memory().hold(input, bytes)))
        };
        self.open.insert(id, Open { name, call, began: Instant::now(), check: Check::Waiting, task: None });
        self.unchecked.push_back(id);
        self.check_next(notes);
    }

    /// `None` if nothing is under way. It is safe to cancel.
    pub async fn next_step(&mut self) -> Option<Step> {
        loop {
            if let Ok(step) = self.work.join_next().await? {
                return Some(step);
            }
        }
    }

    pub fn handle_step(&mut self, step: Step, notes: &Notes) {
        match step {
            Step::Checked(id, Ok(undeclared_keys)) => {
                self.open.entry(id).and_modify(|open| open.call.undeclared_keys = undeclared_keys);
                self.route(id, notes);
            }
            Step::Checked(id, Err(Failure { kind: FailureKind::Exception, message, .. })) => self.refuse(id, &message),
            Step::Checked(id, Err(Failure { message, .. })) => {
                self.refuse(id, &format!("its input could not be checked against its schema ({message})"));
            }
            Step::Unanswered(id) if self.call(id).is_some_and(|call| call.state == CallState::Asking) => {
                self.setup.log.append(Event::Withdrawn(id));
                self.fail(id, CallEnding::Declined, CallError::not_sent("nobody approved it in time"));
            }
            Step::Unanswered(_) => {}
            Step::Answered(id, result) => self.answer(id, result.release()),
        }
        self.check_next(notes);
    }

    /// Takes the result of a call. A late or repeated result changes nothing.
    pub fn answer(&mut self, id: Uuid, result: CallResult) {
        heavy::run(result.bytes(), || {
            let has_succeeded = CallStatus::of(&result) == CallStatus::Succeeded;
            self.end(id, if has_succeeded { CallEnding::Completed } else { CallEnding::Failed }, result);
        });
    }

    /// Does nothing unless the call waits for an approval.
    pub fn decide(&mut self, id: Uuid, decision: Decision, notes: &mut Notes) {
        let Some(open) = self.open.get_mut(&id).filter(|open| open.call.state == CallState::Asking) else { return };
        if decision == Decision::Decline {
            return self.fail(id, CallEnding::Declined, CallError::not_sent("its approval was declined"));
        }
        open.call.approval = Approval::Given;
        let tool = open.call.tool.clone();
        self.route(id, notes);
        if decision == Decision::RestOfConversation {
            notes.approve(vec![consents::of_tool(&tool.listed_name())]);
            let alike =
                self.open.iter().filter(|(_, open)| open.call.state == CallState::Asking && open.call.tool == tool);
            let mut alike: Vec<_> = alike.map(|(&id, open)| (open.began, id)).collect();
            alike.sort();
            for (_, id) in alike {
                self.setup.log.append(Event::Withdrawn(id));
                self.route(id, notes);
            }
        }
    }

    /// Codex needs no answer any more. Returns whether the caller may be working on one.
    pub fn withdraw(&mut self, id: Uuid) -> bool {
        let is_with_caller = self.call(id).is_some_and(|call| call.is_with_caller() || call.state == CallState::Asking);
        self.close(id, CallEnding::Cancelled);
        is_with_caller
    }

    pub fn poll_reply(&mut self) -> Option<(Uuid, String)> {
        self.for_codex.pop_front()
    }

    /// Call this after a call has been withdrawn, since that may have been the one that was being checked.
    pub fn check_next(&mut self, notes: &Notes) {
        while let Some(&id) = self.unchecked.front() {
            match self.open.get(&id).map(|open| open.check) {
                Some(Check::Running) => return,
                Some(Check::Waiting) => self.check(id, notes),
                _ => _ = self.unchecked.pop_front(),
            }
        }
    }

    fn call(&self, id: Uuid) -> Option<&Call> {
        self.open.get(&id).map(|open| &open.call)
    }

    /// Who reads the result of the call that Codex knows by this id.
    fn reader_of(&self, item: &str) -> Reader {
        let is_from_here = item.starts_with(SCRIPTS_CALL) && self.setup.owner.has_cells_here();
        if is_from_here { Reader::ScriptOnThisHost } else { Reader::Other }
    }

    fn check(&mut self, id: Uuid, notes: &Notes) {
        let (Setup { host, gate, kit, .. }, Some(open)) = (&self.setup, self.open.get_mut(&id)) else { return };
        let schema = match open.call.tool.route {
            Route::Caller => kit.schemas.get(&open.name).cloned(),
            Route::Upstream => {
                kit.hosted.schemas(&open.name).and_then(|schemas| schemas.checked_input().map(Into::into))
            }
        };
        let is_object = open.call.input().is_none_or(|input| input.starts_with('{'));
        let Some(schema) = schema.filter(|schema| schema != ANY_OBJECT || !is_object) else {
            return self.route(id, notes);
        };
        // `null` stands for a call without an input.
        let instance = open.call.input().filter(|&input| input != "null").map(Into::into);
        let (check, host, caller) =
            (SchemaCheck { schema, instance, is_tool_input: true }, host.clone(), gate.caller.clone());
        open.check = Check::Running;
        open.set_task(self.work.spawn(async move { Step::Checked(id, host.check_schema(&caller, check).await) }));
    }

    fn route(&mut self, id: Uuid, notes: &Notes) {
        let (Setup { gate, log, approval_time, .. }, Some(open)) = (&self.setup, self.open.get_mut(&id)) else {
            return;
        };
        let (item, input) = (open.call.execution.id.to_string(), open.call.input().map(String::from));
        open.check = Check::Passed;
        if open.call.tool.route == Route::Caller {
            open.call.state = CallState::Sent;
            self.announced += 1;
            let (namespace, name) = open.name.clone();
            return log.append(Event::ToolCall { id, item, sequence: self.announced, name, namespace, input });
        }
        let tool = open.call.tool.listed_name();
        if notes.has_approved(&[consents::of_tool(&tool)]) {
            open.call.approval = Approval::Given;
        }
        let ruling = gate.judge(&open.call);
        match open.call.follow(ruling).map(|()| open.call.state) {
            Ok(CallState::Sent) => {
                let (gate, call) = (gate.clone(), open.call.clone());
                open.set_task(self.work.spawn(async move {
                    let result = gate.send(&call).await;
                    let bytes = result.bytes();
                    Step::Answered(id, gate.caller.memory().hold(result, bytes))
                }));
            }
            Ok(CallState::Asking) => {
                let undeclared_keys = open.call.undeclared_keys.clone();
                log.append(Event::ToolApproval { id, item, tool, input: input.unwrap_or_default(), undeclared_keys });
                let patience = tokio::time::sleep(*approval_time);
                open.set_task(self.work.spawn(async move {
                    patience.await;
                    Step::Unanswered(id)
                }));
            }
            Ok(_) => self.fail(id, CallEnding::Refused, CallError::not_sent("a turn cannot wait")),
            Err(error) => self.fail(id, CallEnding::Refused, error),
        }
    }

    fn refuse(&mut self, id: Uuid, problem: &str) {
        if let Some(open) = self.open.get(&id) {
            self.setup.gate.note_bad_input(&open.call);
        }
        self.fail(id, CallEnding::Refused, CallError::not_sent(problem));
    }

    fn fail(&mut self, id: Uuid, ending: CallEnding, error: CallError) {
        self.end(id, ending, error.into());
    }

    fn end(&mut self, id: Uuid, ending: CallEnding, result: CallResult) {
        let Some(call) = self.call(id) else { return };
        let reply = tool_results::reply(result, call.tool.route, self.reader_of(&call.execution.id));
        self.close(id, ending);
        self.for_codex.push_back((id, reply));
    }

    fn close(&mut self, id: Uuid, ending: CallEnding) {
        let Some(Open { call, began, task, .. }) = self.open.remove(&id) else { return };
        task.inspect(AbortHandle::abort);
        self.setup.gate.note_ending(&call, ending, began.elapsed());
        telemetry::count_callers_call(self.setup.gate.caller.name(), &call.tool.listed_name(), ending.name());
    }
}

/// Every call gets its line in the audit log, however its turn ends.
impl Drop for Calls {
    fn drop(&mut self) {
        Vec::from_iter(self.open.keys().copied()).into_iter().for_each(|id| self.close(id, CallEnding::Cancelled));
    }
}

impl Open {
    fn set_task(&mut self, task: AbortHandle) {
        self.task.replace(task).inspect(AbortHandle::abort);
    }
}
