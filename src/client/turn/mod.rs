//! A turn of an agent, with handlers for its tool calls and approvals.

mod answers;
mod conversation;
mod directory;
mod events;
mod prompt;
mod transcript;
mod watch;

use std::{collections::HashMap, fmt};

use tokio::task::JoinSet;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Streaming;

pub use self::{
    conversation::{Conversation, PastTurn, TurnPage},
    directory::{ConversationPage, ListedConversation, Model},
    events::{TokenUsage, TurnError, TurnErrorKind, TurnEvent, TurnResult, TurnStatus},
    prompt::{Approval, Consent, Prompt, Sandbox},
    transcript::{ItemKind, Transcript, TranscriptItem, TranscriptPage},
    watch::Watch,
};
use super::{
    Client, Error, Refusal, ToolFailure, Transport,
    connection::tool_result,
    error::refused,
    pb::{self, agent_service_client::AgentServiceClient, run_turn_response::Event},
    session::{LARGEST_MESSAGE_BYTES, split},
    tables::Toolset,
};

type Service = AgentServiceClient<Transport>;

/// A running turn. Its calls reach their handlers while [`Turn::next`] or [`Turn::finish`] is awaited.
/// Dropping it interrupts the turn, unless the turn was detached or is only being watched.
#[must_use = "dropping a turn interrupts it"]
pub struct Turn {
    control: TurnControl,
    events: Streaming<pb::RunTurnResponse>,
    /// `None` if another RPC is responsible for answering this turn's tool calls and approvals.
    tools: Option<Toolset>,
    on_approval: Option<prompt::ApprovalHandler>,
    /// Dropping a guard cancels its call's token.
    open_calls: HashMap<String, DropGuard>,
    /// The running handlers. Each task returns the id of the call or approval that it answered.
    handlers: JoinSet<String>,
    result: Option<TurnResult>,
    /// The number of the latest event that the user has seen.
    sequence: u64,
    is_repeated: bool,
    was_queued: bool,
}

/// Steers or interrupts a turn while another task reads it.
#[derive(Clone, Debug)]
pub struct TurnControl {
    service: Service,
    turn_id: String,
}

impl Client {
    /// Starts a turn, and returns as soon as the host has accepted it.
    pub async fn run_turn(&self, prompt: Prompt) -> Result<Turn, Error> {
        let (definitions, tools) = split(prompt.tools);
        let mut events = self
            .agents()
            .run_turn(pb::RunTurnRequest { tools: definitions, ..prompt.request })
            .await
            .map_err(refused)?
            .into_inner();
        let Some(Event::Started(started)) =
            events.message().await.map_err(refused)?.and_then(|response| response.event)
        else {
            return Err(Error::Protocol("a turn's first event was not `started`".into()));
        };
        // If the prompt joined a running turn, the RPC that started that turn answers its tool calls and approvals.
        let (tools, on_approval) = if started.steered { (None, None) } else { (Some(tools), prompt.on_approval) };
        let turn =
            Turn::new(TurnControl { service: self.agents(), turn_id: started.turn_id }, events, tools, on_approval);
        Ok(Turn { is_repeated: started.repeated, was_queued: started.queued, ..turn })
    }

    /// Follows a running or ended turn. Dropping the returned [`Turn`] does not interrupt it.
    pub async fn watch_turn(&self, Watch { mut request, tools, on_approval }: Watch) -> Result<Turn, Error> {
        let tools = (!tools.is_empty() || on_approval.is_some()).then(|| split(tools).1);
        let (control, sequence) =
            (TurnControl { service: self.agents(), turn_id: request.turn_id.clone() }, request.after_sequence);
        // An earlier event may be a call that is still open, so a client that answers calls reads all events.
        if tools.is_some() {
            request.after_sequence = 0;
        }
        let events = self.agents().watch_turn(request).await.map_err(refused)?.into_inner();
        Ok(Turn { sequence, ..Turn::new(control, events, tools, on_approval) })
    }

    fn agents(&self) -> Service {
        AgentServiceClient::new(self.transport.clone()).max_decoding_message_size(LARGEST_MESSAGE_BYTES)
    }
}

impl Turn {
    fn new(
        control: TurnControl,
        events: Streaming<pb::RunTurnResponse>,
        tools: Option<Toolset>,
        on_approval: Option<prompt::ApprovalHandler>,
    ) -> Self {
        let (open_calls, handlers, result, sequence, is_repeated, was_queued) = Default::default();
        Self { control, events, tools, on_approval, open_calls, handlers, result, sequence, is_repeated, was_queued }
    }

    /// Whether the prompt's request id had been used before, so that this is the earlier request's turn.
    pub fn is_repeated(&self) -> bool {
        self.is_repeated
    }

    /// Whether the turn was put behind a running one.
    pub fn was_queued(&self) -> bool {
        self.was_queued
    }

    /// The number of the latest event. After a lost connection, pass it to [`Watch::after`].
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// A handle on this turn.
    pub fn control(&self) -> TurnControl {
        self.control.clone()
    }

