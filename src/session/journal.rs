//! A record of every input that a cell received. Any host can rebuild the cell by replaying it.

use std::{sync::Arc, time::Duration};

use cellhost_catalog::Tool;
use cellhost_frames::{CallResult, Fact, Input, Origin};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::calls::CallState;

/// The fixed size that an entry counts for, in addition to its text. It is more than the entry takes in memory.
pub const ENTRY_BYTES: usize = 128;

#[derive(Clone, Debug)]
pub struct Journal {
    pub run: Uuid,
    pub origin: Origin,
    /// The calls that the script has made. The process numbers them from 1.
    pub calls: Vec<MadeCall>,
    pub steps: Vec<Step>,
    pub facts: Vec<Fact>,
    pub releases: Vec<Release>,
    pub loads: Vec<Load>,
    /// The JSON of the calls that the script has asked to reuse.
    pub finished_calls: Option<Arc<str>>,
    /// The results that the script did not get at once, because it had no process or they were held for approved calls.
    /// It has got those that are also among the steps.
    pub saved_results: Vec<(u64, CallResult)>,
    /// Set in a journal that must be replayed. A run that was cut off before its first commit has none.
    pub pause: Option<Pause>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Pause {
    /// The time since 1970.
    pub at: Duration,
    pub was_suspended: bool,
}

/// A call has moved on from the state in which it was made.
#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub call: u64,
    pub state: CallState,
    pub is_approved: bool,
    pub rest_of_cell: bool,
}

/// What a key gave that is not in the store that the cell began with: one of a named session, or of a cut output.
#[derive(Clone, Debug)]
pub struct Load {
    pub key: Arc<str>,
    pub json: Option<Arc<str>>,
}

impl Load {
    pub(super) fn bytes(&self) -> usize {
        2 * ENTRY_BYTES + self.key.len() + self.json.as_deref().map_or(0, str::len)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MadeCall {
    pub invocation: Uuid,
    /// As of the moment when the script made the call.
    pub state: CallState,
    /// The place of the finished call whose result it got. It then counts as refused, since it was never sent.
    pub reused: Option<usize>,
}

#[derive(Clone, Debug)]
pub enum Step {
    Settle { call: u64, result: CallResult },
    Wake { timer: u64 },
    Hold { time: Duration },
}

impl Step {
    pub(super) fn bytes(&self) -> usize {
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
        let (calls, steps, facts, releases, loads, saved_results) = Default::default();
        Self { run, origin, calls, steps, facts, releases, loads, finished_calls: None, saved_results, pause: None }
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

    pub fn bytes(&self) -> usize {
        let steps = self.steps.iter().map(Step::bytes);
        let facts = self.facts.iter().map(fact_bytes);
        let loads = self.loads.iter().map(Load::bytes);
        let saved = self.saved_results.iter().map(|(_, result)| ENTRY_BYTES + result.bytes());
        let fixed = (self.calls.len() + self.releases.len()) * ENTRY_BYTES;
        steps.chain(facts).chain(loads).chain(saved).sum::<usize>()
            + fixed
            + self.finished_calls.as_deref().map_or(0, str::len)
    }
}

pub(super) fn fact_bytes(fact: &Fact) -> usize {
    ENTRY_BYTES + fact.bytes()
}
