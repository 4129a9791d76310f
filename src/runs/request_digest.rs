//! Tells a repeated `Run` from another one under the same `run_id`.

use std::fmt;

use sha2::{Digest, Sha256};

use super::plan::Plan;

/// It is stored as `SOURCE:STORE`. A run that was stored with only `SOURCE` takes any store for a repeat.
pub struct RequestDigest {
    source: String,
    /// Empty if the request has no store.
    store: String,
}

impl RequestDigest {
    pub fn of(plan: &Plan) -> Self {
        let mut store = Sha256::new();
        for text in plan.store.iter().flat_map(|(key, json)| [key, json]) {
            store.update((text.len() as u64).to_be_bytes());
            store.update(text);
        }
        Self {
            source: hex::encode(Sha256::digest(&plan.source)),
            store: if plan.store.is_empty() { String::new() } else { hex::encode(store.finalize()) },
        }
    }

    /// A repeat may leave the store out.
    pub fn repeats(&self, stored: &str) -> bool {
        let (source, store) = stored.split_once(':').unwrap_or((stored, &self.store));
        source == self.source && (self.store.is_empty() || store == self.store)
    }
}

impl fmt::Display for RequestDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.source, self.store)
    }
}
