//! A call that a script has made, and that Codex has yet to pass on to the turn.
//!
//! Codex takes longer for that than the ledger takes for a save. So the call is saved meanwhile, and need not wait.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::tools::ToolName;

/// A larger input is not worth saving twice.
const INPUT_BYTES: usize = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub struct NextCall {
    pub name: ToolName,
    pub input: String,
    /// The sequence number of the turn's latest event at the time. Codex's item for the call comes later.
    pub after: u64,
}

impl NextCall {
    pub fn new(name: ToolName, input: &str, after: u64) -> Option<Self> {
        (input.len() <= INPUT_BYTES).then(|| Self { name, input: input.into(), after })
    }

    /// Codex may write the same input in another way.
    pub fn is(&self, name: &ToolName, input: &str) -> bool {
        let parsed = |json| serde_json::from_str::<Value>(json).ok();
        let is_alike =
            || input.len() <= 2 * INPUT_BYTES && parsed(input).is_some_and(|input| Some(input) == parsed(&self.input));
        self.name == *name && (self.input == input || is_alike())
    }
}
