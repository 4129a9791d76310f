//! Plays back what a cell learned before a pause, and records what it learns afterwards.

use std::{collections::VecDeque, mem::take, time::Duration};

use bytes::Bytes;
use cellhost_frames::{Fact, Report};
use prost::encoding::{decode_varint, encode_varint};

use crate::channel;

/// Coarse, so that a loop which watches the clock records little.
const TICK_MICROS: u64 = 100;
const REPORT_BYTES: usize = 32 << 10;

pub struct Tape {
    /// Since 1970. The clock is the wall's, since no other is shared between machines.
    began: Duration,
    /// The latest reading, in ticks since then. It never goes back.
    ticks: u64,
    played: Bytes,
    /// How many more reads give the latest reading that was played back.
    repeats: u64,
    lookups: VecDeque<String>,
    recorded: Vec<u8>,
    /// The latest new reading's advance and number of reads, which are not in `recorded` yet.
    open: Option<(u64, u64)>,
}

impl Tape {
    pub fn new(began: Duration, facts: Vec<Fact>) -> Self {
        let (played, lookups, recorded) = Default::default();
        let mut tape = Self { began, ticks: 0, played, repeats: 0, lookups, recorded, open: None };
        tape.add(facts);
        tape
    }

    pub fn add(&mut self, facts: Vec<Fact>) {
        let mut clock = self.played.to_vec();
        for fact in facts {
            match fact {
                Fact::Clock(readings) => clock.extend(readings),
                Fact::Lookup(answer) => self.lookups.push_back(answer),
            }
        }
        self.played = clock.into();
    }

    /// The time since 1970, which is good to a millisecond.
    pub fn read_date(&mut self) -> Duration {
        let since_latest = Duration::from_millis(1);
        self.began.saturating_add(self.read_clock(since_latest))
    }

    /// The time since the run began. It stands still until it has advanced by `least`.
    pub fn read_clock(&mut self, least: Duration) -> Duration {
        if self.repeats == 0
            && let (Ok(advance), Ok(reads)) = (decode_varint(&mut self.played), decode_varint(&mut self.played))
        {
            (self.ticks, self.repeats) = (self.ticks.saturating_add(advance), reads);
        }
        match self.repeats.checked_sub(1) {
            Some(left) => self.repeats = left,
            None => {
                let advance = self.peek_clock().saturating_sub(self.latest());
                self.record(if advance < least { 0 } else { advance.as_micros() as u64 / TICK_MICROS });
            }
        }
        self.latest()
    }

    pub fn peek_clock(&self) -> Duration {
        cellhost_frames::since_1970().saturating_sub(self.began).max(self.latest())
    }

    pub fn replay_lookup(&mut self) -> Option<String> {
        self.lookups.pop_front()
    }

    pub fn record_lookup(&mut self, answer: &str) {
        channel::send(&Report::Fact(Fact::Lookup(answer.into())));
    }

    pub fn flush(&mut self) {
        self.close_reading();
        if !self.recorded.is_empty() {
            channel::send(&Report::Fact(Fact::Clock(take(&mut self.recorded))));
        }
    }

    fn latest(&self) -> Duration {
        Duration::from_micros(self.ticks.saturating_mul(TICK_MICROS))
    }

    fn record(&mut self, advance: u64) {
        if let (0, Some((_, reads))) = (advance, &mut self.open) {
            return *reads += 1;
        }
        if self.recorded.len() < REPORT_BYTES {
            self.close_reading()
        } else {
            self.flush()
        }
        (self.ticks, self.open) = (self.ticks.saturating_add(advance), Some((advance, 1)));
    }

    fn close_reading(&mut self) {
        for number in self.open.take().into_iter().flat_map(<[u64; 2]>::from) {
            encode_varint(number, &mut self.recorded);
        }
    }
}
