//! How a tool call ends.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CallResult {
    Json(String),
    McpJson(String),
    /// The body of an API's answer as JSON, and the rest of that answer.
    Http(String, Box<HttpHead>),
    Failed(CallError),
}

/// Its JSON is stored, in journals and among finished calls.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HttpHead {
    pub status: u16,
    /// A JSON object.
    pub headers: String,
    /// The input that fetches the next page, as JSON.
    pub next: Option<String>,
    /// For a note. It follows the tool's name.
    pub remark: Option<String>,
    /// Marks of what this request asked for. A request has fetched the next page if it has one of `next_page`.
    pub page: Vec<u64>,
    pub next_page: Vec<u64>,
}

impl HttpHead {
    /// On its way through Codex, an answer is an object with its `body`, and with its head under this key.
    pub const KEY: &str = "cellhost/httpHead";

    pub fn bytes(&self) -> usize {
        let texts = [&self.next, &self.remark].into_iter().flatten().map(String::len).sum::<usize>();
        self.headers.len() + texts + size_of_val(&*self.page) + size_of_val(&*self.next_page)
    }
}

/// What the script's promise rejects with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallError {
    pub message: String,
    /// A JSON object, whose members become properties of the script's Error.
    pub fields: Option<String>,
    pub delivery: Delivery,
}

/// Whether a call that failed reached its tool. Whoever makes the error knows, so nobody has to guess from its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Delivery {
    NotSent,
    /// The call may have taken effect.
    Unknown,
    /// The tool got the call, and reported a failure.
    Failed,
}

impl CallResult {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Json(text) | Self::McpJson(text) => text.len(),
            Self::Http(body, head) => body.len() + head.bytes(),
            Self::Failed(error) => error.bytes(),
        }
    }
}

impl From<CallError> for CallResult {
    fn from(error: CallError) -> Self {
        Self::Failed(error)
    }
}

impl CallError {
    pub fn bytes(&self) -> usize {
        self.message.len() + self.fields.as_ref().map_or(0, String::len)
    }

    pub fn new(delivery: Delivery, message: impl Into<String>) -> Self {
        Self { message: message.into(), fields: None, delivery }
    }

    pub fn not_sent(reason: impl Display) -> Self {
        Self::new(Delivery::NotSent, format!("the tool was not called: {reason}"))
    }

    pub fn too_many_pending() -> Self {
        Self::new(Delivery::NotSent, "code-mode session has too many pending delegate calls")
    }

    /// For a call that was under way when its run was cut off.
    pub fn cut_off(cause: &str) -> Self {
        let message =
            format!("the outcome is unknown: {cause}. The call was not sent again, so check whether it took effect");
        Self::new(Delivery::Unknown, message).with_fields(r#"{"code":"OUTCOME_UNKNOWN"}"#.into())
    }

    pub fn with_fields(self, json: String) -> Self {
        Self { fields: Some(json), ..self }
    }

    /// Makes an error whose message is somebody's reason for declining into the error that the script gets.
    pub fn into_declined(self) -> Self {
        let colon = if self.message.is_empty() { "" } else { ": " };
        let message = format!("the tool was not called, because the approval was declined{colon}{}", self.message);
        Self { message, delivery: Delivery::NotSent, ..self }
    }
}

impl Delivery {
    /// The value of the script's `error.delivery`.
    pub fn name(self) -> &'static str {
        match self {
            Self::NotSent => "not_sent",
            Self::Unknown => "unknown",
            Self::Failed => "failed",
        }
    }
}
