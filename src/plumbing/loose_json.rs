//! JSON as servers really write it.

use std::borrow::Cow;

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

/// An object's members as they were written. Reading them takes no recursion, and a bad one spoils no other.
#[derive(Default)]
pub struct Members<'a>(pub IndexMap<String, &'a RawValue>);

impl<'a> Members<'a> {
    pub fn parse(json: &'a str) -> Option<Self> {
        serde_json::from_str(json).ok().map(Self)
    }

    /// A member that is `null` counts as missing.
    pub fn raw(&self, key: &str) -> Option<&'a str> {
        self.0.get(key).map(|value| value.get()).filter(|json| *json != "null")
    }

    /// `None` if the member is missing or of another type.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.raw(key)?).ok()
    }

    pub fn object(&self, key: &str) -> Option<Self> {
        Self::parse(self.raw(key)?)
    }

    pub fn list(&self, key: &str) -> Option<Vec<&'a RawValue>> {
        serde_json::from_str(self.raw(key)?).ok()
    }
}

/// Splits JSON into strings with their quotes, bare words such as numbers, and single other characters.
pub fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    let is_bare = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '+' | '.');
    std::iter::from_fn(move || {
        let length = match rest.chars().next()? {
            '"' => string_length(rest.as_bytes()),
            first if is_bare(first) => rest.find(|c| !is_bare(c)).unwrap_or(rest.len()),
            first => first.len_utf8(),
        };
        let token;
        (token, rest) = rest.split_at(length);
        Some(token)
    })
}

fn string_length(text: &[u8]) -> usize {
    let mut at = 1;
    while let Some(offset) = text.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if text[at + offset] == b'"' {
            return at + offset + 1;
        }
        at += offset + 2;
    }
    text.len()
}

/// Mends what common writers get wrong: a byte-order mark, `NaN`, raw control characters and lone surrogates.
pub fn mend(text: &str) -> Cow<'_, str> {
    let text = text.trim_start_matches('\u{FEFF}').trim();
    if !text.contains("\\ud") && !text.contains("\\uD") && super::json::check(text).is_ok() {
        return text.into();
    }
    let mut mended = String::with_capacity(text.len());
    for token in tokens(text) {
        match token {
            "NaN" | "Infinity" | "-Infinity" => mended += "null",
            string if string.starts_with('"') => mend_string(string, &mut mended),
            other => mended += other,
        }
    }
    mended.into()
}

fn mend_string(mut rest: &str, mended: &mut String) {
    const ESCAPE_BYTES: usize = r"\ud83d".len();
    let unit = |escape: &str| u16::from_str_radix(escape.strip_prefix("\\u")?.get(..4)?, 16).ok();
    while let Some(at) = rest.find(|c| c == '\\' || c < ' ') {
        *mended += &rest[..at];
        rest = &rest[at..];
        let (length, replacement) = match (unit(rest), rest.get(ESCAPE_BYTES..).and_then(unit), rest.as_bytes()) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000), _) => (2 * ESCAPE_BYTES, None),
            (Some(0xD800..0xE000), ..) => (ESCAPE_BYTES, Some(0xFFFD)),
            (.., [b'\\', b'\\' | b'"', ..]) => (2, None),
            (.., [b'\\', ..]) => (1, None),
            (.., bytes) => (1, bytes.first().map(|&control| u16::from(control))),
        };
        match replacement {
            Some(unit) => *mended += &format!("\\u{unit:04x}"),
            None => *mended += &rest[..length],
        }
        rest = &rest[length..];
    }
    *mended += rest;
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn common_slips_are_mended() {
        let written = "\u{FEFF}[NaN,-Infinity,\"NaN\t\\ud83d \\\\ud83d \\uD83D\\ude00\"]\r\n";
        assert_eq!(mend(written), r#"[null,null,"NaN\u0009\ufffd \\ud83d \uD83D\ude00"]"#);
    }

    proptest! {
        #![proptest_config(cellhost_frames::seeded())]

        #[test]
        fn any_text_is_split_without_loss_and_mended_without_a_panic(text in r#"(\\|u|d8|dc|00|"|é|\n|1|\{|\+){0,24}"#) {
            prop_assert_eq!(tokens(&text).collect::<String>(), &*text);
            let sound = serde_json::to_string(&text).unwrap();
            prop_assert_eq!(mend(&sound), &*sound);
            mend(&text);
        }
    }
}
