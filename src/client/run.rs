//! A run: a cell without a session. It pauses when it waits for the caller's tools, and can be resumed later on any
//! host that has the same ledger.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    Client, Error, Limits, Outcome, PendingCall, Tool, ToolFailure,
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

    /// Brings one of your user's credentials, for the servers whose headers name it.
    pub fn credential(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.credentials.insert(name.into(), value.into());
        self
    }

    /// Makes a call that needs an approval pause the run. Otherwise such a call rejects.
    pub fn can_approve(mut self) -> Self {
        self.0.can_approve = true;
        self
    }

    /// Names the run. It is then in the ledger from its start, carries itself on, and is safe to start twice.
    pub fn run_id(mut self, id: impl Into<String>) -> Self {
        self.0.run_id = id.into();
        self
    }

    /// Uses the store of a named session, which the host keeps in its ledger.
    pub fn session_id(mut self, id: impl Into<String>) -> Self {
        self.0.session_id = id.into();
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

    /// Limits the output of each step to this many tokens of 4 bytes. Longer output loses its middle.
    pub fn max_output_tokens(mut self, tokens: u64) -> Self {
        self.0.max_output_tokens = Some(tokens);
        self
    }

    /// Sends tool calls even if their input does not match the tool's schema.
    pub fn skip_input_validation(mut self) -> Self {
        self.0.skip_input_validation = true;
        self
    }

    /// Lets the script import `name`, which is the ES module in `source`.
    pub fn module(mut self, name: impl Into<String>, source: impl Into<String>) -> Self {
        self.0.modules.insert(name.into(), source.into());
        self
    }

    /// 1 runs the script as Codex would, and not under cellhost's own rules.
    pub fn edition(mut self, edition: u32) -> Self {
        self.0.edition = edition;
        self
    }
}

/// A paused run and some or all of its results, for [`Client::resume`]. The script gets the results in the order given.
#[derive(Clone, Debug)]
#[must_use]
pub struct Resume(pub(super) pb::ResumeRequest);

impl Resume {
    /// Takes a [`Progress::continuation`], which may have been stored meanwhile.
    pub fn new(continuation: impl Into<Vec<u8>>) -> Self {
        Self(pb::ResumeRequest { continuation: continuation.into(), ..Default::default() })
    }

    /// Continues the run with this name or id.
    pub fn of_run(run_id: impl Into<String>) -> Self {
        Self(pb::ResumeRequest { run_id: run_id.into(), ..Default::default() })
    }

    /// Lets a call that needs an approval go. [`Self::error`] declines it.
    pub fn approve(self, invocation_id: impl Into<String>) -> Self {
        self.with(super::Decision::Approve.answer(invocation_id.into()))
    }

    /// Also approves the script's later calls to the same tool.
    pub fn approve_rest_of_cell(self, invocation_id: impl Into<String>) -> Self {
        self.with(super::Decision::ApproveRestOfCell.answer(invocation_id.into()))
    }

    /// Keeps the pause from counting towards the script's timers.
    pub fn hold_timers(mut self) -> Self {
        self.0.hold_timers = true;
        self
    }

    /// As [`Run::credential`]. A run does not store its credentials.
    pub fn credential(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.credentials.insert(name.into(), value.into());
        self
    }

    /// Leaves a call pending for a later step if it needs a credential that this step lacks. Otherwise it rejects.
    pub fn hold_calls_without_credentials(mut self) -> Self {
        self.0.hold_calls_without_credentials = true;
        self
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

    /// Rejects a call with an `Error` that has this message, or declines one that needs an approval.
    pub fn error(self, invocation_id: impl Into<String>, message: impl Into<String>) -> Self {
        self.with(super::Decision::Decline(message.into()).answer(invocation_id.into()))
    }

    /// Reports that a tool has failed. Unlike [`Self::error`], this cannot be taken for a late decline.
    pub fn failure(self, invocation_id: impl Into<String>, failure: ToolFailure) -> Self {
        self.with(tool_result(invocation_id.into(), Err(failure)))
    }

    /// Overrides the run's `max_output_tokens` for this step.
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
    /// The handle of the pause, if the run is pending.
    pub continuation: Option<Vec<u8>>,
    /// The store, as JSON text by key, once the run has ended.
    pub store: BTreeMap<String, String>,
    /// The calls that the host made to MCP servers in this step.
    pub mcp_calls: Vec<PendingCall>,
    /// The invocation ids of the answers that had no effect, because their calls had been answered before.
    pub ignored_results: Vec<String>,
}

impl Progress {
    pub(super) fn from_wire(response: pb::RunResponse) -> Result<Self, Error> {
        let outcome = response.outcome.and_then(Outcome::from_wire);
        Ok(Self {
            outcome: outcome.ok_or_else(|| Error::Protocol("it sent an outcome of no known state".into()))?,
            continuation: Some(response.continuation).filter(|continuation| !continuation.is_empty()),
            store: response.store,
            ignored_results: Vec::new(),
            mcp_calls: response.mcp_calls.into_iter().map(PendingCall::from_wire).collect(),
        })
    }
}

impl Client {
    /// Runs a script to its end, or until it waits for one of its tools.
    pub async fn run(&self, run: Run) -> Result<Progress, Error> {
        Progress::from_wire(self.cells().run(run.0).await.map_err(refused)?.into_inner())
    }

    /// Runs a paused script to its next pause or its end. It is safe to send the same request again.
    pub async fn resume(&self, resume: Resume) -> Result<Progress, Error> {
        let pb::ResumeResponse { outcome, store, continuation, mcp_calls, ignored_results } =
            self.cells().resume(resume.0).await.map_err(refused)?.into_inner();
        Ok(Progress {
            ignored_results,
            ..Progress::from_wire(pb::RunResponse { outcome, store, continuation, mcp_calls })?
        })
    }

    pub(super) fn cells(&self) -> CellServiceClient<Transport> {
        CellServiceClient::new(self.transport.clone()).max_decoding_message_size(LARGEST_MESSAGE_BYTES)
    }
}
