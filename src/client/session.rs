//! A session: one stream, one store, and the cells that share it.

use std::{collections::BTreeMap, fmt, sync::Arc};

use futures_util::StreamExt;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    Cell, Error, Execute, Limits, PendingCall, Refusal, Tool, Transport,
    connection::{Connection, McpWatcher, Waiter},
    error::{Ending, refused},
    pb::{self, cell_service_client::CellServiceClient, session_request::Request, session_response::Response},
    tables::Toolset,
};

const QUEUED_REQUESTS: usize = 64;
/// The largest message that any host can be configured to send.
pub(super) const LARGEST_MESSAGE_BYTES: usize = 128 << 20;

/// A session that has not been opened yet.
#[derive(Debug)]
#[must_use]
pub struct SessionBuilder {
    transport: Transport,
    tools: Vec<Tool>,
    open: pb::OpenRequest,
    watcher: McpWatcher,
}

/// An open session. Dropping it ends its cells and cancels their calls.
pub struct Session {
    pub(super) connection: Arc<Connection>,
    pub(super) tools: Toolset,
}

impl SessionBuilder {
    pub(super) fn new(transport: Transport) -> Self {
        Self { transport, tools: Vec::new(), open: pb::OpenRequest::default(), watcher: McpWatcher(None) }
    }

    /// Adds a default tool. Every cell gets it, unless the cell is given its own list of tools.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// Adds the tools of one of the host's MCP servers or, with `*`, of all that this caller may use.
    pub fn mcp_server(mut self, name: impl Into<String>) -> Self {
        self.open.mcp_servers.push(name.into());
        self
    }

    /// Calls `watcher` for each call that the host makes to an MCP server. The session reads nothing from the host
    /// until `watcher` returns.
    pub fn on_mcp_call(self, watcher: impl Fn(PendingCall) + Send + Sync + 'static) -> Self {
        Self { watcher: McpWatcher(Some(Box::new(watcher))), ..self }
    }

    /// Brings one of your user's credentials, for the servers whose headers name it.
    pub fn credential(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.open.credentials.insert(name.into(), value.into());
        self
    }

    /// Makes a call to one of the host's tools that needs an approval wait for it. Otherwise such a call rejects.
    /// [`Session::run`] then pauses, and a cell that is observed [`until_pending`](super::Observation::until_pending)
    /// lists the call for [`Cell::decide`].
    pub fn can_approve(mut self) -> Self {
        self.open.can_approve = true;
        self
    }

    /// Names the session. Its store is then kept in the host's ledger, for every session and run that has this name.
    pub fn session_id(mut self, id: impl Into<String>) -> Self {
        self.open.session_id = id.into();
        self
    }

    /// Sends tool calls even if their input does not match the tool's schema.
    pub fn skip_input_validation(mut self) -> Self {
        self.open.skip_input_validation = true;
        self
    }

    /// Lets scripts import `name`, which is the ES module in `source`.
    pub fn module(mut self, name: impl Into<String>, source: impl Into<String>) -> Self {
        self.open.modules.insert(name.into(), source.into());
        self
    }

    /// 1 runs scripts as Codex would, and not under cellhost's own rules.
    pub fn edition(mut self, edition: u32) -> Self {
        self.open.edition = edition;
        self
    }

    /// Asks for other limits than the host's.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.open.limits = Some(limits.0);
        self
    }

    /// Fills the store with JSON text by key, as [`Session::export_store`] returns it.
    pub fn store(mut self, entries: impl IntoIterator<Item = (String, String)>) -> Self {
        self.open.store.extend(entries);
        self
    }

    /// Fails a cell at once when no timer or call is left to wake it. Otherwise it yields for ever.
    pub fn fail_stalled_cells(mut self) -> Self {
        self.open.fail_stalled_cells = true;
        self
    }

    /// Opens the stream and waits until the host has accepted the settings.
    pub async fn open(self) -> Result<Session, Error> {
        let (definitions, tools) = split(self.tools);
        let open = Request::Open(pb::OpenRequest { tools: definitions, ..self.open });
        let first = tokio_stream::once(pb::SessionRequest { request_id: String::new(), request: Some(open) });
        let (requests, queued) = mpsc::channel(QUEUED_REQUESTS);
        let mut service = CellServiceClient::new(self.transport).max_decoding_message_size(LARGEST_MESSAGE_BYTES);
        // A gRPC stream is cancelled only when both of its halves are dropped. Cells may outlive the session, so this
        // token ends the sending half explicitly.
        let over = CancellationToken::new();
        let outgoing = first.chain(ReceiverStream::new(queued)).take_until(over.clone().cancelled_owned());
        let mut responses = service.session(outgoing).await.map_err(refused)?.into_inner();
        match responses.message().await.map_err(refused)?.and_then(|response| response.response) {
            Some(Response::Opened(opened)) => {
                Ok(Session { connection: Connection::start(requests, responses, &opened, over, self.watcher), tools })
            }
            Some(Response::Refused(refusal)) => Err(Error::Refused(Refusal::from_wire(refusal))),
            _ => Err(Error::Protocol("its first reply was not `opened`".into())),
        }
    }
}

