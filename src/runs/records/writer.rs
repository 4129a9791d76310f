//! Turns what a run's journal has gained into a chunk of compressed records.

use cellhost_frames::CallResult;
use flate2::{Compress, Compression, FlushCompress};
use prost::Message;

use super::{
    stored::{self, Record, record::Kind},
    weight, writing,
};
use crate::{
    admission::{AskedLimits, copy_limits},
    runs::plan::Plan,
    session::{Journal, Pause, Spent},
};

#[derive(Default)]
pub struct JournalWriter {
    /// The records that are in no chunk yet, each after its length.
    fresh: Vec<u8>,
    weight: usize,
    recorded: Lengths,
}

/// A number of entries in each of a journal's lists.
#[derive(Clone, Copy, Default)]
pub struct Lengths {
    pub calls: usize,
    pub steps: usize,
    facts: usize,
    pub releases: usize,
    loads: usize,
    has_finished_calls: bool,
    pub saved_results: usize,
}

impl JournalWriter {
    pub fn note_plan(&mut self, plan: &Plan, journal: &Journal) {
        writing::beginning(plan, journal).for_each(|kind| self.push(kind));
    }

    /// Records the entries that the journal has gained.
    pub fn catch_up(&mut self, journal: &Journal) {
        let recorded = std::mem::take(&mut self.recorded);
        self.skip(journal, 0);
        let calls = journal.calls.iter().skip(recorded.calls).map(writing::call);
        let steps = journal.steps.iter().skip(recorded.steps).map(writing::step);
        let facts = journal.facts.iter().skip(recorded.facts).map(writing::fact);
        let releases = journal.releases.iter().skip(recorded.releases).map(writing::release);
        let loads = journal.loads.iter().skip(recorded.loads).map(writing::load);
        calls.chain(steps).chain(facts).chain(releases).chain(loads).for_each(|kind| self.push(kind));
        if let Some(json) = journal.finished_calls.as_deref().filter(|_| !recorded.has_finished_calls) {
            self.push(Kind::FinishedCalls(json.into()));
        }
        for (call, result) in journal.saved_results.iter().skip(recorded.saved_results) {
            self.note_saved_result(*call, result.clone());
        }
    }

    /// Counts entries that are in the ledger already.
    pub fn skip(&mut self, entries: &Journal, weight: usize) {
        self.recorded.calls += entries.calls.len();
        self.recorded.steps += entries.steps.len();
        self.recorded.facts += entries.facts.len();
        self.recorded.releases += entries.releases.len();
        self.recorded.loads += entries.loads.len();
        self.recorded.has_finished_calls |= entries.finished_calls.is_some();
        self.recorded.saved_results += entries.saved_results.len();
        self.weight += weight;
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

    pub fn fresh_bytes(&self) -> usize {
        self.fresh.len()
    }

    pub fn recorded(&self) -> Lengths {
        self.recorded
    }

    /// What all the run's records count for against their limit.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Counts something that is stored beside the records towards their limit.
    pub fn count_besides(&mut self, bytes: usize) {
        self.weight += bytes;
    }

    /// Takes out what has been recorded since the last call. No chunk refers to an earlier one.
    pub fn take_chunk(&mut self) -> Vec<u8> {
        deflate_chunk(&std::mem::take(&mut self.fresh))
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

#[cfg(test)]
mod tests {
    use std::io::Read;

    use flate2::bufread::DeflateDecoder;
    use rand::{RngExt, SeedableRng, rngs::ChaCha20Rng};

    use super::{super::LAST_BLOCK, *};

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
