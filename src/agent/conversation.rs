//! One caller's way to one conversation, or to a turn without any.

use std::sync::Arc;

use cellhost_frames::{Limit, MIB};

use super::{error::AgentError, policy::Policy, shared::Agent};
use crate::{
    admission::{Caller, Refusal},
    ledger::turns::{ConversationKey, Notice, Thread, TurnStore},
    rollout::{COPIES_IN_MEMORY, Rollout},
};

const HISTORY_BYTES: usize = 1024 * MIB;

#[derive(Clone)]
pub struct Conversation {
    pub agent: Arc<Agent>,
    pub store: Arc<TurnStore>,
    pub caller: Caller,
    pub key: ConversationKey,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Whole,
    FirstLine,
}

impl Conversation {
    pub fn policy(&self) -> &Policy {
        self.agent.config.policies.of(&self.caller)
    }

    /// Reads the history where it is kept: in an attached Codex, or else in the ledger.
    pub async fn rollout(&self, thread: &Thread, extent: Extent) -> Result<Rollout, AgentError> {
        let reserve = |bytes| self.agent.host.reserve(&self.caller, COPIES_IN_MEMORY * bytes);
        if self.agent.link.is_attached {
            return Ok(self.agent.disk()?.fetch(thread, reserve).await?);
        }
        let (mut bytes, mut charge) = (Vec::new(), Default::default());
        loop {
            let part = self.store.history(&self.key, &thread.id, bytes.len() as u64).await?.ok_or(AgentError::Busy)?;
            bytes.extend(&part);
            if bytes.len() > HISTORY_BYTES {
                return Err(Refusal::Exhausted(Limit::History(HISTORY_BYTES)).into());
            }
            drop(charge);
            charge = reserve(bytes.len())?;
            if part.is_empty() || extent == Extent::FirstLine && part.contains(&b'\n') {
                return Ok(Rollout::new(thread.clone(), bytes, charge));
            }
        }
    }

    /// Deletes this host's copies at once. If that fails, its upkeep tries again.
    pub async fn obey(&self, notices: &[Notice]) {
        for notice in notices {
            _ = self.agent.obey(notice).await;
        }
    }
}
