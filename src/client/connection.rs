//! One session's stream: sends requests, matches replies to them, and runs the handlers.

use std::{
    collections::HashMap,
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::{
    Code, Content, Error, Outcome, PendingCall, Refusal, ToolFailure,
    error::Ending,
    options::NotificationHandler,
    pb::{self, session_request::Request, session_response::Response},
    tables::{Fault, Tables, Verdict},
    tool::FailureKind,
};

pub type Reply<T> = oneshot::Receiver<Result<T, Refusal>>;
type Replier<T> = oneshot::Sender<Result<T, Refusal>>;

/// Who waits for the reply to a request.
pub enum Waiter {
    Start { execution_id: String, cell_id: Replier<String>, outcome: Replier<Outcome> },
    StartScript { cell_id: Replier<String>, script: ScriptWaiter },
    Outcome(Replier<Outcome>),
    Script(ScriptWaiter),
    Store(Replier<pb::StoreExported>),
    Suspension(Replier<pb::CellSuspended>),
}

pub struct ScriptWaiter {
    pub execution_id: String,
    pub result: Replier<pb::ScriptResult>,
}

pub struct McpWatcher(pub Option<Box<dyn Fn(PendingCall) + Send + Sync>>);

impl fmt::Debug for McpWatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("McpWatcher").finish_non_exhaustive()
    }
}

pub struct Connection {
    watcher: McpWatcher,
    requests: mpsc::Sender<pb::SessionRequest>,
    message_bytes: usize,
    runtime: tokio::runtime::Handle,
    pub state: Mutex<State>,
    notification_handled: Notify,
    over: CancellationToken,
}

pub struct State {
    pub tables: Tables,
    waiters: HashMap<String, Waiter>,
    /// By execution, where a script's output goes.
    pub outputs: HashMap<String, mpsc::Sender<Content>>,
    requests_made: u64,
    ending: Option<Ending>,
}

/// A reserved slot in the request queue. With the slot held, sending cannot be cancelled halfway.
pub struct Turn<'a> {
    connection: &'a Connection,
    permit: mpsc::Permit<'a, pb::SessionRequest>,
    request: Request,
}

impl Connection {
    pub fn start(
        requests: mpsc::Sender<pb::SessionRequest>,
        responses: Streaming<pb::SessionResponse>,
        opened: &pb::SessionOpened,
        over: CancellationToken,
        watcher: McpWatcher,
    ) -> Arc<Self> {
        let tables = Tables::new(opened.limits.unwrap_or_default().pending_calls() as usize, over.clone());
        let connection = Arc::new(Self {
            watcher,
            requests,
            message_bytes: opened.message_bytes.try_into().unwrap_or(usize::MAX),
            runtime: tokio::runtime::Handle::current(),
            state: Mutex::new(State {
                tables,
                waiters: HashMap::new(),
                outputs: HashMap::new(),
                requests_made: 0,
                ending: None,
            }),
            notification_handled: Notify::new(),
            over,
        });
        let reader = connection.clone();
        tokio::spawn(async move {
            let ending = reader.over.run_until_cancelled(reader.read(responses)).await;
            reader.end(ending.unwrap_or_else(Ending::closed));
        });
        connection
    }

    /// Fails every pending request and cancels every handler's token. If this is called again, the first `ending` is
    /// kept.
    pub fn end(&self, ending: Ending) {
        let mut state = self.state.lock();
        state.ending.get_or_insert(ending);
        state.waiters.clear();
        state.outputs.clear();
        self.over.cancel();
    }

