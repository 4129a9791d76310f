//! Any bytes are refused as a continuation, or open as a run that can be written and opened again unchanged.

#![no_main]

#[path = "../src/admission/mod.rs"]
mod admission;
#[path = "../src/calls"]
mod calls {
    mod state;
    pub use state::CallState;
}
#[path = "../src/ledger/import/mod.rs"]
mod import;
#[path = "../src/plumbing"]
mod plumbing {
    pub mod heavy;
    pub mod json;
    pub mod loose_json;
    pub mod reloading;
    pub mod text_file;
}
#[path = "../src/runs"]
mod runs {
    mod plan;
    pub mod records;
}
#[path = "../src/session"]
mod session {
    mod budget;
    mod journal;
    #[path = "state/options.rs"]
    mod options;
    mod output;
    mod truncate;
    pub use journal::*;
    pub use options::SessionOptions;
    pub use truncate::Spent;
}

use std::io::Read;

use cellhost_frames::{Limit, MIB};
use flate2::{Compression, bufread::DeflateEncoder};
use runs::records::{JournalWriter, LAST_BLOCK, Opened, open};

const MOST_BYTES: usize = 16 * MIB;

fn rewritten(packed: &[u8]) -> Option<Vec<u8>> {
    let Opened { plan, journal, .. } = open(packed, (Limit::Journal(MOST_BYTES), MOST_BYTES), &|_| Ok(())).ok()?;
    let mut writer = JournalWriter::default();
    writer.note_plan(&plan, &journal);
    writer.catch_up(&journal);
    Some([&writer.take_chunk()[..], &LAST_BLOCK].concat())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let seals = import::Seals::load(import::SealOptions::default()).unwrap();
    _ = import::unwrap(bytes.into(), &admission::Caller::default(), &seals);
    // The fuzzer could never guess a checksum, so its bytes are also tried as the records behind one.
    let mut packed = Vec::new();
    DeflateEncoder::new(bytes, Compression::none()).read_to_end(&mut packed).unwrap();
    if let Some(once) = rewritten(&packed) {
        assert_eq!(rewritten(&once), Some(once));
    }
});
