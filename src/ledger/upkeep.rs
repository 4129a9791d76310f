//! Removes what has expired. Queries ignore such rows even before that.

use std::{sync::Weak, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{
    Ledger, now_ms,
    sql::{Transaction, values},
};

const SCRUB_PERIOD: Duration = Duration::from_secs(2);
const SCRUBS_PER_SWEEP: u32 = 30;
/// Each row has its own expiry, so the settings of the host that sweeps do not matter.
const SWEEPS: [&str; 5] = [
    "DELETE FROM cellhost_runs WHERE expires_ms <= $1
     AND id IN (SELECT id FROM cellhost_runs WHERE expires_ms <= $1 AND lease_until_ms < $1 LIMIT 100)",
    "DELETE FROM cellhost_sessions WHERE expires_ms <= $1
     AND id IN (SELECT id FROM cellhost_sessions WHERE expires_ms <= $1 LIMIT 100)",
    "DELETE FROM cellhost_turns WHERE serial IN (SELECT serial FROM cellhost_turns WHERE expires_ms <= $1 LIMIT 100)",
    // The newest stays, because the next one's number follows from it.
    "DELETE FROM cellhost_notices WHERE number < (SELECT MAX(number) FROM cellhost_notices)
     AND number IN (SELECT number FROM cellhost_notices WHERE expires_ms <= $1 LIMIT 100)",
    "DELETE FROM cellhost_hosts WHERE lease_until_ms < $1 - 86400000",
];

pub async fn run(ledger: Weak<Ledger>, opened: CancellationToken) {
    opened.cancelled().await;
    for round in (0..SCRUBS_PER_SWEEP).cycle() {
        let Some(ledger) = ledger.upgrade() else { return };
        if round == 0 {
            sweep(&ledger).await;
        }
        ledger.database.scrub().await;
        drop(ledger);
        tokio::time::sleep(SCRUB_PERIOD).await;
    }
}

async fn sweep(ledger: &Ledger) {
    for sql in SWEEPS {
        let remove_some = |mut transaction: Transaction| async move {
            let rows = transaction.execute(sql, values![now_ms()]).await?;
            transaction.finish(rows).await
        };
        while let Ok(1..) = ledger.database.write(remove_some).await {
            ledger.database.note_deletion();
        }
    }
}
