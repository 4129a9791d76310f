//! Sends a session's calls to their upstreams, and collects the results.

use std::{collections::HashMap, sync::Arc, time::Duration};

use cellhost_frames::{CallResult, Delivery};
use cellhost_sandbox::Held;
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{call::Call, gate::Gate};
use crate::upstreams::ConnectionId;

/// A signal to all of the host's processes may end an MCP server this much sooner than the host learns of it.
const SIGNAL_SKEW: Duration = Duration::from_millis(250);

/// Dropping it cancels the calls that are still running.
pub struct Dispatcher {
    pub gate: Arc<Gate>,
    /// Made at the first call to an upstream, since most sessions never make one.
    running: Option<Box<Running>>,
}

#[derive(Default)]
struct Running {
    answers: JoinSet<UpstreamAnswer>,
    by_invocation: HashMap<Uuid, AbortHandle>,
    /// By server: the connection that the session's latest call went through.
    connections: HashMap<String, ConnectionId>,
}

pub struct UpstreamAnswer {
    pub call: Call,
    /// `None` if the call is of a run in the ledger, and the host's shutdown has cut it off.
    pub result: Option<Held<CallResult>>,
    /// The server has started anew since the session's previous call to it.
    pub has_restarted: bool,
}

impl Dispatcher {
    pub fn new(gate: Gate) -> Self {
        Self { gate: Arc::new(gate), running: None }
    }

    /// `host_stopping` is given for a run that outlives this host. A shutdown must not become its call's result.
    pub fn start(&mut self, call: Call, host_stopping: Option<CancellationToken>) {
        let (gate, invocation) = (self.gate.clone(), call.invocation);
        let running = self.running.get_or_insert_default();
        let task = running.answers.spawn(async move {
            let result = gate.send(&call).await;
            let is_cut_off = match (&result, host_stopping) {
                (CallResult::Failed(error), Some(stopping)) if error.delivery != Delivery::Failed => {
                    tokio::time::timeout(SIGNAL_SKEW, stopping.cancelled()).await.is_ok()
                }
                _ => false,
            };
            let bytes = result.bytes();
            let result = (!is_cut_off).then(|| gate.caller.memory().hold(result, bytes));
            UpstreamAnswer { call, result, has_restarted: false }
        });
        running.by_invocation.insert(invocation, task);
    }

    pub fn is_running(&self, invocation: Uuid) -> bool {
        self.running.as_ref().is_some_and(|running| running.by_invocation.contains_key(&invocation))
    }

    pub fn cancel(&mut self, invocation: Uuid) {
        if let Some(task) = self.running.as_mut().and_then(|running| running.by_invocation.remove(&invocation)) {
            task.abort();
        }
    }

    /// The next answer of an upstream, or `None` if no call is running. It is safe to cancel.
    pub async fn next_answer(&mut self) -> Option<UpstreamAnswer> {
        let running = self.running.as_mut()?;
        let mut answer = loop {
            if let Ok(answer) = running.answers.join_next().await? {
                break answer;
            }
        };
        running.by_invocation.remove(&answer.call.invocation);
        if let Some(upstream) = self.gate.upstream_of(&answer.call)
            && let Some(now) = upstream.connection_id()
            && running.connections.get(upstream.name()) != Some(&now)
        {
            let before = running.connections.insert(upstream.name().into(), now);
            answer.has_restarted = before.is_some_and(|before| now.replaces(before));
        }
        Some(answer)
    }
}
