//! The turns of a conversation that the ledger does not know yet, read from its rollout.

use std::time::SystemTime;

use serde_json::Value;
use uuid::Uuid;

use crate::{
    agent::{ErrorKind, Failure, Status, TurnError, TurnResult},
    rollout::{Rollout, texts},
};

pub struct RecordedTurn {
    /// The prompt, and each message that steered the turn.
    pub messages: Vec<UserMessage>,
    pub result: TurnResult,
    pub began: Option<SystemTime>,
    pub ended: Option<SystemTime>,
}

pub struct UserMessage {
    pub request: Option<Uuid>,
    pub text: String,
    pub has_images: bool,
}

pub fn read(rollout: &Rollout, shows_upstream_text: bool) -> Vec<RecordedTurn> {
    let mut turns = Vec::new();
    for line in rollout.lines() {
        let time = humantime::parse_rfc3339(line.envelope.timestamp).ok();
        if line.starts_turn() {
            let status = Status::Failed(TurnError::unknown(ErrorKind::LinkLost, "Codex stopped during the turn"));
            turns.push(RecordedTurn {
                messages: Vec::new(),
                result: TurnResult::bare(status),
                began: time,
                ended: None,
            });
        }
        let is_of_use =
            line.is_event("item_completed") || line.ends_turn() || line.envelope.r#type == "token_usage_record";
        let Some(RecordedTurn { messages, result, ended, .. }) = turns.last_mut().filter(|_| is_of_use) else {
            continue;
        };
        let mut payload: Value = serde_json::from_str(line.envelope.payload.get()).unwrap_or_default();
        let content = &payload["item"]["content"];
        match payload["item"]["type"].as_str() {
            Some("UserMessage") => {
                let has_images = content.as_array().into_iter().flatten().any(|part| part["text"].is_null());
                messages.push(UserMessage { request: line.client_id(), text: texts(content).concat(), has_images });
            }
            Some("AgentMessage") => result.text = texts(content).concat(),
            Some(_) => {}
            None if line.is_event("turn_aborted") => (result.status, *ended) = (Status::Canceled, time),
            None if line.ends_turn() => {
                (result.status, *ended) = (status_of(&payload["error"], shows_upstream_text), time)
            }
            None => {
                result.model = payload["model"].as_str().unwrap_or_default().into();
                result.usage =
                    payload.get_mut("turn_token_usage").and_then(|usage| serde_json::from_value(usage.take()).ok());
            }
        }
    }
    turns
}

fn status_of(error: &Value, shows_text: bool) -> Status {
    if error.is_null() {
        return Status::Completed;
    }
    let failure = Failure {
        message: error["message"].as_str().map(Into::into),
        codex_error_info: in_camel_case(&error["codex_error_info"]),
    };
    Status::Failed(TurnError::of_upstream(&failure, shows_text))
}

/// Codex's files spell an error's names otherwise than its messages do.
fn in_camel_case(info: &Value) -> Value {
    let convert = |name: &str| {
        let after = name.chars().scan(false, |is_after, c| Some((std::mem::replace(is_after, c == '_'), c)));
        after
            .filter(|&(_, c)| c != '_')
            .map(|(is_after, c)| if is_after { c.to_ascii_uppercase() } else { c })
            .collect::<String>()
    };
    match info {
        Value::String(name) => convert(name).into(),
        Value::Object(fields) => fields.iter().map(|(name, value)| (convert(name), in_camel_case(value))).collect(),
        other => other.clone(),
    }
}
