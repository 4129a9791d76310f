//! The shapes of Codex's JSON-RPC messages.

use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::value::RawValue;

/// Frequent notifications that Codex is asked not to send.
pub const NOISE: [&str; 4] =
    ["account/rateLimits/updated", "item/reasoning/summaryPartAdded", "thread/started", "turn/diff/updated"];

/// An id and parameters stay as text: `1` and `"1"` differ, and a model's arguments may be of any depth.
#[derive(Debug)]
pub enum Message<'a> {
    Request { id: &'a RawValue, method: String, params: Option<&'a RawValue> },
    Notification { method: String, params: Option<&'a RawValue> },
    Reply { id: &'a RawValue, result: Result<&'a RawValue, Rejection> },
}

/// A page of any list.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listed<T> {
    pub data: Vec<T>,
    pub next_cursor: Option<String>,
}

/// A JSON-RPC error.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Rejection {
    #[serde(deserialize_with = "lenient")]
    pub code: i64,
    #[serde(deserialize_with = "lenient")]
    pub message: String,
}

impl Rejection {
    /// A sentence for the operator, if the refusal is about Codex's config.
    pub fn config_problem(&self) -> Option<String> {
        let is_of_config = ["failed to read configuration", "failed to load configuration", "invalid configuration"]
            .iter()
            .any(|words| self.message.starts_with(words));
        let (_, cause) = self.message.split_once(": ").filter(|_| is_of_config)?;
        Some(format!("Codex cannot use its config: {}", first_line(cause)))
    }
}

/// Later lines of Codex's words may quote its config, keys included.
pub fn first_line(text: &str) -> String {
    text.trim().lines().next().unwrap_or_default().chars().filter(|c| !c.is_control()).take(500).collect()
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    method: Option<String>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
    #[serde(borrow, default, deserialize_with = "even_null")]
    result: Option<&'a RawValue>,
    #[serde(default, deserialize_with = "lenient")]
    error: Option<Rejection>,
}

/// Reads a field of an unexpected type as if it were missing, so that it does not cost the rest of its message.
pub fn lenient<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(field: D) -> Result<T, D::Error> {
    let json = Box::<RawValue>::deserialize(field)?;
    Ok(serde_json::from_str(json.get()).unwrap_or_else(|_| {
        if json.get() != "null" {
            tracing::warn!(
                expected = std::any::type_name::<T>(),
                "ignoring a field from Codex that has an unexpected type"
            );
        }
        T::default()
    }))
}

fn even_null<'de, D: Deserializer<'de>>(value: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(value).map(Some)
}

/// Classifies by shape. `None` is an object that is none of the three, such as an error with a null id.
pub fn parse(line: &str) -> serde_json::Result<Option<Message<'_>>> {
    let Envelope { id, method, params, result, error } = serde_json::from_str(line)?;
    Ok(match (id, method) {
        (Some(id), Some(method)) => Some(Message::Request { id, method, params }),
        (None, Some(method)) => Some(Message::Notification { method, params }),
        (Some(id), None) => {
            Some(Message::Reply { id, result: result.filter(|_| error.is_none()).ok_or(error.unwrap_or_default()) })
        }
        (None, None) => None,
    })
}

pub fn thread_of(params: &RawValue) -> Option<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Addressed {
        thread_id: String,
    }
    serde_json::from_str(params.get()).ok().map(|Addressed { thread_id }| thread_id)
}
