//! A cell without a session, which pauses for its tools and can go on anywhere, at any time.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    Client, Error, Limits, Outcome, PendingCall, Tool,
    connection::tool_result,
    error::refused,
    pb::{self, cell_service_client::CellServiceClient},
    session::LARGEST_MESSAGE_BYTES,
    transport::Transport,
};

/// A script for [`Client::run`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Run(pb::RunRequest);

impl Run {
    /// A run without tools.
    pub fn new(source: impl Into<String>) -> Self {
        Self(pb::RunRequest { source: Some(source.into()), ..Default::default() })
    }

    /// Adds a tool. A call to it pauses the run, and its handler is not used.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.0.tools.push(tool.definition);
        self
    }

    /// Adds the tools of one of the host's MCP servers or, with `*`, of all that this caller may use.
    pub fn mcp_server(mut self, name: impl Into<String>) -> Self {
        self.0.mcp_servers.push(name.into());
        self
    }

    /// Asks for other limits than the host's.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.0.limits = Some(limits.0);
        self
    }

    /// Fills the store with JSON text by key, as [`Progress::store`] has it.
    pub fn store(mut self, entries: impl IntoIterator<Item = (String, String)>) -> Self {
        self.0.store.extend(entries);
        self
    }

    /// Cuts the middle out of a step's output if it is longer. A token is 4 bytes.
    pub fn max_output_tokens(mut self, tokens: u64) -> Self {
        self.0.max_output_tokens = Some(tokens);
        self
    }

    /// Lets calls through whose input breaks their tool's schema.
    pub fn skip_input_validation(mut self) -> Self {
        self.0.skip_input_validation = true;
        self
    }
}

/// A paused run and some or all of its results, for [`Client::resume`]. They arrive in the order given.
#[derive(Clone, Debug)]
#[must_use]
pub struct Resume(pb::ResumeRequest);

impl Resume {
    /// Takes a [`Progress::continuation`], which may have been stored meanwhile.
    pub fn new(continuation: impl Into<Vec<u8>>) -> Self {
        Self(pb::ResumeRequest { continuation: continuation.into(), ..Default::default() })
    }

    /// Resolves a call.
    pub fn output(self, invocation_id: impl Into<String>, output: &Value) -> Self {
        self.with(tool_result(invocation_id.into(), Ok(output.to_string())))
    }

    /// Resolves a call with an MCP `CallToolResult`.
    pub fn mcp_output(self, invocation_id: impl Into<String>, output: &Value) -> Self {
        let result = tool_result(invocation_id.into(), Ok(output.to_string()));
        self.with(pb::ToolResult { format: pb::ResultFormat::Mcp.into(), ..result })
    }

    /// Rejects a call with an `Error` that has this message.
    pub fn error(self, invocation_id: impl Into<String>, message: impl Into<String>) -> Self {
        self.with(tool_result(invocation_id.into(), Err(message.into())))
    }

    /// Replaces the run's budget, for this step.
    pub fn max_output_tokens(mut self, tokens: u64) -> Self {
        self.0.max_output_tokens = Some(tokens);
        self
    }

    fn with(mut self, result: pb::ToolResult) -> Self {
        self.0.results.push(result);
        self
    }
}

/// Where a run stands after a step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Completed, failed or pending, with this step's output.
    pub outcome: Outcome,
    /// Exactly when the run is pending: all that is needed to resume it.
    pub continuation: Option<Vec<u8>>,
    /// The store, as JSON text by key, once the run has ended.
    pub store: BTreeMap<String, String>,
    /// The calls that the host made to MCP servers in this step.
    pub mcp_calls: Vec<PendingCall>,
}

impl Progress {
    fn from_wire(response: pb::RunResponse) -> Result<Self, Error> {
        let outcome = response.outcome.and_then(Outcome::from_wire);
        Ok(Self {
            outcome: outcome.ok_or_else(|| Error::Protocol("it sent an outcome of no known state".into()))?,
            continuation: Some(response.continuation).filter(|continuation| !continuation.is_empty()),
            store: response.store,
            mcp_calls: response.mcp_calls.into_iter().map(PendingCall::from_wire).collect(),
        })
    }
}

impl Client {
    /// Runs a script to its end, or until it waits for one of its tools.
    pub async fn run(&self, run: Run) -> Result<Progress, Error> {
        Progress::from_wire(self.cells().run(run.0).await.map_err(refused)?.into_inner())
    }

    /// Runs a paused script to its next pause or its end. After an error, its continuation is still good.
    pub async fn resume(&self, resume: Resume) -> Result<Progress, Error> {
        let pb::ResumeResponse { outcome, store, continuation, mcp_calls } =
            self.cells().resume(resume.0).await.map_err(refused)?.into_inner();
        Progress::from_wire(pb::RunResponse { outcome, store, continuation, mcp_calls })
    }

    pub(super) fn cells(&self) -> CellServiceClient<Transport> {
        CellServiceClient::new(self.transport.clone()).max_decoding_message_size(LARGEST_MESSAGE_BYTES)
    }
}
