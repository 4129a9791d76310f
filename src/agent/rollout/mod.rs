//! A rollout: the file of JSON lines in which Codex keeps a thread's history.
//!
//! Codex's API cannot replace a thread's tools, cannot make a fork that outlives its source, and leaves scripts and
//! token counts out of history. For those, cellhost reads the file, and writes copies of it that Codex then loads.

mod copy;
mod file;
mod transcript;

use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use uuid::Uuid;

pub use self::{
    copy::{Copy, Edits},
    file::{Disk, Rollout},
    transcript::{ItemKind, TranscriptItem},
};
use super::tools::Tools;

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(default)]
    timestamp: &'a str,
    #[serde(borrow)]
    ordinal: Option<&'a RawValue>,
    r#type: &'a str,
    #[serde(borrow)]
    payload: &'a RawValue,
}

/// The few fields that tell what a payload is. A payload in which one has another type has none.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Head<'a> {
    r#type: &'a str,
    role: &'a str,
    turn_id: Option<&'a str>,
    #[serde(borrow)]
    item: Option<&'a RawValue>,
}

struct Line<'a> {
    text: &'a str,
    envelope: Envelope<'a>,
    head: Head<'a>,
}

impl Line<'_> {
    fn is_event(&self, name: &str) -> bool {
        self.envelope.r#type == "event_msg" && self.head.r#type == name
    }

    fn starts_turn(&self) -> bool {
        self.is_event("task_started") || self.is_event("turn_started")
    }

    fn ends_turn(&self) -> bool {
        ["task_complete", "turn_complete", "turn_aborted"].into_iter().any(|name| self.is_event(name))
    }

    /// For a user's message, the id of the request that brought it.
    fn client_id(&self) -> Option<Uuid> {
        #[derive(Deserialize)]
        struct Message<'a> {
            client_id: &'a str,
        }
        let item = self.head.item.filter(|_| self.is_event("item_completed"))?;
        serde_json::from_str::<Message<'_>>(item.get()).ok()?.client_id.parse().ok()
    }
}

/// Leaves out a line that is still being written or that a crash has torn, as Codex does.
fn lines(text: &str) -> impl Iterator<Item = Line<'_>> {
    text.split_inclusive('\n').filter(|text| text.ends_with('\n')).filter_map(|text| {
        let envelope: Envelope<'_> = serde_json::from_str(text).ok()?;
        let head = serde_json::from_str(envelope.payload.get()).unwrap_or_default();
        Some(Line { text, envelope, head })
    })
}

/// The first line's payload, which describes the thread.
fn description(text: &str) -> Option<Value> {
    let first = lines(text).next().filter(|line| line.envelope.r#type == "session_meta")?;
    serde_json::from_str(first.envelope.payload.get()).ok().filter(Value::is_object)
}

impl Rollout {
    /// The tools that the thread was given.
    pub fn tools(&self) -> Result<Tools, super::AgentError> {
        let mut description = description(&self.text).ok_or(UNKNOWN_FORM)?;
        Ok(Tools(if let Value::Array(tools) = description["dynamic_tools"].take() { tools } else { Vec::new() }))
    }
}

const UNKNOWN_FORM: super::AgentError = super::AgentError::History(
    "has a form that this release does not know; use the Codex release that it was tested with",
);
