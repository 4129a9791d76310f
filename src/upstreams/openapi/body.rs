//! The body of a request: which media type is used, and how a script's value is written in it.

use std::collections::{HashMap, HashSet};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{
    RequestBuilder,
    multipart::{Form, Part},
};
use serde_json::{Value, json};

use super::{
    document::Document,
    long_numbers::{json_of, unmarked},
    parameter::{Encoding, Style, check_key, check_nested_keys, join, text_of},
    schemas::{branches, check_plain, file_schema, is_file, is_plain},
};

const BYTES: &str = "application/octet-stream";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Format {
    Json,
    Form,
    Multipart,
    Raw,
}

pub struct Body {
    media_type: String,
    format: Format,
    pub is_required: bool,
    encodings: HashMap<String, Encoding>,
    files: HashSet<String>,
    /// The fields that the schema of a form lists, and whether each allows neither a list nor an object.
    listed: HashMap<String, bool>,
}

/// A body that is ready to be sent, also a second time.
pub enum Payload {
    Whole(HeaderValue, Bytes),
    Parts(Vec<Field>),
}

pub struct Field {
    name: String,
    file_name: Option<String>,
    media_type: Option<HeaderValue>,
    bytes: Bytes,
}

fn format_of(media_type: &str) -> Format {
    match media_type.split(';').next().unwrap_or_default().trim() {
        "application/x-www-form-urlencoded" => Format::Form,
        "multipart/form-data" => Format::Multipart,
        other if other.ends_with("json") && !other.ends_with("ndjson") || other == "*/*" => Format::Json,
        _ => Format::Raw,
    }
}

impl Body {
    /// Reads a `requestBody`, and returns the schema of the script's value too.
    pub fn read(document: &Document<'_>, described: &Value, is_swagger: bool) -> Option<(Self, Value)> {
        let (media_type, media) = described["content"].as_object()?.iter().min_by_key(|(kind, _)| format_of(kind))?;
        let resolve = |schema: &Value| document.resolve(schema).unwrap_or_default();
        let format = if is_file(&media["schema"]) { Format::Raw } else { format_of(media_type) };
        let (mut files, mut listed) = (HashSet::new(), HashMap::new());
        let mut schema = media.get("schema").cloned().unwrap_or_else(|| json!({}));
        if matches!(format, Format::Form | Format::Multipart) {
            let mut whole = resolve(&schema);
            // Some descriptions, such as Stripe's, do not mark their file as binary.
            if format == Format::Multipart
                && whole["properties"]["file"]["type"] == "string"
                && whole["properties"]["file"]["format"].is_null()
            {
                whole["properties"]["file"]["format"] = "binary".into();
                schema = whole.clone();
            }
            for part in branches(document, &whole) {
                for (name, field) in part["properties"].as_object().into_iter().flatten() {
                    let field = branches(document, field);
                    let holds_file =
                        field.iter().take(1).any(|field| is_file(field) || is_file(&resolve(&field["items"])));
                    files.extend(holds_file.then(|| name.clone()));
                    *listed.entry(name.clone()).or_insert(true) &= !holds_file && is_plain(&field);
                }
            }
        }
        let encodings = media["encoding"].as_object().into_iter().flatten();
        let body = Self {
            media_type: if !media_type.contains('*') {
                media_type
            } else if format == Format::Json {
                "application/json"
            } else {
                BYTES
            }
            .into(),
            format,
            is_required: described["required"] == true,
            encodings: encodings
                .map(|(name, field)| (name.clone(), Encoding::read(field, Style::Form(","), is_swagger)))
                .collect(),
            files,
            listed,
        };
        Some((body, if format == Format::Raw { file_schema() } else { schema }))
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
            Format::Raw => {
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
                return each.map(|(name, value)| self.field(name, value)).collect::<Result<_, _>>().map(Payload::Parts);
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

    fn field(&self, name: &str, value: &Value) -> Result<Field, String> {
        // OpenAPI 3.1 gives a file no schema at all.
        let looks_like_file = value["data"].is_string() && value["mimeType"].is_string();
        let (file_name, media_type, bytes) = if self.files.contains(name) || looks_like_file {
            let (media_type, bytes) = read_file(value)?;
            (
                Some(value["name"].as_str().unwrap_or(name).into()),
                media_type.or(Some(HeaderValue::from_static(BYTES))),
                bytes,
            )
        } else {
            (
                None,
                (value.is_object() || value.is_array()).then_some(HeaderValue::from_static("application/json")),
                text_of(value).into(),
            )
        };
        let is_clean = |text: &str| !text.contains(|c: char| c.is_control() || c == '"' || c == '\\');
        if !is_clean(name) || !file_name.as_deref().is_none_or(is_clean) {
            return Err("the name of a part or a file must hold no quote, backslash or line break".into());
        }
        Ok(Field { name: name.into(), file_name, media_type, bytes })
    }
}

fn read_file(value: &Value) -> Result<(Option<HeaderValue>, Bytes), String> {
    if let Value::String(text) = value {
        return Ok((None, unmarked(text).to_owned().into()));
    }
    let bytes = value["data"]
        .as_str()
        .and_then(|data| STANDARD.decode(data).ok())
        .ok_or("a file must be a string, or { data } with its bytes in base64")?;
    let media_type =
        value["mimeType"].as_str().map(str::parse).transpose().map_err(|_| "mimeType must be one line of text")?;
    Ok((media_type, bytes.into()))
}

impl Payload {
    pub fn attach(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::Whole(media_type, bytes) => request.header(CONTENT_TYPE, media_type).body(bytes.clone()),
            Self::Parts(fields) => {
                request.multipart(fields.iter().fold(Form::new().percent_encode_noop(), |form, field| {
                    let part = Part::stream(field.bytes.clone())
                        .headers(HeaderMap::from_iter(field.media_type.clone().map(|kind| (CONTENT_TYPE, kind))));
                    form.part(field.name.clone(), field.file_name.clone().into_iter().fold(part, Part::file_name))
                }))
            }
        }
    }
}
