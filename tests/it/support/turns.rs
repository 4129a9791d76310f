//! `AgentService`, event by event.

use cellhost::client::{Client, Prompt, TurnResult};
use serde_json::Value;
use tonic::{Streaming, transport::Channel};

use super::{
    Server, eventually, soon,
    v1::{self, agent_service_client::AgentServiceClient, run_turn_response::Event},
};

pub type Agents = AgentServiceClient<Channel>;

pub struct Events {
    pub stream: Streaming<v1::RunTurnResponse>,
    pub turn_id: String,
    pub sequence: u64,
}

pub fn prompt(conversation: &str, text: impl ToString) -> v1::RunTurnRequest {
    v1::RunTurnRequest { conversation: conversation.into(), prompt: text.to_string(), ..Default::default() }
}

/// A prompt for which the mock model plays these steps.
pub fn script(steps: Value) -> Prompt {
    Prompt::new(steps.to_string())
}

pub async fn result_of(client: &Client, prompt: Prompt) -> TurnResult {
    soon(async { client.run_turn(prompt).await.unwrap().finish().await.unwrap() }).await
}

impl Server {
    pub async fn agents(&self) -> Agents {
        AgentServiceClient::new(self.channel().await).max_decoding_message_size(64 << 20)
    }

    pub async fn run_turn(&self, request: v1::RunTurnRequest) -> tonic::Result<Events> {
        let mut events = Events::new(soon(self.agents().await.run_turn(request)).await?.into_inner());
        let Event::Started(started) = events.next().await else { panic!("a turn begins with `started`") };
        events.turn_id = started.turn_id;
        Ok(events)
    }

    pub async fn watch_turn(&self, turn_id: &str, after_sequence: u64) -> Events {
        let request = v1::WatchTurnRequest { turn_id: turn_id.into(), after_sequence };
        let events = Events::new(soon(self.agents().await.watch_turn(request)).await.unwrap().into_inner());
        Events { turn_id: turn_id.into(), ..events }
    }

    pub async fn complete_call(&self, turn_id: &str, invocation_id: &str, json: &str) -> tonic::Result<()> {
        let result = Some(v1::tool_result::Result::OutputJson(json.into()));
        let result = Some(v1::ToolResult { invocation_id: invocation_id.into(), result, ..Default::default() });
        let request = v1::CompleteToolCallRequest { turn_id: turn_id.into(), result };
        soon(self.agents().await.complete_tool_call(request)).await.map(drop)
    }

    pub async fn interrupt_turn(&self, turn_id: &str) {
        soon(self.agents().await.interrupt_turn(v1::InterruptTurnRequest { turn_id: turn_id.into() })).await.unwrap();
    }

    pub async fn describe(&self, conversation: &str) -> tonic::Result<v1::GetConversationResponse> {
        let request = v1::GetConversationRequest { conversation: conversation.into() };
        Ok(self.agents().await.get_conversation(request).await?.into_inner())
    }

    pub async fn until_agent_is(&self, serving: bool) {
        use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
        let mut health = HealthClient::new(self.channel().await);
        let request = HealthCheckRequest { service: "cellhost.v1.AgentService".into() };
        eventually(async || {
            (health.check(request.clone()).await.unwrap().get_ref().status() == ServingStatus::Serving) == serving
        })
        .await;
    }
}

impl Events {
    pub fn new(stream: Streaming<v1::RunTurnResponse>) -> Self {
        Self { stream, turn_id: String::new(), sequence: 0 }
    }

    pub async fn next(&mut self) -> Event {
        let response = soon(self.stream.message()).await.unwrap().expect("a turn ends with a result");
        assert!(self.sequence == 0 || response.sequence == self.sequence + 1, "events are numbered without gaps");
        self.sequence = response.sequence;
        response.event.unwrap()
    }

    pub async fn until<T>(&mut self, wanted: impl Fn(Event) -> Option<T>) -> T {
        loop {
            if let Some(found) = wanted(self.next().await) {
                return found;
            }
        }
    }

    pub async fn call(&mut self) -> v1::ToolCall {
        self.until(|event| if let Event::ToolCall(call) = event { Some(call) } else { None }).await
    }

    pub async fn result(mut self) -> v1::TurnResult {
        let result = self.until(|event| if let Event::Result(result) = event { Some(result) } else { None }).await;
        assert_eq!(soon(self.stream.message()).await.unwrap(), None, "nothing follows the result");
        result
    }

    /// As in `COMPLETED text`, or `FAILED STALLED unknown`.
    pub async fn ending(self) -> String {
        let result = self.result().await;
        let mut words = vec![result.status().as_str_name().trim_start_matches("TURN_STATUS_")];
        if let Some(error) = &result.error {
            words.push(error.kind().as_str_name().trim_start_matches("TURN_ERROR_KIND_"));
            words.extend(
                error.retryable.then_some("retryable").into_iter().chain(error.outcome_unknown.then_some("unknown")),
            );
        }
        format!("{} {}", words.join(" "), result.text).trim_end().into()
    }
}
