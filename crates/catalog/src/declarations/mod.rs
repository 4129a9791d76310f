//! TypeScript declarations of tools, made from their JSON Schemas.

mod fingerprint;
mod operation;
mod prose;
mod shared;
mod types;

use cellhost_frames::{Marks, Schemas, ScriptRules};
use serde_json::Value;

use self::{
    prose::comment,
    shared::{Shared, TooLong},
    types::Types,
};

use crate::references::localize;

pub use self::{operation::declare_operation, prose::summary, shared::Detail};

const MCP_RESULT: &str = "type McpResult<T = unknown> = { content: { type: string; text?: string; data?: string; \
                          mimeType?: string }[]; structuredContent?: T; isError?: boolean";
/// Only cellhost's own rules give a result this field.
const MCP_DATA: &str = "; /** structuredContent, or else the one text block, parsed if it is JSON */ data: T";

/// Declares `tools`, given each one's identifier, description and schemas. `None` if that takes more than `bytes`.
pub fn declare_tools<'a>(
    tools: impl IntoIterator<Item = (&'a str, &'a str, impl std::ops::Deref<Target = Schemas>)>,
    rules: ScriptRules,
    detail: Detail,
    bytes: usize,
) -> Option<String> {
    let (mut all, mut members, mut has_mcp) = (Shared::new(detail, bytes), String::new(), false);
    for (name, description, schemas) in tools {
        members += &member(&mut all, name, description, &schemas).ok()?;
        has_mcp |= schemas.gives_mcp_result;
    }
    let data = if rules.catch_slips() { MCP_DATA } else { "" };
    let mcp_result = if has_mcp { format!("{MCP_RESULT}{data} }};\n") } else { String::new() };
    let text = format!("{mcp_result}{}declare const tools: {{\n{members}}};", all.aliases);
    (text.len() <= bytes).then_some(text)
}

fn member(all: &mut Shared, name: &str, description: &str, schemas: &Schemas) -> Result<String, TooLong> {
    all.spend(name)?;
    let description = if all.detail == Detail::Full { description } else { summary(description) };
    all.spend(description.trim())?;
    let [input, output] = [&schemas.input, &schemas.output].map(|json| {
        let mut schema = serde_json::from_str(json).unwrap_or(Value::Null);
        localize(&mut schema);
        schema
    });
    let parameter = if schemas.takes_text {
        "input: string".into()
    } else {
        format!("input{}: {}", if needs_input(&input) { "" } else { "?" }, Types::of(&input, all)?)
    };
    let result = match (schemas.gives_mcp_result, &*Types::of(&output, all)?) {
        (true, "unknown") => "McpResult".into(),
        (true, structured) => format!("McpResult<{structured}>"),
        (false, plain) => plain.into(),
    };
    // Without quotes, this name would declare a constructor.
    let name = if name == "new" { "\"new\"" } else { name };
    let mark = match schemas.marks {
        Marks { read_only: true, .. } => " (read-only)",
        Marks { destructive: true, .. } => " (destructive)",
        _ => "",
    };
    let comment = comment(&format!("{description}{mark}")).map(|comment| format!("  {comment}\n")).unwrap_or_default();
    Ok(format!("{comment}  {name}({parameter}): Promise<{result}>;\n"))
}

fn needs_input(schema: &Value) -> bool {
    let is_combined = ["$ref", "allOf", "anyOf", "oneOf", "enum", "const"].iter().any(|key| schema.get(key).is_some());
    is_combined || !schema["required"][0].is_null() || schema["type"].as_str().is_some_and(|kind| kind != "object")
}

#[cfg(test)]
mod tests {
    use oxc::{allocator::Allocator, parser::Parser, span::SourceType};
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn declare(description: &str, input: &Value, bytes: usize) -> Option<String> {
        let schemas = Schemas { input: input.to_string(), ..Schemas::default() };
        declare_tools([("t", description, &schemas)], ScriptRules::Own, Detail::Full, bytes)
    }

