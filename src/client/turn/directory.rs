//! Lists a caller's conversations, and the models that it may use.

use std::time::SystemTime;

use super::conversation::{time, unless_empty};
use crate::client::{Client, Error, error::refused, pb};

/// One page of a caller's conversations.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConversationPage {
    /// A page may be short without being the last.
    pub conversations: Vec<ListedConversation>,
    /// Pass this to [`Client::list_conversations`] for the next page. `None` on the last page.
    pub next_page_token: Option<String>,
}

/// One of a caller's conversations.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ListedConversation {
    /// The caller's key.
    pub key: String,
    /// When it began.
    pub created: SystemTime,
    /// When its history last changed.
    pub updated: SystemTime,
}

/// A model that turns may use.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// What [`Prompt::model`](super::Prompt::model) takes.
    pub id: String,
    /// A name for people, if Codex knows one.
    pub display_name: String,
    /// What it is good for.
    pub description: String,
    /// What [`Prompt::effort`](super::Prompt::effort) takes.
    pub efforts: Vec<String>,
    /// The effort when none is asked for.
    pub default_effort: String,
    /// A new conversation gets this model, unless it asks for another.
    pub is_default: bool,
}

impl Client {
    /// Lists this caller's conversations. A page has at most 100, and a `page_size` of 0 means 20.
    pub async fn list_conversations(
        &self,
        page_size: u32,
        page_token: Option<&str>,
    ) -> Result<ConversationPage, Error> {
        let request = pb::ListConversationsRequest { page_size, page_token: page_token.unwrap_or_default().into() };
        let page = self.agents().list_conversations(request).await.map_err(refused)?.into_inner();
        let listed = |listed: pb::ListedConversation| ListedConversation {
            key: listed.conversation,
            created: time(listed.create_time).unwrap_or(SystemTime::UNIX_EPOCH),
            updated: time(listed.update_time).unwrap_or(SystemTime::UNIX_EPOCH),
        };
        let conversations = page.conversations.into_iter().map(listed).collect();
        Ok(ConversationPage { conversations, next_page_token: unless_empty(page.next_page_token) })
    }

    /// Lists the models that this caller may ask for.
    pub async fn list_models(&self) -> Result<Vec<Model>, Error> {
        let models = self.agents().list_models(pb::ListModelsRequest {}).await.map_err(refused)?.into_inner().models;
        let model = |pb::Model { id, display_name, description, efforts, default_effort, is_default }| Model {
            id,
            display_name,
            description,
            efforts,
            default_effort,
            is_default,
        };
        Ok(models.into_iter().map(model).collect())
    }
}
