//! A session on either wire, with as little work in the client as possible.

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Streaming, transport::Channel};

use crate::support::{
    v1::{self, cell_service_client::CellServiceClient, session_request::Request, session_response::Response},
    wire::{self, code_mode_host_client::CodeModeHostClient},
};

const MESSAGE_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub enum Wire {
    Session,
    Codex,
}

pub enum Session {
    Native { requests: mpsc::Sender<v1::SessionRequest>, responses: Streaming<v1::SessionResponse> },
    Codex { rpc: CodeModeHostClient<Channel>, id: String, cells: u64, _lease: AbortOnDropHandle<()> },
}

impl Session {
    pub async fn open(wire: Wire, channel: Channel) -> Self {
        match wire {
            Wire::Session => {
                let (requests, queued) = mpsc::channel(16);
                let mut service = CellServiceClient::new(channel).max_decoding_message_size(MESSAGE_BYTES);
                Self::Native {
                    requests,
                    responses: service.session(ReceiverStream::new(queued)).await.unwrap().into_inner(),
                }
            }
            Wire::Codex => {
                let mut rpc = CodeModeHostClient::new(channel).max_decoding_message_size(MESSAGE_BYTES);
                let mut lease = rpc.open_session(wire::OpenSessionRequest::default()).await.unwrap().into_inner();
                let Some(wire::session_event::Event::Opened(opened)) = lease.message().await.unwrap().unwrap().event
                else {
                    panic!()
                };
                let reading = tokio::spawn(async move { while let Ok(Some(_)) = lease.message().await {} });
                Self::Codex { rpc, id: opened.session_id, cells: 0, _lease: AbortOnDropHandle::new(reading) }
            }
        }
    }

    /// On Codex's wire, answers each call of this session with `result`, until the handle is dropped.
    pub async fn answer_calls(&mut self, result: Vec<u8>) -> AbortOnDropHandle<()> {
        let Self::Codex { rpc, id, .. } = self else { panic!("only on Codex's wire") };
        let request = wire::SubscribeToToolCallsRequest { session_id: id.clone(), ..Default::default() };
        let (mut calls, rpc) = (rpc.subscribe_to_tool_calls(request).await.unwrap().into_inner(), rpc.clone());
        AbortOnDropHandle::new(tokio::spawn(async move {
            while let Ok(Some(wire::ToolCall { session_id, invocation_id, .. })) = calls.message().await {
                let succeeded = wire::ToolCallSucceeded { output_json: result.clone(), result_format: 0 };
                let outcome = Some(wire::complete_tool_call_request::Outcome::Succeeded(succeeded));
                let (mut rpc, answer) =
                    (rpc.clone(), wire::CompleteToolCallRequest { session_id, invocation_id, outcome });
                tokio::spawn(async move { rpc.complete_tool_call(answer).await.unwrap() });
            }
        }))
    }

    /// The last text of the cell's first outcome.
    pub async fn run(&mut self, source: String) -> String {
        self.run_with_catalog(source, Vec::new()).await
    }

    pub async fn run_with_catalog(&mut self, source: String, enabled_tools: Vec<wire::ToolDefinition>) -> String {
        let Self::Codex { rpc, id, cells, .. } = self else { return self.run_with_tool(source, "null").await.1 };
        *cells += 1;
        let (session_id, execution_id) = (id.clone(), cells.to_string());
        let request = wire::ExecuteRequest {
            session_id,
            execution_id,
            tool_call_id: "c".into(),
            source,
            enabled_tools,
            yield_time_ms: Some(600_000),
            ..Default::default()
        };
        let mut events = rpc.execute(request).await.unwrap().into_inner();
        let mut text = String::new();
        while let Some(event) = events.message().await.unwrap() {
            if let Some(wire::execute_event::Event::Outcome(mut outcome)) = event.event
                && let Some(wire::content_item::Item::Text(item)) =
                    outcome.content_items.pop().and_then(|content| content.item)
            {
                text = item.text;
            }
        }
        text
    }

    /// The first outcome and its last text. The tool `t` answers with `result`.
    pub async fn run_with_tool(&mut self, source: String, result: &str) -> (v1::Outcome, String) {
        let tools = vec![v1::Tool { name: "t".into(), ..Default::default() }];
        let (yield_time_ms, max_output_tokens) = (Some(600_000), Some(u64::MAX));
        self.send(Request::Execute(v1::ExecuteRequest {
            source: Some(source),
            tools,
            yield_time_ms,
            max_output_tokens,
            ..Default::default()
        }))
        .await;
        self.outcome(result).await
    }

    pub async fn terminate(&mut self, cell_id: String) -> v1::Outcome {
        self.send(Request::Terminate(v1::TerminateRequest { cell_id, max_output_tokens: None })).await;
        self.outcome("null").await.0
    }

    async fn send(&mut self, request: Request) {
        let Self::Native { requests, .. } = self else { panic!("only on the Session stream") };
        requests.send(v1::SessionRequest { request_id: String::new(), request: Some(request) }).await.unwrap();
    }

    async fn outcome(&mut self, result: &str) -> (v1::Outcome, String) {
        loop {
            let Self::Native { responses, .. } = self else { panic!("only on the Session stream") };
            match responses.message().await.unwrap().unwrap().response {
                Some(Response::ToolCall(v1::ToolCall { invocation_id, .. })) => {
                    let result = Some(v1::tool_result::Result::OutputJson(result.into()));
                    self.send(Request::ToolResult(v1::ToolResult { invocation_id, result, ..Default::default() }))
                        .await;
                }
                Some(Response::Outcome(mut outcome)) => {
                    let last = outcome.content.pop().and_then(|content| content.item);
                    return (
                        outcome,
                        if let Some(v1::content::Item::Text(text)) = last { text } else { String::new() },
                    );
                }
                Some(Response::Refused(refused)) => panic!("{}", refused.message),
                _ => {}
            }
        }
    }
}
