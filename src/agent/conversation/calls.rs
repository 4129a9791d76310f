//! The way of a turn's tool calls. Each is checked against its schema, and then goes to the caller or, through the
//! gate, to one of the host's upstreams.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use cellhost_catalog::{Route, Tool, ToolKind};
use cellhost_frames::{CallResult, NOT_CALLED, SchemaCheck};
use cellhost_sandbox::{Failure, FailureKind, Held};
use tokio::task::{AbortHandle, JoinSet};
use uuid::Uuid;

use super::{consents, kit::Kit, notes::Notes};
use crate::{
    agent::{
        events::Event,
        cell_owners::CellOwner,
        tool_results::{self, Reader},
        tools::ToolName,
        turn::Decision,
        turn_log::TurnLog,
    },
    calls::Gate,
    host::Host,
    plumbing::{heavy, json},
    session::{Approval, Call, CallEnding, CellId, Execution, CallState, Verdict},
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
    stage: Stage,
    /// The check, the wait for an approval, or the upstream's work.
    task: Option<AbortHandle>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Goes to `Checking` if the tool has a schema, and otherwise on like it.
    Unchecked,
    /// Goes to any later stage.
    Checking,
    WithCaller,
    /// Goes to `WithUpstream`.
    Asking,
    WithUpstream,
}

