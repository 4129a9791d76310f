//! How values leave a script as text or JSON.

use rquickjs::{Ctx, Error, Result, Type, Value};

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

/// As a stored value, or as a tool's input under rules that catch no slips.
pub fn to_json(value: &Value<'_>) -> Result<String> {
    let (mut json, rules) = (stringify(value)?, cell::rules());
    // JSON has nothing but these for a promise, an error, a Map, a Set or bytes, so only then is a second look needed.
    let is_doubtful = |json: &String| json.contains("{}") || rules.catch_slips() && json.contains("{\"0\":");
    if rules.are_own() && json.as_ref().is_some_and(is_doubtful) {
        json = as_text(&roots::prelude(value.ctx(), "faithfulJson")?.call((value, rules.follow_edition_2()))?)?;
    }
    portable(value.ctx(), json)
}

/// Throws unless there is JSON that other parsers take too.
pub fn portable(ctx: &Ctx<'_>, json: Option<String>) -> Result<String> {
    let json = json.ok_or("it has no JSON form").and_then(|json| check(&json).map(|()| json));
    json.map_err(|problem| throw(ctx, &format!("failed to serialize JavaScript value: {problem}")))
}

pub fn stringify(value: &Value<'_>) -> Result<Option<String>> {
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

fn check(json: &str) -> std::result::Result<(), &'static str> {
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
