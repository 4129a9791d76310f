//! Removes credentials from what a server sends back.

use std::{borrow::Cow, cmp::Reverse, ops::Range, sync::Arc};

use memchr::memmem::{Finder, find_iter};
use serde_json::Value;

use crate::plumbing::loose_json::tokens;

const REDACTED: &str = "[redacted]";
/// A shorter value is no secret, and would be found all over a result.
const SHORTEST: usize = 4;

/// Longest first, since one may be a part of another.
#[derive(Clone, Default)]
pub struct Secrets(Vec<Arc<Secret>>);

struct Secret {
    text: String,
    /// Its longest run of letters and digits, which every spelling has.
    plain_part: Finder<'static>,
}

impl Secret {
    fn new(text: &str) -> Self {
        let plain_part = text.split(|c: char| !c.is_ascii_alphanumeric()).max_by_key(|part| part.len());
        Self { text: text.into(), plain_part: Finder::new(plain_part.unwrap_or_default()).into_owned() }
    }

    fn may_be_in(&self, bytes: &[u8]) -> bool {
        self.plain_part.find(bytes).is_some()
    }

    /// `None` if the secret is not there.
    fn hide(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        if !self.may_be_in(bytes) {
            return None;
        }
        let hidden = redact(bytes, find_iter(bytes, &self.text).map(|at| at..at + self.text.len()));
        self.hide_escaped(hidden.as_deref().unwrap_or(bytes)).or(hidden)
    }

    /// Encoders differ on which characters they escape, so the search is in the text without its escapes.
    fn hide_escaped(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        if !self.may_be_in(bytes) {
            return None;
        }
        let wanted: Vec<_> = self.text.bytes().map(space_for_plus).collect();
        let plain: Vec<_> = unescaped(bytes).map(|(_, byte)| space_for_plus(byte)).collect();
        let mut places = unescaped(bytes).map(|(place, _)| place).enumerate().peekable();
        let mut place_of = |index: usize| {
            while places.next_if(|(passed, _)| *passed < index).is_some() {}
            places.peek().map_or(bytes.len(), |(_, place)| *place)
        };
        redact(bytes, find_iter(&plain, &wanted).map(|at| place_of(at)..place_of(at + wanted.len())))
    }
}

/// Reads the escapes of URLs, and JSON's for punctuation. Each byte comes with its place in `text`.
fn unescaped(text: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let (place, mut decoded) = (next, [0]);
        let (byte, length) = match *text.get(place..)? {
            [b'%', high, low, ..] if hex::decode_to_slice([high, low], &mut decoded).is_ok() => (decoded[0], 3),
            [b'\\', byte @ (b'"' | b'\\' | b'/'), ..] => (byte, 2),
            [byte, ..] => (byte, 1),
            [] => return None,
        };
        next += length;
        Some((place, byte))
    })
}

/// A form writes a space as a plus.
fn space_for_plus(byte: u8) -> u8 {
    if byte == b'+' { b' ' } else { byte }
}

/// `None` if there are no ranges.
fn redact(bytes: &[u8], ranges: impl Iterator<Item = Range<usize>>) -> Option<Vec<u8>> {
    let (mut kept, mut from) = (Vec::new(), 0);
    for range in ranges {
        kept.extend(bytes[from..range.start].iter().chain(REDACTED.as_bytes()));
        from = range.end;
    }
    (from > 0).then(|| {
        kept.extend(&bytes[from..]);
        kept
    })
}

impl Secrets {
    pub fn extend<'a>(&mut self, secrets: impl IntoIterator<Item = &'a str>) {
        // A value such as "Bearer abc" may come back without its first word.
        let parts =
            secrets.into_iter().flat_map(|secret| [Some(secret), secret.rsplit_once(' ').map(|(_, last)| last)]);
        for text in parts.flatten().filter(|text| text.len() >= SHORTEST) {
            if self.0.iter().all(|known| known.text != text) {
                self.0.push(Arc::new(Secret::new(text)));
            }
        }
        self.0.sort_by_key(|secret| Reverse(secret.text.len()));
    }

    pub fn hide<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.hidden(text.as_bytes()).map_or(text.into(), |hidden| String::from_utf8_lossy(&hidden).into_owned().into())
    }

    pub fn hide_in_bytes(&self, bytes: Vec<u8>) -> Vec<u8> {
        self.hidden(&bytes).unwrap_or(bytes)
    }

    /// `None` if there is nothing to hide.
    fn hidden(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        self.0.iter().fold(None, |hidden, secret| secret.hide(hidden.as_deref().unwrap_or(bytes)).or(hidden))
    }

    /// The JSON stays valid, and a secret is found however its characters are escaped.
    pub fn hide_in_json<'a>(&self, json: &'a str) -> Cow<'a, str> {
        let has_escapes = || json.contains("\\u") || json.contains("\\/");
        if self.0.is_empty() || !(has_escapes() || self.0.iter().any(|secret| secret.may_be_in(json.as_bytes()))) {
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

    #[test]
    fn a_secret_is_found_whichever_characters_a_url_escapes() {
        let mut secrets = super::Secrets::default();
        secrets.extend(["a+b/c=~* é%"]);
        for spelling in ["a%2Bb/c%3D~%2A%20%C3%A9%25", "a%2bb%2fc%3d%7e*+%c3%a9%25", "a+b\\/c=~* é%"] {
            assert_eq!(secrets.hide(&format!("?key={spelling}&n=1")), "?key=[redacted]&n=1");
            assert_eq!(secrets.hide(&spelling.repeat(2)), "[redacted][redacted]");
        }
        assert_eq!(secrets.hide("A+b/c=~* e%"), "A+b/c=~* e%");
    }
}
