//! The body of an API's answer, as a script's value. It is never checked against its schema, because real ones break it.

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD};
use cellhost_frames::Limit;
use cellhost_sandbox::Charge;
use data_url::mime::Mime;
use encoding_rs::{Encoding, UTF_8};
use serde_json::Value;

use super::media::Media;
use crate::{
    plumbing::{json, loose_json::mend},
    upstreams::secrets::Secrets,
};

/// Each record of `application/json-seq` starts with it.
const RECORD_SEPARATOR: char = '\u{1E}';

/// Returns JSON. `charge` covers the body and one copy, and grows before more than that is taken.
pub fn json_of(mime: Option<&Mime>, mut body: Vec<u8>, secrets: &Secrets, charge: &Charge) -> Result<String, Limit> {
    let media = mime.map_or(Media::Any, Media::of);
    if body.is_empty() && media != Media::JsonLines {
        return Ok("null".into());
    }
    let charset = mime.filter(|_| media.is_text()).and_then(|mime| mime.get_parameter("charset"));
    if let Some(charset) = charset.and_then(|name| Encoding::for_label(name.as_bytes())).filter(|&known| known != UTF_8)
    {
        // One byte can become three.
        charge.try_set(4 * body.len())?;
        body = charset.decode(&body).0.into_owned().into_bytes();
    }
    if media == Media::JsonLines {
        charge.try_set(body.len() + escaped_bytes(&body))?;
        let list = list_of_lines(&String::from_utf8_lossy(&body));
        drop(body);
        return Ok(without_secrets(list, secrets));
    }
    if media.is_json() || media == Media::Any {
        let text = String::from_utf8_lossy(&body);
        let mended = mend(&text);
        if json::check(&mended).is_ok() {
            // Most answers are sound, and need no copy.
            let copy = (mended.as_bytes() != body.trim_ascii_end()).then(|| mended.into_owned());
            let json = copy.unwrap_or_else(|| String::from_utf8(body).unwrap_or_default());
            return Ok(without_secrets(json, secrets));
        }
    }
    let body = secrets.hide_in_bytes(body);
    match str::from_utf8(&body) {
        Ok(text) if media != Media::Binary => {
            charge.try_set(body.len() + escaped_bytes(&body))?;
            Ok(serde_json::to_string(text).unwrap_or_default())
        }
        _ => {
            charge.try_set(body.len() + body.len() / 3 * 4)?;
            let name = mime.map(|mime| format!("{}/{}", mime.type_, mime.subtype)).unwrap_or_default();
            let mut json = format!(r#"{{"mimeType":{},"data":""#, Value::from(secrets.hide(&name)));
            STANDARD.encode_string(&body, &mut json);
            Ok(json + "\"}")
        }
    }
}

/// The most that the text takes as a JSON string.
fn escaped_bytes(text: &[u8]) -> usize {
    let escaped = |byte: &u8| match byte {
        b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
        ..b' ' => 6,
        _ => 1,
    };
    text.iter().map(escaped).sum()
}

/// A line that is not JSON becomes a string, so that it costs no other line.
fn list_of_lines(text: &str) -> String {
    let mut list = String::from("[");
    for line in text.split(['\n', RECORD_SEPARATOR]).filter(|line| !line.trim().is_empty()) {
        if list.len() > 1 {
            list.push(',');
        }
        match mend(line) {
            item if json::check(&item).is_ok() => list += &item,
            _ => list += &Value::from(line.trim()).to_string(),
        }
    }
    list + "]"
}

fn without_secrets(json: String, secrets: &Secrets) -> String {
    match secrets.hide_in_json(&json) {
        Cow::Owned(hidden) => hidden,
        Cow::Borrowed(_) => json,
    }
}
