//! Prints an MCP result without the `content` that only repeats its `structuredContent`.

use std::fmt;

use rquickjs::{Result, Value};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::{cell, roots};

/// Values that are nested deeper count as different. Each level parses its text again.
const MAX_DEPTH: usize = 128;

pub fn mark_result(value: &Value<'_>) -> Result<()> {
    if value.is_object() { roots::prelude(value.ctx(), "markMcpResult")?.call((value,)) } else { Ok(()) }
}

/// Whether this is the very object that a call resolved to, and prints by its own properties.
pub fn is_result(value: &Value<'_>) -> Result<bool> {
    if value.is_object() { roots::prelude(value.ctx(), "isMcpResult")?.call((value,)) } else { Ok(false) }
}

pub fn without_repeated_content(json: String) -> String {
    let Some(Members(members)) = parse::<Members<'_>>(&json).filter(repeats_content) else { return json };
    let kept = members.iter().filter(|(key, _)| key != "content");
    let kept: Vec<_> = kept.map(|(key, value)| format!("{}:{value}", serde_json::Value::from(key.as_str()))).collect();
    format!("{{{}}}", kept.join(","))
}

fn repeats_content(result: &Members<'_>) -> bool {
    let repeated = || {
        let structured = result.get("structuredContent").filter(|json| *json != "null")?;
        let [block]: [Members<'_>; 1] = parse(result.get("content")?)?;
        let text: String = parse(block.get("text")?)?;
        let plain = block.0.len() == 2 && block.get("type")? == "\"text\"";
        Some(plain && same(parse::<&RawValue>(&text)?.get(), structured, MAX_DEPTH)?)
    };
    let is_repeated = repeated() == Some(true) || cell::rules().catch_slips() && is_wrapped(result) == Some(true);
    result.get("isError").is_none_or(|flag| flag == "false") && is_repeated
}

/// `structuredContent` must be an object, so servers put a text, a list or the blocks themselves under its only key.
fn is_wrapped(result: &Members<'_>) -> Option<bool> {
    let Members(members) = parse(result.get("structuredContent")?)?;
    let ([(_, only)], content) = (&members[..], result.get("content")?) else { return None };
    let holds = |block: &Members<'_>, value: &RawValue| {
        let text = block.get("text").filter(|_| block.0.len() == 2)?;
        let as_json = || same(parse::<&RawValue>(&parse::<String>(text)?)?.get(), value.get(), MAX_DEPTH);
        same(text, value.get(), MAX_DEPTH).filter(|is_same| *is_same).or_else(as_json)
    };
    let blocks: Vec<Members<'_>> = parse(content)?;
    let items: Vec<&RawValue> = parse(only.get()).unwrap_or_default();
    Some(
        matches!(&blocks[..], [block] if holds(block, only) == Some(true))
            || blocks.len() == items.len()
                && blocks.iter().zip(items).all(|(block, item)| holds(block, item) == Some(true))
                && !blocks.is_empty()
            || same(content, only.get(), MAX_DEPTH) == Some(true),
    )
}

/// Whether two JSON texts are the same value, with numbers as exact decimals.
fn same(left: &str, right: &str, depth: usize) -> Option<bool> {
    let depth = depth.checked_sub(1)?;
    let same_value = |left: &RawValue, right: &RawValue| same(left.get(), right.get(), depth) == Some(true);
    Some(match left.bytes().next()? {
        b'{' => {
            let [left, right] = [left, right].map(|json| parse(json).map(Members::sorted));
            let (left, right) = (left?, right?);
            left.len() == right.len() && left.iter().zip(right).all(|(a, b)| a.0 == b.0 && same_value(a.1, b.1))
        }
        b'[' => {
            let (left, right): (Vec<&RawValue>, Vec<&RawValue>) = (parse(left)?, parse(right)?);
            left.len() == right.len() && left.iter().zip(right).all(|(a, b)| same_value(a, b))
        }
        b'"' => parse::<String>(left)? == parse::<String>(right)?,
        b'-' | b'0'..=b'9' => decimal(left)? == decimal(right)?,
        _ => left == right,
    })
}

/// The sign, the significant digits and the power of ten of the last one.
fn decimal(number: &str) -> Option<(bool, String, i64)> {
    let unsigned = number.trim_start_matches('-');
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    let significant = digits.trim_end_matches('0');
    let shift = (digits.len() - significant.len()) as i64 - fraction.len() as i64;
    let exponent = if significant.is_empty() { 0 } else { exponent.parse::<i64>().ok()?.checked_add(shift)? };
    Some((unsigned != number, significant.trim_start_matches('0').into(), exponent))
}

fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Option<T> {
    serde_json::from_str(json).ok()
}

/// An object's members in order, repeated keys included, with their values as they were spelled.
struct Members<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Members<'a> {
    fn get(&self, key: &str) -> Option<&'a str> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value.get())
    }

    fn sorted(mut self) -> Vec<(String, &'a RawValue)> {
        self.0.sort_by(|a, b| a.0.cmp(&b.0));
        self.0
    }
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spelling_does_not_matter_but_digits_do() {
        let equal =
            [("1e2", "100"), ("0.50", "0.5"), ("0e9", "0"), (r#"{"a": 1, "b": ["\u0078"]}"#, r#"{"b":["x"],"a":1}"#)];
        let different =
            [("-0", "0"), ("9007199254740993", "9007199254740992"), (r#"{"a":1,"a":1}"#, r#"{"a":1}"#), ("1", "\"1\"")];
        for (pairs, expected) in [(equal, true), (different, false)] {
            for (left, right) in pairs {
                assert_eq!(same(left, right, MAX_DEPTH) == Some(true), expected, "{left} and {right}");
            }
        }
    }
}
