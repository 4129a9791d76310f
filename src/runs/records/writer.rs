//! The records of a run so far. Each is compressed once, however many pauses follow.

use cellhost_frames::{CallResult, Limit};
use flate2::{Compress, Compression, FlushCompress};
use prost::Message;
use sha2::{Digest, Sha256};

use super::{
    CHECK_BYTES, LAST_BLOCK, MAGIC, UNPACKED_LIMIT, VERSION,
    stored::{self, Record, record::Kind},
    weight, writing,
};
use crate::{
    admission::{AskedLimits, UNPACKED_CONTINUATION_BYTES, copy_limits},
    runs::plan::Plan,
    session::{Journal, Pause, Spent},
};

#[derive(Default)]
pub struct JournalWriter {
    /// Chunks of DEFLATE blocks. No chunk refers to an earlier one, so more can be added at any time.
    packed: Vec<u8>,
    /// The records that are not compressed yet, each after its length.
    fresh: Vec<u8>,
    weight: usize,
    /// How many entries of each of the journal's lists have been recorded.
    recorded: [usize; 4],
}

impl JournalWriter {
    pub fn begin(plan: &Plan, journal: &Journal) -> Self {
        let mut transcript = Self::default();
        writing::beginning(plan, journal).for_each(|kind| transcript.push(kind));
        transcript
    }

    /// Goes on from records that were read. They are in either `packed` or `fresh`.
    pub(super) fn reopened(packed: Vec<u8>, fresh: Vec<u8>, weight: usize, journal: &Journal) -> Self {
        Self { packed, fresh, weight, recorded: lengths(journal) }
    }

    /// Records the entries that the journal has gained.
    pub fn catch_up(&mut self, journal: &Journal) {
        let [calls, steps, facts, releases] = std::mem::replace(&mut self.recorded, lengths(journal));
        let calls = journal.calls.iter().skip(calls).map(writing::call);
        let steps = journal.steps.iter().skip(steps).map(writing::step);
        let facts = journal.facts.iter().skip(facts).map(writing::fact);
        let releases = journal.releases.iter().skip(releases).map(writing::release);
        calls.chain(steps).chain(facts).chain(releases).for_each(|kind| self.push(kind));
    }

    /// Counts entries that another host has recorded.
    pub fn skip(&mut self, sequel: &Journal, weight: usize) {
        self.recorded.iter_mut().zip(lengths(sequel)).for_each(|(recorded, more)| *recorded += more);
        self.weight += weight;
    }

    /// Adds to the store that the run began with.
    pub fn note_store_entry(&mut self, key: &str, json: &str) {
        self.push(Kind::StoreEntry(stored::StoreEntry { key: key.into(), json: json.into() }));
    }

    pub fn note_pause(&mut self, Pause { at, was_suspended }: Pause, spent: Spent) {
        self.push(Kind::Pause(stored::Pause {
            unix_micros: at.as_micros() as u64,
            output_bytes: spent.bytes,
            withheld_bytes: spent.withheld_bytes,
            suspended: was_suspended,
        }));
    }

    pub fn note_saved_result(&mut self, call: u64, result: CallResult) {
        self.push(Kind::SavedResult(writing::settled(call, result)));
    }

    pub fn note_lowered_limits(&mut self, limits: AskedLimits) {
        self.push(Kind::LoweredLimits(copy_limits!(limits => stored::Limits)));
    }

    pub fn memory_bytes(&self) -> usize {
        self.packed.len() + self.fresh.len()
    }

    pub fn recorded_calls(&self) -> usize {
        self.recorded[0]
    }

    pub fn recorded_steps(&self) -> usize {
        self.recorded[1]
    }

    /// Counts something that is stored beside the records towards their limit.
    pub fn count_besides(&mut self, bytes: usize) {
        self.weight += bytes;
    }

    /// For a run whose earlier chunks are kept elsewhere.
    pub fn forget_chunks(&mut self) {
        self.packed = Vec::new();
    }

    /// Takes out what has been recorded since the last call, as one compressed chunk.
    pub fn take_chunk(&mut self) -> Result<Vec<u8>, Limit> {
        if self.weight > UNPACKED_CONTINUATION_BYTES {
            return Err(UNPACKED_LIMIT);
        }
        Ok(deflate_chunk(&std::mem::take(&mut self.fresh)))
    }

    /// Returns the continuation, or the limit that it would exceed.
    pub fn continuation(&mut self, most_bytes: usize) -> Result<Vec<u8>, Limit> {
        let chunk = self.take_chunk()?;
        self.packed.extend(chunk);
        Some(Self::framed(&self.packed))
            .filter(|framed| framed.len() <= most_bytes)
            .ok_or(Limit::Continuation(most_bytes))
    }

    /// Makes a continuation of all the chunks of a run.
    pub fn framed(chunks: &[u8]) -> Vec<u8> {
        let check = Sha256::new_with_prefix(chunks).chain_update(LAST_BLOCK).finalize();
        [&MAGIC[..], &[VERSION], &check[..CHECK_BYTES], chunks, &LAST_BLOCK].concat()
    }

    fn push(&mut self, kind: Kind) {
        let before = self.fresh.len();
        // Encoding into a `Vec` cannot fail.
        _ = Record { kind: Some(kind) }.encode_length_delimited(&mut self.fresh);
        self.weight += weight(self.fresh.len() - before, 1);
    }
}

/// Compresses `records` so that the chunk ends on a whole byte, without ending the stream.
///
/// It takes one call into a buffer that surely has room. A flush that fills its buffer can stop short when it is
/// continued, as that of flate2's `DeflateEncoder` does.
fn deflate_chunk(records: &[u8]) -> Vec<u8> {
    // DEFLATE's worst case is nine bits for a byte, and a few bytes for each block.
    let mut chunk = Vec::with_capacity(records.len() + records.len() / 4 + 1024);
    // It fails only for a compressor that has been used before.
    _ = Compress::new(Compression::fast(), false).compress_vec(records, &mut chunk, FlushCompress::Sync);
    chunk.shrink_to_fit();
    chunk
}

fn lengths(journal: &Journal) -> [usize; 4] {
    [journal.calls.len(), journal.steps.len(), journal.facts.len(), journal.releases.len()]
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use flate2::bufread::DeflateDecoder;
    use rand::{RngExt, SeedableRng, rngs::ChaCha20Rng};

    use super::*;

    #[test]
    fn a_chunk_of_any_size_is_whole_and_can_be_followed_by_another() {
        let mut random = ChaCha20Rng::seed_from_u64(7);
        for kinds_of_bytes in [64, 256] {
            let noise: Vec<u8> = (0..200_000).map(|_| random.random_range(0..kinds_of_bytes) as u8).collect();
            for size in [0, 1].into_iter().chain((30_000..noise.len()).step_by(1499)) {
                let packed = [&deflate_chunk(&noise[..size]), &deflate_chunk(b"next"), &LAST_BLOCK[..]].concat();
                let mut unpacked = Vec::new();
                DeflateDecoder::new(&packed[..]).read_to_end(&mut unpacked).unwrap();
                assert!(unpacked == [&noise[..size], b"next"].concat(), "{size} bytes of {kinds_of_bytes} kinds");
            }
        }
    }
}
