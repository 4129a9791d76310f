//! All that reached a cell from outside, by which any host can bring the cell back.

use std::{collections::HashSet, time::Duration};

use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::{
    limits::{MIB, UNPACKED_CONTINUATION_BYTES},
    sandbox::frame::{CallResult, Fact, Failure, FailureKind, Input, Origin, Recording},
    tools::Tool,
};

/// What an entry counts for besides its text: more than it takes in memory.
pub const ENTRY_BYTES: usize = 128;
/// How much is replayed before the process must have caught up, so that it holds little that it has not read.
const BATCH_BYTES: usize = MIB;

#[derive(Debug)]
pub struct Journal {
    pub run: Uuid,
    pub origin: Origin,
    /// The process numbers them from 1.
    pub calls: Vec<MadeCall>,
    pub steps: Vec<Step>,
    pub facts: Vec<Fact>,
}

#[derive(Clone, Copy, Debug)]
pub struct MadeCall {
    pub invocation: Uuid,
    /// A limit refused it, so it has no sequence number.
    pub refused: bool,
}

#[derive(Clone, Debug)]
pub enum Step {
    Settle { call: u64, result: CallResult },
    Wake { timer: u64 },
}

impl Step {
    fn bytes(&self) -> usize {
        ENTRY_BYTES + if let Self::Settle { result, .. } = self { result.bytes() } else { 0 }
    }
}

impl From<Step> for Input {
    fn from(step: Step) -> Self {
        match step {
            Step::Settle { call, result } => Self::Settle { call, result },
            Step::Wake { timer } => Self::Wake { timer },
        }
    }
}

impl Journal {
    pub fn new(run: Uuid, origin: Origin) -> Self {
        Self { run, origin, calls: Vec::new(), steps: Vec::new(), facts: Vec::new() }
    }

    /// The same on every host and in every release, so callers can use it as an idempotency key.
    pub fn invocation_id(&self, sequence: u64, tool: &Tool, input: Option<&str>) -> Uuid {
        let mut hash = Sha256::new_with_prefix(self.run).chain_update(sequence.to_be_bytes());
        for text in [tool.namespace.as_deref(), Some(&tool.name), input].map(Option::unwrap_or_default) {
            hash.update((text.len() as u64).to_be_bytes());
            hash.update(text);
        }
        Uuid::new_v8(hash.finalize().first_chunk().copied().unwrap_or_default())
    }

    /// The calls that have been handed out, answered or not.
    pub fn invocations(&self) -> HashSet<Uuid> {
        self.calls.iter().filter(|call| !call.refused).map(|call| call.invocation).collect()
    }
}

fn fact_bytes(fact: &Fact) -> usize {
    ENTRY_BYTES
        + match fact {
            Fact::Clock(readings) => readings.len(),
            Fact::Lookup(answer) => answer.len(),
        }
}

/// Keeps the journal of a running cell, after replaying what it held.
#[derive(Debug)]
pub struct Recorder {
    journal: Journal,
    bytes: usize,
    replay: Option<Replay>,
    /// Since the run began. Timers that were due by then fire before the next pause.
    pub resumed_at: Duration,
    pub is_paused: bool,
}

#[derive(Debug)]
struct Replay {
    calls_seen: usize,
    steps_sent: usize,
    settled: HashSet<u64>,
}

/// A call that the script has made again.
pub struct Repeated {
    pub refused: bool,
    pub is_open: bool,
}

impl Recorder {
    pub fn new(journal: Journal) -> Self {
        let settled = journal
            .steps
            .iter()
            .filter_map(|step| if let Step::Settle { call, .. } = step { Some(*call) } else { None });
        let replay =
            (!journal.calls.is_empty()).then(|| Replay { calls_seen: 0, steps_sent: 0, settled: settled.collect() });
        let entries = journal.steps.iter().map(Step::bytes).chain(journal.facts.iter().map(fact_bytes));
        let bytes = entries.sum::<usize>() + journal.calls.len() * ENTRY_BYTES;
        Self { journal, bytes, replay, resumed_at: Duration::ZERO, is_paused: false }
    }

    pub fn recording(&self) -> Box<Recording> {
        Box::new(Recording { origin: self.journal.origin.clone(), facts: self.journal.facts.clone() })
    }

    /// `None` once it has outgrown any continuation. The cell goes on, since it may not need to pause again.
    pub fn journal(&self) -> Option<&Journal> {
        (self.bytes <= UNPACKED_CONTINUATION_BYTES).then_some(&self.journal)
    }

    pub fn held_bytes(&self) -> usize {
        self.journal().map_or(0, |_| self.bytes)
    }

    pub fn began(&self) -> Duration {
        self.journal.origin.began
    }

    pub fn is_replaying(&self) -> bool {
        self.replay.is_some()
    }

    pub fn invocation_id(&self, sequence: u64, tool: &Tool, input: Option<&str>) -> Uuid {
        self.journal.invocation_id(sequence, tool, input)
    }

    pub fn record_call(&mut self, call: MadeCall) {
        self.record(ENTRY_BYTES, |journal| journal.calls.push(call));
    }

    pub fn record_step(&mut self, step: &Step) {
        self.record(step.bytes(), |journal| journal.steps.push(step.clone()));
    }

    pub fn record_fact(&mut self, fact: Fact) -> Result<(), Failure> {
        if self.is_replaying() {
            return Err(diverged("it met a limit, read the clock or asked about a tool where it had not before"));
        }
        self.record(fact_bytes(&fact), |journal| journal.facts.push(fact));
        Ok(())
    }

    /// Holds a call against the journal. `None` if the replay is over.
    pub fn repeat_call(&mut self, call: u64, invocation: Uuid) -> Result<Option<Repeated>, Failure> {
        let Some(replay) = &mut self.replay else { return Ok(None) };
        let made = self.journal.calls.get(replay.calls_seen).filter(|made| made.invocation == invocation);
        let made = made.ok_or_else(|| diverged(format_args!("call {call} is not the one that it made before")))?;
        replay.calls_seen += 1;
        Ok(Some(Repeated { refused: made.refused, is_open: !made.refused && !replay.settled.contains(&call) }))
    }

    /// The next steps to replay. When there are none, the replay is over.
    pub fn next_batch(&mut self) -> Result<Vec<Step>, Failure> {
        let Some(replay) = &mut self.replay else { return Ok(Vec::new()) };
        let mut bytes = 0;
        let fits = |step: &&Step| {
            let has_room = bytes < BATCH_BYTES;
            bytes += step.bytes();
            has_room
        };
        let batch: Vec<_> = self.journal.steps[replay.steps_sent..].iter().take_while(fits).cloned().collect();
        replay.steps_sent += batch.len();
        if batch.is_empty() && self.replay.take().is_some_and(|replay| replay.calls_seen < self.journal.calls.len()) {
            return Err(diverged("it made fewer calls than before"));
        }
        Ok(batch)
    }

    fn record(&mut self, bytes: usize, add: impl FnOnce(&mut Journal)) {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.journal().is_some() {
            add(&mut self.journal);
        } else {
            (self.journal.calls, self.journal.steps, self.journal.facts) = Default::default();
        }
    }
}

pub fn diverged(how: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Diverged, format!("the script did not repeat itself: {how}"))
}
