//! `cellhost.v1.AgentService`.

mod decode;
mod encode;

use std::{ops::RangeInclusive, sync::Arc};

use tokio_util::sync::CancellationToken;
use tonic::{Code, Request, Response, Status};

use super::{
    acceptance, origin, parse_uuid,
    replies::ReplyStream,
    status::status,
    v1::{self, agent_service_server::AgentService},
};
use crate::{
    admission::{Caller, Refusal, Validity, check_id, check_optional_id},
    agent::{Agent, AgentError, Reader},
    ledger::turns::without_suffix,
    plumbing::{heavy, json},
};

/// The default and the most.
const PAGE_SIZE: RangeInclusive<u32> = 20..=100;
const ITEM_PAGE_SIZE: RangeInclusive<u32> = 100..=1000;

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
        let shows_text = agent.config.shows_upstream_text;
        let handled = handle(agent, origin(&request).0, request.into_inner()).await;
        handled.map(Response::new).map_err(|error| encode::error_status(error, shows_text))
    }
}

fn events(agent: &Agent, reader: Reader) -> ReplyStream<v1::RunTurnResponse> {
    let shows_text = agent.config.shows_upstream_text;
    let next = move |(mut reader, stopped): (Reader, CancellationToken)| async move {
        let entry = tokio::select! {
            biased;
            entry = reader.next() => entry,
            // The turn goes on on another host. Without a status, a proxy would report the stream's end as UNKNOWN.
            () = stopped.cancelled() => Err(Refusal::Draining.into()),
        };
        let entry = entry.map_err(|error| encode::error_status(error, shows_text))?;
        Ok(entry.map(|entry| (encode::entry(entry), (reader, stopped))))
    };
    Box::pin(futures_util::stream::try_unfold((reader, agent.stopped.clone()), next))
}

/// The suffix that an import may have given a key does not count towards its length.
fn key(conversation: &str) -> Result<&str, Refusal> {
    check_id("conversation", without_suffix(conversation)).map(|()| conversation)
}

fn page_size(asked: u32, sizes: RangeInclusive<u32>) -> u32 {
    if asked == 0 { *sizes.start() } else { asked.min(*sizes.end()) }
}

fn optional_turn(field: &'static str, id: &str) -> Result<Option<uuid::Uuid>, Refusal> {
    (!id.is_empty()).then(|| parse_uuid(field, id)).transpose()
}

#[tonic::async_trait]
impl AgentService for Agents {
    type RunTurnStream = ReplyStream<v1::RunTurnResponse>;
    type WatchTurnStream = ReplyStream<v1::RunTurnResponse>;

    async fn run_turn(&self, request: Request<v1::RunTurnRequest>) -> Reply<Self::RunTurnStream> {
        let ((_, parent), acceptance) = (origin(&request), acceptance(&request));
        let validity = request.extensions().get::<Validity>().cloned().unwrap_or_default();
        self.serve(request, async |agent, caller, request| {
            check_optional_id("conversation", without_suffix(&request.conversation))?;
            let schemas = request.tools.iter().map(|tool| &*tool.input_schema_json);
            let tree_bytes = schemas.chain([&*request.output_schema_json]).map(json::tree_bytes).sum();
            let charge = agent.host.reserve_for_schemas(&caller, tree_bytes)?;
            let request = heavy::run(charge.get(), || decode::turn(request, parent, charge, acceptance, validity))?;
            let started = agent.run_turn(&caller, request).await;
            // Only the operator can lift these refusals.
            if let Err(error @ (AgentError::BudgetSpent { .. } | AgentError::Denied(_))) = &started {
                tracing::info!(caller = caller.name(), "a turn was refused: {error}");
            }
            Ok(events(&agent, started?))
        })
        .await
    }

    async fn watch_turn(&self, request: Request<v1::WatchTurnRequest>) -> Reply<Self::WatchTurnStream> {
        self.serve(request, async |agent, caller, request| {
            let turn = parse_uuid("turn_id", &request.turn_id)?;
            Ok(events(&agent, agent.watch(&caller, turn, request.after_sequence).await?))
        })
        .await
    }

    async fn steer_turn(&self, request: Request<v1::SteerTurnRequest>) -> Reply<v1::SteerTurnResponse> {
        let acceptance = acceptance(&request);
        self.serve(request, async |agent, caller, request| {
            let (turn, input) =
                (parse_uuid("turn_id", &request.turn_id)?, decode::input(request.prompt, request.images)?);
            Ok(v1::SteerTurnResponse { delivered: agent.steer(&caller, turn, input, &acceptance).await? })
        })
        .await
    }

    async fn interrupt_turn(&self, request: Request<v1::InterruptTurnRequest>) -> Reply<v1::InterruptTurnResponse> {
        self.serve(request, async |agent, caller, request| {
            agent
                .interrupt(&caller, parse_uuid("turn_id", &request.turn_id)?)
                .await
                .map(|()| v1::InterruptTurnResponse {})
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
            agent.answer(&caller, turn, call, answer).await.map(|()| v1::CompleteToolCallResponse {})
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
                .answer(&caller, turn, approval, decode::decision(&request))
                .await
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
            let size = page_size(request.page_size, PAGE_SIZE);
            agent.list_turns(&caller, key(&request.conversation)?, size, &request.page_token).await.map(encode::page)
        })
        .await
    }

    async fn list_items(&self, request: Request<v1::ListItemsRequest>) -> Reply<v1::ListItemsResponse> {
        self.serve(request, async |agent, caller, request| {
            let source = (key(&request.conversation)?, optional_turn("turn_id", &request.turn_id)?);
            let size = page_size(request.page_size, ITEM_PAGE_SIZE);
            agent.list_items(&caller, source, size, &request.page_token).await.map(encode::transcript)
        })
        .await
    }

    async fn list_conversations(
        &self,
        request: Request<v1::ListConversationsRequest>,
    ) -> Reply<v1::ListConversationsResponse> {
        self.serve(request, async |agent, caller, request| {
            let size = page_size(request.page_size, PAGE_SIZE);
            agent.list_conversations(&caller, size, &request.page_token).await.map(encode::conversations)
        })
        .await
    }

    async fn list_models(&self, request: Request<v1::ListModelsRequest>) -> Reply<v1::ListModelsResponse> {
        self.serve(request, async |agent, caller, _| agent.list_models(&caller).await.map(encode::models)).await
    }

    async fn fork_conversation(
        &self,
        request: Request<v1::ForkConversationRequest>,
    ) -> Reply<v1::ForkConversationResponse> {
        let acceptance = acceptance(&request);
        self.serve(request, async |agent, caller, request| {
            let source = (key(&request.conversation)?, optional_turn("last_turn_id", &request.last_turn_id)?);
            check_id("new_conversation", &request.new_conversation)?;
            agent
                .fork(&caller, source, &request.new_conversation, &acceptance)
                .await
                .map(|()| v1::ForkConversationResponse {})
        })
        .await
    }

    async fn compact_conversation(
        &self,
        request: Request<v1::CompactConversationRequest>,
    ) -> Reply<v1::CompactConversationResponse> {
        let acceptance = acceptance(&request);
        self.serve(request, async |agent, caller, request| {
            let result = agent.compact(&caller, key(&request.conversation)?, acceptance).await?;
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
        let acceptance = acceptance(&request);
        self.serve(request, async |agent, caller, request| {
            agent
                .delete(&caller, key(&request.conversation)?, &acceptance)
                .await
                .map(|()| v1::DeleteConversationResponse {})
        })
        .await
    }
}
