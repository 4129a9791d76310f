//! JSON that the server passes on as text and never builds as a tree.

use std::mem::replace;

use serde::de::IgnoredAny;
use sha2::{Digest, Sha256};

use super::loose_json::tokens;

/// Checks the syntax in one pass, at any depth and without recursion.
pub fn check(text: &str) -> serde_json::Result<()> {
    serde_json::from_str::<IgnoredAny>(text).map(drop)
}

/// Returns the same JSON on one line. Fails on input that Codex's parser refuses: deep nesting and lone surrogates.
pub fn compact(text: &str) -> serde_json::Result<String> {
    let mut parser = serde_json::Deserializer::from_str(text);
    serde_transcode::transcode(&mut parser, &mut serde_json::Serializer::new(std::io::sink()))?;
    parser.end()?;
    // The parser rounds a long number, so the line is made of the text itself.
    Ok(tokens_without_spaces(text).collect())
}

fn tokens_without_spaces(json: &str) -> impl Iterator<Item = &str> {
    tokens(json).filter(|token| !token.trim().is_empty())
}

/// An upper bound on the memory that `text` would take as a `serde_json::Value`, computed without parsing it.
pub fn tree_bytes(text: &str) -> usize {
    let (mut bytes, mut in_string, mut is_escaped) = (text.len(), false, false);
    for byte in text.bytes() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            // A list or a table starts with room for four values, and doubles its room as it grows.
            b'[' | b'{' if !in_string => bytes += 6 * size_of::<serde_json::Value>(),
            b',' | b':' if !in_string => bytes += 2 * size_of::<serde_json::Value>(),
            _ => {}
        }
    }
    bytes
}

/// Whether an MCP result has `isError` set.
pub fn is_mcp_failure(result: &str) -> bool {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Flagged {
        is_error: bool,
    }
    result.contains("\"isError\"") && serde_json::from_str(result).is_ok_and(|Flagged { is_error }| is_error)
}

/// A digest of valid JSON in which the order of keys does not count. Unlike a parsed tree, it keeps every digit.
pub fn digest(json: &str) -> [u8; 32] {
    /// An array or object that has not ended. The members of an object are hashed one by one.
    #[derive(Default)]
    struct Open {
        latest: Sha256,
        members: Option<Vec<[u8; 32]>>,
    }

    let (mut open, mut outer) = (Open::default(), Vec::new());
    for token in tokens_without_spaces(json) {
        if let (Some(members), "," | "}") = (&mut open.members, token) {
            members.push(open.latest.finalize_reset().into());
        }
        match token {
            "{" | "[" => {
                outer.push(replace(&mut open, Open { members: (token == "{").then(Vec::new), ..Open::default() }))
            }
            "}" | "]" => {
                let Open { mut latest, members } = replace(&mut open, outer.pop().unwrap_or_default());
                let mut members = members.unwrap_or_default();
                members.sort_unstable();
                latest.update(members.as_flattened());
                open.latest.update(token);
                open.latest.update(latest.finalize());
            }
            "," if open.members.is_some() => {}
            _ => open.latest.update(token),
        }
    }
    open.latest.finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_order_of_keys_and_spaces_do_not_count_in_a_digest() {
        assert_eq!(digest(r#"{"a":[1,{"b":2,"c":"},"}],"d":{}}"#), digest(r#"{"d": {}, "a": [1, {"c":"},", "b":2}]}"#));
        let long = ["123456789012345678901234567890", "123456789012345678901234567891"];
        let others =
            ["[1,2]", "[2,1]", "[12]", "[[1],2]", "[]", "{}", r#"{"a":1,"b":2}"#, r#"{"a":2,"b":1}"#, "1", "\"1\""];
        let digests: std::collections::HashSet<_> = long.iter().chain(&others).map(|json| digest(json)).collect();
        assert_eq!(digests.len(), long.len() + others.len());
    }
}
