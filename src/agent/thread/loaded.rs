//! One thread that Codex has loaded for this host.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt};
use serde_json::{Value, json};

use super::{subscription::Subscription, turn_tools::TurnTools};
use crate::{
    admission::Slot,
    agent::{
        cell_owners::Ticket, codex::Params, policy::Feature, record::Record, turn::refuse_without_turn,
        workspace::Claim,
    },
    app_server::{Connection, Incoming, RpcError, Usage},
    plumbing::recent::Recent,
    rollout::HistoryFile,
};

pub struct LoadedThread {
    pub record: Record,
    /// The conversation's revision that the thread has. `None` during a turn, and after one that was not saved.
    pub revision: Option<i64>,
    pub subscription: Subscription,
    /// Set if the ledger keeps the thread's history.
    pub file: Option<HistoryFile>,
    /// The ledger is on another machine, so this one keeps no file for a thread that it has unloaded.
    pub is_passing: bool,
    /// Codex does not have the record's goal yet.
    pub lacks_goal: bool,
    pub tools: TurnTools,
    pub ticket: Ticket,
    pub folder_claim: Option<Arc<Claim>>,
    /// Codex's ids of the turns that have ended here.
    pub past_turns: Recent<String>,
    /// All the tokens that the thread has used, if that is known.
    pub usage_total: Option<Usage>,
    pub slot: Slot,
}

impl LoadedThread {
    pub fn codex(&self) -> Arc<Connection> {
        self.subscription.codex.clone()
    }

    pub async fn call(&self, method: &str, params: Value) -> Result<(), RpcError> {
        self.subscription.codex.tell(&self.record.thread.id, method, params).await
    }

    /// Deals with a message that comes between turns. Returns it if it starts a turn that this host has not asked for.
    pub fn handle_idle(&mut self, incoming: Incoming) -> Option<Incoming> {
        let params: Params = serde_json::from_str(incoming.params.get()).unwrap_or_default();
        if incoming.method == "turn/started" && !self.past_turns.contains(params.turn_id()) {
            return Some(incoming);
        }
        if let Some(responder) = incoming.responder {
            refuse_without_turn(&incoming.method, responder);
        }
        self.usage_total = params.token_usage.map(|usage| usage.total).or(self.usage_total);
        None
    }

    /// Ends the commands that the thread's shell has left running, and unsubscribes from the thread.
    pub async fn unload(&self) -> Result<(), RpcError> {
        if self.subscription.codex.is_broken() {
            return Ok(());
        }
        if self.record.settings.features.contains(&Feature::Shell) {
            self.call("thread/backgroundTerminals/clean", json!({})).await?;
        }
        self.call("thread/unsubscribe", json!({})).await
    }

    /// Leaves the thread to another host of the same Codex. Both get its requests, and the first reply would win.
    pub async fn leave(mut self) {
        _ = self.call("thread/unsubscribe", json!({})).await;
        while let Some(Some(incoming)) = self.subscription.events.next().now_or_never() {
            incoming.responder.into_iter().for_each(|responder| responder.leave_to_others());
        }
    }
}

/// Loads a thread with all its settings, and subscribes to it.
pub async fn resume(codex: &Arc<Connection>, record: &Record, mut params: Value) -> Result<Subscription, RpcError> {
    let subscription = Subscription::new(codex.clone(), &record.thread.id);
    params["excludeTurns"] = true.into();
    codex.tell(&record.thread.id, "thread/resume", params).await.map(|()| subscription)
}
