//! The body of a request: which media type is used, and how a script's value is written in it.

use std::collections::HashMap;

use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::{
    document::Document,
    long_numbers::json_of,
    media::Media,
    multipart::{BYTES, Field, PartSpec, form_of, read_file},
    parameter::{Encoding, Style, check_key, check_nested_keys, join},
    schemas::{branches, check_plain, file_schema, is_file, is_plain},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Json,
    JsonLines,
    Form,
    Multipart,
    Raw,
}

pub struct Body {
    media_type: String,
    format: Format,
    pub is_required: bool,
    encodings: HashMap<String, Encoding>,
    parts: HashMap<String, PartSpec>,
    /// The fields that the schema of a form lists, and whether each allows neither a list nor an object.
    listed: HashMap<String, bool>,
}

/// A body that is ready to be sent, also a second time.
pub enum Payload {
    Whole(HeaderValue, Bytes),
    Parts(Vec<Field>),
}

impl Body {
    /// Reads a `requestBody`, and returns the schema of the script's value too.
    pub fn read(document: &Document<'_>, described: &Value, is_swagger: bool) -> Option<(Self, Value)> {
        // Of the types that are sent as they are, the first that is listed is taken.
        let rank = |kind: &str| Media::named(kind).min(Media::JsonLines);
        let (media_type, media) = described["content"].as_object()?.iter().min_by_key(|(kind, _)| rank(kind))?;
        let mut schema = media.get("schema").cloned().unwrap_or_else(|| json!({}));
        let format = match Media::named(media_type) {
            Media::JsonLines => Format::JsonLines,
            _ if is_file(&schema) => Format::Raw,
            Media::Json | Media::OtherJson | Media::Any => Format::Json,
            Media::Form => Format::Form,
            Media::Multipart => Format::Multipart,
            Media::Text | Media::Binary | Media::Other => Format::Raw,
        };
        let usual_type = if format == Format::Json { "application/json" } else { BYTES };
        let encodings = media["encoding"].as_object().into_iter().flatten();
        let encodings =
            encodings.map(|(name, field)| (name.clone(), Encoding::read(field, Style::Form(","), is_swagger)));
        let mut body = Self {
            media_type: if media_type.contains('*') { usual_type } else { media_type }.into(),
            format,
            is_required: described["required"] == true,
            encodings: encodings.collect(),
            parts: HashMap::new(),
            listed: HashMap::new(),
        };
        match format {
            Format::Json => {}
            Format::JsonLines => schema = json!({ "anyOf": [{ "type": "array" }, file_schema()] }),
            Format::Raw => schema = file_schema(),
            Format::Form => body.read_fields(document, &schema, &Value::Null),
            Format::Multipart => {
                mark_files(document, &mut schema, &media["encoding"]);
                body.read_fields(document, &schema, &media["encoding"]);
            }
        }
        Some((body, schema))
    }

    fn read_fields(&mut self, document: &Document<'_>, schema: &Value, encodings: &Value) {
        for branch in branches(document, schema) {
            for (name, field) in branch["properties"].as_object().into_iter().flatten() {
                let part = PartSpec::read(document, field, &encodings[name]);
                *self.listed.entry(name.clone()).or_insert(true) &=
                    !part.may_be_file && is_plain(&branches(document, field));
                if part.may_be_file || !self.parts.contains_key(name) {
                    self.parts.insert(name.clone(), part);
                }
            }
        }
    }

    pub fn write(&self, value: &Value) -> Result<Payload, String> {
        let fields = || {
            let fields = value.as_object().ok_or("body must be an object")?;
            for (name, value) in fields {
                match self.listed.get(name) {
                    None => check_key(name)?,
                    // In a multipart body an object is JSON or a file, which no server takes for a plain value.
                    Some(true) if self.format == Format::Form || value.is_array() => check_plain(name, value)?,
                    Some(_) => {}
                }
                if self.format == Format::Form && self.encoding_of(name, value).style != Style::Json {
                    check_nested_keys(value)?;
                }
            }
            Ok::<_, String>(fields.iter().filter(|(_, value)| !value.is_null()))
        };
        let (media_type, bytes) = match self.format {
            Format::Json => (None, json_of(value).into()),
            Format::JsonLines if value.is_array() => {
                let start = if self.media_type.contains("json-seq") { "\u{1E}" } else { "" };
                let lines = value.as_array().into_iter().flatten().map(|item| format!("{start}{}\n", json_of(item)));
                (None, lines.collect::<String>().into())
            }
            Format::Raw | Format::JsonLines => {
                read_file(value).map(|(media_type, bytes)| (media_type.filter(|_| self.media_type == BYTES), bytes))?
            }
            Format::Form => {
                let pairs = fields()?.map(|(name, value)| self.encoding_of(name, value).some_pairs(name, value));
                (None, join(pairs.collect::<Result<Vec<_>, _>>()?.concat(), "&").into())
            }
            Format::Multipart => {
                let each = fields()?.flat_map(|(name, value)| {
                    value
                        .as_array()
                        .map_or(std::slice::from_ref(value), Vec::as_slice)
                        .iter()
                        .map(move |item| (name, item))
                });
                let unlisted = PartSpec::default();
                let field = |(name, value): (&String, _)| self.parts.get(name).unwrap_or(&unlisted).field(name, value);
                return each.map(field).collect::<Result<_, _>>().map(Payload::Parts);
            }
        };
        Ok(Payload::Whole(
            media_type.or(self.media_type.parse().ok()).unwrap_or(HeaderValue::from_static(BYTES)),
            bytes,
        ))
    }

    /// Most servers read a nested value from names with brackets, which few descriptions say.
    fn encoding_of(&self, name: &str, value: &Value) -> Encoding {
        let is_nested = value.is_object()
            || value.as_array().is_some_and(|items| items.iter().any(|item| item.is_object() || item.is_array()));
        let usual = Encoding { style: if is_nested { Style::DeepObject } else { Style::Form(",") }, explodes: true };
        self.encodings.get(name).copied().unwrap_or(usual)
    }
}

/// Lets a script pass bytes for a field that is a file although its schema says only "string". Stripe's `file` is one.
fn mark_files(document: &Document<'_>, schema: &mut Value, encodings: &Value) {
    let mut whole = document.resolve(schema).unwrap_or_default();
    let mut has_changed = false;
    for (name, field) in whole.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten() {
        let is_unmarked = field["type"] == "string" && field["format"].is_null() && !is_file(field);
        let part = PartSpec::read(document, field, &encodings[name]);
        if is_unmarked && (name == "file" || part.may_be_file) {
            field["format"] = "binary".into();
            has_changed = true;
        } else if is_unmarked && part.has_type() {
            // Text of a given type, such as HTML, is a file only if the script passes it as one.
            *field = json!({ "anyOf": [field.take(), { "format": "binary" }] });
            has_changed = true;
        }
    }
    if has_changed {
        *schema = whole;
    }
}

impl Payload {
    pub fn attach(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::Whole(media_type, bytes) => request.header(CONTENT_TYPE, media_type).body(bytes.clone()),
            Self::Parts(fields) => request.multipart(form_of(fields)),
        }
    }
}
