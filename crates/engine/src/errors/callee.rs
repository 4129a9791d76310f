//! Finds what was called when the engine says only "not a function".
//!
//! The engine's position is that of the call's opening parenthesis, of a tagged template, or of the name after `new`.
//! A patch sees to that.

/// More than any name that is worth quoting.
pub const LONGEST: usize = 120;
/// How much of the source before the position is read, so that a loop of such errors stays cheap.
const WINDOW_BYTES: usize = 32 << 10;
const UNNAMED: &str = "(intermediate value)";

fn is_name(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '$' | '#')
}

/// The callee at a position, as V8 would print it. A constructor has `new ` in front.
pub fn at(source: &str, line: usize, column: usize) -> Option<String> {
    let line_start: usize = source.split_inclusive('\n').take(line.saturating_sub(1)).map(str::len).sum();
    let position = line_start + column.saturating_sub(1);
    let before = source.get(source.ceil_char_boundary(position.saturating_sub(WINDOW_BYTES))..position)?;
    let callee = without_trailing_comments(before);
    if callee.strip_suffix("new").is_some_and(|before| !before.ends_with(|c| is_name(c) || c == '.')) {
        let after = source.get(position..source.floor_char_boundary(position + LONGEST))?.trim_start();
        let rest = after.trim_start_matches(|c| is_name(c) || c == '.');
        let name = &after[..after.len() - rest.len()];
        let is_whole = !name.is_empty() && !rest.trim_start().starts_with(['[', '.', '`']);
        return Some(format!("new {}", if is_whole { name } else { UNNAMED }));
    }
    chain_ending(callee.strip_suffix("?.").unwrap_or(callee))
}

fn without_trailing_comments(mut code: &str) -> &str {
    loop {
        let follows_a_line = code[code.trim_end().len()..].contains('\n');
        code = code.trim_end();
        let last_line = code.rfind('\n').map_or(0, |at| at + 1);
        let comment = match code.strip_suffix("*/") {
            Some(open) => open.rfind("/*"),
            None => code[last_line..].rfind("//").filter(|_| follows_a_line).map(|at| last_line + at),
        };
        let Some(start) = comment else { return code };
        code = &code[..start];
    }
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
    fn the_callee_is_found_past_comments() {
        let source = "\ntext(tools['a-b'] /* ( */ // )\n  (X, o.f('//').g?.(Y)))";
        assert_eq!(at(source, 3, 3).unwrap(), "tools.a-b");
        assert_eq!(at(source, 3, 20).unwrap(), "o.f(...).g");
        assert_eq!(at("new o.F(f())", 1, 5).unwrap(), "new o.F");
        assert_eq!(at("new o[k]()", 1, 5).unwrap(), "new (intermediate value)");
    }

    proptest! {
        #![proptest_config(cellhost_frames::seeded())]

        #[test]
        fn any_source_and_position_is_safe(source in "[aé.?()\\[\\]{}'\"`$/*\\\\\n ]{0,40}", line in 0..3_usize, column in 0..45_usize) {
            prop_assert!(at(&source, line, column).is_none_or(|callee| !callee.is_empty()));
        }
    }
}
