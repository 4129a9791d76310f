//! The parts of a `multipart/form-data` body, and the files in a script's input.

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::multipart::{Form, Part};
use serde_json::Value;

use super::{
    document::Document,
    long_numbers::unmarked,
    media::Media,
    parameter::text_of,
    schemas::{branches, is_file},
};

pub const BYTES: &str = "application/octet-stream";

/// What a description says of one field.
#[derive(Clone, Default)]
pub struct PartSpec {
    pub may_be_file: bool,
    /// The field takes a file or some text, such as a URL. A string is then that text.
    may_be_text: bool,
    may_be_object: bool,
    media_type: Option<HeaderValue>,
}

pub struct Field {
    name: String,
    file_name: Option<String>,
    media_type: Option<HeaderValue>,
    bytes: Bytes,
}

impl PartSpec {
    /// `encoding` is the field's entry in the body's `encoding`.
    pub fn read(document: &Document<'_>, schema: &Value, encoding: &Value) -> Self {
        let mut all = branches(document, schema);
        let of_items = all.iter().filter_map(|branch| branch.get("items")).flat_map(|items| branches(document, items));
        all.extend(of_items.collect::<Vec<_>>());
        let is_raw = |branch: &Value| {
            branch["contentEncoding"].is_null() && !matches!(branch["format"].as_str(), Some("byte" | "base64"))
        };
        let of_schema =
            all.iter().filter(|branch| is_raw(branch)).find_map(|branch| branch["contentMediaType"].as_str());
        // It may list several types, and one may hold `*`.
        let listed: Vec<_> =
            encoding["contentType"].as_str().or(of_schema).into_iter().flat_map(|list| list.split(',')).collect();
        let is_of_a_file = |name: &&str| !Media::named(name).is_text();
        let is_text = |branch: &Value| branch["type"] == "string" && !is_file(branch);
        let is_structured = all.iter().any(|branch| branch["type"] == "object" || branch["properties"].is_object());
        // Of the texts, these are what a form's own fields hold.
        let is_prose =
            |name: &str| ["text/plain", "text/html", "text/markdown"].iter().any(|one| name.starts_with(one));
        let is_document = of_schema.is_some_and(|name| Media::named(name) == Media::Text && !is_prose(name));
        let has_files_type =
            (is_document || listed.iter().any(is_of_a_file)) && !is_structured && all.iter().all(is_raw);
        let has_file_branch = all.iter().any(is_file);
        let is_choice = all.iter().any(|branch| branch["anyOf"].is_array() || branch["oneOf"].is_array());
        Self {
            may_be_file: has_file_branch || has_files_type,
            may_be_object: is_structured,
            may_be_text: has_file_branch && is_choice && all.iter().any(is_text),
            media_type: listed.iter().find(|name| !name.contains('*')).and_then(|name| name.trim().parse().ok()),
        }
    }

    pub fn has_type(&self) -> bool {
        self.media_type.is_some()
    }

    pub fn field(&self, name: &str, value: &Value) -> Result<Field, String> {
        // OpenAPI 3.1 gives a file no schema at all.
        let looks_like_file = (value["data"].is_string() && value["mimeType"].is_string())
            || (self.may_be_file && (value["data"].is_string() || (value.is_object() && !self.may_be_object)));
        let is_file = looks_like_file || (self.may_be_file && !self.may_be_text && value.is_string());
        let mut field = Field { name: name.into(), file_name: None, media_type: None, bytes: Bytes::new() };
        if is_file {
            let (media_type, bytes) = read_file(value)?;
            field.file_name = Some(value["name"].as_str().unwrap_or(name).into());
            field.media_type = media_type.or(self.media_type.clone()).or(Some(HeaderValue::from_static(BYTES)));
            field.bytes = bytes;
        } else {
            let described =
                self.media_type.clone().filter(|kind| kind.to_str().is_ok_and(|kind| Media::named(kind).is_text()));
            let is_json = |kind: &HeaderValue| kind.to_str().is_ok_and(|kind| Media::named(kind).is_json());
            field.media_type = if value.is_object() || value.is_array() {
                described.filter(is_json).or(Some(HeaderValue::from_static("application/json")))
            } else {
                described
            };
            field.bytes = text_of(value).into();
        }
        let is_clean = |text: &str| !text.contains(|c: char| c.is_control() || c == '"' || c == '\\');
        if !is_clean(name) || !field.file_name.as_deref().is_none_or(is_clean) {
            return Err("the name of a part or a file must hold no quote, backslash or line break".into());
        }
        Ok(field)
    }
}

pub fn read_file(value: &Value) -> Result<(Option<HeaderValue>, Bytes), String> {
    let bytes = match (value.as_str().or(value["text"].as_str()), value["data"].as_str()) {
        (Some(text), None) => Some(unmarked(text).into()),
        (None, Some(data)) => STANDARD.decode(data).ok(),
        _ => None,
    };
    let bytes: Vec<u8> = bytes.ok_or("a file must be a string, { text }, or { data } with its bytes in base64")?;
    let media_type =
        value["mimeType"].as_str().map(str::parse).transpose().map_err(|_| "mimeType must be one line of text")?;
    Ok((media_type, bytes.into()))
}

pub fn form_of(fields: &[Field]) -> Form {
    let mut form = Form::new().percent_encode_noop();
    for field in fields {
        let headers = HeaderMap::from_iter(field.media_type.clone().map(|kind| (CONTENT_TYPE, kind)));
        let mut part = Part::stream(field.bytes.clone()).headers(headers);
        if let Some(name) = &field.file_name {
            part = part.file_name(name.clone());
        }
        form = form.part(field.name.clone(), part);
    }
    form
}
