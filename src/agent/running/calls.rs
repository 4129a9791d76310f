//! Answers what Codex asks of a turn: tool calls, and approvals for its own tools. Each is one future.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use cellhost_catalog::{Route, Tool, ToolKind};
use cellhost_frames::{CallError, CallResult, SchemaCheck};
use cellhost_sandbox::{Failure, FailureKind};
use tokio::sync::Mutex;
use uuid::Uuid;

use super::{audit, consents, saver::Books};
use crate::{
    agent::{
        cell_owners::CellOwner,
        conversation::Conversation,
        events::Event,
        live::Cover,
        record::Record,
        thread::{LoadedThread, TurnTools},
        tool_results::{self, Reader},
        tools::ToolName,
        turn::{Answer, Decision, reply_with},
    },
    calls::{Approval, Call, CallEnding, CallState, CallStatus, CellId, Execution, Gate},
    host::SchemaChecker,
    plumbing::heavy,
    telemetry::{self, Parent},
};

/// What a tool without a schema is declared with.
const ANY_OBJECT: &str = r#"{"type":"object"}"#;
/// How Codex's id for a call begins if a script has made the call.
const SCRIPTS_CALL: &str = "exec-";

pub struct Calls {
    pub books: Arc<Books>,
    pub gate: Gate,
    tools: TurnTools,
    pub owner: Arc<CellOwner>,
    span: Parent,
    approval_time: Duration,
    /// Calls pass these two locks one after another, and so keep their order.
    checker: Mutex<SchemaChecker>,
    sending: Mutex<()>,
    announced: AtomicU64,
}

/// Gives a call its line in the audit log, however its turn ends.
struct OpenCall<'a> {
    call: Call,
    name: ToolName,
    ending: CallEnding,
    began: Instant,
    gate: &'a Gate,
}

impl Calls {
    pub fn new(conversation: &Conversation, books: Arc<Books>, thread: &LoadedThread, span: Parent) -> Self {
        let Conversation { agent, caller, .. } = conversation;
        Self {
            gate: Gate { toolbox: thread.tools.toolbox.clone(), ..audit::gate(&agent.host, caller, books.log.id) },
            books,
            tools: thread.tools.clone(),
            owner: thread.ticket.owner.clone(),
            span,
            approval_time: agent.config.times.approval,
            checker: SchemaChecker::new(agent.host.clone(), caller.clone()).into(),
            sending: Mutex::default(),
            announced: AtomicU64::default(),
        }
    }

    /// Returns the reply to Codex, as JSON. `item` is Codex's id for the call.
    pub async fn call(&self, id: Uuid, item: String, name: ToolName, input: Option<String>) -> String {
        let is_from_here = item.starts_with(SCRIPTS_CALL) && self.owner.has_cells_here();
        let reader = if is_from_here { Reader::ScriptOnThisHost } else { Reader::Other };
        let Some(tool) = self.tool(&name) else {
            let error = CallError::not_sent("its server is not available to this turn");
            return tool_results::reply(error.into(), Route::Upstream, reader);
        };
        let cover = self.books.log.cover_of_call(&name, input.as_deref().unwrap_or_default());
        let (route, input) = (tool.route, input.filter(|input| tool.route == Route::Caller || input != "null"));
        let bytes = input.as_ref().map_or(0, String::len);
        let execution = Execution { id: item.into(), cell: CellId::default(), tool_call_id: String::new() };
        let mut call =
            Call::new(Arc::new(execution), id, tool, input.map(|input| self.gate.caller.memory().hold(input, bytes)));
        call.span = self.span.clone();
        call.approval = if self.tools.can_approve { Approval::Possible } else { Approval::Impossible };
        call.marks.read_only = self.tools.read_only.contains(&name);

        let mut open = OpenCall { call, name, ending: CallEnding::Cancelled, began: Instant::now(), gate: &self.gate };
        let (result, refusal) = match self.admit(&mut open, is_from_here && self.owner.checks_inputs()).await {
            Ok(()) => (self.send(&open, cover).await, None),
            Err((ending, error)) => (error.into(), Some(ending)),
        };
        heavy::run(result.bytes(), || {
            let has_succeeded = CallStatus::of(&result) == CallStatus::Succeeded;
            open.ending = refusal.unwrap_or(if has_succeeded { CallEnding::Completed } else { CallEnding::Failed });
            tool_results::reply(result, route, reader)
        })
    }

    /// Returns the reply to one of Codex's own approval requests. `consents` would cover it for good.
    pub async fn approve(&self, id: Uuid, item: &str, question: Event, consents: &[String]) -> String {
        let is_known = self.books.record.borrow().has_approved(consents);
        let mut decision = Decision::Once;
        if !is_known {
            audit::note_decision(&self.gate, id, Some(item), "asked");
            decision = self.ask(id, question, consents).await;
        }
        // Codex acts as soon as it has the answer.
        if decision != Decision::Decline && !self.books.log.save().await {
            decision = Decision::Decline;
        }
        let outcome = if decision == Decision::Decline { "declined" } else { "approved" };
        audit::note_decision(&self.gate, id, is_known.then_some(item), outcome);
        reply_with(decision)
    }

