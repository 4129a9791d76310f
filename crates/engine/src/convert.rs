//! How values leave a script as text or JSON.

use cellhost_frames::ScriptRules;
use rquickjs::{Error, Result, Type, Value};

use crate::{
    cell, roots,
    throw::throw,
    values::{as_text, coerce, describe, lossy},
};

/// Codex's JSON parser refuses this depth, so no call may carry it.
const MAX_DEPTH: usize = 128;
/// Codex's JSON parser gives these keys a meaning of its own.
const RESERVED_KEYS: [&str; 2] = ["\"$serde_json::private::Number\":", "\"$serde_json::private::RawValue\":"];

/// As `text()` prints it.
pub fn to_text(value: &Value<'_>) -> Result<String> {
    if cell::has_own_rules() && (value.is_object() || value.type_of() == Type::Symbol) {
        lossy(&roots::prelude(value.ctx(), "printable")?.call((value,))?)
    } else if value.is_object() || value.type_of() == Type::Symbol {
        Ok(stringify(value)?.unwrap_or_else(|| "undefined".into()))
    } else {
        coerce(value)
    }
}

/// As a tool's input or a stored value.
pub fn to_json(value: &Value<'_>) -> Result<String> {
    let mut json = stringify(value)?;
    // JSON has nothing but `{}` for a promise, an error, a Map or a Set, so only then is a second look needed.
    if cell::has_own_rules() && json.as_ref().is_some_and(|json| json.contains("{}")) {
        json =
            as_text(&roots::prelude(value.ctx(), "faithfulJson")?.call((value, cell::rules() == ScriptRules::Own))?)?;
    }
    let json = json.ok_or("it has no JSON form").and_then(|json| portable(&json).map(|()| json));
    json.map_err(|problem| throw(value.ctx(), &format!("failed to serialize JavaScript value: {problem}")))
}

fn stringify(value: &Value<'_>) -> Result<Option<String>> {
    let ctx = value.ctx();
    match ctx.json_stringify(value) {
        Ok(json) => json.as_ref().map(lossy).transpose(),
        Err(Error::Exception) if cell::rules().throw_strings() => {
            let thrown = ctx.catch();
            Err(throw(ctx, &describe(&roots::prelude(ctx, "traced")?.call((thrown,))?)))
        }
        Err(error) => Err(error),
    }
}

/// Checks the engine's own JSON for what other parsers would refuse.
fn portable(json: &str) -> std::result::Result<(), &'static str> {
    let (bytes, mut at, mut depth) = (json.as_bytes(), 0, 0_usize);
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'[' | b'{' if depth + 1 == MAX_DEPTH => return Err("it is nested 128 or more levels deep"),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'"' if RESERVED_KEYS.iter().any(|key| bytes[at..].starts_with(key.as_bytes())) => {
                return Err("it has a reserved key");
            }
            b'"' => at = end_of_string(bytes, at + 1)?,
            _ => {}
        }
        at += 1;
    }
    Ok(())
}

fn end_of_string(json: &[u8], mut at: usize) -> std::result::Result<usize, &'static str> {
    while let Some(offset) = json.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        at += offset;
        match json[at..] {
            [b'"', ..] => break,
            // `JSON.stringify` escapes a surrogate only when it has no partner.
            [_, b'u', b'd', b'8'..=b'9' | b'a'..=b'f', ..] => return Err("it holds a lone surrogate"),
            _ => at += 2,
        }
    }
    Ok(at)
}
