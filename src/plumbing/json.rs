//! JSON that the server passes on as text and never builds as a tree.

use serde::de::IgnoredAny;

/// Checks the syntax in one pass, at any depth and without recursion.
pub fn check(text: &str) -> serde_json::Result<()> {
    serde_json::from_str::<IgnoredAny>(text).map(drop)
}

/// Returns the same JSON on one line. Fails on input that Codex's parser refuses: deep nesting and lone surrogates.
pub fn compact(text: &str) -> serde_json::Result<String> {
    let (mut parser, mut line) = (serde_json::Deserializer::from_str(text), Vec::with_capacity(text.len()));
    serde_transcode::transcode(&mut parser, &mut serde_json::Serializer::new(&mut line))?;
    parser.end()?;
    String::from_utf8(line).map_err(serde::de::Error::custom)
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
