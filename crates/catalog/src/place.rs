//! What a schema says about one place in a value, with `$ref`, `allOf`, `anyOf` and `oneOf` taken together.

use std::collections::HashSet;

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use crate::{references::localize, tool::is_identifier};

type Keywords = Map<String, Value>;

/// A schema with none of these says nothing about an object's keys.
const STRUCTURE: [&str; 9] =
    ["properties", "required", "$ref", "allOf", "anyOf", "oneOf", "enum", "const", "additionalProperties"];

pub struct Schema {
    root: Value,
    /// A reference led nowhere, so an empty part may stand for any keys.
    has_gaps: bool,
}

/// The schemas that may apply at one place.
#[derive(Clone)]
pub struct Place<'s> {
    schema: &'s Schema,
    parts: Vec<&'s Keywords>,
    /// One alternative takes any object.
    is_free: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BytesFormat {
    Base64,
    Base64Url,
}

impl Schema {
    pub fn new(mut root: Value) -> Self {
        let has_gaps = localize(&mut root);
        Self { root, has_gaps }
    }

    /// Text that is no schema says nothing.
    pub fn parse(json: &str) -> Self {
        Self::new(serde_json::from_str(json).unwrap_or_default())
    }

    pub fn root(&self) -> Place<'_> {
        Place::of(self, vec![&self.root])
    }

    /// The texts that any field of this name may be, wherever it is. `None` if one may be any text.
    pub fn choices_of(&self, field: &str) -> Option<Vec<&str>> {
        let (mut fields, mut waiting) = (Vec::new(), vec![&self.root]);
        while let Some(next) = waiting.pop() {
            fields.extend(next.get("properties").and_then(|properties| properties.get(field)));
            waiting.extend(
                next.as_object().into_iter().flat_map(Map::values).chain(next.as_array().into_iter().flatten()),
            );
        }
        let place = Place::of(self, fields);
        let is_listed = |part: &Keywords| part.contains_key("enum") || part.contains_key("const");
        let is_open = place.is_free || place.parts.iter().any(|part| has_type(part, "string") && !is_listed(part));
        let listed = place.values("enum").filter_map(Value::as_array).flatten().chain(place.values("const"));
        let mut seen = HashSet::new();
        (!is_open).then(|| listed.filter_map(Value::as_str).filter(|choice| seen.insert(*choice)).collect())
    }

    fn target(&self, reference: &Value) -> Option<&Value> {
        self.root.pointer(&percent_decode_str(reference.as_str()?.strip_prefix('#')?).decode_utf8_lossy())
    }
}

impl<'s> Place<'s> {
    fn of(schema: &'s Schema, alternatives: Vec<&'s Value>) -> Self {
        let mut place = Self { schema, parts: Vec::new(), is_free: false };
        let mut waiting: Vec<_> = alternatives.into_iter().map(|part| (part, true)).collect();
        let mut seen = HashSet::new();
        while let Some((part, is_alternative)) = waiting.pop() {
            let Some(keywords) = part.as_object() else {
                place.is_free |= is_alternative && *part == true;
                continue;
            };
            if !seen.insert(std::ptr::from_ref(part)) {
                continue;
            }
            place.parts.push(keywords);
            place.is_free |= takes_any_object(keywords) && (is_alternative || schema.has_gaps && keywords.is_empty());

            // Beside a list of properties, a branch only narrows that list.
            let is_alone = !keywords.contains_key("properties");
            let listed = |keyword| keywords.get(keyword).and_then(Value::as_array).into_iter().flatten();
            let target = keywords.get("$ref").and_then(|reference| schema.target(reference));
            waiting.extend(target.map(|target| (target, is_alternative && is_alone)));
            waiting.extend(listed("anyOf").chain(listed("oneOf")).map(|branch| (branch, is_alone)));

            let named = |keyword| keywords.get(keyword).and_then(Value::as_object).into_iter().flat_map(Map::values);
            let conditional = ["if", "then", "else"].into_iter().filter_map(|keyword| keywords.get(keyword));
            let further =
                listed("allOf").chain(conditional).chain(named("dependentSchemas")).chain(named("dependencies"));
            waiting.extend(further.map(|part| (part, false)));
        }
        place
    }

