//! The outline of a tool's result, for a script that guessed it wrongly. It shows keys and types, and no values.

use cellhost_frames::text::abridge;
use rquickjs::{Result, Value};

use crate::values::lossy;

const DEEPEST: usize = 4;
const SHOWN_KEYS: usize = 16;
const KEY_BYTES: usize = 40;
/// No further key is added once the outline is this long, which also bounds the work.
const ENOUGH_BYTES: usize = 400;

pub fn shape(value: &Value<'_>) -> Result<String> {
    let mut outline = String::new();
    write(value, 0, &mut outline).map(|()| outline)
}

fn write(value: &Value<'_>, depth: usize, outline: &mut String) -> Result<()> {
    if depth > DEEPEST {
        outline.push('…');
    } else if let Some(array) = value.as_array() {
        outline.push('[');
        if !array.is_empty() {
            write(&array.get(0)?, depth + 1, outline)?;
        }
        if array.len() > 1 {
            *outline += &format!(", …{} items", array.len());
        }
        outline.push(']');
    } else if let Some(object) = value.as_object() {
        outline.push('{');
        for (index, key) in object.keys::<rquickjs::String<'_>>().enumerate() {
            outline.push_str(if index > 0 { ", " } else { "" });
            if index == SHOWN_KEYS || depth >= DEEPEST || outline.len() > ENOUGH_BYTES {
                outline.push('…');
                break;
            }
            let key = key?;
            let name = abridge(lossy(&key)?, KEY_BYTES, "…");
            if name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
                outline.push_str(&name);
            } else {
                outline.extend(name.escape_debug());
            }
            outline.push_str(": ");
            write(&object.get(key.into_value())?, depth + 1, outline)?;
        }
        outline.push('}');
    } else {
        outline.push_str(primitive(value));
    }
    Ok(())
}

fn primitive(value: &Value<'_>) -> &'static str {
    match value {
        _ if value.is_string() => "string",
        _ if value.is_number() => "number",
        _ if value.is_big_int() => "bigint",
        _ if value.is_bool() => "boolean",
        _ => "null",
    }
}