    /// Waits for the next event. Once the turn has ended, every call returns [`TurnEvent::Ended`] again. This is
    /// cancel-safe.
    pub async fn next(&mut self) -> Result<TurnEvent, Error> {
        loop {
            if let Some(result) = &self.result {
                return Ok(TurnEvent::Ended(result.clone()));
            }
            let response = self.events.message().await.map_err(|status| Error::Ended(Refusal::from_status(&status)))?;
            let response = response.ok_or_else(|| Error::Protocol("a turn ended without a result".into()))?;
            while let Some(answered) = self.handlers.try_join_next() {
                answered.ok().and_then(|id| self.open_calls.remove(&id)).map(DropGuard::disarm);
            }
            let is_repeat = response.sequence <= self.sequence;
            // The result does not advance `sequence`, so that a later watch from that number still receives the result.
            if !is_repeat && !matches!(response.event, Some(Event::Result(_))) {
                self.sequence = response.sequence;
            }
            match response.event {
                Some(Event::Result(result)) => self.result = Some(TurnResult::from_wire(result)),
                Some(Event::ToolCall(call)) if !call.closed => self.call(call),
                Some(Event::ApprovalRequest(request)) if !request.closed => self.approve(request),
                Some(Event::ToolCallCancelled(cancelled)) => _ = self.open_calls.remove(&cancelled.invocation_id),
                event => {
                    if let Some(event) = event.filter(|_| !is_repeat).and_then(TurnEvent::from_wire) {
                        return Ok(event);
                    }
                }
            }
        }
    }

    /// Waits for the turn's end.
    pub async fn finish(mut self) -> Result<TurnResult, Error> {
        loop {
            if let TurnEvent::Ended(result) = self.next().await? {
                return Ok(result);
            }
        }
    }

    fn call(&mut self, call: pb::ToolCall) {
        let Some(tools) = &self.tools else { return };
        let (tool, token) =
            (tools.get(&(call.namespace.clone(), call.name.clone())).cloned(), CancellationToken::new());
        let (TurnControl { service, turn_id }, id) = (self.control(), call.invocation_id.clone());
        self.open_calls.insert(id.clone(), token.clone().drop_guard());
        self.handlers.spawn(async move {
            let result = match &tool {
                Some(tool) => pb::ToolResult {
                    format: tool.format.into(),
                    ..tool_result(id.clone(), tool.run(call, token).await)
                },
                None => tool_result(id.clone(), Err(ToolFailure::not_sent("the caller has no handler for this tool"))),
            };
            let complete = |result: &pb::ToolResult| {
                let request = pb::CompleteToolCallRequest { turn_id: turn_id.clone(), result: Some(result.clone()) };
                let mut service = service.clone();
                async move { service.complete_tool_call(request).await }
            };
            if let Err(refusal) = answers::deliver(|| complete(&result)).await {
                let failure = ToolFailure::unknown(format!("the tool's result cannot be sent: {refusal}"));
                // The error can be ignored: if the host is gone, the event stream reports that.
                _ = complete(&tool_result(id.clone(), Err(failure))).await;
            }
            id
        });
    }

    fn approve(&mut self, request: pb::ApprovalRequest) {
        if self.tools.is_none() {
            return;
        }
        let (TurnControl { service, turn_id }, handler) = (self.control(), self.on_approval.clone());
        let command = (request.kind() == pb::ApprovalKind::Command).then(|| request.command.clone());
        let pb::ApprovalRequest { approval_id, reason, json, tool, input_json, undeclared_keys, .. } = request;
        let approval =
            Approval { command, reason, json, tool: conversation::unless_empty(tool), input_json, undeclared_keys };
        self.handlers.spawn(async move {
            let consent = if let Some(handler) = handler { handler(approval).await } else { Consent::Decline };
            let request = pb::ResolveApprovalRequest {
                turn_id,
                approval_id: approval_id.clone(),
                approve: consent != Consent::Decline,
                rest_of_conversation: consent == Consent::RestOfConversation,
            };
            // If this answer is lost, the host declines the approval when its deadline passes.
            _ = answers::deliver(|| async { service.clone().resolve_approval(request.clone()).await }).await;
            approval_id
        });
    }
}

impl TurnControl {
    /// The host's id for the turn.
    pub fn id(&self) -> &str {
        &self.turn_id
    }

    /// Adds input to the turn, and says whether the model got it before the turn ended.
    pub async fn steer(&self, prompt: impl Into<String>) -> Result<bool, Error> {
        let request = pb::SteerTurnRequest { turn_id: self.turn_id.clone(), prompt: prompt.into(), images: Vec::new() };
        Ok(self.service.clone().steer_turn(request).await.map_err(refused)?.into_inner().delivered)
    }

    /// Asks the turn to stop. Its result says how it ended.
    pub async fn interrupt(&self) -> Result<(), Error> {
        self.service
            .clone()
            .interrupt_turn(pb::InterruptTurnRequest { turn_id: self.turn_id.clone() })
            .await
            .map(drop)
            .map_err(refused)
    }
}

impl fmt::Debug for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turn").field("id", &self.control.turn_id).finish_non_exhaustive()
    }
}