    #[test]
    fn schemas_become_types() {
        let node = json!({ "properties": { "next": { "$ref": "#/$defs/a~1b" } } });
        for (schema, aliases, input) in [
            (json!({ "type": ["integer", "null"] }), "", "input?: number | null"),
            (json!({ "type": "array", "items": { "enum": ["a", 1] } }), "", "input: (\"a\" | 1)[]"),
            (
                json!({ "prefixItems": [{ "const": true }, {}], "items": false, "minItems": 1 }),
                "",
                "input?: [true, unknown?]",
            ),
            (json!({ "additionalProperties": { "type": "string" } }), "", "input?: { [key: string]: string }"),
            (
                json!({ "properties": { "a-b": { "type": "string", "description": "Why", "default": "x" } }, "required": ["c"] }),
                "",
                "input: { /** Why (default \"x\") */ \"a-b\"?: string; c: unknown }",
            ),
            (
                json!({ "allOf": [{ "oneOf": [{ "const": 1 }, { "const": 2 }] }, { "type": "number" }] }),
                "",
                "input: (1 | 2) & number",
            ),
            (
                json!({ "$ref": "#/$defs/a~1b", "$defs": { "a/b": node } }),
                "type T_a_b = { next?: T_a_b };\n",
                "input: T_a_b",
            ),
            (
                json!({ "anyOf": [{ "$ref": "#" }, { "type": "null" }] }),
                "type T_Root = unknown;\n",
                "input: T_Root | null",
            ),
            (
                json!({ "items": { "anyOf": [{ "const": 1, "description": "Low" }, { "type": "string", "format": "date" }] } }),
                "",
                "input?: (/** Low */ 1 | /** (format \"date\") */ string)[]",
            ),
            (json!({ "$ref": "https://example.com/s.json" }), "", "input?: unknown"),
            (json!({ "anyOf": [{ "not": {} }, { "type": "number" }] }), "", "input: number"),
            (
                json!({ "$ref": "#n", "$defs": { "a": { "$anchor": "n", "type": "number" } } }),
                "type T_a = number;\n",
                "input: T_a",
            ),
            (
                json!({ "items": { "type": "string", "format": "uuid", "pattern": "[0-9a-f]".repeat(9) } }),
                "",
                "input?: /** (format \"uuid\") */ string[]",
            ),
        ] {
            let expected = format!("{aliases}declare const tools: {{\n  t({input}): Promise<unknown>;\n}};");
            assert_eq!(declare("", &schema, 1000), Some(expected));
        }
    }

    #[test]
    fn a_type_is_shared_only_if_all_that_it_refers_to_is_the_same() {
        let schemas = ["string", "string", "number"].map(|id| {
            let user = json!({ "properties": { "id": { "$ref": "#/$defs/id" }, "boss": { "$ref": "#/$defs/user" } } });
            let input = json!({ "$ref": "#/$defs/user", "$defs": { "user": user, "id": { "type": id } } });
            Schemas { input: input.to_string(), ..Schemas::default() }
        });
        let tools = ["a", "b", "c"].into_iter().zip(&schemas).map(|(name, schemas)| (name, "", schemas));
        let declared = declare_tools(tools, ScriptRules::Own, Detail::Full, 1000).unwrap();
        assert_eq!(declared.matches("type T_user").count(), 2, "{declared}");
        assert!(declared.contains("b(input: T_user)") && !declared.contains("c(input: T_user)"), "{declared}");
    }

    #[test]
    fn a_summary_is_the_first_sentence() {
        assert_eq!(
            summary("## Purpose\n\n1. Finds e.g. issues\n in a repo. Slowly."),
            "1. Finds e.g. issues\n in a repo."
        );
        assert_eq!(summary("Adds\n\nArgs: a. b"), "Adds");
    }

    #[test]
    fn references_that_double_at_each_level_take_no_more_than_a_line_each() {
        let level = |n: usize| json!({ "anyOf": [{ "$ref": format!("#/d/{}", n + 1) }, { "items": { "$ref": format!("#/d/{}", n + 1) } }] });
        let schema = json!({ "$ref": "#/d/0", "d": (0..200).map(level).collect::<Value>() });
        assert!(declare("", &schema, 20_000).is_some());
        assert_eq!(declare("", &schema, 200), None);
    }

    proptest! {
        #![proptest_config(cellhost_frames::seeded())]

        #[test]
        fn text_stays_text(text in "(\\*/|/\\*|```|[\"'`\\\\\n\r\u{2028}\0}; é]|let x){0,12}") {
            let field = json!({ "description": text, "enum": [text], "default": text });
            let schema = json!({ "properties": { &text: field, "r": { "$ref": format!("#/d/{text}") } }, "d": { &text: {} } });
            let declared = declare(&text, &schema, 10_000).unwrap();
            let arena = Allocator::default();
            let parsed = Parser::new(&arena, &declared, SourceType::d_ts()).parse();
            prop_assert!(!parsed.diagnostics.has_errors(), "{declared}");
            prop_assert_eq!(parsed.program.body.len(), 1 + usize::from(declared.starts_with("type")));
            prop_assert!(declared.lines().all(|line| !line.trim_start().starts_with('`')));
        }
    }
}
