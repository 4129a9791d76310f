//! The step that every tool call passes through: whether it may go, where it goes, and the record of it. This module
//! knows nothing of tonic, MCP or HTTP.

mod audit;
mod condition;
mod deadline;
mod gate;
mod pattern;
mod rules;

use std::{collections::HashMap, sync::Arc, time::Duration};

use cellhost_catalog::Route;
use cellhost_frames::CallResult;
use cellhost_sandbox::Held;
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

pub use self::{
    audit::{Audit, Entry, Scope},
    gate::{Gate, CallPolicy},
    pattern::Pattern,
    rules::{Effect, Rule, Rules},
};
use crate::{
    session::{Call, Ruling, Verdict},
    upstreams::ConnectionId,
};

/// A signal to all of the host's processes may end an MCP server this much sooner than the host learns of it.
const SIGNAL_SKEW: Duration = Duration::from_millis(250);

/// Sends the calls of one session. Dropping it cancels those that are still running.
pub struct Dispatcher {
    pub gate: Arc<Gate>,
    durable: Option<Durable>,
    /// Made at the first call to an upstream, since most sessions never make one.
    running: Option<Box<Running>>,
}

struct Durable {
    /// Calls gather here until [`Dispatcher::send_withheld`] is called.
    withheld: Vec<Call>,
    host_stopping: CancellationToken,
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
    /// `None` if the call is of a durable run, and the host's shutdown has cut it off.
    pub result: Option<Held<CallResult>>,
    /// The server has started anew since the session's previous call to it.
    pub has_restarted: bool,
}

impl Dispatcher {
    pub fn new(gate: Gate) -> Self {
        Self { gate: Arc::new(gate), durable: None, running: None }
    }

    /// A caller decides about its own tools.
    pub fn judge(&self, call: &Call) -> Ruling {
        match call.tool.route {
            Route::Caller => Verdict::Send.into(),
            Route::Upstream => self.gate.judge(call),
        }
    }

    /// Starts a call to an upstream. Any other call needs nothing here: the adapter sends its event.
    pub fn dispatch(&mut self, call: &Call) {
        match &mut self.durable {
            _ if !call.is_with_upstream() => {}
            Some(durable) => durable.withheld.push(call.clone()),
            None => self.start(call.clone()),
        }
    }

    /// From now on, calls are withheld until their run has been committed.
    pub fn make_durable(&mut self, host_stopping: CancellationToken) {
        self.durable.get_or_insert(Durable { withheld: Vec::new(), host_stopping });
    }

    pub fn is_durable(&self) -> bool {
        self.durable.is_some()
    }

    pub fn has_withheld(&self) -> bool {
        self.durable.as_ref().is_some_and(|durable| !durable.withheld.is_empty())
    }

    pub fn send_withheld(&mut self) {
        let withheld = self.durable.as_mut().map(|durable| std::mem::take(&mut durable.withheld));
        withheld.into_iter().flatten().for_each(|call| self.start(call));
    }

    fn start(&mut self, call: Call) {
        let (gate, invocation, running) = (self.gate.clone(), call.invocation, self.running.get_or_insert_default());
        let host_stopping = self.durable.as_ref().map(|durable| durable.host_stopping.clone());
        let task = running.answers.spawn(async move {
            let result = gate.send(&call).await;
            let is_cut_off = match (&result, host_stopping) {
                (CallResult::Error(_), Some(stopping)) => {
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

    pub fn cancel(&mut self, invocation: Uuid) {
        if let Some(durable) = &mut self.durable {
            durable.withheld.retain(|call| call.invocation != invocation);
        }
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
