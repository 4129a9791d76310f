//! The calls that a script has made. A failure lists them, so that the model does not repeat them.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt::Write,
};

use cellhost_frames::{CallResult, NOT_CALLED, OUTCOME_UNKNOWN};

use crate::plumbing::json;

/// The first and the last calls are listed, this many of each.
const LISTED: usize = 10;
const COUNTED_TOOLS: usize = 10;
const INPUT_BYTES: usize = 100;
const NO_RESULT: &str = "no result; it may have taken effect";

#[derive(Debug, Default)]
pub struct Recap {
    listed: VecDeque<Entry>,
    /// How many calls lie between the first and the last, by tool.
    unlisted: BTreeMap<usize, u64>,
    latest_promise: Option<u64>,
    /// A replay sends results before the script has repeated their calls. `None` stands for a call that was not sent.
    foreseen: BTreeMap<u64, Option<&'static str>>,
}

#[derive(Debug)]
struct Entry {
    promise: u64,
    tool: usize,
    input: String,
    fate: &'static str,
}

impl Recap {
    pub fn called(&mut self, promise: u64, tool: usize, input: &str) {
        self.latest_promise = self.latest_promise.max(Some(promise));
        let Some(fate) = self.foreseen.remove(&promise).unwrap_or(Some(NO_RESULT)) else { return };
        if self.listed.len() == 2 * LISTED
            && let Some(entry) = self.listed.remove(LISTED)
        {
            *self.unlisted.entry(entry.tool).or_default() += 1;
        }
        let start = &input[..input.floor_char_boundary(INPUT_BYTES)];
        let input = [start, if start.len() < input.len() { "…" } else { "" }].concat();
        self.listed.push_back(Entry { promise, tool, input, fate });
    }

    /// A call that was never sent has changed nothing.
    pub fn forget(&mut self, promise: u64) {
        self.listed.retain(|entry| entry.promise != promise);
    }

    pub fn settled(&mut self, promise: u64, result: &CallResult) {
        let fate = fate_of(result);
        if Some(promise) > self.latest_promise {
            self.foreseen.insert(promise, fate);
        } else if let Some(fate) = fate {
            self.listed.iter_mut().filter(|entry| entry.promise == promise).for_each(|entry| entry.state = fate);
        } else {
            self.forget(promise);
        }
    }

    /// `names` has one tool a line. The text is empty if no call was made.
    pub fn describe(&self, names: &str) -> String {
        let (mut text, names) = (String::new(), names.lines().collect::<Vec<_>>());
        let name = |tool: usize| names.get(tool).copied().unwrap_or_default();
        for (index, Entry { tool, input, fate, .. }) in self.listed.iter().enumerate() {
            if index == 0 {
                text += "\nThese calls had been made. Do not repeat those that have changed something:";
            }
            // Writing to a string cannot fail.
            if index == LISTED && !self.unlisted.is_empty() {
                let counts = self.unlisted.iter().take(COUNTED_TOOLS);
                let counts: Vec<_> = counts.map(|(&tool, count)| format!("tools.{} ({count})", name(tool))).collect();
                _ = write!(text, "\n- …and {} more: {}", self.unlisted.values().sum::<u64>(), counts.join(", "));
            }
            _ = write!(text, "\n- tools.{}({input}): {fate}", name(*tool));
        }
        text
    }
}

/// `None` if the call was never sent.
fn fate_of(result: &CallResult) -> Option<&'static str> {
    match result {
        CallResult::Error(message) | CallResult::DetailedError { message, .. } => {
            let is_unknown = message.starts_with(OUTCOME_UNKNOWN)
                || message.starts_with("the call was cancelled")
                || message.ends_with("may have had its effect");
            (!message.starts_with(NOT_CALLED)).then_some(if is_unknown { NO_RESULT } else { "failed" })
        }
        CallResult::McpJson(result) if json::is_mcp_failure(result) => Some("failed"),
        CallResult::Json(_) | CallResult::McpJson(_) => Some("succeeded"),
        CallResult::TooManyPending => None,
    }
}
