//! Copies a thread's history under a new thread id.

use std::time::{SystemTime, UNIX_EPOCH};

use cellhost_sandbox::Charge;
use serde_json::{Value, json, value::RawValue};
use uuid::Uuid;

use super::{
    error::{HistoryError, UNKNOWN_FORM},
    lines::{Line, Rollout, description, lines},
};
use crate::{admission::Refusal, ledger::turns::Thread, plumbing::heavy};

/// How the copy differs from the original.
pub enum Edits<'a> {
    /// The same conversation. Codex refuses to give a thread another provider, but goes by what its file says.
    Move { provider: &'a str },
    /// A conversation of its own, which ends with this turn, if one is given.
    Fork { last_turn: Option<Uuid> },
    /// The same conversation with other tools. It forgets what the model was told of its earlier settings, so Codex
    /// tells the model the new ones at the next turn.
    Change { tools: &'a [Value], folder: &'a str, provider: &'a str },
}

pub struct Copy {
    pub thread: Thread,
    /// Codex's id of the last turn in the copy.
    pub last_turn: Option<String>,
    pub text: String,
    _charge: Charge,
}

impl Rollout {
    pub fn copy(self, edits: &Edits<'_>) -> Result<Copy, HistoryError> {
        let (Thread { id: old, path }, id) = (&self.thread, new_thread_id());
        let path = Some(path.replace(old, &id)).filter(|new| new != path).ok_or(UNKNOWN_FORM)?;
        let (text, last_turn) = heavy::run(self.text.len(), || rewrite(&self.text, (old, &id), edits))?;
        Ok(Copy { thread: Thread { id, path }, last_turn, text, _charge: self.charge })
    }
}

/// Like Codex's own ids, it sorts after those of earlier threads.
fn new_thread_id() -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
    let random = Uuid::new_v4().into_bytes();
    uuid::Builder::from_unix_timestamp_millis(now, &std::array::from_fn(|index| random[index])).into_uuid().to_string()
}

/// Returns the new text, and Codex's id of its last turn.
fn rewrite(
    original: &str,
    (old, new): (&str, &str),
    edits: &Edits<'_>,
) -> Result<(String, Option<String>), HistoryError> {
    let mut description = description(original).ok_or(UNKNOWN_FORM)?;
    // A thread that Codex has forked or reverted keeps its earlier turns in another file.
    if !description["history_base"].is_null() {
        return Err(HistoryError::Unusable(
            "refers to another file, because it was forked or reverted in Codex itself",
        ));
    }
    edit_description(&mut description, new, edits);
    let wanted = if let Edits::Fork { last_turn } = edits { *last_turn } else { None };
    let (mut text, mut ordinal, mut last_turn) = (String::with_capacity(original.len()), 0, None);
    let mut has_wanted = false;
    for line in lines(original) {
        if line.starts_turn() {
            if has_wanted {
                break;
            }
            last_turn = line.head.turn_id.map(String::from);
        }
        has_wanted |= wanted.is_some() && line.client_id() == wanted;
        let payload = match (edits, line.envelope.r#type) {
            _ if ordinal == 0 => Some(description.to_string()),
            (Edits::Change { .. }, _) if tells_of_settings(&line) => continue,
            (Edits::Change { tools, .. }, "compacted") => Some(edit_checkpoint(line.envelope.payload, tools)?),
            _ => None,
        };
        let edited = splice(&line, ordinal, payload.as_deref());
        // Quotes inside a string are escaped, so an id that a prompt merely mentions stays as it is.
        text +=
            &if ordinal == 0 { edited } else { edited.replace(&format!("id\":\"{old}\""), &format!("id\":\"{new}\"")) };
        ordinal += 1;
    }
    if wanted.is_some() && !has_wanted {
        return Err(Refusal::Unknown("last_turn_id").into());
    }
    Ok((text, last_turn))
}

fn edit_description(description: &mut Value, id: &str, edits: &Edits<'_>) {
    description["id"] = id.into();
    match edits {
        Edits::Move { provider } => description["model_provider"] = (*provider).into(),
        Edits::Fork { .. } => {
            // Codex gives the provider this id as the key of its cache, so a conversation keeps its own.
            description["session_id"] = id.into();
            description["timestamp"] = humantime::format_rfc3339_millis(SystemTime::now()).to_string().into();
        }
        Edits::Change { tools, folder, provider } => {
            description["model_provider"] = (*provider).into();
            description["dynamic_tools"] = (*tools).into();
            // Codex would let a writable turn write to the roots that the thread began with.
            (description["cwd"], description["runtime_workspace_roots"]) = (json!(folder), json!([folder]));
            description.as_object_mut().map(|fields| fields.remove("base_instructions"));
        }
    }
}

