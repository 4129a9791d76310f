//! What a cell is told about a tool.

use serde::{Deserialize, Serialize};

/// A tool's entry in `ALL_TOOLS`, less its name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub description: String,
    pub signature: Option<String>,
}

impl Listing {
    pub fn bytes(&self) -> usize {
        self.description.len() + self.signature.as_ref().map_or(0, String::len)
    }
}

/// What a tool takes and gives. Each schema is JSON text, or empty.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schemas {
    pub input: String,
    pub output: String,
    pub takes_text: bool,
    /// The result is an MCP `CallToolResult`, and `output` describes its `structuredContent`.
    pub gives_mcp_result: bool,
    pub marks: Marks,
    /// An operation of an API. Its schemas can be vast, so its declaration is shortened to fit a budget.
    pub is_operation: bool,
}

/// What a tool says about its own effects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marks {
    pub read_only: bool,
    pub destructive: bool,
    /// Repeating a call has no further effect.
    pub idempotent: bool,
    /// Every call waits for an approval. Only a caller's own tool has this mark.
    pub ask: bool,
}

impl Schemas {
    pub fn bytes(&self) -> usize {
        self.input.len() + self.output.len()
    }

    pub fn checked_input(&self) -> Option<&str> {
        Some(&*self.input).filter(|schema| !schema.is_empty() && !self.takes_text)
    }
}
