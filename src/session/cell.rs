//! One row of the execution table.

use std::{sync::Arc, time::Instant};

use cellhost_catalog::Tool;
use cellhost_frames::{NextTimer, ScriptRules};
use cellhost_sandbox::{Charge, Failure, Meter};

use super::{
    budget::TokenBudget,
    events::{Execution, Observation, Outcome, State, Usage},
    journal::{Recorder, Step},
    output::OutputBuffer,
    recap::Recap,
    store::Transaction,
};
use crate::{
    admission::{SharedCatalog, Slot},
    telemetry::Watch,
};

/// A cell from its start until its final outcome is handed over.
#[derive(Debug)]
pub struct Cell<O> {
    pub execution: Arc<Execution>,
    pub phase: Phase,
    pub observer: Option<Observation<O>>,
    pub output: OutputBuffer,
    /// The latest observer's token budget. It is used for an outcome that the session collects itself.
    pub budget: Option<TokenBudget>,
    pub started: Instant,
    pub last_sequence: u64,
    pub dropped_notifications: u64,
    pub meter: Arc<Meter>,
    /// The memory charge for the unread output, the journal and the text of a failure.
    pub charge: Charge,
    /// Empty while the cell is paused.
    pub slot: Slot,
}

#[derive(Debug)]
pub enum Phase {
    Running(Box<Script>),
    /// The script has ended, and its outcome is waiting to be collected.
    Finished {
        result: Result<(), Failure>,
        at: Instant,
    },
}

/// What the server knows of a running script.
#[derive(Debug)]
pub struct Script {
    pub catalog: SharedCatalog,
    pub store: Transaction,
    pub rules: ScriptRules,
    pub most_calls: Option<usize>,
    /// The tools that are approved for the rest of the cell, each with the sequence number from which that holds.
    pub approved: Vec<(Arc<Tool>, u64)>,
    /// While a call waits for an approval: since when the script's timers have stood still without its knowing.
    pub held_since: Option<Instant>,
    /// The number of results and wake-ups sent to the process.
    pub inputs_sent: u64,
    /// How many of those inputs the process had handled when it last became idle.
    pub idle_after: Option<u64>,
    pub next_timer: Option<NextTimer>,
    /// Until the process has handled this many inputs, its reports about its timers are out of date.
    pub timers_after: u64,
    pub recorder: Option<Box<Recorder>>,
    /// Only under cellhost's own rules.
    pub recap: Option<Recap>,
    pub watch: Option<Watch>,
}

impl Script {
    /// Counts a result or a wake-up that is about to be sent to the process.
    pub fn note_sent(&mut self, step: &Step) {
        self.inputs_sent += 1;
        if let (Some(recap), Step::Settle { call, result }) = (&mut self.recap, step) {
            recap.settled(*call, result);
        }
    }

    /// Whether the process has handled every input that it was sent.
    pub fn is_idle(&self) -> bool {
        self.idle_after == Some(self.inputs_sent)
    }

    pub fn is_replaying(&self) -> bool {
        self.recorder.as_ref().is_some_and(|recorder| recorder.is_replaying())
    }

    pub fn pauses(&self) -> bool {
        self.recorder.as_ref().is_some_and(|recorder| recorder.pauses)
    }

    /// Whether the script must be sent nothing, because it is being replayed or its journal has been handed out.
    pub fn is_frozen(&self) -> bool {
        self.recorder.as_ref().is_some_and(|recorder| recorder.is_paused || recorder.is_replaying())
    }

    pub fn has_approved(&self, tool: &Tool, sequence: u64) -> bool {
        self.approved.iter().any(|(approved, from)| **approved == *tool && *from < sequence)
    }

    /// Whether the script cannot continue without an answer to a call.
    pub fn is_blocked(&self) -> bool {
        self.is_idle() && (self.next_timer.is_none() || self.held_since.is_some())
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

    /// If the script has ended, the state that an observer gets at `now`.
    pub fn ending(&self, now: Instant) -> Option<State> {
        let Phase::Finished { result, at } = &self.phase else { return None };
        Some(State::Finished { result: result.clone(), held: now.saturating_duration_since(*at) })
    }

    pub fn outcome(
        &self,
        state: State,
        output: OutputBuffer,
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
        Box::new(Outcome {
            execution: Some(self.execution.clone()),
            state,
            output,
            budget,
            duration,
            usage,
            next_timer: None,
        })
    }

    pub fn update_held_bytes(&self) {
        let failure =
            if let Phase::Finished { result: Err(failure), .. } = &self.phase { &failure.message } else { "" };
        self.charge.set(self.output.bytes() + failure.len() + self.recorder().map_or(0, Recorder::held_bytes));
    }
}
