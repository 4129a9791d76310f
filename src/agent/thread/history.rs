//! Asks Codex about the turns of a thread.

use std::time::Duration;

use serde_json::json;

use crate::{
    agent::codex::TurnInfo,
    app_server::{Connection, Listed, RpcError},
};

const STOPPING_POLL: Duration = Duration::from_millis(20);

/// `view` says how much of its items is wanted.
pub async fn newest(codex: &Connection, thread: &str, view: &str) -> Result<Option<TurnInfo>, RpcError> {
    let query = json!({ "threadId": thread, "itemsView": view, "limit": 1 });
    match codex.request::<Listed<TurnInfo>>("thread/turns/list", query).await {
        Err(error) if error.says("not materialized") => Ok(None),
        listed => Ok(listed?.data.into_iter().next()),
    }
}

/// An attached Codex goes on with a turn whose host is gone. Whoever holds the conversation ends it with this.
pub async fn stop_running(codex: &Connection, thread: &str, patience: Duration) -> Result<(), RpcError> {
    let stop = async {
        while let Some(turn) = newest(codex, thread, "notLoaded").await?.filter(TurnInfo::is_running) {
            // A refusal means that the turn has ended by itself.
            _ = codex.tell(thread, "turn/interrupt", json!({ "turnId": turn.id() })).await;
            tokio::time::sleep(STOPPING_POLL).await;
        }
        Ok(())
    };
    tokio::time::timeout(patience, stop).await.map_err(|_| RpcError::NotSent("Codex does not end an earlier turn"))?
}
