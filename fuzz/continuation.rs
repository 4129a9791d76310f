//! Any bytes are refused as a continuation, or open as a run that can be written and opened again unchanged.

#![no_main]

#[path = "../src/admission/mod.rs"]
mod admission;
#[path = "../src/plumbing"]
mod plumbing {
    pub mod json;
    pub mod reloading;
    pub mod text_file;
}
#[path = "../src/runs"]
mod runs {
    pub mod continuation;
    mod plan;
}
#[path = "../src/session"]
mod session {
    mod budget;
    mod truncate;
    mod journal;
    #[path = "state/options.rs"]
    mod options;
    mod output;
    pub use truncate::Spent;
    pub use journal::*;
    pub use options::SessionOptions;
}

use std::io::Read;

use flate2::{Compression, bufread::DeflateEncoder};
use runs::continuation::{Opened, JournalWriter, open};
use sha2::{Digest, Sha256};

fn rewritten(continuation: &[u8]) -> Option<Vec<u8>> {
    let Opened { plan, journal, .. } = open(continuation, |_| Ok(())).ok()?;
    let mut transcript = JournalWriter::begin(&plan, &journal);
    transcript.catch_up(&journal);
    Some(transcript.continuation(usize::MAX).unwrap())
}

libfuzzer_sys::fuzz_target!(|records: &[u8]| {
    rewritten(records);
    // The fuzzer could never guess a checksum, so its bytes are also tried inside a sound frame.
    let mut packed = Vec::new();
    DeflateEncoder::new(records, Compression::none()).read_to_end(&mut packed).unwrap();
    if let Some(once) = rewritten(&[b"CHC\x02", &Sha256::digest(&packed)[..8], &packed].concat()) {
        assert_eq!(rewritten(&once), Some(once));
    }
});