pub enum Step {
    Checked(Uuid, Result<(), Failure>),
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
                let reason = format!("{NOT_CALLED}: its server is not available to this turn");
                return self.for_codex.push_back((id, tool_results::failure(&reason).to_string()));
            };
            tool
        } else {
            let namespace = Some(name.0.clone()).filter(|namespace| !namespace.is_empty());
            Arc::new(Tool { name: name.1.clone(), namespace, kind: ToolKind::Function, route: Route::Caller })
        };
        let input = input.filter(|input| tool.route == Route::Caller || input != "null");
        let bytes = input.as_ref().map_or(0, String::len);
        let call = Call {
            execution: Arc::new(Execution { id: item.into(), cell: CellId::parse(""), tool_call_id: String::new() }),
            invocation: id,
            sequence: 0,
            tool,
            input: input.map(|input| Arc::new(gate.caller.memory().hold(input, bytes))),
            span: span.clone(),
            fate: CallState::Deferred,
            approval: if kit.can_approve { Approval::Possible } else { Approval::Impossible },
            rule: None,
            is_repeated: false,
        };
        self.open.insert(id, Open { name, call, began: Instant::now(), stage: Stage::Unchecked, task: None });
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
            Step::Checked(id, Ok(())) => self.route(id, notes),
            Step::Checked(id, Err(Failure { kind: FailureKind::Exception, message, .. })) => self.refuse(id, &message),
            Step::Checked(id, Err(Failure { message, .. })) => {
                self.refuse(id, &format!("its input could not be checked against its schema ({message})"));
            }
            Step::Unanswered(id) if self.stage(id) == Some(Stage::Asking) => {
                self.setup.log.append(Event::Withdrawn(id));
                self.fail(id, CallEnding::Declined, format!("{NOT_CALLED}: nobody approved it in time"));
            }
            Step::Unanswered(_) => {}
            Step::Answered(id, result) => self.answer(id, result.release()),
        }
        self.check_next(notes);
    }

    /// Takes the result of a call. A late or repeated result changes nothing.
    pub fn answer(&mut self, id: Uuid, result: CallResult) {
        let Some(Open { call, .. }) = self.open.get(&id) else { return };
        let is_from_here = call.execution.id.starts_with(SCRIPTS_CALL) && self.setup.owner.has_cells_here();
        let (route, reader) = (call.tool.route, if is_from_here { Reader::ScriptOnThisHost } else { Reader::Other });
        heavy::run(result.bytes(), || {
            let has_succeeded = match &result {
                CallResult::Json(_) => true,
                CallResult::McpJson(json) => !json::is_mcp_failure(json),
                _ => false,
            };
            self.close(id, if has_succeeded { CallEnding::Completed } else { CallEnding::Failed });
            self.for_codex.push_back((id, tool_results::reply(result, route, reader)));
        });
    }

    /// Does nothing unless the call waits for an approval.
    pub fn decide(&mut self, id: Uuid, decision: Decision, notes: &mut Notes) {
        let Some(open) = self.open.get_mut(&id).filter(|open| open.stage == Stage::Asking) else { return };
        if decision == Decision::Decline {
            return self.fail(id, CallEnding::Declined, format!("{NOT_CALLED}: its approval was declined"));
        }
        open.call.approval = Approval::Given;
        let tool = open.call.tool.clone();
        self.route(id, notes);
        if decision == Decision::RestOfConversation {
            notes.approve(vec![consents::of_tool(&tool.listed_name())]);
            let alike = self.open.iter().filter(|(_, open)| open.stage == Stage::Asking && open.call.tool == tool);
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
        let is_with_caller = matches!(self.stage(id), Some(Stage::WithCaller | Stage::Asking));
        self.close(id, CallEnding::Cancelled);
        is_with_caller
    }

    pub fn poll_reply(&mut self) -> Option<(Uuid, String)> {
        self.for_codex.pop_front()
    }

    /// Call this after a call has been withdrawn, since that may have been the one that was being checked.
    pub fn check_next(&mut self, notes: &Notes) {
        while let Some(&id) = self.unchecked.front() {
            match self.stage(id) {
                Some(Stage::Checking) => return,
                Some(Stage::Unchecked) => self.check(id, notes),
                _ => _ = self.unchecked.pop_front(),
            }
        }
    }

    fn stage(&self, id: Uuid) -> Option<Stage> {
        self.open.get(&id).map(|open| open.stage)
    }

    fn check(&mut self, id: Uuid, notes: &Notes) {
        let (Setup { host, gate, kit, .. }, Some(open)) = (&self.setup, self.open.get_mut(&id)) else { return };
        let schema = match open.call.tool.route {
            Route::Caller => kit.schemas.get(&open.name).cloned(),
            Route::Upstream => kit.hosted.schemas(&open.name).and_then(|schemas| schemas.checked_input().map(Into::into)),
        };
        let is_object = open.call.input().is_none_or(|input| input.starts_with('{'));
        let Some(schema) = schema.filter(|schema| schema != ANY_OBJECT || !is_object) else {
            return self.route(id, notes);
        };
        // `null` stands for a call without an input.
        let instance = open.call.input().filter(|&input| input != "null").map(Into::into);
        let (check, host, caller) =
            (SchemaCheck { schema, instance, is_tool_input: true }, host.clone(), gate.caller.clone());
        open.advance(
            Stage::Checking,
            self.work.spawn(async move { Step::Checked(id, host.check_schema(&caller, check).await) }),
        );
    }

    fn route(&mut self, id: Uuid, notes: &Notes) {
        let (Setup { gate, log, approval_time, .. }, Some(open)) = (&self.setup, self.open.get_mut(&id)) else {
            return;
        };
        let (item, input) = (open.call.execution.id.to_string(), open.call.input().map(String::from));
        if open.call.tool.route == Route::Caller {
            (open.stage, self.announced) = (Stage::WithCaller, self.announced + 1);
            let (namespace, name) = open.name.clone();
            return log.append(Event::ToolCall { id, item, sequence: self.announced, name, namespace, input });
        }
        let tool = open.call.tool.listed_name();
        if notes.has_approved(&[consents::of_tool(&tool)]) {
            open.call.approval = Approval::Given;
        }
        let ruling = gate.judge(&open.call);
        open.call.rule = ruling.rule;
        match ruling.verdict {
            Verdict::Send => {
                open.call.state = CallState::Sent;
                let (gate, call) = (gate.clone(), open.call.clone());
                let send = async move {
                    let result = gate.send(&call).await;
                    let bytes = result.bytes();
                    Step::Answered(id, gate.caller.memory().hold(result, bytes))
                };
                open.advance(Stage::WithUpstream, self.work.spawn(send));
            }
            Verdict::Ask => {
                log.append(Event::ToolApproval { id, item, tool, input: input.unwrap_or_default() });
                let patience = tokio::time::sleep(*approval_time);
                open.advance(Stage::Asking, self.work.spawn(async move { (patience.await, Step::Unanswered(id)).1 }));
            }
            Verdict::Refuse(reason) => self.fail(id, CallEnding::Refused, reason),
            Verdict::Defer => self.fail(id, CallEnding::Refused, format!("{NOT_CALLED}: a turn cannot wait")),
        }
    }

    fn refuse(&mut self, id: Uuid, problem: &str) {
        if let Some(open) = self.open.get(&id) {
            self.setup.gate.note_bad_input(&open.call);
        }
        self.fail(id, CallEnding::Refused, format!("{NOT_CALLED}: {problem}"));
    }

    fn fail(&mut self, id: Uuid, ending: CallEnding, reason: String) {
        self.close(id, ending);
        self.for_codex.push_back((id, tool_results::failure(&reason).to_string()));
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
    fn advance(&mut self, stage: Stage, task: AbortHandle) {
        self.stage = stage;
        self.task.replace(task).inspect(AbortHandle::abort);
    }
}
