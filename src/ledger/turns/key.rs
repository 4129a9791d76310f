//! What names a conversation.

use std::sync::Arc;

use uuid::Uuid;

use super::store::TurnStore;
use crate::{
    admission::Caller,
    ledger::{Owner, SessionKey},
    plumbing::digest::digest,
};

/// An import adds this and a number to a key that is taken.
pub(super) const SUFFIX: &str = "~imported-";

#[derive(Clone)]
pub struct ConversationKey {
    /// Empty for a turn without a conversation, as is the name.
    pub id: String,
    pub name: String,
    pub(super) owner: Owner,
    pub(super) owner_id: String,
}

impl ConversationKey {
    pub fn is_kept(&self) -> bool {
        !self.id.is_empty()
    }

    /// The id of the turn that a request starts.
    pub fn turn_id(&self, request_id: &str) -> Uuid {
        let base = without_suffix(&self.name);
        let id = id_from(&[&self.owner.caller, base, request_id]);
        if base == self.name { id } else { with_suffix(id, &self.name[base.len()..]) }
    }

    /// The named session that holds the conversation's store.
    pub fn session(&self) -> Option<Arc<SessionKey>> {
        self.is_kept().then(|| SessionKey::of_conversation(self.owner.clone(), &self.id))
    }
}

impl TurnStore {
    /// The suffix stays outside the digest, because an import knows only digests of the callers' names.
    pub fn key(&self, caller: &Caller, name: &str) -> ConversationKey {
        let base = without_suffix(name);
        let id = match name {
            "" => String::new(),
            _ => self.scoped(hex::encode(digest(&[caller.name(), base]))) + &name[base.len()..],
        };
        ConversationKey { id, name: name.into(), owner: self.ledger.owner(caller), owner_id: self.owner_id(caller) }
    }

    pub(super) fn owner_id(&self, caller: &Caller) -> String {
        self.ledger.owner_in_turns(caller.name())
    }
}

pub fn without_suffix(name: &str) -> &str {
    match name.rsplit_once(SUFFIX) {
        Some((base, number)) if !base.is_empty() && number.len() <= 4 && number.parse::<u16>().is_ok() => base,
        _ => name,
    }
}

/// What a request's id becomes when its conversation gets a suffix.
pub(super) fn with_suffix(id: Uuid, suffix: &str) -> Uuid {
    id_from(&[&id.to_string(), suffix])
}

fn id_from(parts: &[&str]) -> Uuid {
    let bytes = digest(parts);
    Uuid::new_v8(std::array::from_fn(|index| bytes[index]))
}
