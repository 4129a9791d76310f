//! How many tokens each caller with a budget has used.

use crate::ledger::sql::{Row, Transaction, values};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
pub struct Tally {
    /// When the period began, in seconds since 1970.
    pub since: u64,
    pub used: u64,
}

pub(super) async fn read(transaction: &mut Transaction, owner: &str) -> sqlx::Result<Tally> {
    let row =
        transaction.fetch_first("SELECT since, used FROM cellhost_tokens WHERE owner = $1", values![owner]).await?;
    row.as_ref().map_or(Ok(Tally::default()), tally)
}

/// Returns the new count. A later period starts it again, and the tokens of an earlier one count for nothing.
pub(super) async fn add(transaction: &mut Transaction, owner: &str, more: Tally) -> sqlx::Result<Tally> {
    let add =
        "INSERT INTO cellhost_tokens AS known (owner, since, used) VALUES ($1, $2, $3) ON CONFLICT (owner) DO UPDATE
        SET used = CASE WHEN $2 > known.since THEN $3 WHEN $2 = known.since THEN known.used + $3 ELSE known.used END,
            since = CASE WHEN $2 > known.since THEN $2 ELSE known.since END
        RETURNING since, used";
    // No sum of such numbers can overflow.
    let [since, used] = [more.since, more.used].map(|number| number.min(1 << 40) as i64);
    tally(&transaction.fetch_one(add, values![owner, since, used]).await?)
}

fn tally(row: &Row) -> sqlx::Result<Tally> {
    Ok(Tally { since: row.number("since")? as u64, used: row.number("used")? as u64 })
}
