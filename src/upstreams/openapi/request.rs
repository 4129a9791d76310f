//! Makes an HTTP request of a script's input. No input can change the host, climb the path, or add a header or a parameter.

use hyper::{
    Method,
    header::{ACCEPT, ACCEPT_ENCODING, COOKIE, HeaderMap, HeaderName, HeaderValue, RANGE},
};
use serde_json::{Map, Value};
use url::Url;

use super::{
    body::Payload,
    long_numbers,
    operation::Operation,
    parameter::{Parameter, Place, Style, check_nested_keys, encode, join, text_of},
    schemas::check_plain,
};
use cellhost_frames::text::quote;

pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub payload: Option<Payload>,
}

impl Request {
    /// The cell has checked the input against its schema, but the cell is not trusted.
    pub fn of(operation: &Operation, input: Option<&str>) -> Result<Self, String> {
        let mut input = parse_input(input)?;
        let (mut path, fixed_query) = operation
            .path
            .split_once('?')
            .map_or((operation.path.clone(), None), |(path, query)| (path.into(), Some(query)));
        let mut query: Vec<_> = operation.server.query().into_iter().chain(fixed_query).map(String::from).collect();
        let (mut headers, mut cookies) = (HeaderMap::new(), Vec::new());
        for parameter in &operation.parameters {
            let Parameter { key, name, encoding, .. } = parameter;
            let given = input.remove(key);
            // A filter that turns out to be null must not make a write apply to everything.
            if given == Some(Value::Null) && parameter.place == Place::Query && !operation.method.is_safe() {
                return Err(format!("{key} is null, which cannot be sent; leave it out if that is what you mean"));
            }
            let Some(value) = given.filter(|value| !value.is_null()) else {
                if parameter.is_required {
                    return Err(format!("{key} is required"));
                }
                continue;
            };
            if parameter.is_plain {
                check_plain(key, &value)?;
            }
            match parameter.place {
                Place::Path => {
                    let text = encoding.inline(name, &value, encode);
                    if text.is_empty() || matches!(&*text_of(&value), "" | "." | "..") {
                        return Err(format!("{key} must not be empty, \".\" or \"..\""));
                    }
                    path = path.replace(&format!("{{{name}}}"), &text);
                }
                Place::Query => query.push(join(pairs(operation, parameter, &value)?, "&")),
                Place::Cookie => cookies.extend(pairs(operation, parameter, &value)?),
                Place::Header => {
                    let header =
                        name.parse::<HeaderName>().ok().zip(encoding.inline(name, &value, str::to_owned).parse().ok());
                    headers.extend(
                        [header.ok_or_else(|| format!("{key} must be one line of text"))?] as [(_, HeaderValue); 1]
                    );
                }
            }
        }
        if path.split('/').any(|segment| matches!(segment, "." | "..")) {
            return Err("a part of its path would be \".\" or \"..\"".into());
        }
        let payload = match operation.body.as_ref().map(|body| (body, input.remove("body"))) {
            Some((body, Some(value))) => Some(body.write(&value)?),
            Some((body, None)) if body.is_required => return Err("body is required".into()),
            _ => None,
        };
        if let Some(key) = input.keys().next() {
            return Err(format!("it has no parameter {}", quote(key)));
        }
        headers.extend(
            join(cookies, "; ").parse::<HeaderValue>().ok().filter(|line| !line.is_empty()).map(|line| (COOKIE, line)),
        );
        headers.extend(
            operation
                .accepts
                .as_ref()
                .and_then(|kind| format!("{kind}, */*;q=0.5").parse::<HeaderValue>().ok())
                .map(|kinds| (ACCEPT, kinds)),
        );
        // A range would be one of the packed bytes.
        if headers.contains_key(RANGE) {
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        if payload.is_none() && matches!(operation.method.as_str(), "POST" | "PUT" | "PATCH") {
            headers.insert(hyper::header::CONTENT_LENGTH, 0.into());
        }
        let mut url = operation.server.clone();
        url.set_path(&format!(
            "{}/{}",
            operation.server.path().trim_end_matches('/'),
            path.strip_prefix('/').unwrap_or(&path)
        ));
        query.retain(|part| !part.is_empty());
        url.set_query(Some(&*query.join("&")).filter(|query| !query.is_empty()));
        Ok(Self { method: operation.method.clone(), url, headers, payload })
    }

    /// Sets a header, unless the script has.
    pub fn add_header(&mut self, name: &'static str, value: &str) {
        if let Ok(value) = value.parse() {
            self.headers.entry(name).or_insert(value);
        }
    }

    /// The GET that a 303 asks for.
    pub fn for_result_at(&self, url: Url) -> Self {
        let mut headers = self.headers.clone();
        // The conditions of a write, such as `If-None-Match: *`, would turn the GET away.
        let is_of_the_write = |name: &&HeaderName| {
            ["content-", "if-", "idempotency-"].iter().any(|start| name.as_str().starts_with(start))
        };
        for name in self.headers.keys().filter(is_of_the_write) {
            headers.remove(name);
        }
        Self { method: Method::GET, url, headers, payload: None }
    }
}

pub fn parse_input(input: Option<&str>) -> Result<Map<String, Value>, String> {
    let parsed = serde_json::from_str::<Option<_>>(&long_numbers::protect(input.unwrap_or("null")));
    Ok(parsed.map_err(|_| "its input must be one object")?.unwrap_or_default())
}

fn pairs(operation: &Operation, parameter: &Parameter, value: &Value) -> Result<Vec<(String, String)>, String> {
    if parameter.encoding.style == Style::DeepObject {
        check_nested_keys(value)?;
    }
    let is_spread = matches!(parameter.encoding.style, Style::Form(_)) && parameter.encoding.explodes;
    let is_anothers = |key: &String| {
        let fixed = operation
            .path
            .split_once('?')
            .into_iter()
            .flat_map(|(_, query)| url::form_urlencoded::parse(query.as_bytes()));
        operation
            .parameters
            .iter()
            .any(|other| other.name == *key && other.key != parameter.key && other.place == parameter.place)
            || operation.server.query_pairs().chain(fixed).any(|(name, _)| name == *key)
    };
    let is_allowed =
        |key: &&String| parameter.object_keys.as_ref().is_none_or(|known| known.contains(key)) && !is_anothers(key);
    match value.as_object().filter(|_| is_spread).and_then(|members| members.keys().find(|key| !is_allowed(key))) {
        Some(key) => Err(format!("{} cannot have the key {}", parameter.key, quote(key))),
        None => parameter.encoding.some_pairs(&parameter.name, value),
    }
}
