//! Compresses the larger of the texts that turns leave in the ledger.

use std::io::{Read, Write};

use flate2::{Compression, read::DeflateDecoder, write::DeflateEncoder};

use crate::plumbing::heavy;

const PLAIN: u8 = 0;
const DEFLATED: u8 = 1;
/// Below this, setting the compressor up would cost more than it saves.
const SMALLEST_DEFLATED: usize = 2048;

/// The first byte says how the rest is packed.
pub fn pack(bytes: &[u8]) -> Vec<u8> {
    let deflate = || {
        let mut encoder = DeflateEncoder::new(vec![DEFLATED], Compression::fast());
        encoder.write_all(bytes).and_then(|()| encoder.finish()).ok()
    };
    let deflated = (bytes.len() >= SMALLEST_DEFLATED).then(|| heavy::run(bytes.len(), deflate));
    deflated.flatten().unwrap_or_else(|| [&[PLAIN], bytes].concat())
}

pub fn unpack(packed: &[u8], into: &mut Vec<u8>) -> std::io::Result<()> {
    match packed {
        [PLAIN, bytes @ ..] => into.write_all(bytes),
        [DEFLATED, bytes @ ..] => {
            heavy::run(4 * bytes.len(), || DeflateDecoder::new(bytes).read_to_end(into).map(drop))
        }
        _ => Err(std::io::Error::other("a row is packed in a way that this release does not know")),
    }
}
