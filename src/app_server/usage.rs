//! A count of tokens, as Codex reports it.

use serde::{Deserialize, Serialize};

use super::message::lenient;

/// Codex's files spell the names otherwise than its messages do.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, PartialEq, Eq)]
#[serde(default, rename_all = "camelCase")]
pub struct Usage {
    #[serde(deserialize_with = "lenient", alias = "input_tokens")]
    pub input_tokens: u64,
    #[serde(deserialize_with = "lenient", alias = "cached_input_tokens")]
    pub cached_input_tokens: u64,
    #[serde(deserialize_with = "lenient", alias = "cache_write_input_tokens")]
    pub cache_write_input_tokens: u64,
    #[serde(deserialize_with = "lenient", alias = "output_tokens")]
    pub output_tokens: u64,
    #[serde(deserialize_with = "lenient", alias = "reasoning_output_tokens")]
    pub reasoning_output_tokens: u64,
    #[serde(deserialize_with = "lenient", alias = "total_tokens")]
    pub total_tokens: u64,
}

impl Usage {
    pub fn since(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    pub fn and(self, more: Self) -> Self {
        self.combine(more, u64::saturating_add)
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            input_tokens: with(self.input_tokens, other.input_tokens),
            cached_input_tokens: with(self.cached_input_tokens, other.cached_input_tokens),
            cache_write_input_tokens: with(self.cache_write_input_tokens, other.cache_write_input_tokens),
            output_tokens: with(self.output_tokens, other.output_tokens),
            reasoning_output_tokens: with(self.reasoning_output_tokens, other.reasoning_output_tokens),
            total_tokens: with(self.total_tokens, other.total_tokens),
        }
    }
}