    /// Reserves a slot in the request queue. Refuses an oversized message, for which the host would end the stream.
    pub async fn reserve(&self, request: Request) -> Result<Turn<'_>, Error> {
        const ENVELOPE_BYTES: usize = 32;
        if request.encoded_len() + ENVELOPE_BYTES > self.message_bytes {
            let message = format!("the request is larger than the message size limit of {} bytes", self.message_bytes);
            return Err(Error::Refused(Refusal::local(Code::OUT_OF_RANGE, "LIMIT_EXCEEDED", message)));
        }
        match self.over.run_until_cancelled(self.requests.reserve()).await {
            Some(Ok(permit)) => Ok(Turn { connection: self, permit, request }),
            _ => Err(self.ending().await),
        }
    }

    /// Sends a request and ignores its reply. It does not wait, so `Drop` implementations can call it.
    pub fn send_detached(self: &Arc<Self>, request: Request) {
        let connection = self.clone();
        self.runtime.spawn(async move { connection.reserve(request).await.map(|turn| turn.send(None)).is_ok() });
    }

    pub async fn receive<T>(&self, reply: &mut Reply<T>) -> Result<T, Error> {
        match reply.await {
            Ok(reply) => reply.map_err(Error::Refused),
            Err(_) => Err(self.ending().await),
        }
    }

    async fn ending(&self) -> Error {
        self.over.cancelled().await;
        self.state.lock().ending.clone().unwrap_or_else(Ending::closed).into()
    }

    async fn read(self: &Arc<Self>, mut responses: Streaming<pb::SessionResponse>) -> Ending {
        loop {
            while self.state.lock().tables.is_congested() {
                self.notification_handled.notified().await;
            }
            let handled = match responses.message().await {
                Ok(Some(pb::SessionResponse { response: Some(Response::ToolCall(call)), .. }))
                    if call.answered_by_host =>
                {
                    // If the watcher panics, only this event is lost.
                    _ = self
                        .watcher
                        .0
                        .as_ref()
                        .map(|watch| catch_unwind(AssertUnwindSafe(|| watch(PendingCall::from_wire(call)))));
                    continue;
                }
                // Its outcome lists the call, and it comes again once it is approved.
                Ok(Some(pb::SessionResponse { response: Some(Response::ToolCall(call)), .. }))
                    if call.needs_approval =>
                {
                    continue;
                }
                Ok(Some(pb::SessionResponse { response: Some(Response::Output(output)), .. })) => {
                    self.pass_on(output).await;
                    continue;
                }
                Ok(Some(response)) => self.handle(response),
                Ok(None) => return Ending::closed(),
                Err(status) => return Ending::Status(Refusal::from_status(&status)),
            };
            match handled {
                // The host always reads, so this wait is short. Waiting here limits how many failure replies are in
                // flight.
                Ok(Some(failure)) => self.answer(failure).await,
                Ok(None) => {}
                Err(fault) => return Ending::Protocol(fault.to_string()),
            }
        }
    }

    /// While the receiver is full, nothing is read from the host, which then stalls the script.
    async fn pass_on(&self, output: pb::Printed) {
        let receiver = self.state.lock().outputs.get(&output.execution_id).cloned();
        if let Some((receiver, item)) = receiver.zip(output.content.and_then(Content::from_wire)) {
            // A receiver that has been dropped wants no more.
            _ = receiver.send(item).await;
        }
    }

    /// Handles one message from the host. If it is a tool call that fails before any handler runs, returns the failure
    /// to send back.
    fn handle(self: &Arc<Self>, response: pb::SessionResponse) -> Result<Option<pb::ToolResult>, Fault> {
        let pb::SessionResponse { request_id, response: Some(response) } = response else { return Ok(None) };
        let State { tables, waiters, outputs, .. } = &mut *self.state.lock();
        match (response, waiters.remove(&request_id)) {
            (Response::Started(started), waiter) => {
                tables.started(&started.execution_id, &started.cell_id)?;
                let (cell_id, next) = match waiter {
                    Some(Waiter::Start { cell_id, outcome, .. }) => (cell_id, Waiter::Outcome(outcome)),
                    Some(Waiter::StartScript { cell_id, script }) => (cell_id, Waiter::Script(script)),
                    _ => return Ok(None),
                };
                waiters.insert(request_id, next);
                if let Err(Ok(cell_id)) = cell_id.send(Ok(started.cell_id)) {
                    self.send_detached(terminate(cell_id, Some(0)));
                }
            }
            (Response::ScriptResult(result), Some(Waiter::Script(script))) => {
                outputs.remove(&script.execution_id);
                _ = script.result.send(Ok(result));
            }
            (Response::Outcome(outcome), waiter) => {
                tables.outcome(&outcome)?;
                let outcome = Outcome::from_wire(outcome).ok_or(Fault::Malformed("an outcome of no known state"))?;
                match waiter {
                    Some(Waiter::Outcome(reply)) => _ = reply.send(Ok(outcome)),
                    Some(_) => return Err(Fault::Malformed("an outcome in place of another reply")),
                    None => {}
                }
            }
            (Response::StoreExported(store), Some(Waiter::Store(reply))) => _ = reply.send(Ok(store)),
            (Response::Suspended(cell), Some(Waiter::Suspension(reply))) => _ = reply.send(Ok(cell)),
            (Response::Refused(refused), waiter) => {
                let refusal = Refusal::from_wire(refused);
                match waiter {
                    Some(Waiter::Start { execution_id, cell_id, .. }) => {
                        tables.unregister(&execution_id);
                        _ = cell_id.send(Err(refusal));
                    }
                    Some(Waiter::StartScript { cell_id, script }) => {
                        tables.unregister(&script.execution_id);
                        outputs.remove(&script.execution_id);
                        _ = cell_id.send(Err(refusal));
                    }
                    Some(Waiter::Script(script)) => {
                        outputs.remove(&script.execution_id);
                        _ = script.result.send(Err(refusal));
                    }
                    Some(Waiter::Outcome(reply)) => _ = reply.send(Err(refusal)),
                    Some(Waiter::Store(reply)) => _ = reply.send(Err(refusal)),
                    Some(Waiter::Suspension(reply)) => _ = reply.send(Err(refusal)),
                    None => tracing::debug!("the host refused a request that needs no reply: {refusal}"),
                }
            }
            (_, Some(_)) => return Err(Fault::Malformed("a reply of the wrong kind")),
            // Its handler ran before the cell was suspended, and must not run twice.
            (Response::ToolCall(call), None) if call.repeated => {
                let reason =
                    "the outcome is unknown: the cell was suspended during this call, and resumed without its result";
                return Ok(Some(tool_result(call.invocation_id, Err(ToolFailure::unknown(reason)))));
            }
            (Response::ToolCall(call), None) => match tables.call(&call)? {
                Verdict::Run(tool, token) => _ = tokio::spawn(self.clone().run_call(tool, call, token)),
                Verdict::Fail(reason) => {
                    return Ok(Some(tool_result(call.invocation_id, Err(ToolFailure::not_sent(reason)))));
                }
                Verdict::Ignore => {}
            },
            (Response::ToolCallCancelled(cancelled), None) => tables.cancelled(&cancelled.invocation_id),
            (Response::Notification(notification), None) => {
                let execution_id = notification.execution_id.clone();
                if let Some((handler, text)) = tables.notification(notification)? {
                    tokio::spawn(self.clone().run_notifications(execution_id, handler, text));
                }
            }
            (Response::CellClosed(closed), None) => tables.closed(&closed.execution_id, &closed.cell_id)?,
            (_, None) => {
                return Err(Fault::Malformed("a reply that nothing asked for"));
            }
        }
        Ok(None)
    }

    async fn run_call(self: Arc<Self>, tool: super::Tool, call: pb::ToolCall, token: CancellationToken) {
        let (invocation_id, is_approved) = (call.invocation_id.clone(), call.approved);
        let result = tool.run(call, token).await.map_err(|failure| match failure.kind {
            // The host would refuse the answer, and the script would wait for ever.
            FailureKind::NeedsApproval if is_approved => ToolFailure::not_sent("the tool asked for a second approval"),
            _ => failure,
        });
        if self.state.lock().tables.finish_call(&invocation_id).is_some() {
            self.answer(pb::ToolResult { format: tool.format.into(), ..tool_result(invocation_id, result) }).await;
        }
    }

    async fn answer(&self, result: pb::ToolResult) {
        let invocation_id = result.invocation_id.clone();
        let mut turn = self.reserve(Request::ToolResult(result)).await;
        if let Err(Error::Refused(refusal)) = &turn {
            let failure = tool_result(
                invocation_id,
                Err(ToolFailure::unknown(format!("the tool's result cannot be sent: {refusal}"))),
            );
            turn = self.reserve(Request::ToolResult(failure)).await;
        }
        if let Ok(turn) = turn {
            turn.send(None);
        }
    }

    async fn run_notifications(self: Arc<Self>, execution_id: String, handler: NotificationHandler, first: String) {
        let mut next = Some(first);
        while let Some(text) = next.filter(|_| !self.over.is_cancelled()) {
            let handler = handler.clone();
            // The handler runs in its own task, so that a panic loses only this notification.
            _ = tokio::spawn(async move { handler(text).await }).await;
            next = self.state.lock().tables.notification_handled(&execution_id);
            self.notification_handled.notify_one();
        }
    }
}

