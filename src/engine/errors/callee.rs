//! Finds what was called when the engine says only "not a function".
//!
//! The engine's position is the last name before the call, which is either the callee's or one in
//! its arguments. So there can be several candidates.

/// More than any name that is worth quoting.
pub const LONGEST: usize = 120;
/// How much of the source before the position is read, so that a loop of such errors stays cheap.
const WINDOW_BYTES: usize = 32 << 10;
const MAX_CANDIDATES: usize = 8;
const UNNAMED: &str = "(intermediate value)";

fn is_name(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '$' | '#')
}

/// The callees around a position, innermost first, as V8 would print them.
pub fn candidates(source: &str, line: usize, column: usize) -> Vec<String> {
    let line_start: usize = source.split_inclusive('\n').take(line.saturating_sub(1)).map(str::len).sum();
    let position = line_start + column.saturating_sub(1);
    // On the first line the engine's columns of members and arguments are one short.
    let position = position + usize::from(matches!(source.as_bytes().get(position), Some(b'.' | b'(' | b' ')));
    let Some(from_position) = source.get(position..) else { return Vec::new() };
    let window = source.ceil_char_boundary(position.saturating_sub(WINDOW_BYTES));

    let mut after_name = from_position.trim_start_matches(|c| is_name(c) || c == ']').trim_start();
    // A literal index has no position of its own.
    while let Some((_, after_index)) = after_name.strip_prefix('[').and_then(|index| index.split_once(']')) {
        after_name = after_index;
    }
    let called_here =
        after_name.trim_start_matches("?.").starts_with(['(', '`']).then_some(source.len() - after_name.len());
    let enclosing = open_parentheses(&source[window..position]).into_iter().rev().map(|at| window + at);
    let callees = called_here.into_iter().chain(enclosing).filter_map(|end| chain_ending(&source[window..end]));
    let is_keyword =
        |name: &String| matches!(&**name, "if" | "for" | "while" | "switch" | "await" | "return" | "async" | "of");
    callees.filter(|name| !is_keyword(name)).take(MAX_CANDIDATES).collect()
}

/// The offsets of the parentheses that are still open at the end of `code`.
fn open_parentheses(code: &str) -> Vec<usize> {
    let (bytes, mut at) = (code.as_bytes(), 0);
    let mut open: Vec<(usize, u8)> = Vec::new();
    let skip_to = |from: usize, end: &str| {
        code.get(from..).and_then(|rest| rest.find(end)).map_or(code.len(), |offset| from + offset)
    };
    while let Some(&byte) = bytes.get(at) {
        match (open.last().map(|&(_, opener)| opener), byte, bytes.get(at + 1)) {
            (_, b'\\', _) => at += 1,
            (Some(b'`'), b'$', Some(b'{')) => {
                at += 1;
                open.push((at, b'{'));
            }
            // A quote inside a regular expression is never closed, so a line's end does that too.
            (Some(quote @ (b'"' | b'\'' | b'`')), ..) if byte == quote || (byte == b'\n' && quote != b'`') => {
                _ = open.pop()
            }
            (Some(b'"' | b'\'' | b'`'), ..) => {}
            (_, b'/', Some(b'/')) => at = skip_to(at, "\n"),
            (_, b'/', Some(b'*')) => at = skip_to(at, "*/") + 1,
            (_, b'(' | b'[' | b'{' | b'"' | b'\'' | b'`', _) => open.push((at, byte)),
            (_, b')' | b']' | b'}', _) => _ = open.pop(),
            _ => {}
        }
        at += 1;
    }
    open.into_iter().filter(|&(_, opener)| opener == b'(').map(|(at, _)| at).collect()
}

/// The chain of names, indexes and calls at the end of `text`, with `(...)` for each call.
fn chain_ending(mut text: &str) -> Option<String> {
    let mut chain = String::new();
    while chain.len() <= LONGEST {
        text = text.trim_end();
        if text.ends_with([')', ']']) {
            let (before, group) = text.split_at(opening_bracket(text)?);
            if !before.ends_with(|c| is_name(c) || matches!(c, ')' | ']' | '.')) {
                return Some(format!("{UNNAMED}{chain}"));
            }
            (text, chain) = (before, suffix(group) + &chain);
            continue;
        }
        let (before, name) = text.split_at(text.trim_end_matches(is_name).len());
        chain.insert_str(0, name);
        text = before.trim_end();
        match text.strip_suffix("?.").or_else(|| text.strip_suffix('.')).filter(|_| !text.ends_with("...")) {
            Some(before) => (text, chain) = (before, format!("{}{chain}", &text[before.len()..])),
            None if name.is_empty() => return chain.starts_with('.').then(|| format!("{UNNAMED}{chain}")),
            None => return Some(chain),
        }
    }
    None
}

fn suffix(group: &str) -> String {
    let inside = &group[1..group.len() - 1];
    match inside.strip_prefix(['"', '\'']).and_then(|key| key.strip_suffix(['"', '\''])) {
        _ if group.starts_with('(') => "(...)".into(),
        Some(key) if key.chars().all(|c| is_name(c) || matches!(c, '-' | '.' | ' ')) => format!(".{key}"),
        _ => group.into(),
    }
}

fn opening_bracket(text: &str) -> Option<usize> {
    let mut depth = 0;
    text.rfind(|c| {
        depth += i32::from(matches!(c, ')' | ']')) - i32::from(matches!(c, '(' | '['));
        depth == 0
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn enclosing_calls_are_found_past_strings_and_comments() {
        let source = "if (x) { /* ( */ text(tools['a-b']({ s: ')', t: `(${o.f(1).g()}` })) }";
        let column = source.find("g()").unwrap() + 1;
        assert_eq!(candidates(source, 1, column), ["o.f(...).g", "tools.a-b", "text"]);
    }

    proptest! {
        #![proptest_config(crate::session::tests::seeded())]

        #[test]
        fn any_source_and_position_is_safe(source in "[aé.?()\\[\\]{}'\"`$/*\\\\\n ]{0,40}", line in 0..3_usize, column in 0..45_usize) {
            prop_assert!(candidates(&source, line, column).len() <= MAX_CANDIDATES);
        }
    }
}