/// Instructions and tool declarations all have the developer's role. The other lines record what the model was told.
fn tells_of_settings(line: &Line<'_>) -> bool {
    matches!(line.envelope.r#type, "turn_context" | "world_state")
        || line.envelope.r#type == "response_item" && line.head.role == "developer"
        || line.is_event("thread_settings_applied")
}

/// A compaction leaves a checkpoint, from which Codex loads the history and the tools without reading earlier lines.
fn edit_checkpoint(payload: &RawValue, tools: &[Value]) -> Result<String, HistoryError> {
    let mut checkpoint = serde_json::from_str(payload.get()).ok().filter(Value::is_object).ok_or(UNKNOWN_FORM)?;
    let history = checkpoint["replacement_history"].as_array().into_iter().flatten();
    let stays: Vec<_> = history.map(|item| item["role"] != "developer").collect();
    for list in ["replacement_history", "replacement_history_metadata"] {
        if let Some(Value::Array(entries)) = checkpoint.get_mut(list) {
            let mut stays = stays.iter();
            entries.retain(|_| stays.next() != Some(&false));
        }
    }
    if let Some(kept) = checkpoint.pointer_mut("/resume_metadata/dynamic_tools/tools") {
        *kept = tools.into();
    }
    Ok(checkpoint.to_string())
}

/// Replaces a line's number and perhaps its payload, and keeps every other byte.
fn splice(line: &Line<'_>, ordinal: u64, payload: Option<&str>) -> String {
    let (ordinal, mut text) = (ordinal.to_string(), line.text.to_owned());
    let start_of = |part: &RawValue| part.get().as_ptr().addr() - line.text.as_ptr().addr();
    let parts = [line.envelope.ordinal.map(|old| (old, &*ordinal)), payload.map(|new| (line.envelope.payload, new))];
    let mut parts: Vec<_> = parts.into_iter().flatten().collect();
    parts.sort_by_key(|(old, _)| std::cmp::Reverse(start_of(old)));
    for (old, new) in parts {
        text.replace_range(start_of(old)..start_of(old) + old.get().len(), new);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: Uuid = Uuid::from_u128(1);

    fn original() -> String {
        let message = |id: Uuid| json!({ "type": "item_completed", "thread_id": "OLD", "item": { "client_id": id.to_string(), "text": r#""id":"OLD""# } });
        let lines = [
            ("session_meta", json!({ "id": "OLD", "base_instructions": "old", "dynamic_tools": ["old"] })),
            ("event_msg", json!({ "type": "task_started", "turn_id": "A" })),
            ("response_item", json!({ "type": "message", "role": "developer" })),
            ("event_msg", message(FIRST)),
            ("event_msg", json!({ "type": "task_started", "turn_id": "B" })),
        ];
        let line = |(ordinal, (kind, payload))| {
            format!("{}\n", json!({ "ordinal": ordinal, "type": kind, "payload": payload }))
        };
        lines.into_iter().enumerate().map(line).collect::<String>() + r#"{"ordinal":5,"type":"torn"#
    }

    fn copied(edits: &Edits<'_>) -> (Vec<Value>, Option<String>) {
        let (text, last_turn) = rewrite(&original(), ("OLD", "NEW"), edits).unwrap();
        (text.lines().map(|line| serde_json::from_str(line).unwrap()).collect(), last_turn)
    }

    #[test]
    fn a_fork_ends_with_its_turn_and_names_only_itself() {
        let (lines, last_turn) = copied(&Edits::Fork { last_turn: Some(FIRST) });
        assert_eq!((lines.len(), last_turn.as_deref()), (4, Some("A")));
        assert_eq!([&lines[0]["payload"]["id"], &lines[3]["payload"]["thread_id"]], ["NEW", "NEW"]);
        assert_eq!(lines[3]["payload"]["item"]["text"], r#""id":"OLD""#);
        assert!(rewrite(&original(), ("OLD", "NEW"), &Edits::Fork { last_turn: Some(Uuid::nil()) }).is_err());
    }

    #[test]
    fn a_change_drops_the_old_instructions_and_leaves_no_gap() {
        let (lines, last_turn) = copied(&Edits::Change { tools: &[json!("new")], folder: "/", provider: "p" });
        assert_eq!(lines.iter().map(|line| line["ordinal"].as_u64().unwrap()).collect::<Vec<_>>(), [0, 1, 2, 3]);
        let description = &lines[0]["payload"];
        assert!(description["dynamic_tools"][0] == "new" && description["base_instructions"].is_null());
        assert_eq!(last_turn.as_deref(), Some("B"));
    }
}
