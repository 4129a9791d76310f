//! Reads the turns that Codex has stored.

use std::{collections::HashSet, ops::ControlFlow, time::SystemTime};

use serde_json::json;
use uuid::Uuid;

use super::commands::Description;
use crate::{
    agent::{
        codex::{Listed, TurnInfo, time_of},
        error::{AgentError, explain_cursor},
        events::TurnResult,
    },
    app_server::{Connection, RpcError},
};

/// Whole turns can be large, and a page must fit one message.
const SCAN_PAGE: u32 = 5;

pub struct Page {
    pub turns: Vec<PastTurn>,
    pub next_token: String,
}

pub struct PastTurn {
    pub id: Option<Uuid>,
    pub prompt: String,
    /// `None` while it runs.
    pub result: Option<TurnResult>,
    pub began: Option<SystemTime>,
    pub ended: Option<SystemTime>,
}

async fn page(
    codex: &Connection,
    thread: &str,
    view: &str,
    size: u32,
    cursor: Option<&str>,
) -> Result<Listed<TurnInfo>, RpcError> {
    match codex
        .request("thread/turns/list", json!({ "threadId": thread, "itemsView": view, "limit": size, "cursor": cursor }))
        .await
    {
        Err(RpcError::Rejected(rejection)) if rejection.message.contains("not materialized") => {
            Ok(Listed { data: Vec::new(), next_cursor: None })
        }
        listed => listed,
    }
}

pub async fn list_turns(
    codex: &Connection,
    Description { thread, notes, .. }: &Description,
    size: u32,
    token: &str,
    shows_text: bool,
) -> Result<Page, AgentError> {
    let cursor = Some(token).filter(|token| !token.is_empty());
    let listed = page(codex, thread, "summary", size, cursor).await.map_err(explain_cursor)?;
    let past = |turn: TurnInfo| {
        let id = turn.client_ids().next();
        let mut result = (!turn.is_running()).then(|| TurnResult::from_history(&turn, shows_text));
        result.iter_mut().for_each(|result| notes.correct(id, result));
        let prompt = turn.items("userMessage").next().map(|item| item.prompt()).unwrap_or_default();
        PastTurn { id, prompt, result, began: time_of(&turn.started_at), ended: time_of(&turn.completed_at) }
    };
    Ok(Page { turns: listed.data.into_iter().map(past).collect(), next_token: listed.next_cursor.unwrap_or_default() })
}

/// The newest turn, without its items.
pub async fn newest(codex: &Connection, thread: &str) -> Result<Option<TurnInfo>, RpcError> {
    Ok(page(codex, thread, "notLoaded", 1, None).await?.data.into_iter().next())
}

/// Calls `visit` for each turn, newest first, until `visit` finds what it is looking for.
async fn scan(
    codex: &Connection,
    thread: &str,
    mut visit: impl FnMut(TurnInfo) -> ControlFlow<TurnInfo>,
) -> Result<Option<TurnInfo>, RpcError> {
    let mut cursor = None;
    loop {
        let Listed { data, next_cursor } = page(codex, thread, "full", SCAN_PAGE, cursor.as_deref()).await?;
        let found = data.into_iter().try_for_each(&mut visit).break_value();
        if found.is_some() || next_cursor.is_none() || next_cursor == cursor {
            return Ok(found);
        }
        cursor = next_cursor;
    }
}

pub async fn find(
    codex: &Connection,
    thread: &str,
    wanted: impl Fn(&TurnInfo) -> bool,
) -> Result<Option<TurnInfo>, RpcError> {
    scan(codex, thread, |turn| if wanted(&turn) { ControlFlow::Break(turn) } else { ControlFlow::Continue(()) }).await
}

/// The ids of the requests in history. A request without a `request_id` has a random id, which can never be repeated.
pub async fn client_ids(codex: &Connection, thread: &str) -> Result<HashSet<Uuid>, RpcError> {
    let mut ids = HashSet::new();
    let collect = |turn: TurnInfo| {
        ids.extend(turn.client_ids().filter(|id| id.get_version() == Some(uuid::Version::Custom)));
        ControlFlow::Continue(())
    };
    scan(codex, thread, collect).await?;
    Ok(ids)
}
