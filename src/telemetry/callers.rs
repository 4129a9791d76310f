//! The metrics of turns by caller. Callers choose the names of their tools, so the number of series has a bound.

use std::{collections::HashSet, sync::LazyLock};

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

const NAMED_CALLERS: usize = 256;
const NAMED_TOOLS_PER_CALLER: usize = 32;
const LABEL_CHARACTERS: usize = 128;
/// Stands for the callers and the tools beyond those bounds.
const OTHER: &str = "(other)";

type Counters = Family<Vec<(&'static str, String)>, Counter>;

#[derive(Default)]
struct ByCaller {
    turns: Counters,
    tokens: Counters,
    calls: Counters,
    /// The tools that have been named, by the callers that have been named.
    named: Mutex<std::collections::HashMap<String, HashSet<String>>>,
}

static BY_CALLER: LazyLock<ByCaller> = LazyLock::new(ByCaller::default);

pub(super) fn register(registry: &mut Registry) {
    let ByCaller { turns, tokens, calls, .. } = &*BY_CALLER;
    registry.register("caller_turns", "Turns that have ended, by caller and outcome", turns.clone());
    registry.register("caller_tokens", "Tokens that turns have used, by caller and kind", tokens.clone());
    registry.register("caller_turn_calls", "Tool calls of turns, by caller, tool and outcome", calls.clone());
}

pub fn count_callers_turn(caller: &str, outcome: &str) {
    BY_CALLER.turns.get_or_create(&BY_CALLER.labels(caller, None, ("outcome", outcome))).inc();
}

pub fn count_callers_tokens(caller: &str, kind: &str, tokens: u64) {
    BY_CALLER.tokens.get_or_create(&BY_CALLER.labels(caller, None, ("kind", kind))).inc_by(tokens);
}

pub fn count_callers_call(caller: &str, tool: &str, outcome: &str) {
    BY_CALLER.calls.get_or_create(&BY_CALLER.labels(caller, Some(tool), ("outcome", outcome))).inc();
}

impl ByCaller {
    fn labels(&self, caller: &str, tool: Option<&str>, last: (&'static str, &str)) -> Vec<(&'static str, String)> {
        let (mut named, caller) = (self.named.lock(), label(caller));
        let caller = if named.len() < NAMED_CALLERS || named.contains_key(&caller) { caller } else { OTHER.into() };
        let tools = named.entry(caller.clone()).or_default();
        let tool = tool.map(label).map(|tool| {
            let has_room = tools.len() < NAMED_TOOLS_PER_CALLER || tools.contains(&tool);
            let tool = if has_room { tool } else { OTHER.into() };
            tools.insert(tool.clone());
            ("tool", tool)
        });
        [("caller", caller)].into_iter().chain(tool).chain([(last.0, last.1.into())]).collect()
    }
}

/// The encoder writes a label's value as it is, so nothing in it may end the quotation or the line.
fn label(text: &str) -> String {
    let plain = |c: char| if matches!(c, '"' | '\\') || c.is_control() { '_' } else { c };
    text.chars().take(LABEL_CHARACTERS).map(plain).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_bounded_and_stay_text() {
        let metrics = ByCaller::default();
        let labels =
            |caller: usize, tool: usize| metrics.labels(&caller.to_string(), Some(&format!("\"{tool}\n")), ("", ""));
        let all: HashSet<_> = (0..300).flat_map(|caller| (0..40).map(move |tool| labels(caller, tool))).collect();
        assert_eq!(all.len(), (NAMED_CALLERS + 1) * (NAMED_TOOLS_PER_CALLER + 1));
        assert_eq!(labels(0, 1)[..2], [("caller", "0".into()), ("tool", "_1_".into())]);
    }
}
