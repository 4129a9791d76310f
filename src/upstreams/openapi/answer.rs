//! Turns an API's answer into what the script gets.

use std::time::{Duration, SystemTime};

use cellhost_frames::{CallError, Delivery, HttpHead, text::abridge};
use hyper::{
    HeaderMap, Method, StatusCode,
    header::{LOCATION, RETRY_AFTER},
};
use serde_json::{Map, Value};
use url::Url;

use crate::upstreams::secrets::Secrets;

const QUOTED_BYTES: usize = 600;
/// A header with one of the first words in its name may hold a cookie or a credential, unless it has one of the second.
const OF_CREDENTIALS: [&str; 9] =
    ["cookie", "authorization", "authentication-info", "api-key", "apikey", "secret", "session", "token", "jwt"];
/// Each starts a word and is spelt out, since `next`, `page` or `sync` alone is also in the names of products.
const OF_PAGES_AND_LIMITS: [&str; 11] = [
    "-page-token",
    "-pagetoken",
    "-nextpagetoken",
    "-next-token",
    "-nexttoken",
    "-cursor-token",
    "-continuation",
    "-sync-token",
    "-limit",
    "-ratelimit",
    "-expir",
];

/// All of an answer but its body.
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// Where it came from, after any redirects.
    pub url: Url,
    pub secrets: Secrets,
    pub advice: Option<String>,
}

impl Answer {
    pub fn has_succeeded(&self) -> bool {
        self.status.is_success() || self.status == StatusCode::NOT_MODIFIED
    }

    pub fn head(&self) -> HttpHead {
        HttpHead { status: self.status.as_u16(), headers: self.visible_headers(), ..HttpHead::default() }
    }

    pub fn location(&self) -> Option<String> {
        let location = String::from_utf8_lossy(self.headers.get(LOCATION)?.as_bytes());
        Some(self.secrets.hide(&location).into())
    }

    /// For an answer that has not succeeded. `body` is JSON.
    pub fn error(&self, server: &str, method: &Method, body: &str) -> CallError {
        let explanation = match (self.location().filter(|_| self.status.is_redirection()), &self.advice) {
            (Some(location), _) => format!(", a redirect to {location} that is not followed"),
            (None, Some(advice)) => format!(": {advice}"),
            (None, None) if body == "null" => String::new(),
            (None, None) => format!(": {}", abridge(body.into(), QUOTED_BYTES, "…")),
        };
        self.error_with(method, format!("{server} answered HTTP {}{explanation}", self.status), body)
    }

    /// For an answer whose body could not be read.
    pub fn unread_error(&self, server: &str, method: &Method, problem: &str) -> CallError {
        self.error_with(method, format!("{server} answered HTTP {}, but {problem}", self.status), "null")
    }

    fn error_with(&self, method: &Method, mut message: String, body: &str) -> CallError {
        let may_have_had_effect = match self.status {
            // These come from a proxy that had no answer from the API.
            StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => true,
            // Many servers send it after a write that has worked.
            StatusCode::FOUND => !method.is_safe(),
            status => status.is_success(),
        };
        if may_have_had_effect && !method.is_safe() {
            message +=
                if self.status.is_success() { "; it has had its effect" } else { "; it may have had its effect" };
        }
        let location = self.location().filter(|_| self.status.is_redirection());
        let location = location.map(|location| format!(r#","location":{}"#, Value::from(location))).unwrap_or_default();
        let (status, headers) = (self.status.as_u16(), self.visible_headers());
        let fields = format!(r#"{{"status":{status},"body":{body},"headers":{headers}{location}}}"#);
        CallError::new(if may_have_had_effect { Delivery::Unknown } else { Delivery::Failed }, message)
            .with_fields(fields)
    }

    /// A JSON object, with names in lower case.
    fn visible_headers(&self) -> String {
        let mut visible = Map::new();
        for name in self.headers.keys().filter(|name| !may_hold_credential(name.as_str())) {
            let values = self.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
            visible.insert(name.to_string(), self.secrets.hide(&values.collect::<Vec<_>>().join(", ")).into());
        }
        Value::Object(visible).to_string()
    }

    /// How long a busy server asks to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE).then_some(())?;
        let text = self.headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
        let until_date =
            || Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
        text.parse().ok().map(Duration::from_secs).or_else(until_date)
    }
}

fn may_hold_credential(header: &str) -> bool {
    let dashed = format!("-{}", header.replace('_', "-"));
    let has = |words: &[&str]| words.iter().any(|word| dashed.contains(word));
    has(&OF_CREDENTIALS) && !has(&OF_PAGES_AND_LIMITS)
}

#[cfg(test)]
mod tests {
    use super::may_hold_credential;

    #[test]
    fn a_token_is_shown_only_if_it_is_of_a_page_or_a_limit() {
        let hidden = "x-nextauth-session-token x-next-auth-token x-async-token x-pagerduty-token x-page-access-token
            x-nextcloud-token x-sync-api-key x-cursor-api-key x-unlimited-token set-cookie x_auth_token";
        let shown = "x-next-page-token next_page_token x-nextpagetoken x-amzn-nexttoken next-token sync-token
            x-ms-continuation-token x-cursor-token x-ratelimit-remaining-tokens x-rate-limit-tokens
            github-authentication-token-expiration link etag";
        let leaked: Vec<_> = hidden.split_whitespace().filter(|name| !may_hold_credential(name)).collect();
        let lost: Vec<_> = shown.split_whitespace().filter(|name| may_hold_credential(name)).collect();
        assert_eq!((leaked, lost), (vec![], vec![]));
    }
}
