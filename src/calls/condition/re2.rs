//! CEL's `matches`, whose patterns are RE2's. The `regex` crate reads some of the same text in another way.

use std::{
    cell::RefCell,
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use cel::{
    Env, ExecutionError,
    common::types::{CelBool, CelString},
};
use parking_lot::RwLock;
use regex::{Regex, RegexBuilder};

/// The most that a compiled pattern may take: one that the operator wrote, and one that came in a call's input.
const WRITTEN_BYTES: usize = 64 << 20;
const COMPUTED_BYTES: usize = 1 << 20;
const MOST_COMPUTED: usize = 16;

/// The patterns that stand in rules.
static WRITTEN: LazyLock<RwLock<HashMap<String, Arc<Regex>>>> = LazyLock::new(RwLock::default);

thread_local! {
    /// The latest patterns that conditions have computed.
    static COMPUTED: RefCell<HashMap<String, Arc<Regex>>> = RefCell::default();
}

pub fn install(env: &mut Env) -> Result<(), cel::DeclarationError> {
    cel::add_overload!(env, fn matches: (CelString, CelString) -> Result<CelBool>, id = "matches")?;
    cel::add_member_overload!(env, fn matches: (CelString, CelString) -> Result<CelBool>)
}

/// Compiles a rule's pattern, once for all calls.
pub fn prepare(pattern: &str) -> Result<(), String> {
    let compiled = compile(pattern, WRITTEN_BYTES)?;
    WRITTEN.write().insert(pattern.into(), compiled);
    Ok(())
}

fn matches(text: &CelString<'_>, pattern: &CelString<'_>) -> Result<CelBool, ExecutionError> {
    let written = WRITTEN.read().get(pattern.inner()).cloned();
    let compiled = written.map_or_else(|| computed(pattern.inner()), Ok);
    let compiled = compiled.map_err(|problem| ExecutionError::function_error("matches", problem))?;
    Ok(compiled.is_match(text.inner()).into())
}

fn computed(pattern: &str) -> Result<Arc<Regex>, String> {
    if pattern.len() > COMPUTED_BYTES / 16 {
        return Err("it is too long".into());
    }
    COMPUTED.with_borrow_mut(|known| {
        if let Some(compiled) = known.get(pattern) {
            return Ok(compiled.clone());
        }
        if known.len() == MOST_COMPUTED {
            known.clear();
        }
        let compiled = compile(pattern, COMPUTED_BYTES)?;
        known.insert(pattern.into(), compiled.clone());
        Ok(compiled)
    })
}

fn compile(pattern: &str, most_bytes: usize) -> Result<Arc<Regex>, String> {
    let compiled = RegexBuilder::new(&translate(pattern)?).octal(true).size_limit(most_bytes).build();
    // The earlier lines show the translated pattern, which the operator did not write.
    let last_line = |text: String| text.lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned();
    compiled.map(Arc::new).map_err(|error| last_line(error.to_string()))
}

/// Writes an RE2 pattern so that the `regex` crate gives it the same meaning.
fn translate(mut rest: &str) -> Result<String, String> {
    let mut translated = String::new();
    let mut is_in_class = false;
    while let Some(first) = rest.chars().next() {
        let (piece, length) = match first {
            '\\' => escape(rest)?,
            '[' if !is_in_class => {
                is_in_class = true;
                // A `]` at the start of a class is one of its members.
                let opening = ["[^]", "[]", "[^"].into_iter().find(|opening| rest.starts_with(opening));
                (opening.unwrap_or("[").replace(']', r"\]"), opening.map_or(1, str::len))
            }
            '[' => named_class(rest).map_or((r"\[".into(), 1), |class| (class.into(), class.len())),
            ']' if is_in_class => {
                is_in_class = false;
                ("]".into(), 1)
            }
            // Doubled, these are operations on sets to the crate.
            '&' | '~' if is_in_class => (format!(r"\{first}"), 1),
            '-' if is_in_class && translated.ends_with('-') && !translated.ends_with(r"\-") => (r"\-".into(), 1),
            '-' if is_in_class && rest.starts_with("--") && translated.ends_with(['[', '^']) => (r"\-".into(), 1),
            '{' if !is_in_class && !is_count(rest) => (r"\{".into(), 1),
            other => (other.into(), other.len_utf8()),
        };
        translated += &piece;
        rest = &rest[length..];
    }
    Ok(translated)
}

/// Translates the escape with which `text` starts, and says how long it was. RE2's short classes are ASCII.
fn escape(text: &str) -> Result<(String, usize), String> {
    let letter = text[1..].chars().next().ok_or("it ends with a backslash")?;
    let after = &text[1 + letter.len_utf8()..];
    let piece = match letter {
        'd' => "[0-9]",
        'D' => "[^0-9]",
        'w' => "[0-9A-Za-z_]",
        'W' => "[^0-9A-Za-z_]",
        's' => r"[\t\n\f\r ]",
        'S' => r"[^\t\n\f\r ]",
        'b' => r"(?-u:\b)",
        'B' => r"(?-u:\B)",
        '<' => "<",
        '>' => ">",
        'Q' => {
            let (quoted, rest) = after.split_once(r"\E").unwrap_or((after, ""));
            return Ok((regex::escape(quoted), text.len() - rest.len()));
        }
        'p' | 'P' | 'x' if after.starts_with('{') => {
            let (name, rest) = after[1..].split_once('}').ok_or("a brace is not closed")?;
            let piece = match (letter, name.strip_prefix('^')) {
                ('p', Some(name)) => format!(r"\P{{{name}}}"),
                ('P', Some(name)) => format!(r"\p{{{name}}}"),
                _ => format!(r"\{letter}{{{name}}}"),
            };
            return Ok((piece, text.len() - rest.len()));
        }
        '1'..='9' if !after.starts_with(|digit| matches!(digit, '0'..='7')) => {
            return Err("RE2 has no backreferences".into());
        }
        _ => &text[..text.len() - after.len()],
    };
    Ok((piece.into(), text.len() - after.len()))
}

/// A class such as `[:alpha:]`, if `text` starts with one.
fn named_class(text: &str) -> Option<&str> {
    let name = text.strip_prefix("[:")?;
    let rest = name.trim_start_matches(|c: char| c.is_ascii_lowercase() || c == '^').strip_prefix(":]")?;
    Some(&text[..text.len() - rest.len()])
}

/// Whether `text` starts with `{2}`, `{2,}` or `{2,5}`. Any other brace is plain text.
fn is_count(text: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    let rest = text[1..].trim_start_matches(is_digit);
    let rest = rest.strip_prefix(',').map_or(rest, |most| most.trim_start_matches(is_digit));
    text[1..].starts_with(is_digit) && rest.starts_with('}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_means_what_it_does_in_re2() {
        for (pattern, matching, other) in [
            (r"^\w+$", "pay_pal1", "p\u{430}ypal"),
            (r"^[\w.]+$", "a.b", "\u{430}.b"),
            (r"^[^\W]$", "a", "é"),
            (r"^\d\s\D$", "1 ٣", "٣ a"),
            (r"^\s$", "\t", "\u{a0}"),
            (r"\bpay", "épay", "repay"),
            (r"^\pL\p{^Greek}$", "éa", "éα"),
            (r"(?i)^é$", "É", "e"),
            (r"^\Qa.b\E+$", "a.bb", "axb"),
            (r"^[a&&b~~]+$", "a&~", "c"),
            (r"^[[a]]$", "[]", "a"),
            (r"^[]a]$", "]", "b"),
            (r"^[+--]$", ",", "."),
            (r"^[[:alpha:]_]+$", "a_", "é"),
            (r"^\<a\>$", "<a>", "a"),
            (r"^/{id}/a{2}b{,1}$", "/{id}/aab{,1}", "/{id}/aab"),
            (r"^\x{41}\101$", "AA", "A"),
        ] {
            let compiled = compile(pattern, COMPUTED_BYTES).unwrap();
            assert!(compiled.is_match(matching) && !compiled.is_match(other), "{pattern}");
        }
        for mistake in [r"(a)\1", "(?=a)", "(", "[a", "a\\", r"\p{L"] {
            assert!(compile(mistake, COMPUTED_BYTES).is_err(), "{mistake}");
        }
    }
}
