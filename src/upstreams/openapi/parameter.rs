//! A parameter of an operation, and how its value is written in each of OpenAPI's styles.

use std::collections::HashMap;

use cellhost_frames::text::quote;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::{
    document::Document,
    long_numbers::{json_of, unmarked},
    media::Media,
    schemas::branches,
};

/// Everything that has a meaning in a URL is encoded, so a value can never become more than a value.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Path,
    Query,
    Header,
    Cookie,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Simple,
    Label,
    Matrix,
    /// With what stands between the items of a list that is not exploded.
    Form(&'static str),
    DeepObject,
    Json,
}

#[derive(Clone, Copy)]
pub struct Encoding {
    pub style: Style,
    pub explodes: bool,
}

pub struct Parameter {
    /// Its name in the script's input, which is its own unless another parameter has that too.
    pub key: String,
    pub name: String,
    pub place: Place,
    pub encoding: Encoding,
    pub is_required: bool,
    /// Its schema allows neither a list nor an object.
    pub is_plain: bool,
    /// The keys that an exploded object may have, since each becomes a parameter. `None` allows any.
    pub object_keys: Option<Vec<String>>,
    pub shape: Shape,
}

/// As much of a schema as it takes to read a value back from a URL.
pub enum Shape {
    Text,
    /// A number or a boolean.
    Literal,
    List(Box<Shape>),
    Object(HashMap<String, Shape>),
}

impl Parameter {
    pub fn is_idempotency_key(&self) -> bool {
        self.place == Place::Header && self.name.eq_ignore_ascii_case("idempotency-key")
    }
}

impl Shape {
    /// Takes the [`branches`] of a schema. A list or an object has only plain values inside.
    pub fn of(document: &Document<'_>, all: &[Value]) -> Self {
        let inner = |schema| Self::of_plain(&branches(document, schema));
        let properties = all.iter().filter_map(|branch| branch["properties"].as_object()).flatten();
        let members: HashMap<_, _> = properties.map(|(name, schema)| (name.clone(), inner(schema))).collect();
        match all.iter().find(|branch| has_type(branch, "array")) {
            Some(list) => Self::List(Box::new(inner(&list["items"]))),
            None if !members.is_empty() || all.iter().any(|branch| has_type(branch, "object")) => Self::Object(members),
            None => Self::of_plain(all),
        }
    }

    fn of_plain(all: &[Value]) -> Self {
        let allows = |kind| all.iter().any(|branch| has_type(branch, kind));
        if ["integer", "number", "boolean"].into_iter().any(allows) && !allows("string") {
            Self::Literal
        } else {
            Self::Text
        }
    }
}

/// The keys that an object with these [`branches`] may have. `None` allows any.
pub fn object_keys(all: &[Value]) -> Option<Vec<String>> {
    let properties = all.iter().filter_map(|branch| branch["properties"].as_object());
    let keys: Vec<_> = properties.flat_map(|named| named.keys().cloned()).collect();
    let takes_more =
        |branch: &Value| branch["additionalProperties"].is_object() || branch["additionalProperties"] == true;
    let lists_none = all.iter().all(|branch| branch["properties"].is_null());
    let is_open = all.iter().any(takes_more) || (lists_none && all.iter().any(|branch| has_type(branch, "object")));
    (!is_open).then_some(keys)
}

fn has_type(schema: &Value, kind: &str) -> bool {
    schema["type"] == kind || schema["type"].as_array().is_some_and(|kinds| kinds.iter().any(|one| one == kind))
}

pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

pub fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => unmarked(text).into(),
        Value::Null => String::new(),
        other => json_of(other),
    }
}

impl Encoding {
    /// Reads `style` and `explode`, or Swagger's `collectionFormat`.
    pub fn read(described: &Value, usual: Style, is_swagger: bool) -> Self {
        let style = match described["style"].as_str().or(described["collectionFormat"].as_str()) {
            _ if described["content"]
                .as_object()
                .is_some_and(|media| media.keys().any(|kind| Media::named(kind).is_json())) =>
            {
                Style::Json
            }
            _ if described["contentType"].as_str().is_some_and(|kind| Media::named(kind).is_json()) => Style::Json,
            Some("simple") => Style::Simple,
            Some("label") => Style::Label,
            Some("matrix") => Style::Matrix,
            Some("form" | "multi") => Style::Form(","),
            Some("spaceDelimited" | "ssv") => Style::Form("%20"),
            Some("pipeDelimited" | "pipes") => Style::Form("%7C"),
            Some("tsv") => Style::Form("%09"),
            Some("deepObject") => Style::DeepObject,
            _ => usual,
        };
        let explodes_by_default =
            if is_swagger { described["collectionFormat"] == "multi" } else { style == Style::Form(",") };
        Self { style, explodes: described["explode"].as_bool().unwrap_or(explodes_by_default) }
    }

