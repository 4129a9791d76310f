//! Turns the schemas of a description into JSON Schemas. Each that is referred to goes into the pool, once.

use std::collections::{HashMap, HashSet};

use cellhost_catalog::{PooledSchema, holds_data, holds_named_schemas, identifier};
use serde_json::{Map, Value, json, map::Entry};

use super::{
    document::Document,
    media::Media,
    outline::{Outline, Outlines},
};

/// These take room and tell a script nothing, or would change what a reference means.
const DROPPED: [&str; 8] = ["example", "examples", "xml", "externalDocs", "$id", "$schema", "$anchor", "discriminator"];
const COMBINATIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
const MOST_BRANCHES: usize = 32;
/// Bounds the copies that `copy_in_if_too_strict` makes: one inside the other, and in a whole description.
const MOST_NESTED_COPIES: usize = 8;
const MOST_COPIES: usize = 10_000;

pub struct Converter<'a, 'd> {
    document: &'a Document<'d>,
    /// Each schema's reference in the description and its name, in the order of the pool.
    wanted: Vec<(String, String)>,
    places: HashMap<String, usize>,
    names: HashSet<String>,
    outlines: Outlines<'a, 'd>,
    nested_copies: usize,
    copies: usize,
}

/// How a script writes or reads bytes. A string stands for its UTF-8.
pub fn file_schema() -> Value {
    let text = json!({ "type": "string" });
    let data = json!({ "type": "string", "description": "In base64" });
    let fields = json!({ "data": data, "text": text, "mimeType": text, "name": text });
    json!({ "anyOf": [text, { "type": "object", "properties": fields }] })
}

pub fn is_file(schema: &Value) -> bool {
    let is_of_bytes = |name| Media::named(name) == Media::Binary;
    schema["format"] == "binary"
        || schema["type"] == "file"
        || (schema["contentMediaType"].as_str().is_some_and(is_of_bytes)
            && schema["contentEncoding"].is_null()
            && schema["format"].is_null())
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
        Self {
            document,
            wanted: Vec::new(),
            places: HashMap::new(),
            names: HashSet::new(),
            outlines: Outlines::new(document),
            nested_copies: 0,
            copies: 0,
        }
    }

    /// Returns the schema as text, and the places in the pool that it refers to.
    pub fn convert(&mut self, mut schema: Value) -> (String, Vec<usize>) {
        let mut uses = Vec::new();
        self.rewrite(&mut schema, None, &mut uses);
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

    /// `around` outlines the schemas that apply to the same value, if this one is a branch of them.
    fn rewrite(&mut self, schema: &mut Value, around: Option<&Outline>, uses: &mut Vec<usize>) {
        if is_file(schema) {
            return *schema = file_schema();
        }
        if let Value::Array(schemas) = schema {
            return schemas.iter_mut().for_each(|schema| self.rewrite(schema, around, uses));
        }
        let is_plain_reference = around.is_none() && schema["properties"].is_null();
        let may_require = ["required", "allOf", "anyOf", "oneOf"].iter().any(|keyword| schema[keyword].is_array())
            || (schema["$ref"].is_string() && !is_plain_reference);
        let whole = may_require.then(|| {
            let mut whole = self.outlines.of(schema);
            around.inspect(|around| whole.add(around));
            whole
        });
        let Value::Object(keywords) = schema else { return };
        let has_copied = whole.as_ref().is_some_and(|whole| self.copy_in_if_too_strict(keywords, whole));
        self.allow_overlap_of_named_branches(keywords);
        if keywords.get("x-nullable") == Some(&Value::Bool(true)) {
            keywords.insert("nullable".into(), true.into());
        }
        keywords.retain(|keyword, _| !keyword.starts_with("x-") && !DROPPED.contains(&&**keyword));
        if let Some((Value::Array(required), whole)) = keywords.get_mut("required").zip(whole.as_ref()) {
            required.retain(|name| !name.as_str().is_some_and(|name| whole.spares(name)));
        }
        self.nested_copies += usize::from(has_copied);
        for (keyword, value) in keywords.iter_mut().filter(|(keyword, _)| !holds_data(keyword)) {
            match value {
                Value::String(reference) if keyword == "$ref" && reference.starts_with('#') => {
                    let place = self.place_of(reference);
                    *reference = format!("#/$defs/{}", self.wanted[place].1);
                    uses.push(place);
                }
                Value::Object(named) if holds_named_schemas(keyword) => {
                    named.values_mut().for_each(|schema| self.rewrite(schema, None, uses))
                }
                value => self.rewrite(value, whole.as_ref().filter(|_| COMBINATIONS.contains(&&**keyword)), uses),
            }
        }
        self.nested_copies -= usize::from(has_copied);
    }

    /// A schema in the pool serves others too. If it requires a name that is spared only here, a copy takes the place of
    /// the reference. Says whether it has.
    fn copy_in_if_too_strict(&mut self, keywords: &mut Map<String, Value>, whole: &Outline) -> bool {
        let Some(reference) = keywords.get("$ref").and_then(Value::as_str) else { return false };
        let has_room = self.nested_copies < MOST_NESTED_COPIES && self.copies < MOST_COPIES;
        if !has_room || !whole.spares_more_than(&self.outlines.at(reference)) {
            return false;
        }
        let copy = self.document.at(reference);
        keywords.shift_remove("$ref");
        add_to_all_of(keywords, copy);
        self.copies += 1;
        true
    }

    /// With a discriminator, a value names its branch, and may well fit others too.
    fn allow_overlap_of_named_branches(&mut self, keywords: &mut Map<String, Value>) {
        let Some(Value::Array(choices)) = keywords.get("oneOf") else { return };
        if keywords.contains_key("discriminator") || choices.iter().all(|one| self.outlines.of(one).has_discriminator) {
            let choices = keywords.shift_remove("oneOf").unwrap_or_default();
            match keywords.entry("anyOf") {
                Entry::Vacant(place) => _ = place.insert(choices),
                Entry::Occupied(_) => add_to_all_of(keywords, json!({ "anyOf": choices })),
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

fn add_to_all_of(keywords: &mut Map<String, Value>, schema: Value) {
    match keywords.get_mut("allOf") {
        Some(Value::Array(parts)) => parts.push(schema),
        _ => _ = keywords.insert("allOf".into(), json!([schema])),
    }
}
