//! Compiles schemas as tools really have them: from OpenAPI, from older drafts, and with mistakes.

use jsonschema::Validator;
use serde_json::{Map, Value, json};

use crate::{json::pointer_key, tools::local_pointer};

/// How many keywords that do not compile are left out, before the whole schema is.
const MOST_MISTAKES: usize = 16;

pub fn compile(mut schema: Value) -> Option<Validator> {
    let original = schema.clone();
    normalize(&mut schema, &original);
    for _ in 0..=MOST_MISTAKES {
        let mistake = match jsonschema::options().offline().should_validate_formats(false).build(&schema) {
            Ok(validator) => return Some(validator),
            Err(mistake) => mistake,
        };
        let (mut holder, mut key) = mistake.instance_path().as_str().rsplit_once('/')?;
        // A mistake in a list spoils the keyword that has the list.
        while schema.pointer(holder)?.is_array() {
            (holder, key) = holder.rsplit_once('/')?;
        }
        schema.pointer_mut(holder)?.as_object_mut()?.remove(&pointer_key(key))?;
    }
    None
}

fn normalize(schema: &mut Value, root: &Value) {
    let keywords = match schema {
        Value::Array(schemas) => return schemas.iter_mut().for_each(|schema| normalize(schema, root)),
        Value::Object(keywords) => keywords,
        _ => return,
    };
    keywords.retain(|keyword, value| match (&**keyword, value.as_str()) {
        ("$ref", Some(target)) if target.starts_with("#/") => local_pointer(target, root).is_some(),
        ("$ref", Some(target)) => target.starts_with('#'),
        ("$schema", Some(dialect)) => dialect.contains("://json-schema.org/draft"),
        _ => true,
    });
    for (keyword, value) in keywords.iter_mut() {
        match (&**keyword, value) {
            ("const" | "enum" | "default" | "examples", _) => {}
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().for_each(|schema| normalize(schema, root));
            }
            (_, value) => normalize(value, root),
        }
    }
    if keywords.get("nullable") == Some(&Value::Bool(true)) {
        allow_null(keywords);
    }
}

/// Moves only the keywords that can refuse `null`, since a `$ref` may point into the others.
fn allow_null(keywords: &mut Map<String, Value>) {
    let refusing = ["type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"].into_iter();
    let otherwise: Map<_, _> = refusing.filter_map(|keyword| keywords.remove_entry(keyword)).collect();
    keywords.insert("anyOf".into(), json!([otherwise, { "type": "null" }]));
}
