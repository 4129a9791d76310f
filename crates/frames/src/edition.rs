//! Which set of rules a script runs under.

use serde::{Deserialize, Serialize};

/// `docs/editions.md` lists the differences. A released edition never changes its rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edition {
    /// The rules of Codex's own host.
    #[default]
    One = 1,
    /// Work is done or reported as not done, and output is bounded.
    Two = 2,
}

#[derive(Debug, thiserror::Error)]
#[error("must be 1 or 2, since this host knows no edition {0}")]
pub struct UnknownEdition(u32);

impl TryFrom<u32> for Edition {
    type Error = UnknownEdition;

    /// Protobuf gives 0 for a field that is not set.
    fn try_from(number: u32) -> Result<Self, UnknownEdition> {
        match number {
            0 | 1 => Ok(Self::One),
            2 => Ok(Self::Two),
            _ => Err(UnknownEdition(number)),
        }
    }
}
