//! Removes credentials from what a server sends back.

use std::borrow::Cow;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::plumbing::loose_json::tokens;

const REDACTED: &str = "[redacted]";
/// A shorter value is no secret, and would be found all over a result.
const SHORTEST: usize = 4;

/// Each secret in the spellings in which a server may repeat it, longest first.
#[derive(Clone, Default)]
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn extend<'a>(&mut self, secrets: impl IntoIterator<Item = &'a str>) {
        const IN_URLS: &percent_encoding::AsciiSet =
            &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
        // A value such as "Bearer abc" may come back without its first word.
        let parts =
            secrets.into_iter().flat_map(|secret| [Some(secret), secret.rsplit_once(' ').map(|(_, last)| last)]);
        for secret in parts.flatten().filter(|secret| secret.len() >= SHORTEST) {
            let in_json = secret.replace('\\', "\\\\").replace('"', "\\\"");
            self.0.extend([
                secret.into(),
                in_json.replace('/', "\\/"),
                in_json,
                utf8_percent_encode(secret, IN_URLS).to_string(),
                url::form_urlencoded::byte_serialize(secret.as_bytes()).collect(),
            ]);
        }
        self.0.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        self.0.dedup();
    }

    pub fn hide<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.0.iter().fold(text.into(), |text, secret| {
            if text.contains(secret) { text.replace(secret, REDACTED).into() } else { text }
        })
    }

    pub fn hide_in_bytes(&self, bytes: Vec<u8>) -> Vec<u8> {
        self.0.iter().fold(bytes, |bytes, secret| {
            let (mut kept, mut from) = (Vec::new(), 0);
            for at in memchr::memmem::find_iter(&bytes, secret) {
                kept.extend(bytes[from..at].iter().chain(REDACTED.as_bytes()));
                from = at + secret.len();
            }
            if from == 0 { bytes } else { [&kept, &bytes[from..]].concat() }
        })
    }

    /// The JSON stays valid, and a secret is found however its characters are escaped.
    pub fn hide_in_json<'a>(&self, json: &'a str) -> Cow<'a, str> {
        let has_escapes = || json.contains("\\u") || json.contains("\\/");
        if self.0.is_empty() || !(has_escapes() || self.0.iter().any(|secret| json.contains(secret))) {
            return json.into();
        }
        let hidden = tokens(json).map(|token| {
            let decoded = token.contains('\\').then(|| serde_json::from_str::<String>(token).ok()).flatten();
            match self.hide(decoded.as_deref().unwrap_or(token.trim_matches('"'))) {
                Cow::Owned(hidden) => Cow::Owned(Value::from(hidden).to_string()),
                Cow::Borrowed(_) => Cow::Borrowed(token),
            }
        });
        hidden.collect::<String>().into()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_secret_is_found_in_every_spelling_and_the_json_stays_whole() {
        let mut secrets = super::Secrets::default();
        secrets.extend(["a/b+c", "1234", "x"]);
        let json = r#"{"x":["\u0061\/b+c!","a%2Fb%2Bc","{\"t\":\"a\\/b+c\"}",51234,"\u00e9"]}"#;
        assert_eq!(
            secrets.hide_in_json(json),
            r#"{"x":["[redacted]!","[redacted]","{\"t\":\"[redacted]\"}","5[redacted]","\u00e9"]}"#
        );
        assert_eq!(secrets.hide_in_bytes(b"\xff1234\x001234".into()), b"\xff[redacted]\0[redacted]");
    }
}
