//! Keeps the digits of a whole number past 64 bits, which a `serde_json::Value` would round.
//!
//! In the tree, such a number is a string that begins with a mark which no caller can guess.

use std::{borrow::Cow, sync::LazyLock};

use serde_json::Value;

use crate::plumbing::loose_json::tokens;

static MARK: LazyLock<String> = LazyLock::new(|| uuid::Uuid::new_v4().to_string());

/// Call this on JSON before it is parsed.
pub fn protect(json: &str) -> Cow<'_, str> {
    if !tokens(json).any(is_long) {
        return json.into();
    }
    let mark = &*MARK;
    tokens(json).map(|token| if is_long(token) { format!("\"{mark}{token}\"") } else { token.into() }).collect()
}

fn is_long(token: &str) -> bool {
    let digits = token.strip_prefix('-').unwrap_or(token);
    let is_whole = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_whole && token.parse::<i64>().is_err() && token.parse::<u64>().is_err()
}

/// The text of a string in the tree.
pub fn unmarked(text: &str) -> &str {
    text.strip_prefix(&*MARK).unwrap_or(text)
}

pub fn json_of(value: &Value) -> String {
    let json = value.to_string();
    if !json.contains(&*MARK) {
        return json;
    }
    let restore = |token| str::strip_prefix(token, '"')?.strip_prefix(&*MARK)?.strip_suffix('"');
    tokens(&json).map(|token| restore(token).unwrap_or(token)).collect()
}
