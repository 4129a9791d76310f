//! Sends a session's calls to their upstreams, and collects the results.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

use cellhost_catalog::Definition;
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
    /// Each comes with the server's tools from before the call.
    answers: JoinSet<(UpstreamAnswer, Option<Arc<[Definition]>>)>,
    by_invocation: HashMap<Uuid, AbortHandle>,
    /// By server: the connection that the session's latest call went through.
    connections: HashMap<String, ConnectionId>,
    /// By server: the latest list of tools whose change has been reported. Calls that overlap report it once.
    reported: HashMap<String, Weak<[Definition]>>,
}

pub struct UpstreamAnswer {
    pub call: Call,
    /// `None` if the call is of a run in the ledger, and the host's shutdown has cut it off.
    pub result: Option<Held<CallResult>>,
    /// The server has started anew since the session's previous call to it.
    pub has_restarted: bool,
    /// Set if the server's list of tools has changed during the call: the names of those that it has gained.
    pub new_tools: Option<Vec<String>>,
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
            let offered = gate.upstream_of(&call).map(|upstream| upstream.listed().borrow().offered.clone());
            let result = gate.send(&call).await;
            let is_cut_off = match (&result, host_stopping) {
                (CallResult::Failed(error), Some(stopping)) if error.delivery != Delivery::Failed => {
                    tokio::time::timeout(SIGNAL_SKEW, stopping.cancelled()).await.is_ok()
                }
                _ => false,
            };
            let bytes = result.bytes();
            let result = (!is_cut_off).then(|| gate.caller.memory().hold(result, bytes));
            (UpstreamAnswer { call, result, has_restarted: false, new_tools: None }, offered)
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
        let (mut answer, offered) = loop {
            if let Ok(answer) = running.answers.join_next().await? {
                break answer;
            }
        };
        running.by_invocation.remove(&answer.call.invocation);
        let Some(upstream) = self.gate.upstream_of(&answer.call) else { return Some(answer) };
        let present = upstream.listed().borrow().offered.clone();
        if let Some(before) = offered.filter(|before| !Arc::ptr_eq(before, &present) && *before != present) {
            let reported = running.reported.insert(upstream.name().into(), Arc::downgrade(&present));
            let is_news = !reported.is_some_and(|reported| reported.ptr_eq(&Arc::downgrade(&present)));
            let known: HashSet<_> = before.iter().map(|listed| &listed.tool.name).collect();
            let gained = present.iter().filter(|listed| !known.contains(&listed.tool.name));
            answer.new_tools = is_news.then(|| gained.map(|listed| format!("tools.{}", listed.identifier())).collect());
        }
        if let Some(now) = upstream.connection_id()
            && running.connections.get(upstream.name()) != Some(&now)
        {
            let before = running.connections.insert(upstream.name().into(), now);
            answer.has_restarted = before.is_some_and(|before| now.replaces(before));
        }
        Some(answer)
    }
}
