//! Turns the schemas of a description into JSON Schemas. Each that is referred to goes into the pool, once.

use std::collections::{HashMap, HashSet};

use cellhost_catalog::{PooledSchema, holds_data, holds_named_schemas, identifier};
use serde_json::{Value, json};

use super::document::Document;

/// These take room and tell a script nothing, or would change what a reference means.
const DROPPED: [&str; 8] = ["example", "examples", "xml", "externalDocs", "$id", "$schema", "$anchor", "discriminator"];
const COMBINATIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
const MOST_BRANCHES: usize = 32;

pub struct Converter<'a, 'd> {
    document: &'a Document<'d>,
    /// Each schema's reference in the description and its name, in the order of the pool.
    wanted: Vec<(String, String)>,
    places: HashMap<String, usize>,
    names: HashSet<String>,
}

/// How a script writes or reads bytes. A string stands for its UTF-8.
pub fn file_schema() -> Value {
    let text = json!({ "type": "string" });
    let fields = json!({ "data": { "type": "string", "description": "In base64" }, "mimeType": text, "name": text });
    json!({ "anyOf": [text, { "type": "object", "properties": fields, "required": ["data"] }] })
}

pub fn is_file(schema: &Value) -> bool {
    schema["format"] == "binary"
        || schema["type"] == "file"
        || (schema["contentMediaType"] == "application/octet-stream" && schema["contentEncoding"].is_null())
}

/// The schema and its branches at any depth, each with its reference followed. A circle is cut off.
pub fn branches(document: &Document<'_>, schema: &Value) -> Vec<Value> {
    let (mut all, mut next) = (vec![document.resolve(schema).unwrap_or_default()], 0);
    while let Some(whole) = all.get(next) {
        let inner = COMBINATIONS.iter().filter_map(|keyword| whole[keyword].as_array()).flatten();
        let inner = inner.take(MOST_BRANCHES - all.len()).map(|branch| document.resolve(branch).unwrap_or_default());
        all.extend(inner.collect::<Vec<_>>());
        next += 1;
    }
    all
}

/// Whether the schema with these [`branches`] allows neither a list nor an object.
pub fn is_plain(branches: &[Value]) -> bool {
    let is_scalar = |kind: &Value| matches!(kind.as_str(), Some("string" | "integer" | "number" | "boolean" | "null"));
    let has_plain_type = |schema: &Value| match &schema["type"] {
        Value::Array(kinds) => kinds.iter().all(is_scalar),
        kind => is_scalar(kind),
    };
    let only_combines =
        |schema: &Value| schema["type"].is_null() && COMBINATIONS.iter().any(|keyword| schema[keyword].is_array());
    branches.first().is_some_and(has_plain_type)
        || (branches.len() < MOST_BRANCHES && branches.iter().all(|one| has_plain_type(one) || only_combines(one)))
}

/// A list of one item is written like the item, but a rule would not take it for the item.
pub fn check_plain(name: &str, value: &Value) -> Result<(), String> {
    if value.is_array() || value.is_object() { Err(format!("{name} must not be a list or an object")) } else { Ok(()) }
}

impl<'a, 'd> Converter<'a, 'd> {
    pub fn new(document: &'a Document<'d>) -> Self {
        Self { document, wanted: Vec::new(), places: HashMap::new(), names: HashSet::new() }
    }

    /// Returns the schema as text, and the places in the pool that it refers to.
    pub fn convert(&mut self, mut schema: Value) -> (String, Vec<usize>) {
        let mut uses = Vec::new();
        self.rewrite(&mut schema, &mut uses);
        (if schema.is_object() || schema.is_boolean() { schema.to_string() } else { "{}".into() }, uses)
    }

    pub fn into_pool(mut self) -> Vec<PooledSchema> {
        let mut pool = Vec::new();
        while let Some((reference, name)) = self.wanted.get(pool.len()).cloned() {
            let (json, uses) = self.convert(self.document.at(&reference));
            pool.push(PooledSchema { name, json, uses });
        }
        pool
    }

    fn rewrite(&mut self, schema: &mut Value, uses: &mut Vec<usize>) {
        if is_file(schema) {
            return *schema = file_schema();
        }
        let keywords = match schema {
            Value::Array(schemas) => return schemas.iter_mut().for_each(|schema| self.rewrite(schema, uses)),
            Value::Object(keywords) => keywords,
            _ => return,
        };
        if keywords.get("x-nullable") == Some(&Value::Bool(true)) {
            keywords.insert("nullable".into(), true.into());
        }
        keywords.retain(|keyword, _| !keyword.starts_with("x-") && !DROPPED.contains(&&**keyword));
        // A property that only the server sets is not required of a request.
        if let Some(Value::Array(required)) = keywords.get("required").filter(|_| keywords.contains_key("properties")) {
            let is_asked =
                |name: &&Value| keywords["properties"][name.as_str().unwrap_or_default()]["readOnly"] != true;
            keywords["required"] = required.iter().filter(is_asked).cloned().collect();
        }
        for (keyword, value) in keywords.iter_mut().filter(|(keyword, _)| !holds_data(keyword)) {
            match value {
                Value::String(reference) if keyword == "$ref" && reference.starts_with('#') => {
                    let place = self.place_of(reference);
                    *reference = format!("#/$defs/{}", self.wanted[place].1);
                    uses.push(place);
                }
                Value::Object(named) if holds_named_schemas(keyword) => {
                    named.values_mut().for_each(|schema| self.rewrite(schema, uses))
                }
                value => self.rewrite(value, uses),
            }
        }
    }

    fn place_of(&mut self, reference: &str) -> usize {
        *self.places.entry(reference.into()).or_insert_with(|| {
            let mut name: String = identifier(reference.rsplit('/').next().unwrap_or_default()).take(100).collect();
            if !self.names.insert(name.clone()) {
                name += &format!("-{}", self.wanted.len());
            }
            self.wanted.push((reference.into(), name));
            self.wanted.len() - 1
        })
    }
}
