//! What cellhost's own rules add to a failure, so that the model can mend its script at the next try.

use std::fmt::Write;

use cellhost_frames::text::abridge;

use crate::{cell::Cell, source::python};

/// The most that is shown of a thrown value and its stack trace.
const THROWN_BYTES: usize = 3000;
/// The most that is shown of the shapes of all results together.
const SHAPES_BYTES: usize = 1500;
const HELPERS: [&str; 9] = ["text", "image", "audio", "content", "store", "load", "notify", "exit", "tools"];
const INSTEAD_OF_NODE: &str = "A script has no modules of Node's but node:zlib. Use `tools`, standard JavaScript, or the \
    globals CSV, YAML, DOMParser, URL, Buffer and crypto.";

pub fn explain(thrown: String, cell: &Cell) -> String {
    let advice = advice(thrown.lines().next().unwrap_or_default(), cell);
    let mut text = abridge(thrown, THROWN_BYTES, "…[cut]…");
    text.extend(advice.map(|advice| format!("\n{advice}")));
    let names: Vec<_> = cell.tools.lines().collect();
    let mut shapes = String::new();
    for (name, shape) in
        cell.latest_results.iter().filter_map(|(&tool, latest)| Some((names.get(tool)?, &latest.shape)))
    {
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
    if let Some(name) = between("ReferenceError: ", " is not defined") {
        let is_python = ["True", "False", "None", "len", "range"].contains(&name)
            || cell.source.code.contains(&format!("({name}="))
            || python::is_likely(&cell.source.code);
        return if is_python && name != "print" {
            Some(python::ADVICE.into())
        } else {
            about_missing_global(name, &cell.tools)
        };
    }
    if header.starts_with("TypeError: crypto.") {
        return Some("`crypto` is the Web Crypto API, as in `await crypto.subtle.digest(\"SHA-256\", bytes)`.".into());
    }
    if header.contains("unexpected token: 'object'") && cell.calls.is_empty() {
        return Some("JSON.parse was given an object. It needs no parsing: read its fields.".into());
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
        "document" | "window" | "XMLSerializer" | "HTMLRewriter" | "cheerio" | "JSDOM" | "XMLParser" | "xml2js" => {
            "There is no page. Parse HTML or XML with `new DOMParser().parseFromString(text, \"text/html\")`, or with \
             \"text/xml\"."
        }
        "Papa" | "csv" | "parseCSV" | "yaml" | "jsyaml" => "Use CSV.parse(text) or YAML.parse(text).",
        "Blob" | "File" | "FileReader" | "FormData" | "Response" | "Request" | "Headers" | "ReadableStream" => {
            "A script has no such web API, and tools take plain JSON. For bytes, use TextEncoder, TextDecoder or Buffer."
        }
        "DecompressionStream" | "CompressionStream" | "pako" | "zlib" | "gzipSync" | "gunzipSync" => {
            "Write `import { gunzipSync, gzipSync } from \"node:zlib\"`."
        }
        "Temporal" | "moment" | "dayjs" => {
            "Import it if it is among the modules. Otherwise use Date, and Intl.DateTimeFormat with the `timeZone` option."
        }
        "_" | "lodash" | "Decimal" => "Import it if it is among the modules. Otherwise use standard JavaScript.",
        "fs" | "path" | "os" | "module" | "exports" => INSTEAD_OF_NODE,
        "sleep" | "delay" => "Wait with `await new Promise((resolve) => setTimeout(resolve, ms))`.",
        "print" => "Print with text() or console.log().",
        _ => "Declare it with const or let. Variables of earlier scripts are gone: keep JSON with store() and load().",
    };
    Some(advice.into())
}
