//! A run's plan and journal as stored records. `docs/ledger.md` describes the format, which every later release must
//! read.

mod reading;
mod writer;
mod writing;

use cellhost_frames::{Delivery, ScriptRules};

pub use self::{
    reading::{Opened, open, open_sequel},
    writer::JournalWriter,
};
use crate::session::ENTRY_BYTES;

#[allow(clippy::all, reason = "generated")]
mod stored {
    include!(concat!(env!("OUT_DIR"), "/cellhost.continuation.v1.rs"));
}

/// An empty, final DEFLATE block. It ends a run's chunks, which each end on a whole byte.
pub const LAST_BLOCK: [u8; 2] = [3, 0];

const STORED_DELIVERIES: [(stored::Delivery, Delivery); 3] = [
    (stored::Delivery::NotSent, Delivery::NotSent),
    (stored::Delivery::Unknown, Delivery::Unknown),
    (stored::Delivery::Failed, Delivery::Failed),
];

/// The number under which each set of rules is stored.
const STORED_RULES: [(u32, ScriptRules); 5] = [
    (0, ScriptRules::StoredEdition1),
    (2, ScriptRules::StoredEdition2),
    (3, ScriptRules::Codex),
    (4, ScriptRules::StoredUnchecked),
    (5, ScriptRules::Own),
];

/// Adds a fixed cost for each record. Otherwise a flood of empty records could take far more memory than its size in
/// bytes suggests.
fn weight(bytes: usize, records: usize) -> usize {
    bytes + records * ENTRY_BYTES
}
