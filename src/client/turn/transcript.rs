//! Reads what was said and done in a conversation.

use std::time::SystemTime;

use super::{
    TokenUsage,
    conversation::{time, unless_empty},
};
use crate::client::{Client, Error, error::refused, pb};

/// A request for a page of a transcript.
#[derive(Clone, Debug)]
#[must_use]
pub struct Transcript(pb::ListItemsRequest);

/// One page of a transcript.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TranscriptPage {
    /// Oldest first.
    pub items: Vec<TranscriptItem>,
    /// Pass this to [`Transcript::page`] for the next page. `None` on the last page.
    pub next_page_token: Option<String>,
}

/// One thing that was said or done. A field that does not apply to its kind is empty.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TranscriptItem {
    /// `None` for a turn that Codex began by itself.
    pub turn_id: Option<String>,
    /// What the item is.
    pub kind: ItemKind,
    /// Codex's id for the item.
    pub id: String,
    /// The text of a message or a summary, or the source of a script.
    pub text: String,
    /// The tool that was called.
    pub tool: String,
    /// The call's input, as JSON.
    pub input_json: String,
    /// What a script printed or a tool answered.
    pub output: String,
    /// Set if a script or a call failed.
    pub error: Option<String>,
    /// When it began.
    pub started: Option<SystemTime>,
    /// When it ended.
    pub ended: Option<SystemTime>,
    /// For [`ItemKind::Usage`], the turn's tokens.
    pub usage: Option<TokenUsage>,
    /// For [`ItemKind::Usage`], the model.
    pub model: String,
    /// For [`ItemKind::Other`] and for a prompt with images, the whole item as Codex has stored it.
    pub json: String,
}

/// The kinds of items in a transcript.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ItemKind {
    /// The user's message that began a turn.
    Prompt,
    /// A user's message that was added to a running turn.
    Steer,
    /// A message of the agent.
    Message,
    /// A summary of the model's reasoning.
    Reasoning,
    /// A script, with its output or error.
    Script,
    /// A call of one of the caller's tools or the host's.
    ToolCall,
    /// The last item of a turn, with the turn's times, tokens and model.
    Usage,
    /// Anything else that Codex did, or a kind that this client does not know.
    Other,
}

impl Transcript {
    /// The first page of the conversation with this key.
    pub fn of(conversation: impl Into<String>) -> Self {
        Self(pb::ListItemsRequest { conversation: conversation.into(), ..Default::default() })
    }

    /// Only the items of this turn.
    pub fn turn(mut self, turn_id: impl Into<String>) -> Self {
        self.0.turn_id = turn_id.into();
        self
    }

    /// The page that follows the one which gave this token.
    pub fn page(mut self, token: impl Into<String>) -> Self {
        self.0.page_token = token.into();
        self
    }

    /// At most 1,000. The default is 100.
    pub fn page_size(mut self, size: u32) -> Self {
        self.0.page_size = size;
        self
    }
}

impl Client {
    /// Reads a page of a transcript.
    pub async fn list_items(&self, Transcript(request): Transcript) -> Result<TranscriptPage, Error> {
        let page = self.agents().list_items(request).await.map_err(refused)?.into_inner();
        let items = page.items.into_iter().map(TranscriptItem::from_wire).collect();
        Ok(TranscriptPage { items, next_page_token: unless_empty(page.next_page_token) })
    }
}

impl TranscriptItem {
    fn from_wire(item: pb::TranscriptItem) -> Self {
        Self {
            kind: match item.kind() {
                pb::ItemKind::Prompt => ItemKind::Prompt,
                pb::ItemKind::Steer => ItemKind::Steer,
                pb::ItemKind::Message => ItemKind::Message,
                pb::ItemKind::Reasoning => ItemKind::Reasoning,
                pb::ItemKind::Script => ItemKind::Script,
                pb::ItemKind::ToolCall => ItemKind::ToolCall,
                pb::ItemKind::Usage => ItemKind::Usage,
                pb::ItemKind::Other | pb::ItemKind::Unspecified => ItemKind::Other,
            },
            turn_id: unless_empty(item.turn_id),
            id: item.id,
            text: item.text,
            tool: item.tool,
            input_json: item.input_json,
            output: item.output,
            error: unless_empty(item.error),
            started: time(item.start_time),
            ended: time(item.end_time),
            usage: item.usage.map(TokenUsage::from_wire),
            model: item.model,
            json: item.json,
        }
    }
}
