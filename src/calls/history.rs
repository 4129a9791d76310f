//! The calls that a script has made. A failure lists them, so that the model does not repeat them.

use std::{collections::BTreeMap, fmt::Write};

use cellhost_frames::{CallResult, Delivery};

use super::call::Call;
use crate::plumbing::json;

/// As many as a script may make by default. Beyond that, older calls are only counted.
pub(super) const MOST_KEPT: usize = 10_000;
/// A failure lists the first and the last calls, this many of each.
const LISTED: usize = 10;
const COUNTED_TOOLS: usize = 10;
const PREVIEW_BYTES: usize = 100;
/// More than an entry takes in memory.
const ENTRY_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStatus {
    NotSent,
    /// It was sent, and has no result.
    Unknown,
    Failed,
    Succeeded,
}

#[derive(Clone, Debug)]
pub struct CallRecord {
    /// It lacks its input if there was no room for that.
    pub call: Call,
    pub status: CallStatus,
}

/// Its keys are the numbers by which the cell's process knows the calls.
#[derive(Debug, Default)]
pub struct CallHistory {
    entries: BTreeMap<u64, Box<Entry>>,
    /// By tool, the calls that were sent and are no longer among the entries.
    counted: BTreeMap<usize, u64>,
    /// A replay sends results before the script has repeated their calls.
    early_results: BTreeMap<u64, CallStatus>,
    /// How much more of whole inputs may be kept.
    input_room: usize,
}

#[derive(Debug)]
struct Entry {
    record: CallRecord,
    /// The tool's place in the catalog.
    tool: usize,
    preview: String,
}

impl CallStatus {
    pub fn of(result: &CallResult) -> Self {
        match result {
            CallResult::Failed(error) => match error.delivery {
                Delivery::NotSent => Self::NotSent,
                Delivery::Unknown => Self::Unknown,
                Delivery::Failed => Self::Failed,
            },
            CallResult::McpJson(result) if json::is_mcp_failure(result) => Self::Failed,
            CallResult::Json(_) | CallResult::McpJson(_) | CallResult::Http(..) => Self::Succeeded,
        }
    }
}

impl CallHistory {
    pub fn new(input_room: usize) -> Self {
        Self { input_room, ..Self::default() }
    }

    /// The inputs that it keeps have charges of their own.
    pub fn memory_bytes(&self) -> usize {
        self.entries.len() * ENTRY_BYTES
    }

    /// Adds a call that has not been sent yet.
    pub fn add(&mut self, promise: u64, tool: usize, call: &Call) {
        if self.entries.len() == MOST_KEPT
            && let Some(old) = self.entries.keys().nth(LISTED).copied().and_then(|old| self.entries.remove(&old))
            && old.record.status != CallStatus::NotSent
        {
            *self.counted.entry(old.tool).or_default() += 1;
        }
        let input = call.input().unwrap_or_default();
        let preview = preview(input);
        let mut call =
            Call { span: Default::default(), is_repeated: false, undeclared_keys: Vec::new(), ..call.clone() };
        match self.input_room.checked_sub(input.len()) {
            Some(left) => self.input_room = left,
            None => call.input = None,
        }
        let status = self.early_results.remove(&promise).unwrap_or(CallStatus::NotSent);
        self.entries.insert(promise, Box::new(Entry { record: CallRecord { call, status }, tool, preview }));
    }

    pub fn set_status(&mut self, promise: u64, status: CallStatus) {
        if let Some(entry) = self.entries.get_mut(&promise) {
            entry.record.status = status;
        } else if promise > self.latest_promise() {
            self.early_results.insert(promise, status);
        }
    }

    pub fn status(&self, promise: u64) -> Option<CallStatus> {
        Some(self.entries.get(&promise)?.record.status)
    }

    pub fn latest_promise(&self) -> u64 {
        self.entries.last_key_value().map_or(0, |(promise, _)| *promise)
    }

    pub fn records(&self) -> Vec<CallRecord> {
        self.entries.values().map(|entry| entry.record.clone()).collect()
    }

    /// The calls that may have had an effect, in the words that end a failure's message. `names` has one tool a line.
    pub fn describe(&self, names: &str) -> String {
        let sent = self.entries.values().filter(|entry| entry.record.status != CallStatus::NotSent);
        let sent: Vec<_> = sent.collect();
        if sent.is_empty() {
            return String::new();
        }
        let names: Vec<_> = names.lines().collect();
        let name = |tool: usize| names.get(tool).copied().unwrap_or_default();
        let (first, rest) = sent.split_at(sent.len().min(LISTED));
        let (middle, last) = rest.split_at(rest.len().saturating_sub(LISTED));
        let (mut counted, mut unsuccessful) = (self.counted.clone(), Vec::new());
        for entry in middle {
            *counted.entry(entry.tool).or_default() += 1;
            if entry.record.status != CallStatus::Succeeded {
                unsuccessful.push(entry);
            }
        }
        unsuccessful.sort_by_key(|entry| entry.record.status != CallStatus::Unknown);

        let mut text = String::from("\nThese calls had been made. Do not repeat those that have changed something:");
        let line = |entry: &Entry| {
            let status = match entry.record.status {
                CallStatus::Succeeded => "succeeded",
                CallStatus::Failed => "failed",
                CallStatus::Unknown | CallStatus::NotSent => "no result; it may have taken effect",
            };
            format!("\n- tools.{}({}): {status}", name(entry.tool), entry.preview)
        };
        text.extend(first.iter().map(|entry| line(entry)));
        if !counted.is_empty() {
            let counts = counted.iter().take(COUNTED_TOOLS);
            let counts: Vec<_> = counts.map(|(&tool, count)| format!("tools.{} ({count})", name(tool))).collect();
            // Writing to a string cannot fail.
            _ = write!(text, "\n- …and {} more: {}", counted.values().sum::<u64>(), counts.join(", "));
        }
        if !unsuccessful.is_empty() {
            _ = write!(text, ", of which {} did not succeed, such as:", unsuccessful.len());
            text.extend(unsuccessful.iter().take(LISTED).map(|entry| line(entry).replacen('\n', "\n  ", 1)));
        }
        text.extend(last.iter().map(|entry| line(entry)));
        text
    }
}

/// The start of an input, for a list of calls.
pub(super) fn preview(input: &str) -> String {
    let start = &input[..input.floor_char_boundary(PREVIEW_BYTES)];
    [start, if start.len() < input.len() { "…" } else { "" }].concat()
}
