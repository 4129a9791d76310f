//! Converts between Rust's text and the engine's values.

use rquickjs::{Coerced, Ctx, Error, Result, Value, function::Opt, qjs};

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

/// The value's `stack` if that is a string, else the value as a string, else nothing.
pub fn describe(thrown: &Value<'_>) -> String {
    let stack = thrown.as_object().map_or(Ok(None), |object| as_text(&object.get("stack")?));
    let stack = stack.unwrap_or_else(|_| {
        thrown.ctx().catch();
        None
    });
    stack.or_else(|| coerce(thrown).map_err(|_| thrown.ctx().catch()).ok()).unwrap_or_default()
}

/// # Safety
/// `value` belongs to `ctx`, and the caller gives up one reference to it.
pub unsafe fn owned<'js>(ctx: &Ctx<'js>, value: qjs::JSValue) -> Result<Value<'js>> {
    // SAFETY: as the caller promises.
    unsafe { if qjs::JS_IsException(value) { Err(Error::Exception) } else { Ok(Value::from_raw(ctx.clone(), value)) } }
}
