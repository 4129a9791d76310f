//! Finds conversations without their keys: those of one caller, and those that have outlived the retention time.

use std::{
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tracing::{info, warn};

use super::{
    Agent, ConversationKey,
    attachments::{self, Attachments},
    codex::{Listed, ThreadInfo},
    conversation::{CONVERSATION, LISTING, THREAD_NAME, listing_key},
    error::{AgentError, explain_cursor},
};
use crate::{admission::Caller, app_server::Connection};

/// One listing must leave most of Codex's attention to turns.
const LOOKUPS_AT_ONCE: usize = 4;
const SWEEP_PAUSE: std::ops::RangeInclusive<Duration> = Duration::from_millis(500)..=Duration::from_secs(3600);

pub struct ListedConversation {
    pub name: String,
    pub created: SystemTime,
    pub updated: SystemTime,
}

impl Agent {
    /// Also returns the token of the next page.
    pub async fn list_conversations(
        &self,
        caller: &Caller,
        size: u32,
        token: &str,
    ) -> Result<(Vec<ListedConversation>, String), AgentError> {
        let (codex, cursor) = (self.connection()?, Some(token).filter(|token| !token.is_empty()));
        let page = attachments::owners(&codex, (LISTING, &listing_key(caller)), Some(size), cursor).await;
        let Listed { data, next_cursor } = page.map_err(explain_cursor)?;
        let lookups: Vec<_> = data.into_iter().map(|owner| look_up(&codex, caller, owner.thread_id)).collect();
        let found: Vec<_> = stream::iter(lookups).buffered(LOOKUPS_AT_ONCE).try_collect().await?;
        Ok((found.into_iter().flatten().collect(), next_cursor.unwrap_or_default()))
    }
}

/// `None` for a thread that is not, or no longer, the one that its conversation's key leads to.
async fn look_up(
    codex: &Connection,
    caller: &Caller,
    thread: String,
) -> Result<Option<ListedConversation>, AgentError> {
    let attachments = Attachments::of(codex, &thread).await?;
    let Some(name) = attachments.of_type(LISTING).find_map(|listing| listing.payload["conversation"].as_str()) else {
        return Ok(None);
    };
    let key = ConversationKey::new(caller, name);
    let is_owner = async || {
        Ok::<_, AgentError>(attachments::first_owner(codex, CONVERSATION, &key.0).await?.as_ref() == Some(&thread))
    };
    let info = ThreadInfo::read(codex, &thread).await;
    // The owner is checked last, so that a thread that was deleted meanwhile does not fail the page.
    if !is_owner().await? {
        return Ok(None);
    }
    let info = info?;
    Ok(Some(ListedConversation { name: name.into(), created: info.created(), updated: info.updated() }))
}

/// Deletes the conversations whose history has not changed for `retention`, for as long as the agent exists.
pub async fn enforce_retention(agent: Weak<Agent>, retention: Duration) {
    while let Some(agent) = agent.upgrade() {
        let cutoff = SystemTime::now().checked_sub(retention).unwrap_or(SystemTime::UNIX_EPOCH);
        match sweep(&agent, cutoff).await {
            Ok(0) | Err(AgentError::Unavailable) => {}
            Ok(count) => info!(count, "deleted conversations that had outlived the retention time"),
            Err(error) => warn!("cannot look for conversations that have outlived the retention time: {error}"),
        }
        drop(agent);
        tokio::time::sleep((retention / 20).clamp(*SWEEP_PAUSE.start(), *SWEEP_PAUSE.end())).await;
    }
}

/// It goes by the threads' names, which also finds the conversations that are not listed yet.
async fn sweep(agent: &Arc<Agent>, cutoff: SystemTime) -> Result<usize, AgentError> {
    let (codex, mut cursor, mut deleted) = (agent.connection()?, None, 0);
    loop {
        let query = json!({
            "searchTerm": THREAD_NAME,
            "sortKey": "updated_at",
            "sortDirection": "asc",
            "modelProviders": [],
            "useStateDbOnly": true,
            "cursor": cursor,
        });
        let Listed::<ThreadInfo> { data, next_cursor } = codex.request("thread/list", query).await?;
        for thread in data {
            if thread.updated() >= cutoff {
                return Ok(deleted);
            }
            let attachments = Attachments::of(&codex, &thread.id).await?;
            let key = attachments.of_type(CONVERSATION).next().map(|found| ConversationKey(found.identity_key.clone()));
            let Some(key) = key else { continue };
            match agent.expire(key, cutoff).await {
                Ok(was_deleted) => deleted += usize::from(was_deleted),
                Err(error) => warn!(thread = thread.id, "cannot delete a conversation that has expired: {error}"),
            }
        }
        if next_cursor.is_none() || next_cursor == cursor {
            return Ok(deleted);
        }
        cursor = next_cursor;
    }
}
