//! The parts of Codex's messages that cellhost reads. Any field may be missing or of another type than expected.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use crate::app_server::{Usage, lenient};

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
    "thread/goal/cleared",
    "thread/goal/updated",
    "thread/tokenUsage/updated",
    "turn/completed",
    "turn/started",
];

/// The parameters of any notification or request.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Params {
    #[serde(deserialize_with = "lenient")]
    turn_id: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub turn: Option<TurnInfo>,
    pub item: Option<Box<RawValue>>,
    #[serde(deserialize_with = "lenient")]
    pub item_id: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub delta: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub token_usage: Option<TokenUsage>,
    #[serde(deserialize_with = "lenient")]
    pub error: Option<Failure>,
    #[serde(deserialize_with = "lenient")]
    pub will_retry: Option<bool>,
    #[serde(deserialize_with = "lenient")]
    pub from_model: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub to_model: Option<String>,
    pub request_id: Option<Box<RawValue>>,
    #[serde(deserialize_with = "lenient")]
    pub call_id: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub approval_id: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub tool: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub namespace: Option<String>,
    pub arguments: Option<Box<RawValue>>,
    #[serde(deserialize_with = "lenient")]
    pub command: Value,
    #[serde(deserialize_with = "lenient")]
    pub reason: Value,
    #[serde(deserialize_with = "lenient")]
    pub goal: Option<Goal>,
}

impl Params {
    pub fn turn_id(&self) -> &str {
        self.turn_id.as_deref().or(self.turn.as_ref().map(TurnInfo::id)).unwrap_or_default()
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TurnInfo {
    #[serde(deserialize_with = "lenient")]
    id: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub status: Value,
    #[serde(deserialize_with = "lenient")]
    pub error: Option<Failure>,
    #[serde(deserialize_with = "lenient")]
    items: Option<Vec<Box<RawValue>>>,
    #[serde(deserialize_with = "lenient")]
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
    #[serde(deserialize_with = "lenient")]
    pub r#type: String,
    #[serde(deserialize_with = "lenient")]
    pub id: String,
    #[serde(deserialize_with = "lenient")]
    text: Value,
    #[serde(deserialize_with = "lenient")]
    client_id: Value,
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
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Failure {
    #[serde(deserialize_with = "lenient")]
    pub message: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub codex_error_info: Value,
}

impl Failure {
    /// If the error is a missing provider key, the environment variable in which Codex looked for it.
    pub fn missing_variable(&self) -> Option<&str> {
        let (name, _) = self.message.as_ref()?.strip_prefix("Missing environment variable: `")?.split_once('`')?;
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_').then_some(name)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TokenUsage {
    #[serde(deserialize_with = "lenient")]
    pub total: Usage,
    #[serde(deserialize_with = "lenient")]
    pub last: Usage,
    #[serde(deserialize_with = "lenient")]
    model_context_window: Option<u64>,
}

impl TokenUsage {
    /// When a conversation no longer fits, Codex sets its total to the size of the context window. Nothing was used.
    pub fn only_marks_a_full_window(&self) -> bool {
        self.model_context_window.is_some_and(|total_tokens| self.total == Usage { total_tokens, ..Usage::default() })
    }
}

/// What Codex pursues in turns of its own. It is not in the history's file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Goal {
    objective: String,
    status: String,
    token_budget: Option<u64>,
    tokens_used: u64,
}

impl Goal {
    /// The parameters that give a new thread this goal. Its count of tokens cannot be set, so its budget shrinks.
    pub fn what_is_left(&self) -> Option<Value> {
        let budget = self.token_budget.map(|budget| budget.saturating_sub(self.tokens_used).max(1));
        (self.status != "complete")
            .then(|| json!({ "objective": self.objective, "status": self.status, "tokenBudget": budget }))
    }
}

/// The reply to `turn/start`.
#[derive(Deserialize)]
pub struct Begun {
    pub turn: TurnInfo,
}

/// The reply to `thread/start`.
#[derive(Deserialize)]
pub struct Loaded {
    pub thread: ThreadInfo,
    pub model: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ThreadInfo {
    pub id: String,
    /// The file of the thread's history, on Codex's machine.
    #[serde(default, deserialize_with = "lenient")]
    pub path: Option<PathBuf>,
}
