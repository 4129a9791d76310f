//! What cellhost's own rules add to a failure, so that the model can mend its script at the next try.

use std::fmt::Write;

use cellhost_frames::text::abridge;

use crate::cell::Cell;

/// The most that is shown of a thrown value and its stack trace.
const THROWN_BYTES: usize = 3000;
/// The most that is shown of the shapes of all results together.
const SHAPES_BYTES: usize = 1500;
const HELPERS: [&str; 9] = ["text", "image", "audio", "content", "store", "load", "notify", "exit", "tools"];
const INSTEAD_OF_IMPORTS: &str = "A script cannot import modules. Use `tools`, standard JavaScript, or the globals \
    URL, Buffer, crypto, TextEncoder and TextDecoder.";

pub fn explain(thrown: String, cell: &Cell) -> String {
    let advice = advice(thrown.lines().next().unwrap_or_default(), cell);
    let mut text = abridge(thrown, THROWN_BYTES, "…[cut]…");
    text.extend(advice.map(|advice| format!("\n{advice}")));
    let names: Vec<_> = cell.tools.lines().collect();
    let mut shapes = String::new();
    for (name, shape) in cell.result_shapes.iter().filter_map(|(&tool, shape)| names.get(tool).zip(Some(shape))) {
        // Writing to a string cannot fail.
        _ = write!(shapes, "\nThe last result of tools.{name} had the shape {shape}");
    }
    text + &abridge(shapes, SHAPES_BYTES, "…")
}

fn advice(header: &str, cell: &Cell) -> Option<String> {
    let between = |start, end| header.strip_prefix(start)?.strip_suffix(end);
    let hidden = between("TypeError: ", " is not a function")
        .or_else(|| between("ReferenceError: Cannot access '", "' before initialization"));
    if let Some(name) = hidden.filter(|name| HELPERS.contains(name)) {
        return Some(format!("The script has a variable named `{name}`, which hides the global. Rename the variable."));
    }
    if header.to_lowercase().contains("unsupported import in exec") {
        return Some(INSTEAD_OF_IMPORTS.into());
    }
    if let Some(name) = between("ReferenceError: ", " is not defined") {
        return about_missing_global(name, &cell.tools);
    }
    if header.starts_with("TypeError: crypto.") {
        return Some("`crypto` is the Web Crypto API, as in `await crypto.subtle.digest(\"SHA-256\", bytes)`.".into());
    }
    if header.ends_with("of null (reading 'structuredContent')") {
        return Some("A tool that resolves to its plain value may give null. Use the result itself.".into());
    }
    if let Some(key) = cell.loose_ends.missing_key.as_ref().filter(|_| header.contains("undefined")) {
        return Some(format!("load({key}) returned undefined, because no script has stored that key."));
    }
    let may_lack_await = header.starts_with("TypeError") || header.starts_with("SyntaxError") && !cell.compiling;
    (may_lack_await && !cell.calls.is_empty()).then(|| {
        "A tool call had not returned yet, so an await may be missing: write `await tools.name(input)`, and \
         `await Promise.all(list.map(async …))`."
            .into()
    })
}

fn about_missing_global(name: &str, tools: &str) -> Option<String> {
    let (as_last_part, as_namespace) = (format!("__{name}"), format!("{name}__"));
    let meant = tools.lines().find(|tool| *tool == name).or_else(|| {
        tools
            .lines()
            .find(|tool| tool.ends_with(&as_last_part) || tool.starts_with(&as_namespace) || name == "functions")
    });
    if let Some(tool) = meant {
        return Some(format!("Tools are members of `tools`, as in `await tools.{tool}(input)`."));
    }
    let advice = match name {
        "DOMParser" | "document" | "window" | "XMLSerializer" | "HTMLRewriter" | "cheerio" => {
            "There is no DOM and no HTML or XML parser. Use string methods and regular expressions."
        }
        "Temporal" | "moment" | "dayjs" => {
            "Use Date, and Intl.DateTimeFormat with the `timeZone` option for other time zones."
        }
        "fs" | "path" | "os" | "module" | "exports" | "_" => INSTEAD_OF_IMPORTS,
        "sleep" | "delay" => "Wait with `await new Promise((resolve) => setTimeout(resolve, ms))`.",
        "print" => "Print with text() or console.log().",
        _ => "Declare it with const or let. Variables of earlier scripts are gone: keep JSON with store() and load().",
    };
    Some(advice.into())
}
