//! The ids of the cell that makes a call.

use std::{fmt, sync::Arc};

/// Counts from 1 in each session. It is short because models type it back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CellId(pub u64);

impl CellId {
    /// Text that is not an id in the host's format parses to 0, which no cell has.
    pub fn parse(text: &str) -> Self {
        Self(text.parse().ok().filter(|_| !text.starts_with(['0', '+'])).unwrap_or(0))
    }
}

impl fmt::Display for CellId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The ids that every event of a cell carries.
#[derive(Debug, PartialEq, Eq)]
pub struct Execution {
    pub id: Arc<str>,
    pub cell: CellId,
    pub tool_call_id: String,
}