    fn values(&self, keyword: &'static str) -> impl Iterator<Item = &'s Value> {
        self.parts.iter().filter_map(move |part| part.get(keyword))
    }

    /// Whether the schema says nothing here, nor further down.
    pub fn is_unknown(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn member(&self, key: &str) -> Self {
        let members = self.parts.iter().filter_map(|part| {
            let listed = part.get("properties").and_then(|properties| properties.get(key));
            listed.or_else(|| part.get("additionalProperties").filter(|_| !part.contains_key("patternProperties")))
        });
        self.inner(members.collect())
    }

    pub fn item(&self, index: usize) -> Self {
        let items = self.parts.iter().filter_map(|part| {
            let tuple = ["prefixItems", "items"].into_iter().find_map(|keyword| part.get(keyword)?.get(index));
            tuple.or_else(|| part.get("items"))
        });
        self.inner(items.collect())
    }

    fn inner(&self, alternatives: Vec<&'s Value>) -> Self {
        Self::of(self.schema, if self.is_free { Vec::new() } else { alternatives })
    }

    /// Whether the items of an array here differ by their index.
    pub fn is_tuple(&self) -> bool {
        self.values("prefixItems").chain(self.values("items")).any(Value::is_array)
    }

    /// A key may come more than once.
    pub fn keys(&self) -> impl Iterator<Item = &'s str> {
        let listed = self.values("properties").filter_map(Value::as_object).flat_map(Map::keys).map(String::as_str);
        listed.chain(self.required())
    }

    fn required(&self) -> impl Iterator<Item = &'s str> {
        self.values("required").filter_map(Value::as_array).flatten().filter_map(Value::as_str)
    }

    pub fn declares(&self, key: &str) -> bool {
        self.values("properties").any(|listed| listed.get(key).is_some()) || self.required().any(|name| name == key)
    }

    /// Whether an object here lists no properties, or allows others.
    pub fn takes_any_key(&self) -> bool {
        let lists_some = self.values("properties").filter_map(Value::as_object).any(|listed| !listed.is_empty());
        let mut others = ["additionalProperties", "unevaluatedProperties", "patternProperties"]
            .into_iter()
            .flat_map(|keyword| self.values(keyword));
        self.is_free || !lists_some || others.any(|allowed| *allowed != false)
    }

    /// Whether an object here maps any keys to values of one type.
    pub fn is_dictionary(&self) -> bool {
        let others = self.values("additionalProperties").chain(self.values("patternProperties"));
        others.filter_map(Value::as_object).any(|keywords| !keywords.is_empty())
    }

    pub fn wants_integer(&self) -> bool {
        let allows = |name| self.parts.iter().any(|part| has_type(part, name));
        allows("integer") && !allows("number")
    }

    /// How the schema wants bytes to be written, if it wants any.
    pub fn bytes_format(&self) -> Option<BytesFormat> {
        let texts = |keyword| self.values(keyword).filter_map(Value::as_str);
        let named = texts("contentEncoding").chain(texts("format")).find_map(|name| match name {
            "base64" | "byte" | "binary" => Some(BytesFormat::Base64),
            "base64url" => Some(BytesFormat::Base64Url),
            _ => None,
        });
        named.or_else(|| {
            self.parts.iter().any(|part| has_type(part, "string")).then_some(())?;
            texts("description").find_map(described_format)
        })
    }
}

/// Many tools say it only in words. A field that takes either text or base64 would not know which it has got.
fn described_format(description: &str) -> Option<BytesFormat> {
    let description = description.to_lowercase();
    let mut words = description.split(|c: char| !c.is_alphanumeric());
    if words.clone().any(|word| matches!(word, "or" | "if" | "when" | "unless" | "not" | "no")) {
        return description.starts_with("base64-encoded").then_some(BytesFormat::Base64);
    }
    words.find_map(|word| match word {
        "base64" => Some(BytesFormat::Base64),
        "base64url" => Some(BytesFormat::Base64Url),
        _ => None,
    })
}

fn has_type(keywords: &Keywords, name: &str) -> bool {
    match keywords.get("type") {
        Some(Value::Array(names)) => names.iter().any(|listed| listed == name),
        other => other.is_some_and(|only| only == name),
    }
}

fn takes_any_object(keywords: &Keywords) -> bool {
    let allows_objects =
        has_type(keywords, "object") || !["type", "items", "not"].iter().any(|key| keywords.contains_key(*key));
    allows_objects && !STRUCTURE.iter().any(|keyword| keywords.contains_key(*keyword))
}

/// How a script names a member: `.key`, or `["a key"]`.
pub fn member_path(key: &str) -> String {
    if is_identifier(key) { format!(".{key}") } else { format!("[{}]", Value::from(key)) }
}
