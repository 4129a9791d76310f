//! The parts of Codex's messages that cellhost reads. Every field may be missing, and others are ignored.

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

/// Some of these only show that a turn is alive.
pub const NOTIFICATIONS: &[&str] = &[
    "error",
    "item/agentMessage/delta",
    "item/commandExecution/outputDelta",
    "item/completed",
    "item/mcpToolCall/progress",
    "item/plan/delta",
    "item/reasoning/summaryTextDelta",
    "item/reasoning/textDelta",
    "item/started",
    "model/rerouted",
    "serverRequest/resolved",
    "thread/tokenUsage/updated",
    "turn/completed",
    "turn/started",
];

/// The parameters of any notification or request.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Params {
    turn_id: Option<String>,
    pub turn: Option<TurnInfo>,
    pub item: Option<Box<RawValue>>,
    pub item_id: Option<String>,
    pub delta: Option<String>,
    pub token_usage: Option<TokenUsage>,
    pub error: Option<Failure>,
    /// Where older releases put an error's text.
    pub message: Option<String>,
    pub will_retry: Option<bool>,
    pub from_model: Option<String>,
    pub to_model: Option<String>,
    pub request_id: Option<Box<RawValue>>,
    pub call_id: Option<String>,
    pub approval_id: Option<String>,
    pub tool: Option<String>,
    pub namespace: Option<String>,
    pub arguments: Option<Box<RawValue>>,
    pub supported_result_format: Value,
    pub command: Value,
    pub reason: Value,
}

impl Params {
    pub fn turn_id(&self) -> &str {
        self.turn_id.as_deref().or(self.turn.as_ref().map(TurnInfo::id)).unwrap_or_default()
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TurnInfo {
    id: Option<String>,
    pub status: Value,
    pub error: Option<Failure>,
    items: Option<Vec<Box<RawValue>>>,
    pub completed_at: Value,
}

impl TurnInfo {
    pub fn id(&self) -> &str {
        self.id.as_deref().unwrap_or_default()
    }

    pub fn is_running(&self) -> bool {
        self.status == "inProgress"
    }

    pub fn items(&self, kind: &str) -> impl DoubleEndedIterator<Item = Item> {
        self.items.iter().flatten().map(|json| Item::read(json)).filter(move |item| item.r#type == kind)
    }

    pub fn final_text(&self) -> Option<String> {
        self.items("agentMessage").next_back()?.text()
    }

    pub fn client_ids(&self) -> impl Iterator<Item = uuid::Uuid> {
        self.items("userMessage").filter_map(|item| item.client_id())
    }
}

/// Kinds that we do not know may use these names for anything, hence the loose types.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Item {
    pub r#type: String,
    pub id: String,
    text: Value,
    client_id: Value,
    content: Value,
}

impl Item {
    pub fn read(json: &RawValue) -> Self {
        serde_json::from_str(json.get()).unwrap_or_default()
    }

    pub fn text(self) -> Option<String> {
        if let Value::String(text) = self.text { Some(text) } else { None }
    }

    pub fn client_id(&self) -> Option<uuid::Uuid> {
        self.client_id.as_str()?.parse().ok()
    }

    pub fn prompt(&self) -> String {
        self.content.as_array().into_iter().flatten().filter_map(|part| part["text"].as_str()).collect()
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Failure {
    pub message: Option<String>,
    pub codex_error_info: Value,
    /// Where older releases put a short code.
    pub code: Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct TokenUsage {
    pub total: Usage,
    pub last: Usage,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, rename_all = "camelCase")]
pub struct Usage {
    pub input_tokens: u64,
    pub cached_input_tokens: u64,
    pub cache_write_input_tokens: u64,
    pub output_tokens: u64,
    pub reasoning_output_tokens: u64,
    pub total_tokens: u64,
}

impl Usage {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            input_tokens: self.input_tokens.saturating_sub(earlier.input_tokens),
            cached_input_tokens: self.cached_input_tokens.saturating_sub(earlier.cached_input_tokens),
            cache_write_input_tokens: self.cache_write_input_tokens.saturating_sub(earlier.cache_write_input_tokens),
            output_tokens: self.output_tokens.saturating_sub(earlier.output_tokens),
            reasoning_output_tokens: self.reasoning_output_tokens.saturating_sub(earlier.reasoning_output_tokens),
            total_tokens: self.total_tokens.saturating_sub(earlier.total_tokens),
        }
    }
}

/// The reply to `turn/start`.
#[derive(Deserialize)]
pub struct Begun {
    pub turn: TurnInfo,
}

/// A page of any list.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listed<T> {
    pub data: Vec<T>,
    pub next_cursor: Option<String>,
}
