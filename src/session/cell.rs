//! One row of the execution table.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use cellhost_catalog::Tool;
use cellhost_frames::{CallResult, Limit, NextTimer, ScriptRules};
use cellhost_sandbox::{Charge, Failure, Meter};
use uuid::Uuid;

use super::{
    budget::TokenBudget,
    events::{Observation, Outcome, RunMode, State, Usage},
    journal::Step,
    output::OutputBuffer,
    recorder::{PausePolicy, PauseState, Recorder},
    store::Transaction,
};
use crate::{
    admission::{SharedCatalog, Slot},
    calls::{CallHistory, CallLog, CallRecord, CallStatus, Execution, Reuse},
    ledger::SessionKey,
    telemetry::Watch,
};

/// A cell from its start until its final outcome is handed over.
#[derive(Debug)]
pub struct Cell<O> {
    pub execution: Arc<Execution>,
    pub mode: RunMode,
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
        calls: Vec<CallRecord>,
        stored: Vec<(Arc<str>, Arc<str>)>,
    },
}

/// What the server knows of a running script.
#[derive(Debug)]
pub struct Script {
    pub catalog: SharedCatalog,
    pub store: Transaction,
    pub named_session: Option<Arc<SessionKey>>,
    pub rules: ScriptRules,
    pub most_calls: Option<usize>,
    /// The tools that are approved for the rest of the cell, each with the sequence number from which that holds.
    pub approved: Vec<(Arc<Tool>, u64)>,
    /// The tools that are declined for the rest of the cell.
    pub declined: Vec<Arc<Tool>>,
    /// By the number by which the process knows their calls.
    pub held_errors: BTreeMap<u64, HeldError>,
    /// When the script's timers were stopped for an approval. The process learns of that when they start again.
    pub held_since: Option<Instant>,
    /// The number of results and wake-ups sent to the process.
    pub inputs_sent: u64,
    /// How many of those inputs the process had handled when it last became idle.
    pub idle_after: Option<u64>,
    pub next_timer: Option<NextTimer>,
    /// Until the process has handled this many inputs, its reports about its timers are out of date.
    pub timers_after: u64,
    pub recorder: Option<Box<Recorder>>,
    pub in_ledger: Option<Box<InLedger>>,
    pub history: CallHistory,
    /// `None` if no later script could reuse the calls.
    pub log: Option<CallLog>,
    pub reuse: Option<Box<Reuse>>,
    pub watch: Option<Watch>,
}

/// The error of a call that has ended. The script gets it once its approved calls up to `last_sequence` have ended too.
#[derive(Debug)]
pub struct HeldError {
    pub result: CallResult,
    pub last_sequence: u64,
}

/// What differs for a script whose run is in the ledger.
#[derive(Debug, Default)]
pub struct InLedger {
    /// The calls that must not leave before the next commit, oldest first.
    pub withheld: Vec<Uuid>,
    /// A call has ended or changed its state since the latest commit.
    pub has_news: bool,
    /// For a cell that is observed, a copy of its output since the latest commit.
    pub output: OutputBuffer,
    /// Set while the caller's part of the ledger is full. New calls are then refused.
    pub exhausted: Option<Limit>,
}

impl Script {
    /// Counts a result or a wake-up that is about to be sent to the process.
    pub fn note_sent(&mut self, step: &Step) {
        self.inputs_sent += 1;
        if let Step::Settle { call, result } = step {
            self.history.set_status(*call, CallStatus::of(result));
            if let Some(log) = &mut self.log {
                log.add_result(*call, result);
            }
            // In a replay, another host may have released it.
            self.held_errors.remove(call);
        }
    }

    /// Whether the process has handled every input that it was sent.
    pub fn is_idle(&self) -> bool {
        self.idle_after == Some(self.inputs_sent)
    }

    pub fn is_replaying(&self) -> bool {
        self.recorder.as_ref().is_some_and(|recorder| recorder.is_replaying())
    }

