//! Gives cells their store: one in memory, or that of a named session in the ledger.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use cellhost_frames::{Content, text::quote};
use cellhost_sandbox::{Failure, FailureKind};

use super::Host;
use crate::{
    admission::{Caller, Refusal, check_optional_id},
    calls::CellId,
    ledger::{Ledger, SessionKey, StoreWrites},
    session::{Ended, Ending, Session, Store},
};

const NAMED_KEYS: usize = 5;

impl Host {
    /// Checks a request's store, and charges its caller before any of it is built.
    pub fn import_store(
        &self,
        caller: &Caller,
        entries: BTreeMap<String, String>,
        limit: usize,
    ) -> Result<Store, Refusal> {
        let reserved = self.reserve(caller, Store::import_bytes(&entries, limit)?)?;
        Store::import(entries, reserved, &caller.memory())
    }

    /// The store that a request's cells use. With a `session_id`, its entries fill the keys that this session lacks.
    pub async fn open_store(
        &self,
        caller: &Caller,
        session_id: &str,
        entries: BTreeMap<String, String>,
        limit: usize,
    ) -> Result<(Store, Option<Arc<SessionKey>>), Refusal> {
        check_optional_id("session_id", session_id)?;
        let store = self.import_store(caller, entries, limit)?;
        if session_id.is_empty() {
            return Ok((store, None));
        }
        let session = SessionKey::chosen(self.ledger.owner(caller), session_id);
        if store.bytes() > 0 {
            let writes = StoreWrites {
                session: session.clone(),
                entries: store.entries(),
                loaded: Vec::new(),
                most_bytes: limit,
            };
            Box::pin(self.ledger.fill(&writes)).await?;
        }
        Ok((Store::default(), Some(session)))
    }
}

/// A script must not take a store that cannot be read for an empty one, so it fails.
pub async fn load<O>(ledger: &Ledger, session: &mut Session<O>, cell: CellId, name: &SessionKey, key: String) {
    match ledger.load(name, &key).await {
        Ok(stored) => session.handle_loaded(Instant::now(), cell, key, stored),
        Err(refusal) => {
            let failure = Failure::new(FailureKind::Store, format!("the store cannot be read: {}", refusal.cause()));
            session.handle_end(Instant::now(), cell, Ended::Aborted(failure));
        }
    }
}

pub async fn save<O>(ledger: &Ledger, session: &mut Session<O>, ending: &Ending) {
    let Some(writes) = &ending.writes else { return };
    let mut saved = ledger.save(writes).await;
    if let Err(Refusal::StoreChanged(keys)) = &saved {
        session.note_after_all(ending.cell, overwritten(keys));
        saved = ledger.save(&writes.clone().regardless()).await;
    }
    if let Err(refusal) = saved {
        session.fail_after_all(ending.cell, &not_stored(&refusal, ending));
    }
}

/// For each key, the script that ends last wins. This says so to one whose writes replace what it has not seen.
pub fn overwritten(keys: &[String]) -> Content {
    let keys: Vec<_> = keys.iter().take(NAMED_KEYS).map(|key| quote(key).to_string()).collect();
    Content::note(&format!(
        "Another script changed the store at {} after this one had loaded it, and this script's value replaces that \
         change. Check whether both did the same work. Scripts that overlap should store under keys of their own.",
        keys.join(", ")
    ))
}

/// The failure of a script whose writes the ledger has not taken.
pub fn not_stored(refusal: &Refusal, ending: &Ending) -> Failure {
    let rest = match &ending.result {
        Ok(()) => ending.calls_made.clone(),
        Err(failure) => format!("\nThe script had also failed: {}", failure.message),
    };
    Failure::new(FailureKind::Store, format!("nothing was stored: {}{rest}", refusal.cause()))
}
