//! A record of every input that a cell received. Any host can rebuild the cell by replaying it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use cellhost_catalog::Tool;
use cellhost_frames::{CallResult, Fact, Input, MIB, Origin, Recording};
use cellhost_sandbox::{Failure, FailureKind};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::admission::UNPACKED_CONTINUATION_BYTES;

/// The fixed size that an entry counts for, in addition to its text. It is more than the entry takes in memory.
pub const ENTRY_BYTES: usize = 128;
/// How much is replayed at a time before waiting for the process to catch up. This keeps its unread input small.
const BATCH_BYTES: usize = MIB;

#[derive(Debug)]
pub struct Journal {
    pub run: Uuid,
    pub origin: Origin,
    /// The calls that the script has made. The process numbers them from 1.
    pub calls: Vec<MadeCall>,
    pub steps: Vec<Step>,
    pub facts: Vec<Fact>,
    pub releases: Vec<Release>,
    /// The cut outputs that the script has loaded. A replay finds them in its store.
    pub clippings: BTreeMap<String, Arc<str>>,
    /// The results of open calls that came while the cell had no process. The script gets them when it is resumed.
    pub saved_results: Vec<(u64, CallResult)>,
    /// Set in a journal that must be replayed. A durable run that was cut off before its first commit has none.
    pub pause: Option<Pause>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Pause {
    /// The time since 1970.
    pub at: Duration,
    pub was_suspended: bool,
}

/// What has become of a call. A journal records it as of the moment when the script made the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallState {
    Sent,
    /// A limit or a rule refused it, so it has no sequence number.
    Refused,
    /// It waits for the caller's approval.
    Asking,
    /// It waits until the cell is resumed, because the cell was being suspended or a credential was missing.
    Deferred,
}

/// A call that was asking or deferred has been sent, or approved to be sent later.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub call: u64,
    pub is_sent: bool,
    pub is_approved: bool,
    pub rest_of_cell: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct MadeCall {
    pub invocation: Uuid,
    pub fate: CallState,
}

#[derive(Clone, Debug)]
pub enum Step {
    Settle { call: u64, result: CallResult },
    Wake { timer: u64 },
    Hold { time: Duration },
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
            Step::Hold { time } => Self::Hold { time },
        }
    }
}

impl Journal {
    pub fn new(run: Uuid, origin: Origin) -> Self {
        let (calls, steps, facts, releases, clippings, saved_results) = Default::default();
        Self { run, origin, calls, steps, facts, releases, clippings, saved_results, pause: None }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes() == 0
    }

    /// The id of a call. It is the same on every host and in every release, so callers can use it as an idempotency
    /// key.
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
        self.calls.iter().filter(|call| call.state != CallState::Refused).map(|call| call.invocation).collect()
    }

    fn bytes(&self) -> usize {
        let entries = self.steps.iter().map(Step::bytes).chain(self.facts.iter().map(fact_bytes));
        let saved = self.saved_results.iter().map(|(_, result)| ENTRY_BYTES + result.bytes());
        entries.chain(saved).sum::<usize>() + (self.calls.len() + self.releases.len()) * ENTRY_BYTES
    }
}

fn fact_bytes(fact: &Fact) -> usize {
    ENTRY_BYTES + fact.bytes()
}

/// Records the journal of a running cell, after replaying the journal's existing entries.
#[derive(Debug)]
pub struct Recorder {
    journal: Journal,
    bytes: usize,
    replay: Option<Replay>,
    /// When the run was resumed, measured from its start. Timers that were due by then fire before the next pause.
    pub resumed_at: Duration,
    pub pauses: bool,
    pub is_suspending: bool,
    pub is_paused: bool,
    /// At a pause, how long the script's timers had already been held for an approval.
    pub held_for: Duration,
}

#[derive(Debug)]
struct Replay {
    calls_seen: usize,
    steps_sent: usize,
    settled: HashSet<u64>,
    /// The latest release of each call.
    released: HashMap<u64, Release>,
}

