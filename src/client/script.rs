//! One script from its start to its end, or until only approvals are open.

use tokio::sync::{mpsc, oneshot};
use uuid::Uuid;

use super::{
    Content, Error, Outcome, PendingCall, Resume, Session,
    connection::{Connection, ScriptWaiter, Waiter, terminate},
    options::{NotificationHandler, notification_handler},
    pb::{self, session_request::Request},
};

/// A script for [`Session::run`].
#[must_use]
pub struct Script {
    request: pb::RunScriptRequest,
    output: Option<mpsc::Sender<Content>>,
    on_notification: Option<NotificationHandler>,
}

/// How a script has ended, or where it has paused.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScriptResult {
    /// It has the output since the script's start.
    pub outcome: Outcome,
    /// What to tell the model: the text of the output, and how the script ended if the output does not show that.
    pub text: String,
    /// The script's calls, in order.
    pub calls: Vec<(PendingCall, CallStatus)>,
    /// Set if the script waits for approvals.
    pub paused: Option<Paused>,
    /// The invocation ids of the answers that had no effect, because their calls had been answered before.
    pub ignored_results: Vec<String>,
}

/// A script that waits for approvals.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Paused {
    /// For [`Resume::new`], on any host that has the same ledger.
    pub continuation: Vec<u8>,
    /// The calls to approve or decline.
    pub calls: Vec<PendingCall>,
}

/// What became of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallStatus {
    /// It did not reach its tool.
    NotSent,
    /// It may have taken effect.
    Unknown,
    /// Its tool reported a failure.
    Failed,
    /// Its tool gave a result.
    Succeeded,
}

impl Script {
    /// A script with the session's tools.
    pub fn new(source: impl Into<String>) -> Self {
        Self::of(pb::RunScriptRequest { source: Some(source.into()), ..Default::default() })
    }

    /// Continues a paused script. It is safe to do so twice: the first answer to a call stands.
    ///
    /// Only the continuation, the answers and the output budget of `resume` are used.
    pub fn resume(Resume(resume): Resume) -> Self {
        let pb::ResumeRequest { continuation, results, max_output_tokens, .. } = resume;
        Self::of(pb::RunScriptRequest { continuation, results, max_output_tokens, ..Default::default() })
    }

    /// Limits all of the script's output to this many tokens of 4 bytes. Longer output loses its middle.
    pub fn max_output_tokens(mut self, tokens: u64) -> Self {
        self.request.max_output_tokens = Some(tokens);
        self
    }

    /// Also sends each item to `output` as it is printed, whatever the budget. While that channel is full, the whole
    /// session waits.
    pub fn stream_output(mut self, output: mpsc::Sender<Content>) -> Self {
        self.request.stream_output = true;
        Self { output: Some(output), ..self }
    }

    /// As [`Execute::on_notification`](super::Execute::on_notification).
    pub fn on_notification<F>(self, handler: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        Self { on_notification: Some(notification_handler(handler)), ..self }
    }

    fn of(request: pb::RunScriptRequest) -> Self {
        Self { request, output: None, on_notification: None }
    }
}

impl Session {
    /// Runs a script to its end, or until only approvals are open. Dropping the future stops the script.
    pub async fn run(&self, Script { request, output, on_notification }: Script) -> Result<ScriptResult, Error> {
        let (connection, execution_id) = (&self.connection, Uuid::new_v4().to_string());
        let request = pb::RunScriptRequest { execution_id: execution_id.clone(), ..request };
        let turn = connection.reserve(Request::RunScript(request)).await?;
        let retired = {
            let mut state = connection.state.lock();
            state.outputs.extend(output.map(|output| (execution_id.clone(), output)));
            state.tables.register(execution_id.clone(), self.tools.clone(), on_notification)
        };
        let ((cell_id, mut started), (result, mut finished)) = (oneshot::channel(), oneshot::channel());
        turn.send(Some(Waiter::StartScript { cell_id, script: ScriptWaiter { execution_id, result } }));
        let mut running = Running { connection, cell_id: Some(connection.receive(&mut started).await?) };
        let result = connection.receive(&mut finished).await;
        running.cell_id = None;
        let result = result?;
        retired.cancelled().await;
        ScriptResult::from_wire(result)
    }
}

/// Stops the cell when it is dropped.
struct Running<'a> {
    connection: &'a std::sync::Arc<Connection>,
    cell_id: Option<String>,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if let Some(cell_id) = self.cell_id.take() {
            self.connection.send_detached(terminate(cell_id, Some(0)));
        }
    }
}

impl ScriptResult {
    fn from_wire(result: pb::ScriptResult) -> Result<Self, Error> {
        let pb::ScriptResult { outcome, text, calls, continuation, ignored_results, .. } = result;
        let mut outcome = outcome.unwrap_or_default();
        let asking = std::mem::take(&mut outcome.pending_calls).into_iter().map(PendingCall::from_wire).collect();
        let calls = calls.into_iter().map(|record| {
            let status = match record.status() {
                pb::CallStatus::NotSent => CallStatus::NotSent,
                pb::CallStatus::Unknown | pb::CallStatus::Unspecified => CallStatus::Unknown,
                pb::CallStatus::Failed => CallStatus::Failed,
                pb::CallStatus::Succeeded => CallStatus::Succeeded,
            };
            (PendingCall::from_wire(record.call.unwrap_or_default()), status)
        });
        Ok(Self {
            outcome: Outcome::from_wire(outcome)
                .ok_or_else(|| Error::Protocol("it sent an outcome of no known state".into()))?,
            text,
            calls: calls.collect(),
            paused: (!continuation.is_empty()).then_some(Paused { continuation, calls: asking }),
            ignored_results,
        })
    }
}
