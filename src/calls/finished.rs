//! The calls that a failed script has finished, and how the script that corrects it reuses them.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use cellhost_catalog::Tool;
use cellhost_frames::{CallError, CallResult, HttpHead, MIB};
use cellhost_sandbox::Held;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    call::Call,
    history::{CallHistory, CallStatus, MOST_KEPT, preview},
};
use crate::plumbing::json;

/// The most that a script's inputs and results may take together, if they are to be reused.
const RECORD_BYTES: usize = 16 * MIB;
/// More than an entry takes besides its input and result.
const ENTRY_BYTES: usize = 400;
const LISTED_WRITES: usize = 10;

/// Tells apart the credentials with which a call is sent.
pub type Credential = Option<[u8; 32]>;

/// Its JSON is stored, in the ledger and in journals.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FinishedCalls {
    calls: Vec<FinishedCall>,
    /// There were too many, and so there are none.
    is_cut: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct FinishedCall {
    /// A digest of the tool, the input and the credentials.
    key: String,
    /// As a note names it.
    shown: String,
    is_write: bool,
    /// `None` if the outcome is unknown.
    json: Option<String>,
    is_mcp: bool,
    /// Only for an API's answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    head: Option<Box<HttpHead>>,
}

impl FinishedCalls {
    /// Text that cannot be read counts as a record that is not whole.
    pub fn from_json(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_else(|_| Self::cut())
    }

    pub fn cut() -> Self {
        Self { calls: Vec::new(), is_cut: true }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn bytes(&self) -> usize {
        let result_bytes = |call: &FinishedCall| {
            call.json.as_ref().map_or(0, String::len) + call.head.as_deref().map_or(0, HttpHead::bytes)
        };
        self.calls.iter().map(|call| ENTRY_BYTES + result_bytes(call)).sum()
    }

    pub fn is_whole(&self) -> bool {
        !self.is_cut
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty() && !self.is_cut
    }

    pub fn has_writes(&self) -> bool {
        self.calls.iter().any(|call| call.is_write)
    }

    pub fn append(&mut self, later: Self) {
        self.calls.extend(later.calls);
        self.is_cut |= later.is_cut || self.bytes() > RECORD_BYTES;
        if self.is_cut {
            self.calls = Vec::new();
        }
    }
}

fn key_of(tool: &Tool, input: Option<&str>, credential: Credential) -> String {
    let hash = Sha256::new_with_prefix(json::digest(input.unwrap_or("{}")));
    hex::encode(hash.chain_update(credential.unwrap_or_default()).chain_update(tool.listed_name()).finalize())
}

/// The calls of a running script, in case it fails. Its keys are the numbers by which the cell's process knows them.
#[derive(Debug, Default)]
pub struct CallLog {
    calls: BTreeMap<u64, LoggedCall>,
    /// A replay sends results before the script has repeated their calls.
    results: BTreeMap<u64, CallResult>,
    /// The inputs have charges of their own.
    input_bytes: usize,
    held_bytes: usize,
    is_cut: bool,
}

#[derive(Debug)]
struct LoggedCall {
    tool: Arc<Tool>,
    /// The tool's place in the catalog.
    place: usize,
    input: Option<Arc<Held<String>>>,
    credential: Credential,
    is_write: bool,
}

impl CallLog {
    pub fn memory_bytes(&self) -> usize {
        self.held_bytes
    }

    pub fn add_call(&mut self, promise: u64, place: usize, call: &Call, credential: Credential) {
        self.input_bytes += call.input_bytes();
        if self.has_room_for(ENTRY_BYTES) {
            let (tool, input, is_write) = (call.tool.clone(), call.input.clone(), !call.marks.read_only);
            self.calls.insert(promise, LoggedCall { tool, place, input, credential, is_write });
        }
    }

    pub fn add_result(&mut self, promise: u64, result: &CallResult) {
        if !matches!(result, CallResult::Failed(_)) && self.has_room_for(result.bytes()) {
            self.results.insert(promise, result.clone());
        }
    }

    fn has_room_for(&mut self, bytes: usize) -> bool {
        self.held_bytes += bytes;
        if self.is_cut || self.held_bytes + self.input_bytes > RECORD_BYTES || self.calls.len() > MOST_KEPT {
            *self = Self { is_cut: true, ..Self::default() };
        }
        !self.is_cut
    }

