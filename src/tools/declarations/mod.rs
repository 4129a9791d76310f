//! TypeScript declarations of tools, made from their JSON Schemas.

mod types;

use std::collections::HashSet;

use serde_json::Value;

use self::types::Types;
pub use self::types::local_pointer;
use crate::sandbox::frame::Schemas;

const SUMMARY_BYTES: usize = 160;

const MCP_RESULT: &str = "type McpResult<T = unknown> = { content: { type: string; text?: string; data?: string; \
                          mimeType?: string }[]; structuredContent?: T; isError?: boolean };\n";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Full,
    /// A tool has the first sentence of its description, and its fields have none.
    Brief,
}

/// The declarations have outgrown their room.
struct TooLong;

pub struct Declarations {
    detail: Detail,
    room: usize,
    aliases: String,
    alias_names: HashSet<String>,
}

impl Declarations {
    /// Declares `tools`, given each one's identifier, description and schemas. `None` if that takes more than `bytes`.
    pub fn of<'a>(
        tools: impl IntoIterator<Item = (&'a str, &'a str, &'a Schemas)>,
        detail: Detail,
        bytes: usize,
    ) -> Option<String> {
        let mut all = Self { detail, room: bytes, aliases: String::new(), alias_names: HashSet::new() };
        let (mut members, mut has_mcp) = (String::new(), false);
        for (name, description, schemas) in tools {
            members += &all.member(name, description, schemas).ok()?;
            has_mcp |= schemas.gives_mcp_result;
        }
        let text =
            format!("{}{}declare const tools: {{\n{members}}};", if has_mcp { MCP_RESULT } else { "" }, all.aliases);
        (text.len() <= bytes).then_some(text)
    }

    fn member(&mut self, name: &str, description: &str, schemas: &Schemas) -> Result<String, TooLong> {
        self.spend(name)?;
        let description = if self.detail == Detail::Full { description } else { summary(description) };
        self.spend(description.trim())?;
        let [input, output] =
            [&schemas.input, &schemas.output].map(|json| serde_json::from_str(json).unwrap_or(Value::Null));
        let parameter = if schemas.takes_text {
            "input: string".into()
        } else {
            format!("input{}: {}", if needs_input(&input) { "" } else { "?" }, Types::of(&input, name, self)?)
        };
        let result = match (schemas.gives_mcp_result, &*Types::of(&output, name, self)?) {
            (true, "unknown") => "McpResult".into(),
            (true, structured) => format!("McpResult<{structured}>"),
            (false, plain) => plain.into(),
        };
        // Bare, this name would declare a constructor.
        let name = if name == "new" { "\"new\"" } else { name };
        let comment = comment(description).map(|comment| format!("  {comment}\n")).unwrap_or_default();
        Ok(format!("{comment}  {name}({parameter}): Promise<{result}>;\n"))
    }

    /// Counts text that will be in the declarations, so that no schema takes more work than there is room.
    fn spend(&mut self, text: &str) -> Result<(), TooLong> {
        self.room = self.room.checked_sub(text.len()).ok_or(TooLong)?;
        Ok(())
    }
}

fn needs_input(schema: &Value) -> bool {
    let is_combined = ["$ref", "allOf", "anyOf", "oneOf", "enum", "const"].iter().any(|key| schema.get(key).is_some());
    is_combined || !schema["required"][0].is_null() || schema["type"].as_str().is_some_and(|kind| kind != "object")
}

/// The first sentence after any heading, or the start of it.
pub fn summary(description: &str) -> &str {
    let mut text = description.trim();
    while let Some((_, below)) = text.split_once('\n').filter(|_| text.starts_with('#')) {
        text = below.trim_start();
    }
    let text = text[..text.floor_char_boundary(SUMMARY_BYTES)].split("\n\n").next().unwrap_or_default();
    // Neither "e.g." nor "1." ends a sentence.
    let ends_sentence = |&at: &usize| {
        let word = text[..at].rsplit(char::is_whitespace).next().unwrap_or_default();
        text[at + 1..].starts_with(char::is_whitespace)
            && word.len() > 1
            && word.as_bytes().iter().rev().nth(1) != Some(&b'.')
    };
    text.match_indices('.').map(|(at, _)| at).find(ends_sentence).map_or(text, |end| &text[..=end])
}

/// On one line, the text can close neither the comment nor a Markdown fence around it.
fn comment(text: &str) -> Option<String> {
    let words: Vec<_> =
        text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty()).collect();
    // `tsc` obeys `@ts-expect-error` in any comment.
    (!words.is_empty()).then(|| format!("/** {} */", words.join(" ").replace("*/", "*\\/").replace("@ts-", "\\@ts-")))
}

#[cfg(test)]
mod tests {
    use oxc::{allocator::Allocator, parser::Parser, span::SourceType};
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn declare(description: &str, input: &Value, bytes: usize) -> Option<String> {
        let schemas = Schemas { input: input.to_string(), ..Schemas::default() };
        Declarations::of([("t", description, &schemas)], Detail::Full, bytes)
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
                "type t_a_b = { next?: t_a_b };\n",
                "input: t_a_b",
            ),
            (
                json!({ "anyOf": [{ "$ref": "#" }, { "type": "null" }] }),
                "type t_Root = unknown;\n",
                "input: t_Root | null",
            ),
            (
                json!({ "items": { "anyOf": [{ "const": 1, "description": "Low" }, { "type": "string", "format": "date" }] } }),
                "",
                "input?: (/** Low */ 1 | /** (format \"date\") */ string)[]",
            ),
            (json!({ "$ref": "https://example.com/s.json" }), "", "input: unknown"),
        ] {
            let expected = format!("{aliases}declare const tools: {{\n  t({input}): Promise<unknown>;\n}};");
            assert_eq!(declare("", &schema, 1000), Some(expected));
        }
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
        #![proptest_config(crate::session::tests::seeded())]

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
