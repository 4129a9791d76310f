//! Rewords the engine's commonest errors as V8 has them, which is what models know, and adds hints.

/// More than any name that is worth quoting.
const LONGEST_CALLEE: usize = 120;

/// V8's form of a message of QuickJS's, where they differ.
pub fn as_v8(message: &str, callee: impl FnOnce() -> Option<String>) -> Option<String> {
    if message == "not a function" {
        return Some(format!("{} is not a function", callee().as_deref().unwrap_or("(intermediate value)")));
    }
    for (verb, doing) in [("read", "reading"), ("set", "setting")] {
        if let Some(rest) = message.strip_prefix("cannot ").and_then(|rest| rest.strip_prefix(verb)) {
            let (name, base) = rest.strip_prefix(" property ")?.rsplit_once(" of ")?;
            return Some(format!("Cannot {verb} properties of {base} ({doing} {name})"));
        }
    }
    if let Some(name) = message.strip_suffix(" is not initialized") {
        return Some(format!("Cannot access '{name}' before initialization"));
    }
    let reworded = match message {
        "circular reference" => "Converting circular structure to JSON",
        "BigInt are forbidden in JSON.stringify" => "Do not know how to serialize a BigInt",
        "invalid array length" => "Invalid array length",
        "Date value is NaN" => "Invalid time value",
        "empty array" => "Reduce of empty array with no initial value",
        _ => return None,
    };
    Some(reworded.into())
}

/// The expression that is called at a position of the source, such as `tools.search`.
pub fn callee(source: &str, line: usize, column: usize) -> Option<String> {
    let line_start: usize = source.split_inclusive('\n').take(line.checked_sub(1)?).map(str::len).sum();
    let position = line_start + column.checked_sub(1)?;
    let after = source.get(position..)?;
    let open = after.char_indices().take(LONGEST_CALLEE).find(|&(_, c)| c == '(' || c == '`')?.0;
    chain_ending(&source[..position + open])
}

/// The chain of names, indexes and calls at the end of `text`, with `(...)` for each call.
fn chain_ending(text: &str) -> Option<String> {
    let is_name = |c: char| c.is_alphanumeric() || matches!(c, '_' | '$' | '#');
    let mut rest = &text[text.floor_char_boundary(text.len().saturating_sub(40 * LONGEST_CALLEE))..];
    let mut chain = String::new();
    while chain.len() <= LONGEST_CALLEE {
        rest = rest.trim_end();
        if rest.ends_with([')', ']']) {
            let (before, group) = rest.split_at(opening_bracket(rest)?);
            let is_suffix = before.ends_with(|c| is_name(c) || matches!(c, ')' | ']' | '.'));
            if !is_suffix {
                return Some(format!("(intermediate value){chain}"));
            }
            chain.insert_str(0, &suffix(group, is_name));
            rest = before;
        } else {
            let (before, name) = rest.split_at(rest.trim_end_matches(is_name).len());
            chain.insert_str(0, name);
            rest = before.trim_end();
            match rest.strip_suffix("?.").or_else(|| rest.strip_suffix('.')).filter(|_| !rest.ends_with("...")) {
                Some(before) => (rest, chain) = (before, format!("{}{chain}", &rest[before.len()..])),
                None if name.is_empty() => {
                    return chain.starts_with('.').then(|| format!("(intermediate value){chain}"));
                }
                None => return Some(chain),
            }
        }
    }
    None
}

/// A call or an index, as V8 prints it.
fn suffix(group: &str, is_name: impl Fn(char) -> bool) -> String {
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

/// Adds the nearest real name to the first line of an error about a missing tool.
pub fn suggest_tool(error: &mut String, tools: &str) {
    let header = error.lines().next().unwrap_or_default();
    let missing = header.strip_prefix("TypeError: tools.").and_then(|rest| rest.strip_suffix(" is not a function"));
    let Some(missing) = missing.filter(|name| name.len() <= LONGEST_CALLEE) else { return };
    let missing = missing.to_lowercase().replace(['-', '.', ' '], "_");
    let likeness = |name: &&str| {
        let name = name.to_lowercase();
        // Models often leave a tool's namespace out.
        strsim::normalized_damerau_levenshtein(&name, &missing) + f64::from(name.ends_with(&format!("_{missing}")))
    };
    let scored = tools.lines().map(|name| (likeness(&name), name));
    let hint = match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, nearest)) => format!(". Did you mean tools.{nearest}? ALL_TOOLS lists every tool."),
        None => ". This cell has no tools.".into(),
    };
    error.insert_str(header.len(), &hint);
}
