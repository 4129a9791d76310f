//! The lease by which a host holds all its turns.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::{
    rows::{self, StoredTurn},
    store::{Term, TurnStore},
};
use crate::ledger::{
    Result, millis, now_ms,
    sql::{Transaction, values},
};

const LONGEST_SEARCH_PAUSE: Duration = Duration::from_secs(1);

impl TurnStore {
    /// A quarter of `--ledger-lease` is left for another host to notice a lapse and end the turns.
    pub async fn renew_lease(&self) -> Result<()> {
        let length = self.ledger.options.lease / 4 * 3;
        let renew = |mut transaction: Transaction| async move {
            let ends = Instant::now() + length.min(crate::plumbing::clock::FOREVER);
            self.set_lease(&mut transaction, now_ms() + millis(length)).await?;
            self.signals.commit(transaction, &[], ends).await
        };
        let ends = self.ledger.database.write(renew).await?;
        self.term.send_modify(|term| {
            let now = Instant::now();
            *term = if term.ends > now {
                Term { ends, ..*term }
            } else {
                Term { number: term.number + 1, began: now, ends }
            };
        });
        Ok(())
    }

    pub async fn keep_lease(&self) {
        let period = self.ledger.options.lease / 5;
        loop {
            sleep(period).await;
            while self.renew_lease().await.is_err() {
                sleep(period / 10).await;
            }
        }
    }

    /// Lets other hosts deal with whatever this one leaves behind, at once.
    pub async fn give_up_lease(&self) {
        let give_up = |mut transaction: Transaction| async move {
            self.set_lease(&mut transaction, 0).await?;
            transaction.finish(()).await
        };
        _ = self.ledger.database.write(give_up).await;
    }

    async fn set_lease(&self, transaction: &mut Transaction, until: i64) -> sqlx::Result<()> {
        let set = "INSERT INTO cellhost_hosts (id, lease_until_ms) VALUES ($1, $2)
            ON CONFLICT (id) DO UPDATE SET lease_until_ms = $2";
        transaction.execute(set, values![&self.host, until]).await.map(drop)
    }

    /// `None` while the lease has lapsed. The number changes after each lapse, since a turn may have been lost in it.
    pub fn term(&self) -> Option<u64> {
        let term = *self.term.borrow();
        (term.ends > Instant::now()).then_some(term.number)
    }

    pub async fn until_term_is_not(&self, known: Option<u64>) {
        let mut terms = self.term.subscribe();
        while self.term() == known {
            let ends = terms.borrow_and_update().ends;
            tokio::select! {
                () = sleep_until(ends), if known.is_some() => {}
                _ = terms.changed() => {}
            }
        }
    }

    /// How often to call [`Self::doubtful_turns`].
    pub fn search_pause(&self) -> Duration {
        (self.ledger.options.lease / 10).min(LONGEST_SEARCH_PAUSE)
    }

    /// The unfinished turns whose host has lost its lease, and this host's own.
    pub async fn doubtful_turns(&self) -> Result<Vec<StoredTurn>> {
        // If this host could not reach the database, the others may not have either. They get time to return.
        let is_settled = self.term().is_some() && self.term.borrow().began.elapsed() >= self.ledger.options.lease / 4;
        let find = "SELECT turns.* FROM cellhost_turns AS turns LEFT JOIN cellhost_hosts AS hosts ON hosts.id = host
            WHERE ended_ms IS NULL AND owner LIKE $1 AND (host = $2 OR COALESCE(lease_until_ms, 0) < $3)";
        let lapsed_before = if is_settled { now_ms() } else { 1 };
        self.select(find, values![&self.scoped('%'), &self.host, lapsed_before], rows::turn).await
    }
}
