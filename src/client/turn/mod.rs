//! A turn of an agent, with handlers for its tool calls and approvals.

mod events;
mod prompt;

use std::{collections::HashMap, fmt};

use tokio::task::JoinSet;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::Streaming;

pub use self::{
    events::{TokenUsage, TurnError, TurnErrorKind, TurnEvent, TurnResult, TurnStatus},
    prompt::{Approval, Prompt, Sandbox},
};
use super::{
    Client, Error, Refusal, Transport,
    connection::tool_result,
    error::refused,
    pb::{self, agent_service_client::AgentServiceClient, run_turn_response::Event},
    session::{LARGEST_MESSAGE_BYTES, split},
    tables::Toolset,
};

type Service = AgentServiceClient<Transport>;

/// A running turn. Its calls reach their handlers while [`Turn::next`] or [`Turn::finish`] is awaited.
/// Dropping it interrupts the turn, unless that was detached.
#[must_use = "dropping a turn interrupts it"]
pub struct Turn {
    control: TurnControl,
    events: Streaming<pb::RunTurnResponse>,
    /// `None` if another call answers this turn's questions.
    tools: Option<Toolset>,
    on_approval: Option<prompt::ApprovalHandler>,
    /// Dropping a guard cancels its call's token.
    open_calls: HashMap<String, DropGuard>,
    /// Each resolves to the id that it has answered.
    handlers: JoinSet<String>,
    result: Option<TurnResult>,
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
        let mut service =
            AgentServiceClient::new(self.transport.clone()).max_decoding_message_size(LARGEST_MESSAGE_BYTES);
        let mut events = service
            .run_turn(pb::RunTurnRequest { tools: definitions, ..prompt.request })
            .await
            .map_err(refused)?
            .into_inner();
        let Some(Event::Started(started)) =
            events.message().await.map_err(refused)?.and_then(|response| response.event)
        else {
            return Err(Error::Protocol("a turn's first event was not `started`".into()));
        };
        // The call that started a steered turn answers its questions.
        let (tools, on_approval) = if started.steered { (None, None) } else { (Some(tools), prompt.on_approval) };
        let (open_calls, handlers, result) = Default::default();
        Ok(Turn {
            control: TurnControl { service, turn_id: started.turn_id },
            events,
            tools,
            on_approval,
            open_calls,
            handlers,
            result,
        })
    }
}

impl Turn {
    /// A handle on this turn.
    pub fn control(&self) -> TurnControl {
        self.control.clone()
    }

    /// The next event. Once the turn has ended, that event is repeated. This is safe to cancel.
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
            match response.event {
                Some(Event::TextDelta(pb::TextDelta { item_id, text })) => {
                    return Ok(TurnEvent::TextDelta { item_id, text });
                }
                Some(Event::Item(pb::TurnItem { kind, completed, json, .. })) => {
                    return Ok(TurnEvent::Item { kind, completed, json });
                }
                Some(Event::Retrying(error)) => return Ok(TurnEvent::Retrying(TurnError::from_wire(error))),
                Some(Event::Rerouted(rerouted)) => return Ok(TurnEvent::Rerouted { to_model: rerouted.to_model }),
                Some(Event::Result(result)) => self.result = Some(TurnResult::from_wire(result)),
                Some(Event::ToolCall(call)) if !call.closed => self.call(call),
                Some(Event::ApprovalRequest(request)) if !request.closed => self.approve(request),
                Some(Event::ToolCallCancelled(cancelled)) => _ = self.open_calls.remove(&cancelled.invocation_id),
                _ => {}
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
        let (tool, token) = (tools.get(&(call.namespace, call.name)).cloned(), CancellationToken::new());
        let (TurnControl { mut service, turn_id }, id) = (self.control(), call.invocation_id);
        self.open_calls.insert(id.clone(), token.clone().drop_guard());
        self.handlers.spawn(async move {
            let result = match &tool {
                Some(tool) => pb::ToolResult {
                    format: tool.format.into(),
                    ..tool_result(id.clone(), tool.run(id.clone(), call.input_json, token).await)
                },
                None => tool_result(id.clone(), Err("the caller has no handler for this tool".into())),
            };
            let request = |result| pb::CompleteToolCallRequest { turn_id: turn_id.clone(), result: Some(result) };
            if let Err(status) = service.complete_tool_call(request(result)).await {
                let failure =
                    tool_result(id.clone(), Err(format!("the tool's result cannot be sent: {}", status.message())));
                // If the host is gone, the stream of events says so.
                _ = service.complete_tool_call(request(failure)).await;
            }
            id
        });
    }

    fn approve(&mut self, request: pb::ApprovalRequest) {
        if self.tools.is_none() {
            return;
        }
        let (TurnControl { mut service, turn_id }, handler) = (self.control(), self.on_approval.clone());
        let command = (request.kind() == pb::ApprovalKind::Command).then_some(request.command);
        let (approval, approval_id) =
            (Approval { command, reason: request.reason, json: request.json }, request.approval_id);
        self.handlers.spawn(async move {
            let approve = if let Some(handler) = handler { handler(approval).await } else { false };
            // An answer that is lost counts as a refusal, at the host's deadline.
            _ = service
                .resolve_approval(pb::ResolveApprovalRequest { turn_id, approval_id: approval_id.clone(), approve })
                .await;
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
