//! What the declarations of all tools share: their room, and their named types.

use std::collections::{HashMap, HashSet};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Full,
    /// A tool has the first sentence of its description, and its fields have none.
    Brief,
}

/// The declarations have outgrown their room.
pub struct TooLong;

pub struct Shared {
    pub detail: Detail,
    pub aliases: String,
    pub alias_names: HashSet<String>,
    /// The name of each type that has been declared, by its fingerprint.
    pub declared: HashMap<u64, String>,
    room: usize,
}

impl Shared {
    pub fn new(detail: Detail, room: usize) -> Self {
        Self { detail, room, aliases: String::new(), alias_names: HashSet::new(), declared: HashMap::new() }
    }

    /// Counts text that will be in the declarations, so that no schema takes more work than there is room.
    pub fn spend(&mut self, text: &str) -> Result<(), TooLong> {
        self.room = self.room.checked_sub(text.len()).ok_or(TooLong)?;
        Ok(())
    }
}
