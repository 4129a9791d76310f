//! A paused run as bytes. `docs/runs.md` describes the format, which every later release must read.

mod reading;
mod transcript;
mod writing;

use cellhost_frames::{Limit, ScriptRules};

pub use self::{
    reading::{Opened, open, open_sequel},
    transcript::JournalWriter,
};
use crate::{admission::UNPACKED_CONTINUATION_BYTES, session::ENTRY_BYTES};

#[allow(clippy::all, reason = "generated")]
mod stored {
    include!(concat!(env!("OUT_DIR"), "/cellhost.continuation.v1.rs"));
}

const MAGIC: [u8; 3] = *b"CHC";
const VERSION: u8 = 3;
const CHECK_BYTES: usize = 8;
/// An empty, final DEFLATE block. It ends the chunks of a transcript, which each end on a whole byte.
const LAST_BLOCK: [u8; 2] = [3, 0];
pub const UNPACKED_LIMIT: Limit = Limit::UnpackedContinuation(UNPACKED_CONTINUATION_BYTES);

/// The number under which each set of rules is stored.
const STORED_RULES: [(u32, ScriptRules); 4] = [
    (0, ScriptRules::StoredEdition1),
    (2, ScriptRules::StoredEdition2),
    (3, ScriptRules::Codex),
    (4, ScriptRules::Own),
];

/// Adds a fixed cost for each record. Otherwise a flood of empty records could take far more memory than its size in
/// bytes suggests.
fn weight(bytes: usize, records: usize) -> usize {
    bytes + records * ENTRY_BYTES
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use base64::{Engine, engine::general_purpose::STANDARD};
    use flate2::bufread::DeflateDecoder;

    use super::*;

    fn records(continuation: &[u8]) -> Vec<u8> {
        let mut records = Vec::new();
        DeflateDecoder::new(&continuation[MAGIC.len() + 1 + CHECK_BYTES..]).read_to_end(&mut records).unwrap();
        records
    }

    #[test]
    fn the_records_of_a_released_continuation_are_written_again_byte_for_byte() {
        let fixture: serde_json::Value =
            serde_json::from_str(include_str!("../../../tests/fixtures/continuation-v1.json")).unwrap();
        let released = STANDARD.decode(fixture["continuation"].as_str().unwrap()).unwrap();
        let Opened { plan, journal, .. } = open(&released, |_| Ok(())).unwrap();
        let mut transcript = JournalWriter::begin(&plan, &journal);
        transcript.catch_up(&journal);
        assert_eq!(records(&transcript.continuation(usize::MAX).unwrap()), records(&released));
    }
}
