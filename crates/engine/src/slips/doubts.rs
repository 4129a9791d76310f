//! The notes for operations that are valid JavaScript, and whose result is hardly ever what a script wants.

use std::ptr::NonNull;

use cellhost_catalog::member_path;
use cellhost_frames::text::quote;
use rquickjs::{Ctx, qjs};

use super::guesses::USUALLY_ABSENT;
use crate::{
    cell,
    slip_table::{Doubt, Operand},
    values::{coerce, owned},
};

/// The engine reports only a few of each kind.
pub unsafe extern "C" fn see(ctx: *mut qjs::JSContext, doubt: Doubt, a: qjs::JSValue, b: qjs::JSValue) {
    let Some(live) = NonNull::new(ctx) else { return };
    // SAFETY: the engine passes a live context and two of its primitives. Each new reference is ours.
    let operands = unsafe {
        let live = Ctx::from_raw(live);
        [a, b].map(|raw| {
            let value = owned(&live, qjs::JS_DupValue(ctx, raw)).ok()?;
            let text = coerce(&value).map_err(|_| live.catch()).ok()?;
            Some(Operand { shown: if value.is_string() { quote(&text) } else { text.clone() }, text: shortened(text) })
        })
    };
    if let [Some(a), Some(b)] = operands {
        cell::with(|cell| cell.slips.doubts.push((doubt, a, b)));
    }
}

fn shortened(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(100));
    text.shrink_to_fit();
    text
}

/// One for each kind of doubt.
pub fn notes() -> Vec<String> {
    let (mut doubts, code) = cell::with(|cell| (std::mem::take(&mut cell.slips.doubts), cell.source.code.clone()));
    doubts.retain(|(doubt, a, b)| !is_meant(*doubt, a, b, &code));
    doubts.sort_by_key(|(doubt, ..)| *doubt);
    doubts.dedup_by_key(|(doubt, ..)| *doubt);
    doubts.iter().map(|(doubt, a, b)| note(*doubt, a, b)).collect()
}

fn is_meant(doubt: Doubt, a: &Operand, b: &Operand, code: &str) -> bool {
    let has_literal = |text: &str| ['"', '\''].iter().any(|quote| code.contains(&format!("{quote}{text}{quote}")));
    match doubt {
        Doubt::JoinedNumbers => {
            let digits = if a.is_text() { &a.text } else { &b.text };
            let is_sum = a.shown == "0" || digits.contains('.');
            let is_template = a.is_text() && (code.contains("}${") || code.contains(&format!("`{digits}${{")));
            // A script that has an empty string may be building a string of digits.
            has_literal(digits) || is_template || !is_sum && has_literal("")
        }
        Doubt::FieldOfText => {
            let (name, facts) = (&*b.text, super::facts());
            USUALLY_ABSENT.contains(&name) || code.contains("typeof") || facts.has_fallback(name, |_| true)
        }
        Doubt::GroupedDigits => {
            code.contains("parseInt(") && a.text.split(',').nth(1).is_none_or(|group| group.len() < 3)
        }
        // Such code takes a number apart digit by digit.
        Doubt::BigIntRatio => code.contains("/=") || code.contains(&format!("{}n", b.text)) && code.contains('%'),
        // A letter, a dot or a colon is often replaced at its first place on purpose.
        Doubt::ReplacedOnce => !matches!(&*a.text, " " | "," | "_" | "-" | "/" | "\"" | "\n"),
        _ => false,
    }
}

fn note(doubt: Doubt, Operand { shown: a, text }: &Operand, other: &Operand) -> String {
    let b = &other.shown;
    match doubt {
        Doubt::JoinedNumbers => {
            format!("`{a} + {b}` joined the two as text, and did not add them. Convert the string with Number().")
        }
        Doubt::EqualButForType => format!(
            "The script compared the number {text} with the string \"{text}\", and they did not match. Convert one side \
             with Number() or String()."
        ),
        Doubt::EqualDates => {
            "Two Dates of the same time were found unequal, since they are different objects. Compare their getTime()."
                .into()
        }
        Doubt::OrderOfText => format!(
            "The strings {a} and {b} were compared as text, which is not their order as numbers. Convert them with Number()."
        ),
        Doubt::NoOrder => format!(
            "The text {a} was compared with a number or a Date, which is always false. Convert it first, with \
             new Date() or Number(), or compare one of its parts."
        ),
        Doubt::SortedAsText => format!(
            "sort() without a comparator sorts numbers as text, and put {a} before {b}. Write `sort((a, b) => a - b)`."
        ),
        Doubt::Comparator => format!(
            "A comparator returned {a}, so the order may be wrong. It must return a number: `a - b` for numbers, and \
             `a.localeCompare(b)` for text."
        ),
        Doubt::ReplacedOnce => {
            format!("replace({a}, …) changed only the first {a}, and left others. Write replaceAll.")
        }
        Doubt::KeysOfCollection => "A Map or a Set has no `length`, and JSON.stringify and Object.keys, values and \
            entries find nothing in it. Use its `size`, `[...map]` or `Object.fromEntries(map)`."
            .into(),
        Doubt::ItemInArray => {
            format!("`{a} in array` was false, since `in` tests indexes and not items. Write `array.includes({a})`.")
        }
        Doubt::FieldOfText => format!(
            "The script read `{}` of the string {a}, and got undefined. {}",
            member_path(&other.text),
            if text.parse::<f64>().is_ok() {
                "If that is an index from `for…in`, write `for…of`."
            } else {
                "Parse the text first, with JSON.parse, YAML.parse, CSV.parse or DOMParser."
            }
        ),
        Doubt::GroupedDigits => {
            format!("parseInt or parseFloat read {a} only as far as its comma. Remove or replace the comma first.")
        }
        Doubt::BigIntAndNumber => format!(
            "The BigInt {a} was compared with the Number {b}, and `===` is false for the two types. Convert the Number \
             with BigInt(), or a small BigInt with Number()."
        ),
        Doubt::BigIntRatio => {
            format!("`{a}n / {b}n` gave 0, since BigInts divide without a fraction. Convert both with Number() first.")
        }
        Doubt::SecondsAsDate => {
            format!("new Date({a}) is in 1970, since a Date takes milliseconds. Multiply seconds by 1000.")
        }
    }
}
