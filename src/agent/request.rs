//! A request for a turn, checked and in the forms that Codex takes.

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost_frames::{Limit, MIB};
use cellhost_sandbox::Charge;
use serde_json::{Value, json};

use super::{output_schema::OutputSchema, policy::Wishes, tools::Tools};
use crate::{
    admission::{Acceptance, Refusal},
    telemetry::Parent,
    upstreams::Credentials,
};

const PROMPT_CHARACTERS: usize = 1 << 20;
/// The images must still fit in one of Codex's messages after base64 encoding.
const IMAGE_BYTES: usize = 40 * MIB;
const SCHEMA_BYTES: usize = MIB;
const MEDIA_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfBusy {
    Reject,
    Steer,
    Queue,
}

pub struct TurnRequest {
    pub request_id: String,
    pub input: Input,
    pub wishes: Wishes,
    /// `None` keeps the conversation's tools.
    pub tools: Option<Tools>,
    pub output_schema: Option<OutputSchema>,
    pub if_busy: IfBusy,
    /// The conversation takes tools and settings that differ from its own.
    pub updates: bool,
    pub credentials: Credentials,
    pub can_approve: bool,
    pub wants_summaries: bool,
    pub detach: bool,
    pub parent: Parent,
    /// The memory charge for the request's parsed schemas.
    pub charge: Charge,
    pub acceptance: Acceptance,
}

#[derive(Clone, Debug)]
pub struct Input(pub(super) Value);

impl Input {
    /// Each image is its media type and its bytes.
    pub fn new(prompt: String, images: Vec<(String, Vec<u8>)>) -> Result<Self, Refusal> {
        if prompt.trim().is_empty() && images.is_empty() {
            return Err(Refusal::invalid("prompt", "is required"));
        }
        if prompt.chars().nth(PROMPT_CHARACTERS).is_some() {
            return Err(Refusal::TooLarge {
                field: "prompt".into(),
                limit: Limit::PromptCharacters(PROMPT_CHARACTERS),
            });
        }
        if images.iter().map(|(_, data)| data.len() + 1024).sum::<usize>() > IMAGE_BYTES {
            return Err(Refusal::TooLarge { field: "images".into(), limit: Limit::Images(IMAGE_BYTES) });
        }
        let text = (!prompt.is_empty()).then(|| Ok(json!({ "type": "text", "text": prompt })));
        let images = images.into_iter().enumerate().map(|(index, (media_type, data))| {
            if data.is_empty() || !MEDIA_TYPES.contains(&&*media_type) {
                let problem = format!("needs data, and one of these as its media_type: {}", MEDIA_TYPES.join(", "));
                return Err(Refusal::invalid(format!("images[{index}]"), problem));
            }
            Ok(json!({ "type": "image", "url": format!("data:{media_type};base64,{}", STANDARD.encode(data)) }))
        });
        text.into_iter().chain(images).collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn bytes(&self) -> usize {
        let parts = self.0.as_array().into_iter().flatten();
        parts.flat_map(|part| [&part["text"], &part["url"]]).filter_map(Value::as_str).map(str::len).sum()
    }
}

pub(super) fn read_schema(field: &str, text: &str) -> Result<Value, Refusal> {
    if text.len() > SCHEMA_BYTES {
        return Err(Refusal::TooLarge { field: field.into(), limit: Limit::Schema(SCHEMA_BYTES) });
    }
    serde_json::from_str(text).map_err(|error| Refusal::invalid(field, format_args!("is not JSON: {error}")))
}
