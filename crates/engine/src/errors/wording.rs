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

/// Globals that models reach for to get outside the sandbox.
const ABSENT: [&str; 9] =
    ["fetch", "require", "process", "XMLHttpRequest", "WebSocket", "Deno", "Bun", "__dirname", "__filename"];

/// Source whose only types are such arguments parses as JavaScript, and so is not repaired.
const TYPES: [&str; 8] = ["string", "number", "boolean", "any", "unknown", "object", "Record", "Partial"];

/// Adds what to do next to the first line of an error about a missing tool or global.
pub fn add_hint(error: &mut String, tools: &str) {
    let header = error.lines().next().unwrap_or_default();
    let between = |start, end| header.strip_prefix(start)?.strip_suffix(end).filter(|name| name.len() <= LONGEST);
    let hint = if let Some(tool) = between("TypeError: tools.", " is not a function") {
        nearest_tool(tool, tools)
    } else if between("ReferenceError: ", " is not defined").is_some_and(|global| ABSENT.contains(&global)) {
        ". A cell has no network, files, modules or processes of its own: use `tools`, which ALL_TOOLS lists.".into()
    } else if between("ReferenceError: ", " is not defined").is_some_and(|name| TYPES.contains(&name)) {
        ". In JavaScript `f<T>(x)` is a comparison: leave out the type arguments.".into()
    } else {
        return;
    };
    error.insert_str(header.len(), &hint);
}

/// What follows a sentence about a missing tool.
pub fn nearest_tool(missing: &str, tools: &str) -> String {
    let missing = missing[..missing.floor_char_boundary(LONGEST)].to_lowercase().replace(['-', '.', ' '], "_");
    let absent = crate::cell::with(|cell| cell.absent_servers.clone());
    let is_of = |server: &str| missing.strip_prefix(&server.to_lowercase()).is_some_and(|rest| rest.starts_with('_'));
    if let Some((_, trouble)) = absent.iter().find(|(server, _)| is_of(server)) {
        return format!(". {trouble}");
    }
    let troubles: String = absent.iter().map(|(_, trouble)| format!(" {trouble}")).collect();
    let likeness = |name: &&str| {
        let name = name.to_lowercase();
        // Models often leave a tool's namespace out.
        strsim::normalized_damerau_levenshtein(&name, &missing) + f64::from(name.ends_with(&format!("_{missing}")))
    };
    let scored = tools.lines().map(|name| (likeness(&name), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, nearest)) => format!(". Did you mean tools.{nearest}? ALL_TOOLS lists every tool.{troubles}"),
        None => format!(". This cell has no tools.{troubles}"),
    }
}
