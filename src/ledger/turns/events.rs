//! A turn's events, in batches.

use cellhost_frames::MIB;

use super::{
    rows::{self, StoredTurn},
    store::TurnStore,
};
use crate::ledger::{
    Result,
    packing::unpack,
    sql::{Transaction, values},
};

const BATCHES_AT_ONCE: i64 = 32;
const READ_BYTES: usize = 4 * MIB;

/// Events that follow each other, one on each line.
#[derive(Default)]
pub struct Events {
    /// The sequence number of the first.
    pub first: u64,
    pub lines: Vec<u8>,
}

impl TurnStore {
    /// The turn, and the next of its batches that have an event after this one. They may be newer than the turn.
    pub async fn events(&self, serial: &str, after: u64) -> Result<Option<(StoredTurn, Vec<Events>)>> {
        let read = |mut transaction: Transaction| async move {
            let find = "SELECT * FROM cellhost_turns WHERE serial = $1";
            let Some(turn) = transaction.fetch_first(find, values![serial]).await? else { return Ok(None) };
            let (turn, mut batches, mut bytes) = (rows::turn(&turn)?, Vec::new(), 0);
            let find = "SELECT first_event, packed FROM cellhost_events WHERE turn = $1 AND last_event > $2
                ORDER BY last_event LIMIT $3";
            let has_more = turn.last_event > after;
            let rows = if has_more {
                transaction.fetch(find, values![serial, after as i64, BATCHES_AT_ONCE]).await?
            } else {
                Vec::new()
            };
            for row in transaction.finish(rows).await? {
                let mut batch = Events { first: row.number("first_event")? as u64, lines: Vec::new() };
                unpack(&row.get::<Vec<u8>>("packed")?, &mut batch.lines)?;
                bytes += batch.lines.len();
                batches.push(batch);
                if bytes >= READ_BYTES {
                    break;
                }
            }
            Ok(Some((turn, batches)))
        };
        self.ledger.database.read(read).await
    }
}
