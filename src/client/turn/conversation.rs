//! Reads and manages the conversations that the server keeps.

use std::time::SystemTime;

use super::{Sandbox, TurnResult};
use crate::client::{Client, Error, error::refused, pb};

/// A conversation and its settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conversation {
    /// The id of Codex's thread.
    pub thread_id: String,
    /// The id of the running turn, which Codex may have started by itself. [`Client::watch_turn`] takes it.
    pub running_turn_id: Option<String>,
    /// The turns that wait behind it, in order.
    pub queued_turn_ids: Vec<String>,
    /// Whether the server has the conversation loaded in Codex.
    pub loaded: bool,
    /// The model.
    pub model: String,
    /// The reasoning effort, or nothing for the model's default.
    pub effort: String,
    /// The working folder on the server, or nothing.
    pub cwd: String,
    /// The developer instructions.
    pub instructions: String,
    /// What replaces Codex's own instructions, or nothing.
    pub base_instructions: String,
    /// The server's MCP servers and APIs that the model may use.
    pub mcp_servers: Vec<String>,
    /// What commands and patches may touch. `None` for a mode that this client does not know.
    pub sandbox: Option<Sandbox>,
    /// Whether Codex asks for approvals.
    pub asks_for_approval: bool,
    /// Whether the model may run commands.
    pub shell: bool,
    /// Whether the model may search the web.
    pub web_search: bool,
    /// Whether the model may set goals.
    pub goals: bool,
    /// Whether the model may look at image files.
    pub view_image: bool,
}

/// One page of a conversation's history.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TurnPage {
    /// Newest first.
    pub turns: Vec<PastTurn>,
    /// Pass this to [`Client::list_turns`] for the next page. `None` on the last page.
    pub next_page_token: Option<String>,
}

/// A turn of a conversation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PastTurn {
    /// `None` for a turn that Codex began by itself.
    pub id: Option<String>,
    /// The turn's first user message.
    pub prompt: String,
    /// `None` while the turn is running.
    pub result: Option<TurnResult>,
    /// When it began.
    pub started: Option<SystemTime>,
    /// When it ended.
    pub ended: Option<SystemTime>,
}

impl Client {
    /// Describes the conversation with this key. An unknown key is refused with `NOT_FOUND`.
    pub async fn get_conversation(&self, key: impl Into<String>) -> Result<Conversation, Error> {
        let request = pb::GetConversationRequest { conversation: key.into() };
        let described = self.agents().get_conversation(request).await.map_err(refused)?.into_inner();
        let settings = described.settings.unwrap_or_default();
        Ok(Conversation {
            thread_id: described.thread_id,
            running_turn_id: unless_empty(described.running_turn_id),
            queued_turn_ids: described.queued_turn_ids,
            loaded: described.loaded,
            sandbox: match settings.sandbox() {
                pb::SandboxMode::Unspecified => None,
                pb::SandboxMode::ReadOnly => Some(Sandbox::ReadOnly),
                pb::SandboxMode::WorkspaceWrite => Some(Sandbox::WorkspaceWrite),
                pb::SandboxMode::DangerFullAccess => Some(Sandbox::DangerFullAccess),
            },
            asks_for_approval: settings.approvals() != pb::ApprovalPolicy::Never,
            shell: settings.shell(),
            web_search: settings.web_search(),
            goals: settings.goals(),
            view_image: settings.view_image(),
            model: settings.model,
            effort: settings.effort,
            cwd: settings.cwd,
            instructions: settings.instructions,
            base_instructions: settings.base_instructions,
            mcp_servers: settings.mcp_servers,
        })
    }

    /// Lists a conversation's turns, newest first. A page has at most 100 turns, and a `page_size` of 0 means 20.
    pub async fn list_turns(
        &self,
        key: impl Into<String>,
        page_size: u32,
        page_token: Option<&str>,
    ) -> Result<TurnPage, Error> {
        let request = pb::ListTurnsRequest {
            conversation: key.into(),
            page_size,
            page_token: page_token.unwrap_or_default().into(),
        };
        let page = self.agents().list_turns(request).await.map_err(refused)?.into_inner();
        let past = |turn: pb::PastTurn| PastTurn {
            id: unless_empty(turn.turn_id),
            prompt: turn.prompt,
            started: time(turn.start_time),
            ended: time(turn.end_time),
            result: turn
                .result
                .filter(|result| result.status() != pb::TurnStatus::Unspecified)
                .map(TurnResult::from_wire),
        };
        Ok(TurnPage {
            turns: page.turns.into_iter().map(past).collect(),
            next_page_token: unless_empty(page.next_page_token),
        })
    }

    /// Copies a conversation to a new key, up to and including a turn, or whole. The two share nothing afterwards.
    pub async fn fork_conversation(
        &self,
        key: impl Into<String>,
        new_key: impl Into<String>,
        last_turn_id: Option<&str>,
    ) -> Result<(), Error> {
        let request = pb::ForkConversationRequest {
            conversation: key.into(),
            new_conversation: new_key.into(),
            last_turn_id: last_turn_id.unwrap_or_default().into(),
        };
        self.agents().fork_conversation(request).await.map(drop).map_err(refused)
    }

    /// Has the model summarise an idle conversation's history, and waits until it has.
    pub async fn compact_conversation(&self, key: impl Into<String>) -> Result<TurnResult, Error> {
        let request = pb::CompactConversationRequest { conversation: key.into() };
        let compacted = self.agents().compact_conversation(request).await.map_err(refused)?.into_inner();
        compacted.result.map(TurnResult::from_wire).ok_or_else(|| Error::Protocol("a compaction has no result".into()))
    }

    /// Unloads an idle conversation. Its history stays, and its next turn loads it again.
    pub async fn close_conversation(&self, key: impl Into<String>) -> Result<(), Error> {
        let request = pb::CloseConversationRequest { conversation: key.into() };
        self.agents().close_conversation(request).await.map(drop).map_err(refused)
    }

    /// Deletes an idle conversation and its history.
    pub async fn delete_conversation(&self, key: impl Into<String>) -> Result<(), Error> {
        let request = pb::DeleteConversationRequest { conversation: key.into() };
        self.agents().delete_conversation(request).await.map(drop).map_err(refused)
    }
}

pub(super) fn time(time: Option<prost_types::Timestamp>) -> Option<SystemTime> {
    time?.try_into().ok()
}

pub(super) fn unless_empty(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}