impl Replay {
    fn of(journal: &Journal) -> Self {
        let released = journal.releases.iter().map(|release| (release.call, *release)).collect();
        let settled = journal
            .steps
            .iter()
            .filter_map(|step| if let Step::Settle { call, .. } = step { Some(*call) } else { None });
        Self { calls_seen: 0, steps_sent: 0, settled: settled.collect(), released }
    }
}

/// A call that the script has made again.
pub struct Repeated {
    pub fate: CallState,
    pub is_open: bool,
    pub release: Option<Release>,
}

impl Recorder {
    pub fn new(journal: Journal, pauses: bool) -> Self {
        let (replay, bytes) = (journal.pause.map(|_| Replay::of(&journal)), journal.bytes());
        let (resumed_at, held_for) = Default::default();
        Self { journal, bytes, replay, resumed_at, pauses, is_suspending: false, is_paused: false, held_for }
    }

    /// Adds the entries that another host has recorded since this cell paused, and begins to replay them.
    pub fn extend(&mut self, sequel: Journal) {
        let (calls_seen, steps_sent) = (self.journal.calls.len(), self.journal.steps.len());
        (self.replay, self.is_paused) = (Some(Replay { calls_seen, steps_sent, ..Replay::of(&sequel) }), false);
        self.bytes += sequel.bytes();
        self.journal.calls.extend(sequel.calls);
        self.journal.steps.extend(sequel.steps);
        self.journal.facts.extend(sequel.facts);
        self.journal.releases.extend(sequel.releases);
        self.journal.saved_results.extend(sequel.saved_results);
    }

    pub fn take_saved_results(&mut self) -> Vec<(u64, CallResult)> {
        std::mem::take(&mut self.journal.saved_results)
    }

    /// During a replay, what became of a call that had this fate.
    pub fn replayed(&self, call: u64, fate: CallState) -> Option<Repeated> {
        let replay = self.replay.as_ref()?;
        let release = replay.released.get(&call).copied();
        let fate = match (fate, release) {
            (CallState::Refused, _) | (_, None) => fate,
            (_, Some(Release { is_sent: true, .. })) => CallState::Sent,
            (_, Some(_)) => CallState::Deferred,
        };
        Some(Repeated { fate, is_open: fate != CallState::Refused && !replay.settled.contains(&call), release })
    }

    pub fn recording(&self) -> Box<Recording> {
        Box::new(Recording { origin: self.journal.origin.clone(), facts: self.journal.facts.clone() })
    }

    /// `None` once the journal is too large for any continuation. The cell keeps running, because it may not need to
    /// pause again.
    pub fn journal(&self) -> Option<&Journal> {
        (self.bytes <= UNPACKED_CONTINUATION_BYTES).then_some(&self.journal)
    }

    pub fn held_bytes(&self) -> usize {
        self.journal().map_or(0, |_| self.bytes)
    }

    pub fn began(&self) -> Duration {
        self.journal.origin.began
    }

    pub fn run(&self) -> Uuid {
        self.journal.run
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

    pub fn record_release(&mut self, release: Release) {
        self.record(ENTRY_BYTES, |journal| journal.releases.push(release));
    }

    pub fn record_clipping(&mut self, key: String, json: &Arc<str>) {
        if !self.journal.clippings.contains_key(&key) {
            self.record(ENTRY_BYTES + json.len(), |journal| _ = journal.clippings.insert(key, json.clone()));
        }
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

    /// Checks a replayed call against the journal. Returns `None` if the replay is over.
    pub fn repeat_call(&mut self, call: u64, invocation: Uuid) -> Result<Option<Repeated>, Failure> {
        let Some(replay) = &mut self.replay else { return Ok(None) };
        let made = self.journal.calls.get(replay.calls_seen).filter(|made| made.invocation == invocation);
        let made = made.ok_or_else(|| diverged(format_args!("call {call} is not the one that it made before")))?;
        replay.calls_seen += 1;
        Ok(self.replayed(call, made.state))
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
            self.journal = Journal::new(self.journal.run, self.journal.origin.clone());
        }
    }
}

pub fn diverged(how: impl std::fmt::Display) -> Failure {
    Failure::new(FailureKind::Diverged, format!("the script did not repeat itself: {how}"))
}
