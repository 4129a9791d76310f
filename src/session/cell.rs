//! One row of the execution table.

use std::{sync::Arc, time::Instant};

use super::{
    budget::TokenBudget,
    events::{Execution, Observation, Outcome, State, Usage},
    journal::Recorder,
    output::Unread,
    store::Transaction,
};
use crate::{
    quota::Slot,
    sandbox::{
        Meter,
        frame::{Failure, NextTimer},
    },
    telemetry::Watch,
    tools::Catalog,
};

/// A cell from its start until its final outcome is handed over.
#[derive(Debug)]
pub struct Cell<O> {
    pub execution: Arc<Execution>,
    pub phase: Phase,
    pub observer: Option<Observation<O>>,
    pub output: Unread,
    /// The latest observer's, for an outcome that the session collects itself.
    pub budget: Option<TokenBudget>,
    pub started: Instant,
    pub last_sequence: u64,
    pub dropped_notifications: u64,
    pub meter: Arc<Meter>,
    /// Empty while the cell is paused.
    pub slot: Slot,
}

#[derive(Debug)]
pub enum Phase {
    Running(Script),
    /// Waiting to be collected.
    Finished {
        result: Result<(), Failure>,
        at: Instant,
    },
}

/// What the server knows of a running script.
#[derive(Debug)]
pub struct Script {
    pub catalog: Arc<Catalog>,
    pub store: Transaction,
    /// Results and wake-ups sent to the process.
    pub inputs_sent: u64,
    /// How many of those it had handled when it last fell idle.
    pub idle_after: Option<u64>,
    pub next_timer: Option<NextTimer>,
    /// Until it has handled this many, what it says of its timers is out of date.
    pub timers_after: u64,
    pub recorder: Option<Box<Recorder>>,
    pub watch: Option<Watch>,
}

impl Script {
    /// Whether it has handled all that it was sent.
    pub fn is_idle(&self) -> bool {
        self.idle_after == Some(self.inputs_sent)
    }

    pub fn is_replaying(&self) -> bool {
        self.recorder.as_ref().is_some_and(|recorder| recorder.is_replaying())
    }

    /// Whether only a tool result can move the script on.
    pub fn is_blocked(&self) -> bool {
        self.is_idle() && self.next_timer.is_none()
    }
}

impl<O> Cell<O> {
    pub fn script(&mut self) -> Option<&mut Script> {
        match &mut self.phase {
            Phase::Running(script) => Some(script),
            Phase::Finished { .. } => None,
        }
    }

    pub fn recorder(&self) -> Option<&Recorder> {
        if let Phase::Running(script) = &self.phase { script.recorder.as_deref() } else { None }
    }

    /// The state that an observer who is there at `now` gets, if the script has ended.
    pub fn ending(&self, now: Instant) -> Option<State> {
        let Phase::Finished { result, at } = &self.phase else { return None };
        Some(State::Finished { result: result.clone(), held: now.saturating_duration_since(*at) })
    }

    pub fn outcome(
        &self,
        state: State,
        output: Unread,
        budget: Option<TokenBudget>,
        span: [Instant; 2],
    ) -> Box<Outcome> {
        let usage = Usage {
            cpu_time: self.meter.cpu_time(),
            peak_memory_bytes: self.meter.peak_bytes(),
            calls: self.last_sequence,
            dropped_notifications: self.dropped_notifications,
        };
        let duration = span[1].saturating_duration_since(span[0]);
        Box::new(Outcome { execution: Some(self.execution.clone()), state, output, budget, duration, usage })
    }

    pub fn update_held_bytes(&self) {
        let written = if let Phase::Running(script) = &self.phase { script.store.written_bytes() } else { 0 };
        self.meter.held.set(self.output.bytes() + written + self.recorder().map_or(0, Recorder::held_bytes));
    }
}
