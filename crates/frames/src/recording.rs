//! What a cell needs in order to do again exactly what it did before.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// What makes a cell do again what it did before, given the same results and wake-ups.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Recording {
    pub origin: Origin,
    pub facts: Vec<Fact>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// Since 1970.
    pub began: Duration,
    pub seed: [u8; 32],
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    /// An IANA name, a POSIX rule or, for a zone that has neither, nothing.
    pub zone: String,
    pub locale: String,
}

/// Something that a script learned without an input. The continuation's proto says what each holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fact {
    Clock(Vec<u8>),
    Lookup(String),
}

impl Fact {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Clock(readings) => readings.len(),
            Self::Lookup(answer) => answer.len(),
        }
    }
}

/// The wall clock, in the form that an [`Origin`] has.
pub fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
