//! Which set of rules a script runs under.

use serde::{Deserialize, Serialize};

/// `docs/scripts.md` describes them. A replay must repeat what its script did, so a change to what a script sees or
/// does needs a new variant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ScriptRules {
    /// cellhost's own: work is done or reported as not done, and output is bounded.
    #[default]
    Own,
    /// Those of Codex's own host.
    Codex,
    /// Only for a stored pause that recorded edition 1. They are Codex's, but with Errors, input checks and tool search.
    StoredEdition1,
    /// Only for a stored pause that recorded edition 2. They are cellhost's own, but choose the function to call
    /// less carefully, let an iterator or the like become `{}` in JSON, and lack `error.delivery`.
    StoredEdition2,
    /// Only for a stored pause that recorded these. They are cellhost's own, but round long numbers, catch no slips in
    /// a call's input or result, and lack modules, reuse and the formats.
    StoredUnchecked,
}

#[derive(Debug, thiserror::Error)]
#[error("must be 1 or 2, since this host knows no edition {0}")]
pub struct UnknownEdition(u32);

impl ScriptRules {
    /// The rules that a request asks for. Protobuf gives 0 for a field that is not set.
    pub fn of_edition(edition: u32) -> Result<Self, UnknownEdition> {
        match edition {
            0 | 2 => Ok(Self::Own),
            1 => Ok(Self::Codex),
            _ => Err(UnknownEdition(edition)),
        }
    }

    /// The number by which a request asks for these rules.
    pub fn edition(self) -> u32 {
        if self.are_own() { 2 } else { 1 }
    }

    pub fn are_own(self) -> bool {
        matches!(self, Self::Own | Self::StoredEdition2 | Self::StoredUnchecked)
    }

    /// Whether they are cellhost's own, with none of the differences of edition 2 as it was stored.
    pub fn follow_edition_2(self) -> bool {
        matches!(self, Self::Own | Self::StoredUnchecked)
    }

    /// Whether values cross exactly and slips are caught. Modules, reuse and the formats come with that.
    pub fn catch_slips(self) -> bool {
        self == Self::Own
    }

    /// Whether a failed tool or a misused helper throws a string, and not an Error.
    pub fn throw_strings(self) -> bool {
        self == Self::Codex
    }

    /// Whether the Error of a failed call has `delivery`.
    pub fn show_delivery(self) -> bool {
        self.follow_edition_2()
    }

    /// Whether scripts have `searchTools` and `describeTool`.
    pub fn have_tool_search(self) -> bool {
        self != Self::Codex
    }

    /// Whether a call's input is held against its tool's schema.
    pub fn check_inputs(self) -> bool {
        self != Self::Codex
    }
}
