//! What the ledger holds of a turn that has ended.

use std::{
    collections::BTreeMap,
    time::{Duration, UNIX_EPOCH},
};

use cellhost_frames::{MIB, text::abridge};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{
    events::{Event, TurnResult},
    next_call::NextCall,
};
use crate::rollout::{ItemKind, TranscriptItem, tool_name};

/// An ending has one of these texts in it if the history may lack some of its turn.
pub const INCOMPLETE: [&str; 2] = [r#""outcome_unknown":true"#, r#""in_flight":"#];
const CALL: &str = "dynamicToolCall";
/// Codex had not yet given the call an id.
const NEXT_CALL_ID: &str = "next-call";
const NOT_ACTIONS: [&str; 4] = ["agentMessage", "plan", "reasoning", "userMessage"];
const NO_RESULT: &str = "the turn ended before this had a result, so it may have taken effect";
const INPUT_BYTES: usize = 64 << 10;
const KEPT_BYTES: usize = 4 * MIB;

#[derive(Serialize, Deserialize)]
pub struct Ending {
    pub result: TurnResult,
    /// What was under way when the turn ended. Codex's history has only what was finished.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub in_flight: Vec<TranscriptItem>,
    /// How often a turn that was cut off had called each tool. A script's calls are not in what the model sees.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub calls: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Action<'a> {
    namespace: Option<String>,
    tool: String,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
    started_at_ms: Option<u64>,
}

impl Ending {
    pub fn new<'a>(result: TurnResult, events: impl IntoIterator<Item = &'a Event>) -> Self {
        let (mut open, mut calls) = (IndexMap::new(), BTreeMap::new());
        let is_cut_off = result.is_in_doubt();
        for event in events {
            match event {
                Event::Item { id, completed: true, .. } => _ = open.swap_remove(id),
                Event::Item { id, kind, json, .. } if kind == CALL => {
                    if is_cut_off {
                        *calls.entry(unfinished(id, kind, json).tool).or_default() += 1;
                    }
                    open.insert(id, (kind, json));
                }
                Event::Item { id, kind, json, .. } if is_cut_off && !NOT_ACTIONS.contains(&&**kind) => {
                    open.insert(id, (kind, json));
                }
                _ => {}
            }
        }
        let mut in_flight = Vec::from_iter(open.into_iter().map(|(id, (kind, json))| unfinished(id, kind, json)));
        let mut bytes = 0;
        in_flight.sort_by_key(|item| item.began);
        for item in &mut in_flight {
            bytes += item.input.len() + item.json.len();
            if bytes > KEPT_BYTES {
                (item.input, item.json) = Default::default();
            }
        }
        Self { result, in_flight, calls }
    }

    /// Adds a call that was saved ahead of its arrival, unless one of the later events is its item.
    pub fn add_next_call(&mut self, call: NextCall, events: &[(u64, Event)]) {
        let is_its_item = |(sequence, event): &(u64, Event)| {
            let Event::Item { kind, json, .. } = event else { return false };
            let Action { namespace, tool, arguments, .. } = serde_json::from_str(json).unwrap_or_default();
            let input = arguments.map(RawValue::get).unwrap_or_default();
            *sequence > call.after && kind == CALL && call.is(&(namespace.unwrap_or_default(), tool), input)
        };
        let mut begun = events.iter().filter(|(_, event)| matches!(event, Event::Item { completed: false, .. }));
        if begun.any(is_its_item) {
            return;
        }
        let tool = tool_name(&call.name.0, &call.name.1);
        *self.calls.entry(tool.clone()).or_default() += 1;
        let (kind, input, error) = (ItemKind::ToolCall, call.input, NO_RESULT.into());
        self.in_flight.push(TranscriptItem { id: NEXT_CALL_ID.into(), kind, tool, input, error, ..Default::default() });
    }
}

fn unfinished(id: &str, kind: &str, json: &str) -> TranscriptItem {
    let action: Action<'_> = serde_json::from_str(json).unwrap_or_default();
    let began = action.started_at_ms.and_then(|ms| UNIX_EPOCH.checked_add(Duration::from_millis(ms)));
    let item = TranscriptItem { id: id.into(), began, error: NO_RESULT.into(), ..Default::default() };
    if kind != CALL {
        return TranscriptItem { json: abridge(json.into(), INPUT_BYTES, "…"), ..item };
    }
    let tool = tool_name(&action.namespace.unwrap_or_default(), &action.tool);
    let input = abridge(action.arguments.map(RawValue::get).unwrap_or_default().into(), INPUT_BYTES, "…");
    TranscriptItem { kind: ItemKind::ToolCall, tool, input, ..item }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::{ErrorKind, Status, TurnError};

    #[test]
    fn a_call_that_was_saved_ahead_is_in_flight_once() {
        let json = r#"{"namespace":"shop","tool":"pay","arguments":{"cents":5}}"#;
        let events = [(7, Event::Item { id: "c".into(), kind: CALL.into(), completed: false, json: json.into() })];
        for (after, input, count) in [(6, r#"{"cents": 5}"#, 1), (7, r#"{"cents":5}"#, 2), (6, r#"{"cents":6}"#, 2)] {
            let lost = TurnResult::bare(Status::Failed(TurnError::unknown(ErrorKind::LinkLost, "")));
            let mut ending = Ending::new(lost, [&events[0].1]);
            ending.add_next_call(NextCall::new(("shop".into(), "pay".into()), input, after).unwrap(), &events);
            assert_eq!((ending.in_flight.len(), ending.calls["shop__pay"]), (count, count as u64));
        }
    }
}
