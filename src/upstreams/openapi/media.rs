//! What a media type says about its bytes.

use data_url::mime::Mime;

/// In the order in which the host prefers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Media {
    Json,
    /// Such as `application/merge-patch+json`.
    OtherJson,
    /// `*/*`, or nothing that can be read.
    Any,
    Form,
    Multipart,
    /// One JSON value on each line.
    JsonLines,
    Text,
    /// It is never text, even if its bytes could be.
    Binary,
    Other,
}

impl Media {
    pub fn named(name: &str) -> Self {
        name.parse().map_or(Self::Any, |mime| Self::of(&mime))
    }

    pub fn of(mime: &Mime) -> Self {
        let subtype = mime.subtype.strip_prefix("x-").unwrap_or(&mime.subtype);
        let format = subtype.rsplit('+').next().unwrap_or(subtype);
        match (&*mime.type_, subtype, format) {
            ("*", ..) => Self::Any,
            ("image" | "audio" | "video" | "font", ..) | (_, "pdf" | "octet-stream", _) => Self::Binary,
            (_, "stream+json", _) | (.., "ndjson" | "jsonl" | "jsonlines" | "json-seq") => Self::JsonLines,
            ("application", "json", _) => Self::Json,
            // Amazon writes `x-amz-json-1.1`.
            _ if format.split(['.', '-']).any(|word| word == "json") => Self::OtherJson,
            (_, "www-form-urlencoded", _) => Self::Form,
            ("multipart", "form-data", _) => Self::Multipart,
            ("text", ..) | (.., "xml" | "yaml" | "csv" | "javascript" | "graphql" | "sql" | "toml") => Self::Text,
            _ => Self::Other,
        }
    }

    pub fn is_json(self) -> bool {
        matches!(self, Self::Json | Self::OtherJson)
    }

    /// Only then does a `charset` mean anything. Some servers add one to every answer.
    pub fn is_text(self) -> bool {
        self.is_json() || matches!(self, Self::Form | Self::JsonLines | Self::Text)
    }
}