impl Session {
    /// Starts a cell, and returns as soon as the host has accepted it.
    pub async fn execute(&self, execute: Execute) -> Result<Cell, Error> {
        let Execute { source, tool_call_id, tools, on_notification, observation, suspendable } = execute;
        let no_tools = tools.as_ref().is_some_and(Vec::is_empty);
        let (definitions, tools) = tools.map_or_else(|| (Vec::new(), self.tools.clone()), split);
        let execution_id = Uuid::new_v4().to_string();
        let request = Request::Execute(pb::ExecuteRequest {
            source: Some(source),
            execution_id: execution_id.clone(),
            tool_call_id,
            tools: definitions,
            no_tools,
            yield_time_ms: observation.yield_time_ms,
            max_output_tokens: observation.max_output_tokens,
            yield_when: observation.yield_when(),
            suspendable,
        });
        self.start(request, execution_id, (tools, on_notification), observation).await
    }

    /// Continues a suspended cell or a paused run in this session. Its calls go to this session's tools.
    ///
    /// Only the continuation, the results and the output budget of `resume` are used. Credentials come from the
    /// session.
    pub async fn resume(&self, resume: super::Resume, observation: super::Observation) -> Result<Cell, Error> {
        let execution_id = Uuid::new_v4().to_string();
        let request = Request::Resume(pb::ResumeCellRequest {
            continuation: resume.0.continuation,
            results: resume.0.results,
            execution_id: execution_id.clone(),
            yield_time_ms: observation.yield_time_ms,
            max_output_tokens: resume.0.max_output_tokens.or(observation.max_output_tokens),
            yield_when: observation.yield_when(),
        });
        self.start(request, execution_id, (self.tools.clone(), None), observation).await
    }

    async fn start(
        &self,
        request: Request,
        execution_id: String,
        (tools, on_notification): (Toolset, Option<super::options::NotificationHandler>),
        observation: super::Observation,
    ) -> Result<Cell, Error> {
        let turn = self.connection.reserve(request).await?;
        let retired = self.connection.state.lock().tables.register(execution_id.clone(), tools, on_notification);
        let ((cell_id, mut started), (outcome, first_outcome)) = (oneshot::channel(), oneshot::channel());
        turn.send(Some(Waiter::Start { execution_id, cell_id, outcome }));
        let id = self.connection.receive(&mut started).await?;
        Ok(Cell::new(self.connection.clone(), id, observation, first_outcome, retired))
    }

    /// What finished cells have stored, as JSON text by key.
    pub async fn export_store(&self) -> Result<BTreeMap<String, String>, Error> {
        let (replier, mut reply) = oneshot::channel();
        self.connection
            .reserve(Request::ExportStore(pb::ExportStoreRequest {}))
            .await?
            .send(Some(Waiter::Store(replier)));
        Ok(self.connection.receive(&mut reply).await?.store)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.connection.end(Ending::closed());
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("tools", &self.tools.values()).finish_non_exhaustive()
    }
}

/// Splits tools into the definitions that are sent to the host and the handlers that the client keeps.
pub(super) fn split(tools: Vec<Tool>) -> (Vec<pb::Tool>, Toolset) {
    let definitions = tools.iter().map(|tool| tool.definition.clone()).collect();
    let key = |tool: &Tool| (tool.definition.namespace.clone(), tool.definition.name.clone());
    (definitions, Arc::new(tools.into_iter().map(|tool| (key(&tool), tool)).collect()))
}
