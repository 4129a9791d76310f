//! The headers in which the revision without a handshake repeats parts of a request, for proxies to route by.

use std::collections::HashSet;

use base64::{Engine, engine::general_purpose::STANDARD};
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;

/// With it, a tool's schema asks for an argument to be repeated.
pub const MIRROR_KEYWORD: &str = "x-mcp-header";

/// MCP sends a value in base64 if a header could not hold it as it is.
pub fn header(name: &str, value: &str) -> Option<(HeaderName, HeaderValue)> {
    let is_plain = value.bytes().all(|byte| (b' '..=b'~').contains(&byte))
        && value.trim() == value
        && !value.starts_with("=?base64?");
    let value = if is_plain { value.into() } else { format!("=?base64?{}?=", STANDARD.encode(value)) };
    name.parse().ok().zip(value.parse().ok())
}

pub fn mirror_arguments(schema: &Value, value: &Value, headers: &mut HeaderMap) {
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let text = match &value[name] {
            Value::String(text) => Some(text.clone()),
            plain @ (Value::Number(_) | Value::Bool(_)) => Some(plain.to_string()),
            _ => None,
        };
        if let Some((name, text)) = property[MIRROR_KEYWORD].as_str().zip(text)
            && let Some((name, value)) = header(&format!("mcp-param-{name}"), &text)
        {
            // The table has a bound of its own, which no server would accept a request near.
            _ = headers.try_insert(name, value);
        }
        mirror_arguments(property, &value[name], headers);
    }
}

/// MCP tells a client to leave out a tool unless each of its headers has a name of its own and a simple type.
pub fn can_mirror(schema: &str) -> bool {
    !schema.contains(MIRROR_KEYWORD)
        || are_sound(&serde_json::from_str(schema).unwrap_or_default(), &mut HashSet::new())
}

fn are_sound(schema: &Value, names: &mut HashSet<HeaderName>) -> bool {
    let is_simple = |kind: &Value| matches!(kind.as_str(), Some("string" | "integer" | "boolean"));
    schema["properties"].as_object().into_iter().flatten().all(|(_, property)| {
        let Some(name) = property.get(MIRROR_KEYWORD) else { return are_sound(property, names) };
        let has_simple_type = match &property["type"] {
            Value::Array(kinds) => kinds.iter().all(|kind| is_simple(kind) || kind == "null"),
            // Python writes a string that may be left out as `anyOf`.
            Value::Null => true,
            kind => is_simple(kind),
        };
        has_simple_type && name.as_str().and_then(|name| name.parse().ok()).is_some_and(|name| names.insert(name))
    })
}
