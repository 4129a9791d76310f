//! Reads the turns that Codex has stored.

use std::{collections::HashSet, ops::ControlFlow};

use serde_json::json;
use uuid::Uuid;

use crate::{
    agent::{
        codex::{Listed, TurnInfo},
        error::AgentError,
        events::TurnResult,
    },
    app_server::{Connection, RpcError},
    refusal::Refusal,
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
    thread: &str,
    size: u32,
    token: &str,
    shows_text: bool,
) -> Result<Page, AgentError> {
    let listed = match page(codex, thread, "summary", size, Some(token).filter(|token| !token.is_empty())).await {
        Err(RpcError::Rejected(rejection)) if rejection.message.contains("cursor") => {
            return Err(Refusal::invalid("page_token", "is not one that this conversation gave out").into());
        }
        listed => listed?,
    };
    let past = |turn: TurnInfo| PastTurn {
        id: turn.client_ids().next(),
        prompt: turn.items("userMessage").next().map(|item| item.prompt()).unwrap_or_default(),
        result: (!turn.is_running()).then(|| TurnResult::from_history(&turn, shows_text)),
    };
    Ok(Page { turns: listed.data.into_iter().map(past).collect(), next_token: listed.next_cursor.unwrap_or_default() })
}

/// Shows `visit` each turn, newest first, until it has found one.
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

/// The ids of the requests in history. Those without a `request_id` are random, and can never be repeated.
pub async fn client_ids(codex: &Connection, thread: &str) -> Result<HashSet<Uuid>, RpcError> {
    let mut ids = HashSet::new();
    let collect = |turn: TurnInfo| {
        ids.extend(turn.client_ids().filter(|id| id.get_version() == Some(uuid::Version::Custom)));
        ControlFlow::Continue(())
    };
    scan(codex, thread, collect).await?;
    Ok(ids)
}
