//! The ids of Codex's observations. Codex's RPCs race, so a cancellation or a yield request may arrive before the
//! observation that it names.

use std::collections::HashMap;

use uuid::Uuid;

use super::{Reply, encode::Observed};
use crate::{calls::CellId, plumbing::recent::Recent};

/// The RPC that an outcome answers.
pub struct Observer {
    /// Distinguishes this RPC from a refused RPC that gave the same id.
    pub token: Uuid,
    /// The cell id as the request wrote it. Empty for an `Execute`.
    pub cell_id: String,
    pub wait_id: Option<String>,
    pub reply: Reply<Observed>,
}

impl Observer {
    pub fn new(token: Uuid, reply: Reply<Observed>) -> Self {
        Self { token, cell_id: String::new(), wait_id: None, reply }
    }
}

#[derive(Default)]
pub struct Waits {
    pub pending: HashMap<String, CellId>,
    pub used: Recent<String>,
    pub cancelled_early: Recent<String>,
    pub yielded_early: Recent<String>,
    pub executions_yielded_early: Recent<String>,
}

impl Waits {
    pub fn has_seen(&self, wait_id: &str) -> bool {
        self.pending.contains_key(wait_id) || self.used.contains(wait_id)
    }

    pub fn finish(&mut self, observer: &mut Observer) {
        if let Some(wait_id) = observer.wait_id.take() {
            self.pending.remove(&wait_id);
            self.used.insert(wait_id);
        }
    }
}
