//! What the ledger holds of a conversation besides its history and its turns. `docs/ledger.md` describes the format.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{codex::Goal, error::AgentError, hosted::HostedMark, policy::ConversationSettings};
use crate::ledger::turns::Thread;

const VERSION: u32 = 1;
/// Beyond this many lasting approvals, the oldest are forgotten.
const CONSENTS: usize = 400;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub thread: Thread,
    /// The model provider to which Codex has tied the thread.
    pub provider: String,
    pub settings: ConversationSettings,
    /// The fingerprint of the caller's own tools.
    pub tools: String,
    pub hosted: HostedMark,
    /// Digests of what the caller has approved for the rest of the conversation.
    pub approved: VecDeque<String>,
    pub goal: Option<Goal>,
}

impl Record {
    pub fn approve(&mut self, consents: &[String]) {
        for consent in consents {
            if !self.approved.contains(consent) {
                self.approved.push_back(consent.clone());
            }
        }
        self.approved.drain(..self.approved.len().saturating_sub(CONSENTS));
    }

    /// An action that cannot be described has no consents, and is never approved in advance.
    pub fn has_approved(&self, consents: &[String]) -> bool {
        !consents.is_empty() && consents.iter().all(|consent| self.approved.contains(consent))
    }
}

/// The stored form of a record, an ending, a queued request or a message: its version, and then its JSON.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    // These types have no map with keys other than text, and their paths came as text.
    serde_json::to_vec(&(VERSION, value)).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, AgentError> {
    match serde_json::from_slice(bytes) {
        Ok((VERSION, value)) => Ok(value),
        _ => Err(AgentError::UnknownFormat),
    }
}
