//! Turns every `$ref` into a JSON pointer from the root of its schema, whichever way it was written.

use std::collections::HashMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Map, Value};
use url::Url;

/// Stands for a schema that has no `$id`, so that relative references can be resolved. Nothing is ever fetched.
const ROOT: &str = "schema:///root";
/// Each reference costs as much as its base is long.
const ID_BYTES: usize = 2048;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'~').remove(b'$').remove(b'_').remove(b'-');

type Keywords = Map<String, Value>;

/// Removes the references that lead out of the schema or to nothing, and says whether there were any.
pub fn localize(schema: &mut Value) -> bool {
    let Ok(root) = Url::parse(ROOT) else { return false };
    let (mut places, mut references) = (HashMap::from([(ROOT.to_owned(), String::new())]), Vec::new());
    walk(schema, &mut String::new(), &root, &mut |keywords, pointer, outer| {
        // Draft 4 spells it `id`, and before draft 2019 an anchor was an id with a fragment.
        let id = ["$id", "id"].into_iter().find_map(|key| keywords.get(key)?.as_str().filter(|id| id.len() < ID_BYTES));
        let mut base = id.and_then(|id| outer.join(id).ok());
        if let Some(base) = &mut base {
            places.entry(base.as_str().trim_end_matches('#').into()).or_insert_with(|| pointer.into());
            base.set_fragment(None);
        }
        let resolved = |key| base.as_ref().unwrap_or(outer).join(key).ok();
        for anchor in ["$anchor", "$dynamicAnchor"].into_iter().filter_map(|key| keywords.get(key)?.as_str()) {
            places.extend(
                base.as_ref().unwrap_or(outer).join(&format!("#{anchor}")).map(|url| (url.into(), pointer.into())),
            );
        }
        if let Some(target) = keywords.get("$ref").and_then(Value::as_str) {
            references.push((pointer.to_owned(), resolved(target)));
        }
        keywords.retain(|key, value| !(matches!(&**key, "$id" | "id" | "$anchor") && value.is_string()));
        base
    });

    let mut is_any_removed = false;
    for (holder, target) in references {
        let pointer =
            target.and_then(|url| pointer_of(&url, &places)).filter(|pointer| schema.pointer(pointer).is_some());
        let Some(keywords) = schema.pointer_mut(&holder).and_then(Value::as_object_mut) else { continue };
        match pointer {
            Some(pointer) => {
                _ = keywords.insert("$ref".into(), format!("#{}", utf8_percent_encode(&pointer, ESCAPED)).into())
            }
            None => is_any_removed |= keywords.shift_remove("$ref").is_some(),
        }
    }
    is_any_removed
}

fn pointer_of(target: &Url, places: &HashMap<String, String>) -> Option<String> {
    let (document, fragment) = target.as_str().split_once('#').unwrap_or((target.as_str(), ""));
    let fragment = percent_decode_str(fragment).decode_utf8_lossy();
    if fragment.is_empty() || fragment.starts_with('/') {
        Some(format!("{}{fragment}", places.get(document)?))
    } else {
        places.get(target.as_str()).cloned()
    }
}

/// Whether a keyword holds data, in which `$ref` and `type` mean nothing.
pub fn holds_data(keyword: &str) -> bool {
    matches!(keyword, "const" | "enum" | "default" | "example" | "examples")
}

/// Whether a keyword holds schemas by name, where a name is not a keyword.
pub fn holds_named_schemas(keyword: &str) -> bool {
    matches!(keyword, "properties" | "patternProperties" | "$defs" | "definitions" | "dependentSchemas" | "schemas")
}

/// `visit` gets each schema with its pointer and its base URL, and returns the new base if the schema sets one.
fn walk(
    value: &mut Value,
    pointer: &mut String,
    base: &Url,
    visit: &mut impl FnMut(&mut Keywords, &str, &Url) -> Option<Url>,
) {
    let length = pointer.len();
    let enter = |pointer: &mut String, length, key: &str| {
        pointer.truncate(length);
        pointer.extend(["/", &key.replace('~', "~0").replace('/', "~1")]);
    };
    match value {
        Value::Array(schemas) => {
            for (index, schema) in schemas.iter_mut().enumerate().filter(|(_, schema)| schema.is_object()) {
                enter(pointer, length, &index.to_string());
                walk(schema, pointer, base, visit);
            }
        }
        Value::Object(keywords) => {
            let own_base = visit(keywords, pointer, base);
            let base = own_base.as_ref().unwrap_or(base);
            for (keyword, value) in keywords.iter_mut().filter(|(keyword, _)| !holds_data(keyword)) {
                enter(pointer, length, keyword);
                match value {
                    // Each reference keeps a copy of its pointer, so very long ones are not followed.
                    _ if pointer.len() > ID_BYTES => {}
                    Value::Object(named) if holds_named_schemas(keyword) => {
                        let length = pointer.len();
                        for (name, schema) in named.iter_mut().filter(|(name, _)| name.len() < ID_BYTES) {
                            enter(pointer, length, name);
                            walk(schema, pointer, base, visit);
                        }
                    }
                    value => walk(value, pointer, base, visit),
                }
            }
        }
        _ => {}
    }
    pointer.truncate(length);
}
