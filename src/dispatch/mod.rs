//! The step that every tool call passes through: whether it may go, where it goes, and the record of it. This module
//! knows nothing of tonic, MCP or HTTP.

mod audit;
mod condition;
mod deadline;
mod gate;
mod pattern;
mod rules;

use std::{collections::HashMap, sync::Arc};

use cellhost_catalog::Route;
use cellhost_frames::CallResult;
use cellhost_sandbox::Held;
use tokio::task::{AbortHandle, JoinSet};
use uuid::Uuid;

pub use self::{
    audit::{Audit, Entry, Scope},
    gate::{Gate, Oversight},
    pattern::Pattern,
    rules::{Effect, Rule, Rules},
};
use crate::session::{Call, Ruling, Verdict};

/// Sends the calls of one session. Dropping it cancels those that are still running.
pub struct Dispatcher {
    pub gate: Arc<Gate>,
    /// If this is set, calls gather here until [`Self::send_withheld`] is called.
    withheld: Option<Vec<Call>>,
    /// Made at the first call to a source, since most sessions never make one.
    running: Option<Box<Running>>,
}

#[derive(Default)]
struct Running {
    answers: JoinSet<(Uuid, Held<CallResult>)>,
    by_invocation: HashMap<Uuid, AbortHandle>,
}

impl Dispatcher {
    pub fn new(gate: Gate) -> Self {
        Self { gate: Arc::new(gate), withheld: None, running: None }
    }

    /// A caller decides about its own tools.
    pub fn judge(&self, call: &Call) -> Ruling {
        match call.tool.route {
            Route::Caller => Verdict::Send.into(),
            Route::Source => self.gate.judge(call),
        }
    }

    /// Starts a call to a source. Any other call needs nothing here: the adapter sends its event.
    pub fn dispatch(&mut self, call: &Call) {
        match &mut self.withheld {
            _ if !call.is_with_a_source() => {}
            Some(withheld) => withheld.push(call.clone()),
            None => self.start(call.clone()),
        }
    }

    pub fn withhold_calls(&mut self) {
        self.withheld.get_or_insert_default();
    }

    pub fn has_withheld(&self) -> bool {
        self.withheld.as_ref().is_some_and(|withheld| !withheld.is_empty())
    }

    pub fn send_withheld(&mut self) {
        self.withheld.as_mut().map(std::mem::take).into_iter().flatten().for_each(|call| self.start(call));
    }

    fn start(&mut self, call: Call) {
        let (gate, invocation, running) = (self.gate.clone(), call.invocation, self.running.get_or_insert_default());
        let task = running.answers.spawn(async move {
            let result = gate.send(&call).await;
            let bytes = result.bytes();
            (invocation, gate.caller.memory().hold(result, bytes))
        });
        running.by_invocation.insert(invocation, task);
    }

    pub fn cancel(&mut self, invocation: Uuid) {
        self.withheld.iter_mut().for_each(|withheld| withheld.retain(|call| call.invocation != invocation));
        if let Some(task) = self.running.as_mut().and_then(|running| running.by_invocation.remove(&invocation)) {
            task.abort();
        }
    }

    /// The next answer of a source, or `None` if no call is running. It is safe to cancel.
    pub async fn next_answer(&mut self) -> Option<(Uuid, Held<CallResult>)> {
        let running = self.running.as_mut()?;
        loop {
            if let Ok((invocation, result)) = running.answers.join_next().await? {
                running.by_invocation.remove(&invocation);
                return Some((invocation, result));
            }
        }
    }
}