impl Turn<'_> {
    pub fn send(self, waiter: Option<Waiter>) {
        let mut request_id = String::new();
        let mut state = self.connection.state.lock();
        if let Some(waiter) = waiter.filter(|_| state.ending.is_none()) {
            state.requests_made += 1;
            request_id = state.requests_made.to_string();
            state.waiters.insert(request_id.clone(), waiter);
        }
        self.permit.send(pb::SessionRequest { request_id, request: Some(self.request) });
    }

    /// Sends a request whose reply is an outcome.
    pub fn observe(self) -> Reply<Outcome> {
        let (replier, reply) = oneshot::channel();
        self.send(Some(Waiter::Outcome(replier)));
        reply
    }
}

pub fn terminate(cell_id: String, max_output_tokens: Option<u64>) -> Request {
    Request::Terminate(pb::TerminateRequest { cell_id, max_output_tokens })
}

pub fn tool_result(invocation_id: String, result: Result<String, ToolFailure>) -> pb::ToolResult {
    let mut answer = pb::ToolResult { invocation_id, ..Default::default() };
    answer.result = Some(match result {
        Ok(json) => pb::tool_result::Result::OutputJson(json),
        Err(ToolFailure { kind: FailureKind::NeedsApproval, .. }) => pb::tool_result::Result::Ask(pb::Ask {}),
        Err(ToolFailure { message, fields, kind: FailureKind::Delivery(delivery) }) => {
            answer.set_delivery(delivery);
            if !fields.is_empty() {
                answer.error_json = serde_json::Value::Object(fields).to_string();
            }
            pb::tool_result::Result::Error(message)
        }
    });
    answer
}
