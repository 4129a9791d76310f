//! The lines of a rollout.

use cellhost_sandbox::Charge;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use uuid::Uuid;

use super::error::{HistoryError, UNKNOWN_FORM};
use crate::ledger::turns::Thread;

/// The file itself, and a copy or a transcript of it.
pub const COPIES_IN_MEMORY: usize = 3;

pub struct Rollout {
    pub(super) thread: Thread,
    pub(super) text: String,
    pub(super) charge: Charge,
}

#[derive(Deserialize)]
pub struct Envelope<'a> {
    #[serde(default)]
    pub timestamp: &'a str,
    #[serde(borrow)]
    pub ordinal: Option<&'a RawValue>,
    pub r#type: &'a str,
    #[serde(borrow)]
    pub payload: &'a RawValue,
}

/// The few fields that tell what a payload is. A payload in which one has another type has none.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Head<'a> {
    pub r#type: &'a str,
    pub role: &'a str,
    pub turn_id: Option<&'a str>,
    #[serde(borrow)]
    pub item: Option<&'a RawValue>,
}

pub struct Line<'a> {
    pub text: &'a str,
    pub envelope: Envelope<'a>,
    pub head: Head<'a>,
}

impl Line<'_> {
    pub fn is_event(&self, name: &str) -> bool {
        self.envelope.r#type == "event_msg" && self.head.r#type == name
    }

    pub fn starts_turn(&self) -> bool {
        self.is_event("task_started") || self.is_event("turn_started")
    }

    pub fn ends_turn(&self) -> bool {
        ["task_complete", "turn_complete", "turn_aborted"].into_iter().any(|name| self.is_event(name))
    }

    /// For a user's message, the id of the request that brought it.
    pub fn client_id(&self) -> Option<Uuid> {
        #[derive(Deserialize)]
        struct Message<'a> {
            client_id: &'a str,
        }
        let item = self.head.item.filter(|_| self.is_event("item_completed"))?;
        serde_json::from_str::<Message<'_>>(item.get()).ok()?.client_id.parse().ok()
    }
}

/// Leaves out a line that is still being written or that a crash has torn, as Codex does.
pub(super) fn lines(text: &str) -> impl Iterator<Item = Line<'_>> {
    text.split_inclusive('\n').filter(|text| text.ends_with('\n')).filter_map(|text| {
        let envelope: Envelope<'_> = serde_json::from_str(text).ok()?;
        let head = serde_json::from_str(envelope.payload.get()).unwrap_or_default();
        Some(Line { text, envelope, head })
    })
}

/// The first line's payload, which describes the thread.
pub(super) fn description(text: &str) -> Option<Value> {
    let first = lines(text).next().filter(|line| line.envelope.r#type == "session_meta")?;
    serde_json::from_str(first.envelope.payload.get()).ok().filter(Value::is_object)
}

impl Rollout {
    pub fn new(thread: Thread, bytes: Vec<u8>, charge: Charge) -> Self {
        // A line that is torn may end in the middle of a character.
        let text =
            String::from_utf8(bytes).unwrap_or_else(|torn| String::from_utf8_lossy(torn.as_bytes()).into_owned());
        Self { thread, text, charge }
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.text.into_bytes()
    }

    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        lines(&self.text)
    }

    pub fn provider(&self) -> String {
        description(&self.text)
            .and_then(|description| description["model_provider"].as_str().map(Into::into))
            .unwrap_or_default()
    }

    /// The tools that the thread was given.
    pub fn tools(&self) -> Result<Vec<Value>, HistoryError> {
        let mut description = description(&self.text).ok_or(UNKNOWN_FORM)?;
        Ok(if let Value::Array(tools) = description["dynamic_tools"].take() { tools } else { Vec::new() })
    }
}

/// Content is a string, or a list of strings or of parts.
pub fn texts(content: &Value) -> Vec<&str> {
    let parts = content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice);
    parts.iter().filter_map(|part| part.as_str().or(part["text"].as_str())).collect()
}
