//! Turns an API's answer into what the script gets. It is never checked against its schema, because real ones break it.

use std::time::{Duration, SystemTime};

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost_frames::{CallError, CallResult, Delivery, text::abridge};
use hyper::{
    HeaderMap, StatusCode,
    header::{CONTENT_TYPE, LOCATION, RETRY_AFTER},
};
use serde_json::{Value, json};

use crate::{
    plumbing::{json, loose_json::mend},
    upstreams::secrets::Secrets,
};

const QUOTED_BYTES: usize = 600;

pub fn result_of(
    server: &str,
    (status, headers): (StatusCode, &HeaderMap),
    body: Vec<u8>,
    secrets: &Secrets,
) -> CallResult {
    let header =
        |name| headers.get(name).map(|value| secrets.hide(&String::from_utf8_lossy(value.as_bytes())).into_owned());
    let body = value_of(&header(CONTENT_TYPE).unwrap_or_default().to_lowercase(), body, secrets);
    let location = header(LOCATION).filter(|_| status.is_redirection());
    if status.is_success() || status == StatusCode::NOT_MODIFIED {
        return CallResult::Json(body);
    }
    let explanation = match &location {
        Some(location) => format!(", a redirect to {location} that is not followed"),
        None if body == "null" => String::new(),
        None => format!(": {}", abridge(body.clone(), QUOTED_BYTES, "…")),
    };
    let location = location.map(|location| format!(",\"location\":{}", Value::from(location))).unwrap_or_default();
    let fields = format!("{{\"status\":{},\"body\":{body}{location}}}", status.as_u16());
    // These two come from a proxy that had no answer from the API.
    let is_from_a_proxy = matches!(status, StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT);
    let delivery = if is_from_a_proxy { Delivery::Unknown } else { Delivery::Failed };
    CallError::new(delivery, format!("{server} answered HTTP {status}{explanation}")).with_fields(fields).into()
}

fn value_of(media_type: &str, body: Vec<u8>, secrets: &Secrets) -> String {
    if body.is_empty() {
        return "null".into();
    }
    let charset = media_type
        .split_once("charset=")
        .and_then(|(_, name)| encoding_rs::Encoding::for_label(name.trim_matches('"').as_bytes()));
    let body = match charset.filter(|charset| *charset != encoding_rs::UTF_8) {
        Some(charset) => charset.decode(&body).0.into_owned().into_bytes(),
        None => body,
    };
    if media_type.contains("json") || media_type.is_empty() {
        let text = String::from_utf8_lossy(&body);
        let mended = mend(&text);
        if json::check(&mended).is_ok() {
            return secrets.hide_in_json(&mended).into_owned();
        }
    }
    let is_media = ["image/", "audio/", "video/", "application/pdf", "application/octet-stream"]
        .iter()
        .any(|kind| media_type.starts_with(kind));
    let binary = |bytes: &[u8]| json!({ "mimeType": media_type.split(';').next(), "data": STANDARD.encode(bytes) });
    match String::from_utf8(secrets.hide_in_bytes(body)) {
        Ok(text) if !is_media => Value::from(text),
        Ok(text) => binary(text.as_bytes()),
        Err(error) => binary(error.as_bytes()),
    }
    .to_string()
}

/// How long a busy server asks to be left alone.
pub fn retry_after(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE).then_some(())?;
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date =
        || Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}
