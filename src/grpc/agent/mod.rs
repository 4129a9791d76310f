//! `cellhost.v1.AgentService`.

mod decode;
mod encode;

use std::sync::Arc;

use tonic::{Code, Request, Response, Status};

use super::{
    origin, parse_uuid,
    replies::ReplyStream,
    status::status,
    v1::{self, agent_service_server::AgentService},
};
use crate::{
    agent::{Agent, AgentError, Answer, Reader},
    caller::Caller,
    refusal::{Refusal, check_id, check_optional_id},
};

const PAGE_SIZE: std::ops::RangeInclusive<u32> = 20..=100;

type Reply<T> = Result<Response<T>, Status>;

pub struct Agents(Option<Arc<Agent>>);

impl Agents {
    pub fn new(agent: Option<Arc<Agent>>) -> Self {
        Self(agent)
    }

    async fn serve<In, Out>(
        &self,
        request: Request<In>,
        handle: impl AsyncFnOnce(Arc<Agent>, Caller, In) -> Result<Out, AgentError>,
    ) -> Reply<Out> {
        let agent = self.0.clone().ok_or_else(|| {
            status(
                Code::FailedPrecondition,
                "NO_APP_SERVER",
                "this host runs no turns; start it with --codex PATH or --app-server URL",
            )
        })?;
        let shows_text = agent.shows_upstream_text();
        let handled = handle(agent, origin(&request).0, request.into_inner()).await;
        handled.map(Response::new).map_err(|error| encode::error_status(error, shows_text))
    }
}

fn events(reader: Reader) -> ReplyStream<v1::RunTurnResponse> {
    Box::pin(futures_util::stream::unfold(reader, |mut reader| async {
        Some((Ok(encode::entry(reader.next().await?)), reader))
    }))
}

fn key(conversation: &str) -> Result<&str, Refusal> {
    check_id("conversation", conversation).map(|()| conversation)
}

#[tonic::async_trait]
impl AgentService for Agents {
    type RunTurnStream = ReplyStream<v1::RunTurnResponse>;
    type WatchTurnStream = ReplyStream<v1::RunTurnResponse>;

    async fn run_turn(&self, request: Request<v1::RunTurnRequest>) -> Reply<Self::RunTurnStream> {
        let (_, parent) = origin(&request);
        self.serve(request, async |agent, caller, mut request| {
            let conversation = std::mem::take(&mut request.conversation);
            check_optional_id("conversation", &conversation)?;
            agent.run_turn(&caller, &conversation, decode::turn(request, parent)?).await.map(events)
        })
        .await
    }

    async fn watch_turn(&self, request: Request<v1::WatchTurnRequest>) -> Reply<Self::WatchTurnStream> {
        self.serve(request, async |agent, caller, request| {
            Ok(events(
                agent.journal(&caller, parse_uuid("turn_id", &request.turn_id)?)?.read_after(request.after_sequence),
            ))
        })
        .await
    }

    async fn steer_turn(&self, request: Request<v1::SteerTurnRequest>) -> Reply<v1::SteerTurnResponse> {
        self.serve(request, async |agent, caller, request| {
            let (turn, input) =
                (parse_uuid("turn_id", &request.turn_id)?, decode::input(request.prompt, request.images)?);
            Ok(v1::SteerTurnResponse { delivered: agent.steer(&caller, turn, input).await? })
        })
        .await
    }

    async fn interrupt_turn(&self, request: Request<v1::InterruptTurnRequest>) -> Reply<v1::InterruptTurnResponse> {
        self.serve(request, async |agent, caller, request| {
            agent.interrupt(&caller, parse_uuid("turn_id", &request.turn_id)?).map(|()| v1::InterruptTurnResponse {})
        })
        .await
    }

    async fn complete_tool_call(
        &self,
        request: Request<v1::CompleteToolCallRequest>,
    ) -> Reply<v1::CompleteToolCallResponse> {
        self.serve(request, async |agent, caller, request| {
            let (turn, (call, answer)) =
                (parse_uuid("turn_id", &request.turn_id)?, decode::tool_answer(request.result)?);
            agent.answer(&caller, turn, call, answer).map(|()| v1::CompleteToolCallResponse {})
        })
        .await
    }

    async fn resolve_approval(
        &self,
        request: Request<v1::ResolveApprovalRequest>,
    ) -> Reply<v1::ResolveApprovalResponse> {
        self.serve(request, async |agent, caller, request| {
            let (turn, approval) =
                (parse_uuid("turn_id", &request.turn_id)?, parse_uuid("approval_id", &request.approval_id)?);
            agent
                .answer(&caller, turn, approval, Answer::Approval(request.approve))
                .map(|()| v1::ResolveApprovalResponse {})
        })
        .await
    }

    async fn get_conversation(
        &self,
        request: Request<v1::GetConversationRequest>,
    ) -> Reply<v1::GetConversationResponse> {
        self.serve(request, async |agent, caller, request| {
            agent.describe(&caller, key(&request.conversation)?).await.map(encode::description)
        })
        .await
    }

    async fn list_turns(&self, request: Request<v1::ListTurnsRequest>) -> Reply<v1::ListTurnsResponse> {
        self.serve(request, async |agent, caller, request| {
            let size =
                if request.page_size == 0 { *PAGE_SIZE.start() } else { request.page_size.min(*PAGE_SIZE.end()) };
            agent.list_turns(&caller, key(&request.conversation)?, size, &request.page_token).await.map(encode::page)
        })
        .await
    }

    async fn compact_conversation(
        &self,
        request: Request<v1::CompactConversationRequest>,
    ) -> Reply<v1::CompactConversationResponse> {
        self.serve(request, async |agent, caller, request| {
            let result = agent.compact(&caller, key(&request.conversation)?).await?;
            Ok(v1::CompactConversationResponse { result: Some(encode::result(result)) })
        })
        .await
    }

    async fn close_conversation(
        &self,
        request: Request<v1::CloseConversationRequest>,
    ) -> Reply<v1::CloseConversationResponse> {
        self.serve(request, async |agent, caller, request| {
            agent.close(&caller, key(&request.conversation)?).await.map(|()| v1::CloseConversationResponse {})
        })
        .await
    }

    async fn delete_conversation(
        &self,
        request: Request<v1::DeleteConversationRequest>,
    ) -> Reply<v1::DeleteConversationResponse> {
        self.serve(request, async |agent, caller, request| {
            agent.delete(&caller, key(&request.conversation)?).await.map(|()| v1::DeleteConversationResponse {})
        })
        .await
    }
}