    /// `names` has one tool a line.
    pub fn finish(mut self, history: &CallHistory, names: &str) -> FinishedCalls {
        let (names, mut calls) = (Vec::from_iter(names.lines()), Vec::new());
        for (promise, LoggedCall { tool, place, input, credential, is_write }) in self.calls {
            let (json, is_mcp, head) = match (history.status(promise), self.results.remove(&promise)) {
                (Some(CallStatus::Succeeded), Some(CallResult::Json(json))) => (Some(json), false, None),
                (Some(CallStatus::Succeeded), Some(CallResult::McpJson(json))) => (Some(json), true, None),
                (Some(CallStatus::Succeeded), Some(CallResult::Http(json, head))) => (Some(json), false, Some(head)),
                (Some(CallStatus::Failed | CallStatus::NotSent), _) => continue,
                // A read is simply made again.
                _ if !is_write => continue,
                _ => (None, false, None),
            };
            let input = input.as_ref().map(|input| input.as_str());
            let shown = format!("tools.{}({})", names.get(place).unwrap_or(&""), preview(input.unwrap_or_default()));
            calls.push(FinishedCall { key: key_of(&tool, input, credential), shown, is_write, json, is_mcp, head });
        }
        FinishedCalls { calls, is_cut: self.is_cut }
    }
}

/// The finished calls that a script has asked to reuse.
#[derive(Debug)]
pub struct Reuse {
    record: FinishedCalls,
    pub memory_bytes: usize,
    /// By key, the places in the record that no call has taken yet.
    unused: HashMap<String, VecDeque<usize>>,
    /// The script has made a write that the record lacks.
    has_written: bool,
    /// A read that was reused after that.
    stale_read: Option<usize>,
}

impl Reuse {
    pub fn new(record: FinishedCalls) -> Self {
        let mut unused = HashMap::<_, VecDeque<_>>::new();
        for (place, call) in record.calls.iter().enumerate() {
            unused.entry(call.key.clone()).or_default().push_back(place);
        }
        Self { memory_bytes: record.bytes(), record, unused, has_written: false, stale_read: None }
    }

    /// The place and the result of the earliest such call that has not been taken.
    pub fn take(&mut self, call: &Call, credential: Credential) -> Option<(usize, CallResult)> {
        let place = self.unused.get_mut(&key_of(&call.tool, call.input(), credential)).and_then(VecDeque::pop_front);
        self.has_written |= place.is_none() && !call.marks.read_only;
        let place = place?;
        let FinishedCall { json, is_mcp, is_write, head, .. } = self.record.calls.get(place)?;
        if self.has_written && !is_write {
            self.stale_read.get_or_insert(place);
        }
        let result = match (json.clone(), head.clone()) {
            (Some(json), Some(head)) => CallResult::Http(json, head),
            (Some(json), None) if *is_mcp => CallResult::McpJson(json),
            (Some(json), None) => CallResult::Json(json),
            (None, _) => CallError::cut_off("an earlier script made this call, and got no result").into(),
        };
        Some((place, result))
    }

    /// For a call that is replayed, perhaps with other credentials.
    pub fn take_again(&mut self, place: usize) {
        if let Some(places) = self.record.calls.get(place).and_then(|call| self.unused.get_mut(&call.key)) {
            places.pop_front();
        }
    }

    pub fn note(&self) -> String {
        let mut unused: Vec<_> = self.unused.values().flatten().copied().collect();
        unused.sort_unstable();
        let (all, reused) = (self.record.calls.len(), self.record.calls.len() - unused.len());
        let mut note = format!("{reused} of {all} finished calls were reused, and not sent again.");
        if let Some(read) = self.stale_read.and_then(|place| self.record.calls.get(place)) {
            note += &format!(" {} got its earlier result, which does not show this script's new writes.", read.shown);
        }
        let writes: Vec<_> =
            unused.iter().filter_map(|place| self.record.calls.get(*place)).filter(|call| call.is_write).collect();
        if !writes.is_empty() {
            note += " The failed script had also made these writes, and this one made none with the same input and \
                     credentials. They have not been undone:";
            note.extend(writes.iter().take(LISTED_WRITES).map(|call| format!("\n- {}", call.shown)));
            note.extend(
                (writes.len() > LISTED_WRITES).then(|| format!("\n- …and {} more", writes.len() - LISTED_WRITES)),
            );
        }
        note
    }

    pub fn into_record(self) -> FinishedCalls {
        self.record
    }
}