    pub fn pause_state(&self) -> &PauseState {
        self.recorder.as_ref().map_or(&PauseState::Running, |recorder| &recorder.state)
    }

    pub fn pause_policy(&self) -> PausePolicy {
        self.recorder.as_ref().map_or(PausePolicy::OnRequest, |recorder| recorder.policy)
    }

    /// Whether the script must be sent nothing new.
    pub fn is_frozen(&self) -> bool {
        matches!(self.pause_state(), PauseState::Replaying(_) | PauseState::AtRest { .. })
    }

    /// The calls, in the words that end a failure's message. Codex's rules have no such list.
    pub fn calls_made(&self) -> String {
        if self.rules.are_own() { self.history.describe(&self.catalog.identifiers()) } else { String::new() }
    }

    pub fn note_news(&mut self) {
        if let Some(in_ledger) = &mut self.in_ledger {
            in_ledger.has_news = true;
        }
    }

    pub fn has_approved(&self, tool: &Tool, sequence: u64) -> bool {
        self.approved.iter().any(|(approved, from)| **approved == *tool && *from < sequence)
    }

    pub fn decline(&mut self, tool: Arc<Tool>) {
        if !self.declined.contains(&tool) {
            self.declined.push(tool);
        }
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

    pub fn running(&self) -> Option<&Script> {
        if let Phase::Running(script) = &self.phase { Some(script) } else { None }
    }

    pub fn recorder(&self) -> Option<&Recorder> {
        self.running()?.recorder.as_deref()
    }

    /// The output that the ledger does not have yet.
    pub fn take_unrecorded_output(&mut self) -> OutputBuffer {
        let output = match (self.mode, &mut self.phase) {
            (RunMode::Observed, Phase::Running(script)) => {
                script.in_ledger.as_mut().map(|in_ledger| std::mem::take(&mut in_ledger.output)).unwrap_or_default()
            }
            _ => std::mem::take(&mut self.output),
        };
        self.update_held_bytes();
        output
    }

    /// If the script has ended, the state that an observer gets at `now`.
    pub fn ending(&self, now: Instant) -> Option<State> {
        let Phase::Finished { result, at, .. } = &self.phase else { return None };
        Some(State::Finished { result: result.clone(), held: now.saturating_duration_since(*at) })
    }

    pub fn usage(&self) -> Usage {
        Usage {
            cpu_time: self.meter.cpu_time(),
            peak_memory_bytes: self.meter.peak_bytes(),
            calls: self.last_sequence,
            dropped_notifications: self.dropped_notifications,
        }
    }

    pub fn outcome(
        &self,
        state: State,
        output: OutputBuffer,
        budget: Option<TokenBudget>,
        span: [Instant; 2],
    ) -> Box<Outcome> {
        let mut outcome = Outcome::new(Some(self.execution.clone()), state);
        outcome.output = output;
        outcome.budget = budget;
        outcome.duration = span[1].saturating_duration_since(span[0]);
        outcome.usage = self.usage();
        if let Phase::Finished { calls, stored, .. } = &self.phase {
            outcome.calls.clone_from(calls);
            outcome.stored.clone_from(stored);
        }
        outcome
    }

    pub fn update_held_bytes(&self) {
        let besides_output = match &self.phase {
            Phase::Running(script) => {
                let journal = self.recorder().map_or(0, Recorder::held_bytes);
                let copy = script.in_ledger.as_ref().map_or(0, |in_ledger| in_ledger.output.bytes());
                let errors: usize = script.held_errors.values().map(|held| held.result.bytes()).sum();
                let for_reuse = script.log.as_ref().map_or(0, CallLog::memory_bytes)
                    + script.reuse.as_ref().map_or(0, |reuse| reuse.memory_bytes);
                journal + copy + errors + for_reuse + script.history.memory_bytes()
            }
            Phase::Finished { result: Err(failure), .. } => failure.message.len(),
            Phase::Finished { .. } => 0,
        };
        self.charge.set(self.output.bytes() + besides_output);
    }
}
