//! The way to a turn: directly if this host holds it, and otherwise through the ledger.

use std::sync::Arc;

use uuid::Uuid;

use super::{
    log::{Reply, TurnLog},
    messages::{Message, deliver},
};
use crate::{
    agent::{error::AgentError, record},
    ledger::turns::TurnStore,
    plumbing::heavy,
};

#[derive(Clone)]
pub struct TurnHandle {
    pub store: Arc<TurnStore>,
    pub id: Uuid,
    pub serial: String,
    pub log: Option<Arc<TurnLog>>,
    /// It is known to have ended.
    pub has_ended: bool,
}

impl TurnHandle {
    pub fn of(store: &Arc<TurnStore>, log: Arc<TurnLog>) -> Self {
        Self { store: store.clone(), id: log.id, serial: log.serial.clone(), log: Some(log), has_ended: false }
    }

    pub fn local(&self) -> Option<&Arc<TurnLog>> {
        self.log.as_ref().filter(|log| !log.is_abandoned())
    }

    /// `None` if the turn ends without a reply. `bytes` is about the message's size.
    pub async fn send(&self, message: Message, bytes: usize) -> Result<Option<Reply>, AgentError> {
        match self.local() {
            Some(log) => Ok(Some(deliver(log, message).await)),
            None if self.has_ended => Ok(None),
            None => {
                let message = heavy::run(bytes, move || record::encode(&message));
                self.store.send(&self.serial, &message).await?.map(|reply| record::decode(&reply)).transpose()
            }
        }
    }
}
