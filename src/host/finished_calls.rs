//! Keeps the finished calls of a named session's failed script in the ledger.

use std::time::Duration;

use cellhost_frames::MIB;
use tracing::{debug, warn};

use crate::{
    calls::{CellId, FinishedCalls},
    ledger::{Ledger, SessionKey},
    plumbing::heavy,
    session::{Ending, REUSE_OFFER, Session},
};

/// More than the JSON of a whole record takes, in which each result is escaped once more.
const READ_BYTES: usize = 64 * MIB;
/// A script that needs nothing else of the ledger must not stall while that is down.
const DROPPING_TIME: Duration = Duration::from_secs(1);

pub async fn load<O>(ledger: &Ledger, session: &mut Session<O>, cell: CellId, name: &SessionKey) {
    let found = ledger.finished_calls(name, READ_BYTES).await;
    let record = found.map_err(|refusal| format!("the calls cannot be read: {}", refusal.cause())).map(|parts| {
        let Some(parts) = parts else { return FinishedCalls::cut() };
        let mut record = FinishedCalls::default();
        for json in parts {
            record.append(heavy::run(json.len(), || FinishedCalls::from_json(&json)));
        }
        record
    });
    session.begin_reuse(cell, record);
}

pub async fn remove(ledger: &Ledger, name: &SessionKey) {
    if !matches!(tokio::time::timeout(DROPPING_TIME, ledger.drop_finished_calls(name)).await, Ok(Ok(()))) {
        debug!("the ledger was not asked whether a session has finished calls to drop");
    }
}

/// The failure offers the calls only once they are saved.
pub async fn save<O>(ledger: &Ledger, session: &mut Session<O>, ending: &mut Ending) {
    let (Some((name, calls)), Err(failure)) = (ending.finished_calls.take(), &mut ending.result) else { return };
    match ledger.add_finished_calls(&name, &heavy::run(calls.bytes(), || calls.to_json())).await {
        Ok(()) if calls.is_whole() => {
            failure.message += REUSE_OFFER;
            session.fail_after_all(ending.cell, failure);
        }
        Ok(()) => {}
        Err(refusal) => warn!("a failed script's calls are not kept for reuse: {}", refusal.cause()),
    }
}
