//! Records the journal of a running cell, after replaying the entries that it has already.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use cellhost_catalog::Tool;
use cellhost_frames::{CallResult, Fact, MIB, Recording};
use cellhost_sandbox::{Failure, FailureKind};
use uuid::Uuid;

use super::journal::{ENTRY_BYTES, Journal, Load, MadeCall, Release, Step, fact_bytes};
use crate::calls::CallState;

/// How much is replayed at a time before waiting for the process to catch up. This keeps its unread input small.
const BATCH_BYTES: usize = MIB;

/// When a cell pauses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PausePolicy {
    /// When it is suspended.
    OnRequest,
    /// When only approvals are open.
    ForApprovals,
    /// When only the caller can move it on. The caller has no stream.
    ForCaller,
    /// As `ForCaller`, and also for a long wait for a timer.
    ForCallerOrTimer,
}

impl PausePolicy {
    /// Whether calls to the caller's tools are handed to a stream. Otherwise a pause lists them.
    pub fn has_stream(self) -> bool {
        matches!(self, Self::OnRequest | Self::ForApprovals)
    }
}

#[derive(Debug)]
pub enum PauseState {
    Replaying(Replay),
    Running,
    /// It comes to rest once upstreams have answered its calls, and sends them no new ones.
    Suspending,
    AtRest {
        /// How long the script's timers had already stood still for an approval.
        timers_held_for: Duration,
    },
}

#[derive(Debug)]
pub struct Recorder {
    journal: Journal,
    bytes: usize,
    most_bytes: usize,
    pub state: PauseState,
    pub policy: PausePolicy,
    /// When the run was resumed, measured from its start. Timers that were due by then fire before the next pause.
    pub resumed_at: Duration,
}

#[derive(Debug)]
pub struct Replay {
    calls_seen: usize,
    steps_sent: usize,
    settled: HashSet<u64>,
    /// The releases of each call, in order.
    released: HashMap<u64, Vec<Release>>,
}

impl Replay {
    fn of(journal: &Journal) -> Self {
        let mut released = HashMap::<_, Vec<_>>::new();
        journal.releases.iter().for_each(|release| released.entry(release.call).or_default().push(*release));
        let settled = journal.steps.iter().filter_map(|step| match step {
            Step::Settle { call, .. } => Some(*call),
            Step::Wake { .. } | Step::Hold { .. } => None,
        });
        Self { calls_seen: 0, steps_sent: 0, settled: settled.collect(), released }
    }
}

/// What the journal says of a call that the script has made again.
pub struct Repeated {
    pub state: CallState,
    pub is_open: bool,
    pub was_approved: bool,
    /// Its answer also covered the later calls to its tool.
    pub approves_rest: bool,
    pub declines_rest: bool,
    pub reused: Option<usize>,
}

impl Recorder {
    pub fn new(journal: Journal, policy: PausePolicy, most_bytes: usize) -> Self {
        let state = match journal.pause {
            Some(_) => PauseState::Replaying(Replay::of(&journal)),
            None => PauseState::Running,
        };
        let bytes = journal.bytes();
        // A journal that another host has accepted can be replayed here too.
        Self { journal, bytes, most_bytes: most_bytes.max(bytes), state, policy, resumed_at: Duration::ZERO }
    }

    /// Adds the entries that another host has recorded since this cell paused, and begins to replay them.
    pub fn extend(&mut self, sequel: Journal) {
        let (calls_seen, steps_sent) = (self.journal.calls.len(), self.journal.steps.len());
        self.state = PauseState::Replaying(Replay { calls_seen, steps_sent, ..Replay::of(&sequel) });
        self.bytes += sequel.bytes();
        self.most_bytes = self.most_bytes.max(self.bytes);
        self.journal.calls.extend(sequel.calls);
        self.journal.steps.extend(sequel.steps);
        self.journal.facts.extend(sequel.facts);
        self.journal.releases.extend(sequel.releases);
        self.journal.loads.extend(sequel.loads);
        self.journal.finished_calls = self.journal.finished_calls.take().or(sequel.finished_calls);
        self.journal.saved_results.extend(sequel.saved_results);
    }

    /// During a replay, what became of a call that was in this state.
    pub fn replayed(&self, call: u64, state: CallState) -> Option<Repeated> {
        let PauseState::Replaying(replay) = &self.state else { return None };
        let releases =
            replay.released.get(&call).filter(|_| state != CallState::Refused).map_or(&[][..], Vec::as_slice);
        let state = releases.last().map_or(state, |release| release.state);
        Some(Repeated {
            state,
            is_open: state != CallState::Refused && !replay.settled.contains(&call),
            was_approved: releases.iter().any(|release| release.is_approved),
            approves_rest: releases.iter().any(|release| release.rest_of_cell && release.is_approved),
            declines_rest: releases.iter().any(|release| release.rest_of_cell && !release.is_approved),
            reused: None,
        })
    }

    pub fn recording(&self) -> Box<Recording> {
        Box::new(Recording { origin: self.journal.origin.clone(), facts: self.journal.facts.clone() })
    }

    /// `None` once the journal has passed its limit. The cell keeps running, because it may not need to pause.
    pub fn journal(&self) -> Option<&Journal> {
        (self.bytes <= self.most_bytes).then_some(&self.journal)
    }

    pub fn held_bytes(&self) -> usize {
        self.journal().map_or(0, |_| self.bytes)
    }

    pub fn began(&self) -> Duration {
        self.journal.origin.began
    }

    pub fn is_replaying(&self) -> bool {
        matches!(self.state, PauseState::Replaying(_))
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

    pub fn record_load(&mut self, load: Load) {
        self.record(load.bytes(), |journal| journal.loads.push(load));
    }

    pub fn record_finished_calls(&mut self, json: Arc<str>) {
        self.record(json.len(), |journal| journal.finished_calls = Some(json));
    }

    pub fn record_step(&mut self, step: &Step) {
        self.record(step.bytes(), |journal| journal.steps.push(step.clone()));
    }

    pub fn record_saved_result(&mut self, call: u64, result: &CallResult) {
        self.record(ENTRY_BYTES + result.bytes(), |journal| journal.saved_results.push((call, result.clone())));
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
        let PauseState::Replaying(replay) = &mut self.state else { return Ok(None) };
        let made = self.journal.calls.get(replay.calls_seen).filter(|made| made.invocation == invocation);
        let made = made.ok_or_else(|| diverged(format_args!("call {call} is not the one that it made before")))?;
        replay.calls_seen += 1;
        Ok(self.replayed(call, made.state).map(|repeated| Repeated { reused: made.reused, ..repeated }))
    }

    /// The next steps to replay. When there are none, the replay is over.
    pub fn next_batch(&mut self) -> Result<Vec<Step>, Failure> {
        let PauseState::Replaying(replay) = &mut self.state else { return Ok(Vec::new()) };
        let mut bytes = 0;
        let fits = |step: &&Step| {
            let has_room = bytes < BATCH_BYTES;
            bytes += step.bytes();
            has_room
        };
        let batch: Vec<_> = self.journal.steps[replay.steps_sent..].iter().take_while(fits).cloned().collect();
        replay.steps_sent += batch.len();
        if batch.is_empty() && replay.calls_seen < self.journal.calls.len() {
            return Err(diverged("it made fewer calls than before"));
        }
        Ok(batch)
    }

    fn record(&mut self, bytes: usize, add: impl FnOnce(&mut Journal)) {
        if self.is_replaying() {
            // The replay still needs the entries.
            self.most_bytes = self.most_bytes.saturating_add(bytes);
        }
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
