//! Compiles schemas as tools really have them: from OpenAPI, from older drafts, and with mistakes.

use jsonschema::Validator;
use serde_json::{Map, Value, json};

use crate::{
    pointer::pointer_key,
    references::{holds_data, holds_named_schemas, localize},
};

/// How many keywords that do not compile are left out, before the whole schema is.
const MOST_MISTAKES: usize = 16;

pub struct Compiled {
    pub validator: Validator,
    /// Some part of the schema is not checked, so a subschema may accept what its author meant it to refuse.
    pub is_partial: bool,
}

pub fn compile(mut schema: Value) -> Option<Compiled> {
    let has_unchecked_parts = localize(&mut schema) | normalize(&mut schema);
    for mistakes in 0..=MOST_MISTAKES {
        let mistake = match jsonschema::options().offline().should_validate_formats(false).build(&schema) {
            Ok(validator) => return Some(Compiled { validator, is_partial: has_unchecked_parts || mistakes > 0 }),
            Err(mistake) => mistake,
        };
        let (mut holder, mut key) = mistake.instance_path().as_str().rsplit_once('/')?;
        // A mistake in a list spoils the keyword that has the list.
        while schema.pointer(holder)?.is_array() {
            (holder, key) = holder.rsplit_once('/')?;
        }
        let (owner, keyword) = holder.rsplit_once('/').unwrap_or_default();
        let (owner, lost_properties) = (owner.to_owned(), key == "patternProperties" || keyword == "patternProperties");
        let is_in_patterns = keyword == "patternProperties";
        schema.pointer_mut(holder)?.as_object_mut()?.remove(&pointer_key(key))?;
        // The properties that the lost pattern allowed would otherwise count as additional.
        if lost_properties {
            schema
                .pointer_mut(if is_in_patterns { &owner } else { holder })?
                .as_object_mut()?
                .remove("additionalProperties");
        }
    }
    None
}

/// Says whether the schema has a keyword that is never checked.
fn normalize(schema: &mut Value) -> bool {
    fn all<'a>(schemas: impl Iterator<Item = &'a mut Value>) -> bool {
        schemas.map(normalize).fold(false, |any, has_unchecked| any | has_unchecked)
    }

    let keywords = match schema {
        Value::Array(schemas) => return all(schemas.iter_mut()),
        Value::Object(keywords) => keywords,
        _ => return false,
    };
    if keywords.get("$schema").and_then(Value::as_str).is_some_and(|name| !name.contains("://json-schema.org/draft")) {
        keywords.remove("$schema");
    }
    let unchecked = ["format", "contentMediaType", "contentEncoding", "contentSchema", "discriminator"];
    let mut has_unchecked = unchecked.iter().any(|keyword| keywords.contains_key(*keyword));
    for (keyword, value) in keywords.iter_mut().filter(|(keyword, _)| !holds_data(keyword)) {
        has_unchecked |= match value {
            Value::Object(named) if holds_named_schemas(keyword) => all(named.values_mut()),
            value => normalize(value),
        };
    }
    if keywords.get("nullable") == Some(&Value::Bool(true)) {
        allow_null(keywords);
    }
    has_unchecked
}

/// Moves only the keywords that can refuse `null`, since a `$ref` may point into the others.
fn allow_null(keywords: &mut Map<String, Value>) {
    let refusing = ["type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"].into_iter();
    let otherwise: Map<_, _> = refusing.filter_map(|keyword| keywords.remove_entry(keyword)).collect();
    keywords.insert("anyOf".into(), json!([otherwise, { "type": "null" }]));
}
