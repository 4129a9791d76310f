//! Rewords the engine's commonest errors as V8 has them, which is what models know, and adds hints.

use super::callee::LONGEST;

/// V8's form of a message of QuickJS's, where they differ.
pub fn as_v8(message: &str) -> Option<String> {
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
        "expecting hex digit" | "malformed UTF-8" => "URI malformed",
        "BigInt are forbidden in JSON.stringify" => "Do not know how to serialize a BigInt",
        "invalid array length" => "Invalid array length",
        "Date value is NaN" => "Invalid time value",
        "empty array" => "Reduce of empty array with no initial value",
        _ => return None,
    };
    Some(reworded.into())
}

/// Adds the nearest real name to the first line of an error about a missing tool.
pub fn suggest_tool(error: &mut String, tools: &str) {
    let header = error.lines().next().unwrap_or_default();
    let missing = header.strip_prefix("TypeError: tools.").and_then(|rest| rest.strip_suffix(" is not a function"));
    let Some(missing) = missing.filter(|name| name.len() <= LONGEST) else { return };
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