    /// The value as a part of a path, or as a header. `escape` is applied to each piece of the script's text.
    pub fn inline(self, name: &str, value: &Value, escape: fn(&str) -> String) -> String {
        let (name, explodes) = (escape(name), self.explodes);
        let joint = if explodes { "=" } else { "," };
        let items: Vec<_> = match value {
            _ if self.style == Style::Json => vec![escape(&json_of(value))],
            Value::Array(items) => items.iter().map(|item| escape(&text_of(item))).collect(),
            Value::Object(members) => {
                members.iter().map(|(key, item)| format!("{}{joint}{}", escape(key), escape(&text_of(item)))).collect()
            }
            plain => vec![escape(&text_of(plain))],
        };
        match self.style {
            Style::Label => format!(".{}", items.join(if explodes { "." } else { "," })),
            Style::Matrix if explodes && value.is_object() => format!(";{}", items.join(";")),
            Style::Matrix => {
                format!(";{name}={}", items.join(&if explodes { format!(";{name}=") } else { ",".into() }))
            }
            Style::Form(between) => items.join(between),
            _ => items.join(","),
        }
    }

    /// As `pairs`. It refuses a value that has none, since the server would take that for a value that was not given.
    pub fn some_pairs(self, name: &str, value: &Value) -> Result<Vec<(String, String)>, String> {
        let pairs = self.pairs(name, value);
        if pairs.is_empty() {
            return Err(format!(
                "{} is empty, which cannot be sent; leave it out if that is what you mean",
                quote(name)
            ));
        }
        Ok(pairs)
    }

    /// The value as encoded names and values, for a query, a form or cookies.
    fn pairs(self, name: &str, value: &Value) -> Vec<(String, String)> {
        let pair = |name: &str, value| (encode(name), encode(&text_of(value)));
        match (self.style, value) {
            (Style::DeepObject, _) => nested(name, value),
            (Style::Form(_), Value::Array(items)) if self.explodes => {
                items.iter().map(|item| pair(name, item)).collect()
            }
            (Style::Form(_), Value::Object(members)) if self.explodes => {
                members.iter().map(|(key, item)| pair(key, item)).collect()
            }
            (Style::Form(between), Value::Object(members)) => {
                let pieces = members.iter().map(|(key, item)| pair(key, item)).flat_map(<[String; 2]>::from);
                vec![(encode(name), pieces.collect::<Vec<_>>().join(between))]
            }
            _ => vec![(encode(name), self.inline(name, value, encode))],
        }
    }
}

/// Refuses a key with brackets in a value that is written as `a[b]`. A rule would see one value, and the server another.
pub fn check_nested_keys(value: &Value) -> Result<(), String> {
    match value {
        Value::Array(items) => items.iter().try_for_each(check_nested_keys),
        Value::Object(members) => {
            members.iter().try_for_each(|(key, item)| check_key(key).and(check_nested_keys(item)))
        }
        _ => Ok(()),
    }
}

pub fn check_key(key: &str) -> Result<(), String> {
    if key.contains(['[', ']']) {
        Err(format!("the key {} must hold no brackets; nest the value", quote(key)))
    } else {
        Ok(())
    }
}

/// Writes each inner value under a name such as `items[0][price]`.
fn nested(name: &str, value: &Value) -> Vec<(String, String)> {
    match value {
        Value::Array(items) if !items.is_empty() => {
            items.iter().enumerate().flat_map(|(index, item)| nested(&format!("{name}[{index}]"), item)).collect()
        }
        Value::Object(members) => {
            members.iter().flat_map(|(key, item)| nested(&format!("{name}[{key}]"), item)).collect()
        }
        Value::Array(_) => vec![(encode(name), String::new())],
        plain => vec![(encode(name), encode(&text_of(plain)))],
    }
}

pub fn join(pairs: impl IntoIterator<Item = (String, String)>, between: &str) -> String {
    pairs.into_iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(between)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_style_is_written_as_the_specification_shows() {
        for (style, explode, list, object) in [
            ("simple", false, "a,b%26", "R,1,G,2"),
            ("simple", true, "a,b%26", "R=1,G=2"),
            ("label", false, ".a,b%26", ".R,1,G,2"),
            ("label", true, ".a.b%26", ".R=1.G=2"),
            ("matrix", false, ";c=a,b%26", ";c=R,1,G,2"),
            ("matrix", true, ";c=a;c=b%26", ";R=1;G=2"),
            ("form", false, "c=a,b%26", "c=R,1,G,2"),
            ("form", true, "c=a&c=b%26", "R=1&G=2"),
            ("spaceDelimited", false, "c=a%20b%26", "c=R%201%20G%202"),
            ("pipeDelimited", false, "c=a%7Cb%26", "c=R%7C1%7CG%7C2"),
            ("deepObject", true, "c%5B0%5D=a&c%5B1%5D=b%26", "c%5BR%5D=1&c%5BG%5D=2"),
        ] {
            let encoding = Encoding::read(&json!({ "style": style, "explode": explode }), Style::Simple, false);
            let written = [json!(["a", "b&"]), json!({ "R": 1, "G": 2 })].map(|value| match encoding.style {
                Style::Form(_) | Style::DeepObject => join(encoding.pairs("c", &value), "&"),
                _ => encoding.inline("c", &value, encode),
            });
            assert_eq!(written, [list, object], "{style}");
        }
    }
}