    fn tool(&self, name: &ToolName) -> Option<Arc<Tool>> {
        if self.books.record.borrow().hosted.namespaces.contains(&name.0) {
            return self.tools.hosted.tool(name);
        }
        let namespace = Some(name.0.clone()).filter(|namespace| !namespace.is_empty());
        Some(Arc::new(Tool { name: name.1.clone(), namespace, kind: ToolKind::Function, route: Route::Caller }))
    }

    /// Checks a call, and judges it until it may be sent. A cell on this host has checked its own calls.
    async fn admit(&self, open: &mut OpenCall<'_>, is_checked: bool) -> Result<(), (CallEnding, CallError)> {
        let refused = |error| (CallEnding::Refused, error);
        if !is_checked {
            self.check(open).await.map_err(refused)?;
        }
        let consents = [consents::of_tool(&open.call.tool.listed_name())];
        let is_approved = |record: &Record| record.has_approved(&consents);
        loop {
            if is_approved(&self.books.record.borrow()) {
                open.call.approval = Approval::Given;
            }
            let ruling = self.gate.judge(&open.call);
            open.call.follow(ruling).map_err(refused)?;
            match open.call.state {
                CallState::Sent => return Ok(()),
                // The question names the keys that the tool does not declare.
                CallState::Asking if is_checked => self.check(open).await.map_err(refused)?,
                CallState::Asking => {}
                _ => return Err(refused(CallError::not_sent("a turn cannot wait"))),
            }
            let Call { invocation: id, execution, tool, undeclared_keys, .. } = open.call.clone();
            let (item, input) = (execution.id.to_string(), open.call.input().unwrap_or_default().into());
            let question = Event::ToolApproval { id, item, tool: tool.listed_name(), input, undeclared_keys };
            let mut record = self.books.record.subscribe();
            let declined = tokio::select! {
                biased;
                decision = self.ask(id, question, &consents) => (decision == Decision::Decline).then_some("its approval was declined"),
                _ = record.wait_for(is_approved) => None,
                () = tokio::time::sleep(self.approval_time) => Some("nobody approved it in time"),
            };
            if let Some(reason) = declined {
                return Err((CallEnding::Declined, CallError::not_sent(reason)));
            }
            open.call.approval = Approval::Given;
        }
    }

    async fn check(&self, OpenCall { call, name, .. }: &mut OpenCall<'_>) -> Result<(), CallError> {
        let mut checker = self.checker.lock().await;
        let schema = match call.tool.route {
            Route::Caller => self.tools.schemas.get(name).cloned(),
            Route::Upstream => {
                self.tools.hosted.schemas(name).and_then(|schemas| schemas.checked_input().map(Into::into))
            }
        };
        let is_object = call.input().is_none_or(|input| input.starts_with('{'));
        let Some(schema) = schema.filter(|schema| schema != ANY_OBJECT || !is_object) else { return Ok(()) };
        // `null` stands for a call without an input.
        let instance = call.input().filter(|&input| input != "null").map(Into::into);
        let checked = checker.check(SchemaCheck { schema, instance, is_tool_input: true }).await;
        call.undeclared_keys = checked.map_err(|Failure { kind, message, .. }| {
            self.gate.note_bad_input(call);
            match kind {
                FailureKind::Exception => CallError::not_sent(message),
                _ => CallError::not_sent(format_args!("its input could not be checked against its schema ({message})")),
            }
        })?;
        Ok(())
    }

    async fn ask(&self, id: Uuid, question: Event, consents: &[String]) -> Decision {
        let _timers_held = self.owner.hold_timers();
        let Answer::Approval(decision) = self.books.log.ask(id, question, Cover::None).await.release() else {
            return Decision::Decline;
        };
        if decision == Decision::RestOfConversation {
            self.books.record.send_modify(|record| record.approve(consents));
            self.books.log.save_within(Duration::ZERO);
        }
        decision
    }

    /// A call that may change something leaves only once the turn, with the call in it, has been saved.
    async fn send(&self, OpenCall { call, name, .. }: &OpenCall<'_>, cover: Cover) -> CallResult {
        let log = &self.books.log;
        let cover = match cover {
            _ if !self.books.is_surely_held() => Cover::NextSave,
            _ if call.marks.read_only => Cover::None,
            cover => cover,
        };
        if call.tool.route == Route::Caller {
            let (id, item, (namespace, name)) = (call.invocation, call.execution.id.to_string(), name.clone());
            let (sequence, input) = (self.announced.fetch_add(1, Relaxed) + 1, call.input().map(Into::into));
            return match log
                .ask(id, Event::ToolCall { id, item, sequence, name, namespace, input }, cover)
                .await
                .release()
            {
                Answer::Tool(result) => result,
                Answer::Approval(_) => CallError::not_sent("it got an approval in place of a result").into(),
            };
        }
        let saved = log.until_saved(cover);
        let in_order = self.sending.lock().await;
        if !saved.await {
            return CallError::not_sent("its turn could not be saved").into();
        }
        drop(in_order);
        self.gate.send(call).await
    }
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        self.gate.note_ending(&self.call, self.ending, self.began.elapsed());
        telemetry::count_callers_call(self.gate.caller.name(), &self.call.tool.listed_name(), self.ending.name());
    }
}
