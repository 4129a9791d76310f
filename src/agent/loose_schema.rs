//! Makes a server's schema one that Codex accepts. A call is still checked against the original.
//!
//! Codex refuses a whole thread if one keyword of one tool has a type that it does not expect.

use serde_json::{Value, json};

pub fn loosen(schema: &mut Value) {
    if !schema.is_object() && !schema.is_boolean() {
        *schema = json!({});
    }
    let Value::Object(keywords) = schema else { return };
    keywords.retain(|keyword, value| has_usual_type(keyword, value));
    for (keyword, value) in keywords {
        if keyword == "items" && value.is_array() {
            *value = json!({ "anyOf": value.take() });
        }
        match (&**keyword, value) {
            ("items" | "additionalProperties", inner) => loosen(inner),
            ("anyOf" | "oneOf" | "allOf", Value::Array(branches)) => branches.iter_mut().for_each(loosen),
            ("properties" | "$defs" | "definitions", Value::Object(named)) => named.values_mut().for_each(loosen),
            _ => {}
        }
    }
}

fn has_usual_type(keyword: &str, value: &Value) -> bool {
    match keyword {
        "anyOf" | "oneOf" | "allOf" | "enum" => value.is_array(),
        "required" => value.as_array().is_some_and(|names| names.iter().all(Value::is_string)),
        "properties" => value.is_object(),
        "$ref" => value.is_string(),
        "minItems" | "maxItems" => value.is_u64(),
        "encrypted" => value.is_boolean(),
        _ => true,
    }
}
