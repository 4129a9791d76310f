//! How values leave a script as text or JSON, and how the host throws into it.

use rquickjs::{Coerced, Ctx, Error, Object, Result, Type, Value, function::Opt};

use super::{cell, errors, modules};

/// Codex's JSON parser refuses this depth, so no call may carry it.
const MAX_DEPTH: usize = 128;
/// Codex's JSON parser gives these keys a meaning of its own.
const RESERVED_KEYS: [&str; 2] = ["\"$serde_json::private::Number\":", "\"$serde_json::private::RawValue\":"];

/// Where the script is now, for an error that may come later. Nothing, where the host throws strings.
pub fn call_site<'js>(ctx: &Ctx<'js>) -> Result<Option<Object<'js>>> {
    if cell::with(|cell| cell.throws_strings) { Ok(None) } else { modules::prelude(ctx, "blankError")?.call(()) }
}

/// The value with which a failed tool rejects, or that a misused helper throws.
pub fn host_error<'js>(ctx: &Ctx<'js>, site: Option<Object<'js>>, message: &str) -> Result<Value<'js>> {
    site.map_or_else(|| string(ctx, message), |site| modules::prelude(ctx, "withMessage")?.call((site, message)))
}

pub fn throw(ctx: &Ctx<'_>, message: &str) -> Error {
    call_site(ctx).and_then(|site| host_error(ctx, site, message)).map_or_else(|error| error, |value| ctx.throw(value))
}

/// Replaces the pending exception with one of the host's.
pub fn throw_instead(ctx: &Ctx<'_>, message: &str) -> Error {
    ctx.catch();
    throw(ctx, message)
}

pub fn string<'js>(ctx: &Ctx<'js>, text: &str) -> Result<Value<'js>> {
    Ok(rquickjs::String::from_str(ctx.clone(), text)?.into_value())
}

pub fn or_undefined<'js>(ctx: &Ctx<'js>, argument: Opt<Value<'js>>) -> Value<'js> {
    argument.0.unwrap_or_else(|| Value::new_undefined(ctx.clone()))
}

/// The text of a string, with one U+FFFD for each lone surrogate.
pub fn lossy(string: &rquickjs::String<'_>) -> Result<String> {
    let encoded = string.clone().to_cstring()?;
    if let Ok(text) = str::from_utf8(encoded.as_bytes()) {
        return Ok(text.to_owned());
    }
    // A surrogate is three invalid bytes, of which the first is 0xED.
    let chunks = encoded.as_bytes().utf8_chunks();
    Ok(chunks.flat_map(|chunk| [chunk.valid(), if chunk.invalid() == [0xED] { "\u{FFFD}" } else { "" }]).collect())
}

/// The text of a value that is a string.
pub fn as_text(value: &Value<'_>) -> Result<Option<String>> {
    value.as_string().map(lossy).transpose()
}

/// As `${value}` would.
pub fn coerce(value: &Value<'_>) -> Result<String> {
    lossy(&value.get::<Coerced<rquickjs::String<'_>>>()?.0)
}

/// As `text()` prints it.
pub fn to_text(value: &Value<'_>) -> Result<String> {
    if value.is_object() || value.type_of() == Type::Symbol {
        Ok(stringify(value)?.unwrap_or_else(|| "undefined".into()))
    } else {
        coerce(value)
    }
}

/// As a tool's input or a stored value.
pub fn to_json(value: &Value<'_>) -> Result<String> {
    let json = stringify(value)?.ok_or("it has no JSON form").and_then(|json| portable(&json).map(|()| json));
    json.map_err(|problem| throw(value.ctx(), &format!("failed to serialize JavaScript value: {problem}")))
}

fn stringify(value: &Value<'_>) -> Result<Option<String>> {
    let ctx = value.ctx();
    match ctx.json_stringify(value) {
        Ok(json) => json.as_ref().map(lossy).transpose(),
        Err(Error::Exception) if cell::with(|cell| cell.throws_strings) => {
            let thrown = ctx.catch();
            Err(throw(ctx, &errors::describe(&modules::prelude(ctx, "traced")?.call((thrown,))?)))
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
