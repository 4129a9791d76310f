//! A request for a turn, checked and in the forms that Codex takes.

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost_frames::{Limit, MIB};
use cellhost_sandbox::Charge;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{output_schema::OutputSchema, policy::RequestedSettings, tools::Tools};
use crate::{
    admission::{Acceptance, Refusal, Validity},
    plumbing::{digest::digest, heavy},
    telemetry::Parent,
    upstreams::Credentials,
};

const PROMPT_CHARACTERS: usize = 1 << 20;
/// The images must still fit in one of Codex's messages after base64 encoding.
const IMAGE_BYTES: usize = 40 * MIB;
const MEDIA_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IfBusy {
    Reject,
    Steer,
    Queue,
}

/// The ledger holds it as JSON while it is queued.
#[derive(Serialize, Deserialize)]
pub struct TurnRequest {
    pub conversation: String,
    pub request_id: String,
    pub input: Input,
    pub settings: RequestedSettings,
    /// `None` keeps the conversation's tools.
    pub tools: Option<Tools>,
    pub output_schema: Option<OutputSchema>,
    pub if_busy: IfBusy,
    /// The conversation takes tools and settings that differ from its own.
    pub updates: bool,
    #[serde(skip)]
    pub credentials: Credentials,
    pub can_approve: bool,
    pub wants_summaries: bool,
    pub detach: bool,
    #[serde(skip)]
    pub parent: Parent,
    /// The memory charge for the request's parsed schemas.
    #[serde(skip)]
    pub charge: Charge,
    #[serde(skip)]
    pub acceptance: Acceptance,
    #[serde(skip)]
    pub validity: Validity,
}

impl TurnRequest {
    /// Whether another host may run it if it is queued and its host goes away. Credentials are never stored. A caller
    /// that has neither detached it nor given it an id takes it for cancelled when its stream breaks.
    pub(super) fn can_move(&self) -> bool {
        (self.detach || !self.request_id.is_empty()) && self.credentials.is_empty()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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

    pub(super) fn text(&self) -> &str {
        self.0[0]["text"].as_str().unwrap_or_default()
    }

    pub(super) fn bytes(&self) -> usize {
        self.parts().map(str::len).sum()
    }

    /// Tells a repeated request from another with the same id.
    pub(super) fn digest(&self) -> String {
        heavy::run(self.bytes(), || Self::digest_of(&Vec::from_iter(self.parts())))
    }

    pub fn digest_of(parts: &[&str]) -> String {
        hex::encode(digest(parts))
    }

    fn parts(&self) -> impl Iterator<Item = &str> {
        let parts = self.0.as_array().into_iter().flatten();
        parts.flat_map(|part| [&part["text"], &part["url"]]).filter_map(Value::as_str)
    }
}
