//! JSON that the server passes on as text and never builds as a tree.

use serde::de::IgnoredAny;

use crate::refusal::Refusal;

/// Checks the syntax in one pass, at any depth and without recursion.
pub fn check(text: &str) -> serde_json::Result<()> {
    serde_json::from_str::<IgnoredAny>(text).map(drop)
}

pub fn check_field(field: &str, text: &str) -> Result<(), Refusal> {
    check(text).map_err(|error| Refusal::invalid(field, format_args!("is not JSON: {error}")))
}

/// The key that one segment of a JSON pointer stands for.
pub fn pointer_key(segment: &str) -> String {
    segment.replace("~1", "/").replace("~0", "~")
}
